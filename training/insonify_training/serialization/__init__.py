"""Model format 1 and checkpoints: the stored keys behind the Python names."""
