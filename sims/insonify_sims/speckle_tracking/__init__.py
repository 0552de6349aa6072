"""Displacement between two ultrasound frames, from the motion of their speckle."""
