"""Convert parameters to a number density over the bubble radii.

The parameter names of the shape functions are the keys of a component, and are stored.
"""

import inspect
import math
import reprlib
from collections.abc import Callable

import numpy as np

from insonify_sims.problem import Array, BubbleCloud, InputError, Params, require

type Component = dict[str, str | float]
"""`shape`, `void_fraction` and the parameters of that shape's function."""

MAX_COMPONENTS = 1000


def evaluate_gaussian(radii: Array, mean: float, deviation: float) -> Array:
    return np.exp(-(((radii - mean) / deviation) ** 2) / 2)


def evaluate_lognormal(radii: Array, median: float, spread: float) -> Array:
    return np.exp(-((np.log(radii / median) / spread) ** 2) / 2) / radii


def evaluate_power_law(
    radii: Array, exponent: float, knee: float = 1.0, steepening: float = 0.0
) -> Array:
    """Return radius^-exponent, with the exponent increased by `steepening` above `knee`."""
    return radii**-exponent * (1 + (radii / knee) ** 4) ** (-steepening / 4)


def evaluate_rough(radii: Array, start: float, end: float, seed: float) -> Array:
    """Return independent uniform values for radii in [start, end], and 0 elsewhere."""
    return np.random.default_rng(int(seed)).random(len(radii)) * (radii >= start) * (radii <= end)


SHAPE_FUNCTIONS: dict[str, Callable[..., Array]] = {
    "gaussian": evaluate_gaussian,
    "lognormal": evaluate_lognormal,
    "power-law": evaluate_power_law,
    "rough": evaluate_rough,
}


def compute_density(params: Params, cloud: BubbleCloud) -> Array:
    """Validate `params`, and return the number density [radius] that they define."""
    require(
        set(params) in ({"density"}, {"components"}),
        f'The parameters are {{"density": [{cloud.radius_count} values]}} or '
        f'{{"components": [...]}}; got the keys {list(params)}.',
    )
    if "density" in params:
        return _parse_density(params["density"], cloud)
    components = params["components"]
    if not (isinstance(components, list) and 1 <= len(components) <= MAX_COMPONENTS):
        raise InputError(
            f"components must be a list of 1 to {MAX_COMPONENTS} objects, "
            f"got {reprlib.repr(components)}."
        )
    return np.sum([_evaluate_component(component, cloud) for component in components], axis=0)


def _parse_density(values: object, cloud: BubbleCloud) -> Array:
    requirement = f"density must be {cloud.radius_count} numbers, none of them negative"
    try:
        density = np.array(values, float)
    except (TypeError, ValueError) as error:
        raise InputError(f"{requirement}; got {reprlib.repr(values)}.") from error
    require(density.shape == cloud.x.shape, f"{requirement}; its shape is {density.shape}.")
    require((density >= 0).all(), f"{requirement}; its minimum is {density.min():g}.")
    return density


def _evaluate_component(component: object, cloud: BubbleCloud) -> Array:
    """Return the component's density, scaled to its void fraction."""
    if not (isinstance(component, dict) and str(component.get("shape")) in SHAPE_FUNCTIONS):
        raise InputError(
            f"Each component needs a shape: {', '.join(SHAPE_FUNCTIONS)}; "
            f"got {reprlib.repr(component)}."
        )
    values = dict(component)
    shape = values.pop("shape")
    shape_function = SHAPE_FUNCTIONS[shape]
    try:
        void_fraction = float(values.pop("void_fraction"))
        arguments = {name: float(value) for name, value in values.items()}
        with np.errstate(all="ignore"):
            density = shape_function(cloud.radii, **arguments)
    except (KeyError, TypeError, ValueError) as error:
        names = ", ".join(list(inspect.signature(shape_function).parameters)[1:])
        raise InputError(
            f"A {shape} component takes these numbers: void_fraction, {names}; got {component}."
        ) from error
    gas_volume = density @ cloud.volumes
    require(0 < void_fraction < 1, f"void_fraction must be in (0, 1), got {void_fraction:g}.")
    min_radius, max_radius = cloud.radius_range
    require(
        0 < gas_volume < math.inf,
        f"A {shape} component has no bubbles with radii from {min_radius:g} to {max_radius:g} um: "
        "give its sizes in um.",
    )
    return density / gas_volume * void_fraction
