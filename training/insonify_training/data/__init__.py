"""Datasets, loaders and batch augmentation."""
