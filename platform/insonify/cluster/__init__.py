"""Connecting to Ray, starting nodes and submitting jobs."""
