"""Creating datasets."""
