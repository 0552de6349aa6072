"""Datasets, score networks, training, samplers and diagnostics. Needs no Ray or dolfinx."""
