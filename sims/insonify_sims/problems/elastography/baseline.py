"""The `algebraic` method of `elastography`."""

from collections.abc import Callable

import numpy as np

from insonify_sims.problem import Array, AtypicalError, Estimate, GaussianNoise, Noise
from insonify_sims.problems.elastography.settings import Settings, get_bounds

MAX_UNEXPLAINED_FRACTION = 0.7
"""Of the std of y, after the fit of a homogeneous specimen."""
NOISE_MARGIN = 3
MIN_PROBE_STRAIN_FRACTION = 0.5
"""The tissue just under a probe barely strains."""


def invert_algebraically(
    settings: Settings, predict: Callable[[Array, Array], Array], y: Array, noise: Noise | None
) -> Estimate:
    """Estimate x by strain imaging. The smoothing follows the noise in `y` itself.

    The strain is divided by that of a homogeneous specimen; otherwise friction would appear as
    stiff edges.
    """
    from insonify_sims.baselines.strain_imaging import invert_strain

    shape = settings.x_quantity.shape
    uniform_y = predict(np.zeros(shape), y)
    _require_compression(y, uniform_y, noise)
    axial = y.reshape(-1, *shape)[-1]
    uniform_axial = uniform_y.reshape(-1, *shape)[-1]
    low, high = get_bounds(settings.contrast)
    contrast_range = min(low, 0.5), max(high, 2)
    fraction = MIN_PROBE_STRAIN_FRACTION if settings.loading == "probe" else 0
    return Estimate(
        invert_strain(axial, uniform_axial, contrast_range, min_strain_fraction=fraction)
    )


def _require_compression(y: Array, uniform_y: Array, noise: Noise | None) -> None:
    """Strain imaging would smooth any array into a plausible image."""
    misfit = np.nanstd(y - uniform_y)
    max_noise = noise.std_range[1] if isinstance(noise, GaussianNoise) else 0
    if misfit > max(MAX_UNEXPLAINED_FRACTION * np.nanstd(y), NOISE_MARGIN * max_noise):
        raise AtypicalError(
            f"The measurement is not the displacement of a compression: one leaves "
            f"{misfit / np.nanstd(y):.0%} of its variation unexplained. Row 0 must be on top. For "
            "RF frames, run `insonify track` first."
        )
