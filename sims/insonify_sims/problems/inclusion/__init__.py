"""Quasi-static elastography: find a stiff disc in a soft, compressed square."""

from dataclasses import asdict, replace
from functools import partial

from insonify_sims.problem import Description, GaussianNoise, Mirror, Problem
from insonify_sims.problems.inclusion.baseline import compute_reference_posterior
from insonify_sims.problems.inclusion.forward import predict_measurement, simulate_pair
from insonify_sims.problems.inclusion.prior import draw_params
from insonify_sims.problems.inclusion.settings import MAX_REFINEMENT, Settings

__all__ = ["Settings", "build"]

THESIS_TABLE_4_1 = {"sigma_max": 20.0, "levels": 128, "ald_step_size": 0.057, "steps": 100_000}


def build(settings: Settings) -> Problem:
    pixel_centers = settings.x_quantity.pixel_centres()
    refined_settings = replace(settings, refinement=min(settings.refinement + 1, MAX_REFINEMENT))
    return Problem(
        description=_build_description(settings),
        prior=partial(draw_params, settings),
        forward=partial(simulate_pair, settings, pixel_centers),
        safer_forward=partial(simulate_pair, refined_settings, pixel_centers),
        inversions={"monte-carlo": partial(compute_reference_posterior, settings)},
        reference="monte-carlo",
        parallel=True,
        predict=partial(predict_measurement, settings, pixel_centers),
    )


def _build_description(settings: Settings) -> Description:
    x = settings.x_quantity
    return Description(
        name="inclusion",
        x=x,
        y=replace(x, name="vertical displacement", unit="cm", phases=None),
        noise=GaussianNoise(1.0, settings.compression, cut=3.0).with_level(settings.noise),
        symmetries=(Mirror(),),
        few_parameters=True,
        settings=asdict(settings),
        presets={"thesis": THESIS_TABLE_4_1},
    )
