"""Turn the result of `track` into a scan and the options that place it on a model's grid."""

from dataclasses import replace

import numpy as np

from insonify.io.displacement_files import UNIT, DisplacementField
from insonify.modalities.options import PreprocessingOptions
from insonify_sims.io.api import LoadedArray
from insonify_sims.io.units import compute_factor
from insonify_sims.problem import Description, GaussianNoise, InputError, require

MAX_NOISE_RATIO = 3.0
"""Of a window's std to the model's highest noise. Regridding averages several windows."""


def convert_tracked_scan(
    field: DisplacementField, description: Description, options: PreprocessingOptions
) -> tuple[LoadedArray, PreprocessingOptions]:
    """Return the displacement in y's unit, and `options` with its pixel size as a default."""
    y = description.y
    require(
        y.extent and y.is_image,
        "The result of track needs a model whose y is one image of axial displacements, with an "
        f"extent; {description.name!r} takes {y}.",
    )
    factor = _get_factor(y.unit, description)
    values = field.y
    notes = []
    if isinstance(description.noise, GaussianNoise):
        max_std = MAX_NOISE_RATIO * description.noise.std_range[1] / factor
        is_noisy = field.std > max_std
        cause = f"an estimated error over {max_std:.2g} {UNIT}, which is too much for the model"
        require(
            is_noisy.mean() <= description.missing,
            f"{is_noisy.mean():.1%} of the tracked windows have {cause}: track with a larger "
            "window, or train with more noise or a larger missing.",
        )
        if is_noisy.any():
            values = np.where(is_noisy, np.nan, values)
            notes.append(f"Masked {is_noisy.sum():,} windows with {cause}.")
    # Elasticity is linear, so a release is a compression with the other sign.
    if description.relative and options.scale is None and np.nanmedian(field.strain) < 0:
        values = -values
        notes.append("The tissue expands between the frames, so the sign was reversed.")
    if not options.needs_regridding:
        length_factor = _get_factor(y.length_unit, description)
        options = replace(options, pixel=tuple(size * length_factor for size in field.pixel))
    return LoadedArray(values * factor, tuple(notes)), options


def _get_factor(unit: str, description: Description) -> float:
    factor = 1.0 if unit == UNIT else compute_factor(UNIT, unit)
    if factor is None or np.isnan(factor):
        raise InputError(
            f"track gives lengths in {UNIT}, which cannot be converted to the unit {unit!r} of "
            f"{description.name!r}."
        )
    return factor
