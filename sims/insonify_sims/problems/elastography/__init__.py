"""Quasi-static elastography for a laboratory: any modulus image, from its displacements."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from insonify_sims.problem import Array, Description, Examples, GaussianNoise, Mirror, Problem
from insonify_sims.problems.elastography import forward, prior, probe
from insonify_sims.problems.elastography.baseline import invert_algebraically
from insonify_sims.problems.elastography.settings import Settings

__all__ = ["Settings", "build"]

MAX_MISSING_FRACTION = 0.4
NOMINAL_STRAIN = 0.01


def build(settings: Settings) -> Problem:
    description = _build_description(settings)
    draw_x: Callable[[np.random.Generator], Array] = partial(prior.draw_log_modulus, settings)
    if settings.examples:
        from insonify_sims.problems.elastography.empirical_prior import read_examples

        images, digest = read_examples(settings)
        draw_x = Examples(images, mirror=[1])
        # Store an absolute path, so that `evaluate` finds the file from any working directory.
        examples_path = str(Path(settings.examples).expanduser().absolute())
        stored_settings = {**description.settings, "examples": examples_path}
        description = replace(description, digest=digest, settings=stored_settings)
    has_probe = settings.loading == "probe"
    forward_module = probe if has_probe else forward
    predict = partial(forward_module.predict_measurement, settings)
    return Problem(
        description=description,
        prior=partial(probe.draw_params if has_probe else prior.draw_params, settings, draw_x),
        forward=partial(forward_module.simulate_measurement, settings),
        inversions={"algebraic": partial(invert_algebraically, settings, predict)},
        predict=predict,
    )


def _build_description(settings: Settings) -> Description:
    x = settings.x_quantity
    has_lateral = settings.components == "both"
    y = replace(x, name="vertical displacement", unit="mm", log_of=None)
    if has_lateral:
        y = replace(y, name="displacement", shape=(2, *x.shape), channels=("rightward", "upward"))
    return Description(
        name="elastography",
        x=x,
        y=y,
        noise=_build_noise(settings),
        # Mirroring would reverse the sign of the lateral displacement.
        symmetries=() if has_lateral else (Mirror(),),
        settings=settings.to_record(),
        model_errors=settings.model_errors,
        missing=MAX_MISSING_FRACTION,
        relative=True,
    )


def _build_noise(settings: Settings) -> GaussianNoise:
    noise = GaussianNoise(1.0)
    if settings.noise_length:
        length_in_rows = settings.noise_length * (settings.rows / settings.height)
        length_in_columns = settings.noise_length * (settings.columns / settings.width)
        noise = GaussianNoise.correlated(1.0, length_in_rows, length_in_columns)
    return replace(noise, scale=NOMINAL_STRAIN * settings.height).with_level(settings.noise)
