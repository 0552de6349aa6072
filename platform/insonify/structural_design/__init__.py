"""Adjoint design studies."""
