"""Inverse acoustic scattering: find rigid ellipses in water from the echoes of a plane wave."""

from dataclasses import asdict
from functools import partial

from insonify_sims.problem import Description, GaussianNoise, Problem, Quantity
from insonify_sims.problems.scattering.baseline import invert_by_backprojection
from insonify_sims.problems.scattering.forward import simulate_pair
from insonify_sims.problems.scattering.prior import draw_params
from insonify_sims.problems.scattering.sensor_layout import build_views, find_mirror_symmetries
from insonify_sims.problems.scattering.settings import Settings

__all__ = ["Settings", "build"]

THESIS_TABLE_4_1 = {"sigma_max": 30.0, "levels": 160, "ald_step_size": 0.057, "steps": 360_000}
SAFER_REFINEMENT_FACTOR = 1.6
MAX_MISSING_FRACTION = 0.5


def build(settings: Settings) -> Problem:
    description = _build_description(settings)
    pixel_x, pixel_y = description.x.pixel_centres()
    forward = partial(simulate_pair, settings, pixel_x + 1j * pixel_y)
    return Problem(
        description=description,
        prior=partial(draw_params, settings),
        forward=forward,
        safer_forward=partial(forward, refinement_factor=SAFER_REFINEMENT_FACTOR),
        inversions={"backprojection": partial(invert_by_backprojection, settings)},
    )


def _build_description(settings: Settings) -> Description:
    array = settings.sensor_array
    return Description(
        name="scattering",
        x=settings.x_quantity,
        y=Quantity("scattered pressure", "incident amplitudes", settings.y_shape, is_complex=True),
        noise=GaussianNoise(1.0, 1.0, cut=3.0).with_level(settings.noise),
        symmetries=find_mirror_symmetries(array, settings.size),
        settings=asdict(settings),
        presets={"thesis": THESIS_TABLE_4_1},
        array=array,
        views=build_views(array),
        missing=MAX_MISSING_FRACTION,
    )
