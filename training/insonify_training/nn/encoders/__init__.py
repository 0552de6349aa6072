"""Modules that run once per measurement."""
