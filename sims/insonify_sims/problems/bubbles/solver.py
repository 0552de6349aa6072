"""Attenuation under single scattering, which is linear in the number density."""

from insonify_sims.problem import Array, BubbleCloud


def compute_attenuation(cloud: BubbleCloud, density: Array) -> Array:
    """Return the attenuation [frequency], in dB/m, for a number density [radius]."""
    return cloud.matrix @ density
