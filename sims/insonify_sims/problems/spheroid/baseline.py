"""The `algebraic` method of `spheroid`."""

import numpy as np

from insonify_sims.problem import Array, Estimate, Noise, require
from insonify_sims.problems.spheroid.settings import Settings

SMOOTHING_SCALE = 1.65
"""Minimizes the error for nuclei of the default size."""


def invert_algebraically(settings: Settings, y: Array, noise: Noise | None) -> Estimate:
    """Estimate x by strain imaging. The noise level comes from `y`, and `noise` is not used."""
    return Estimate(invert_phase_strain(settings, y))


def invert_phase_strain(settings: Settings, y: Array, smoothing: float = 0.0) -> Array:
    """Unwrap `y`, and return log10 of its reciprocal relative strain.

    `smoothing` is the std of the strain window in pixels; 0 chooses it from the noise.
    """
    from insonify_sims.baselines.phase_unwrapping import unwrap_phase
    from insonify_sims.baselines.strain_imaging import compute_axial_strain, invert_strain

    moduli = (*settings.cytoplasm, *settings.nucleus, *settings.hydrogel)
    contrast_range = min(moduli) / settings.hydrogel[1], max(moduli) / settings.hydrogel[0]
    phase = unwrap_phase(y)
    axial_slope = abs(np.nanmedian(compute_axial_strain(phase, 3.0)))
    lateral_slope = abs(np.nanmedian(compute_axial_strain(phase.T, 3.0)))
    require(
        axial_slope > 0.1 * lateral_slope,
        f"The phase changes by {lateral_slope:.2g} rad per column and hardly with depth "
        f"({axial_slope:.2g} rad per row). Depth must be the first axis: transpose the scan.",
    )
    uniform_phase = np.indices(y.shape, dtype=float)[0]
    return invert_strain(phase, uniform_phase, contrast_range, smoothing, SMOOTHING_SCALE)
