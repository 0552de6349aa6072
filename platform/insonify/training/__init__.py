"""Training runs on Ray Train."""
