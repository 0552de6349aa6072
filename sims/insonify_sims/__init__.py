"""Priors, forward solves and classical inversions."""
