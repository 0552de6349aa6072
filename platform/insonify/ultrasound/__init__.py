"""`track`: from two ultrasound frames to a displacement field."""
