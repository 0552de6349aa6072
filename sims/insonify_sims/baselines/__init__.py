"""Classical inversion methods."""
