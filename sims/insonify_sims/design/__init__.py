"""Adjoint optimization of the material layout or shape of a coupled structural-acoustic model."""
