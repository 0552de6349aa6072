"""The composed network and its parts."""
