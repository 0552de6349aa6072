"""Finite element utilities that several problems share."""
