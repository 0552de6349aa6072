"""Echoes of a plane wave, measured by an array of sensors at several frequencies."""
