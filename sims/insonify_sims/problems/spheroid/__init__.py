"""Optical coherence elastography: the cells of a tumour spheroid, from a wrapped phase image."""

from dataclasses import asdict, replace
from functools import partial

from insonify_sims.problem import Description, Mirror, PhaseNoise, Problem
from insonify_sims.problems.spheroid.baseline import invert_algebraically
from insonify_sims.problems.spheroid.forward import (
    compute_pixel_coordinates,
    predict_measurement,
    simulate_pair,
)
from insonify_sims.problems.spheroid.prior import draw_params
from insonify_sims.problems.spheroid.settings import Settings

__all__ = ["Settings", "build"]

MAX_MISSING_FRACTION = 0.8
"""A scan with twice the pixel size leaves three quarters of the grid missing."""
THESIS_TABLE_4_1 = {
    "sigma_max": 50.0,
    "levels": 256,
    "ald_step_size": 0.057,
    "batch_size": 64,
    "steps": 300_000,
}


def build(settings: Settings) -> Problem:
    description = _build_description(settings)
    padded_coordinates = compute_pixel_coordinates(description.stored.x)
    return Problem(
        description=description,
        prior=partial(draw_params, settings),
        forward=partial(simulate_pair, settings, padded_coordinates),
        inversions={"algebraic": partial(invert_algebraically, settings)},
        predict=partial(predict_measurement, settings),
    )


def _build_description(settings: Settings) -> Description:
    x = settings.x_quantity
    return Description(
        name="spheroid",
        x=x,
        y=replace(x, name="phase difference", unit="rad", log_of=None, wrapped=True),
        noise=PhaseNoise(settings.noise, settings.snr),
        symmetries=(Mirror(),),
        settings=asdict(settings),
        presets={"default": {"batch_size": 16}, "thesis": THESIS_TABLE_4_1},
        missing=MAX_MISSING_FRACTION,
        relative=True,
        margin=settings.margin_pixels,
    )
