"""Bubble sizing: how many bubbles there are of each radius, from the attenuation of sound."""

from dataclasses import asdict
from functools import partial

from insonify_sims.problem import Description, Problem, RelativeNoise, SpectralInversion
from insonify_sims.problems.bubbles.baseline import estimate_density
from insonify_sims.problems.bubbles.forward import predict_measurement, simulate_pair
from insonify_sims.problems.bubbles.prior import draw_params
from insonify_sims.problems.bubbles.settings import Settings

__all__ = ["Settings", "build"]

DEFAULT_PRESET = {"batch_size": 128, "learning_rate": 6e-3}
PAPER_PRIOR_PRESET = {"method": "ada-lista"}
"""The paper's prior is not smooth, and the score model samples only smooth densities."""


def build(settings: Settings) -> Problem:
    cloud = settings.cloud
    invert = partial(estimate_density, cloud, settings.convex_weight)
    return Problem(
        description=_build_description(settings),
        prior=partial(draw_params, settings),
        forward=partial(simulate_pair, cloud),
        inversions={"convex": SpectralInversion(invert, cloud.frequencies)},
        predict=partial(predict_measurement, cloud),
    )


def _build_description(settings: Settings) -> Description:
    cloud = settings.cloud
    return Description(
        name="bubbles",
        x=cloud.x,
        y=cloud.y,
        noise=RelativeNoise(settings.noise_level),
        settings=asdict(settings),
        presets={"default": PAPER_PRIOR_PRESET if settings.prior == "paper" else DEFAULT_PRESET},
        cloud=cloud,
        missing=1.0,
    )
