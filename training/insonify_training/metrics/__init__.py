"""Scores and calibration metrics."""
