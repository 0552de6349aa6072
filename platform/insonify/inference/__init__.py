"""Posteriors and classical estimates of a measurement."""
