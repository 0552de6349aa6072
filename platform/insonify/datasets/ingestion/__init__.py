"""Datasets from pairs in users' files."""
