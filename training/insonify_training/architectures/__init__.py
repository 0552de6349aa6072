"""Recipes that compose a network for a problem."""
