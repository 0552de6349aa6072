"""The parameters of `inclusion`: the position of the disc's center."""

import numpy as np

from insonify_sims.problem import Array, Params, require
from insonify_sims.problems.inclusion.settings import Settings


def draw_params(settings: Settings, rng: np.random.Generator) -> Params:
    center = rng.uniform(settings.margin, settings.size - settings.margin, size=2)
    return {"centre": center.tolist()}


def parse_center(params: Params, settings: Settings) -> Array:
    """Validate `params`, and return the disc's center [x, y] in cm."""
    coordinates = params.get("centre")
    require(
        set(params) == {"centre"} and _is_number_pair(coordinates),
        f'The parameters must have the form {{"centre": [x, y]}}; got {params}.',
    )
    center = np.array(coordinates, dtype=float)
    low, high = settings.center_bounds
    require(
        np.all((center >= low) & (center <= high)),
        f"centre must be in [{low:g}, {high:g}] cm on both axes to keep the disc clear of the "
        f"edges, got {center.tolist()}.",
    )
    return center


def _is_number_pair(values: object) -> bool:
    if not isinstance(values, list | tuple | np.ndarray) or len(values) != 2:
        return False
    return all(np.ndim(value) == 0 and np.asarray(value).dtype.kind in "fi" for value in values)
