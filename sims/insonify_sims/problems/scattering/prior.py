"""The parameters of `scattering`: a list of ellipses."""

import cmath
import itertools
import math
from collections.abc import Mapping

import numpy as np

from insonify_sims.problem import Array, InputError, Params, require
from insonify_sims.problems.scattering.ellipse import Ellipse
from insonify_sims.problems.scattering.settings import (
    MAX_ELLIPSES,
    MIN_ASPECT,
    MIN_GAP_FRACTION,
    MIN_MAJOR_FRACTION,
    Settings,
)

MAX_REJECTIONS = 10_000
PARAMS_EXAMPLE = '{"ellipses": [{"centre": [x, y], "major": 0.5, "aspect": 0.8, "angle": 0.3}]}'
VALUE_SHAPES = {"centre": (2,), "major": (), "aspect": (), "angle": ()}


def draw_params(settings: Settings, rng: np.random.Generator) -> Params:
    """Draw a number of ellipses, then sample by rejection until all pairs have the clearance."""
    weights = settings.ellipse_count_weights
    ellipse_count = 1 + rng.choice(len(weights), p=np.divide(weights, sum(weights)))
    for _ in range(MAX_REJECTIONS):
        entries = [_draw_entry(settings, rng) for _ in range(ellipse_count)]
        pairs = itertools.combinations(map(_build_ellipse, entries), 2)
        distances = (first.compute_signed_distance(second) for first, second in pairs)
        if all(abs(distance) >= settings.clearance for distance in distances):
            return {"ellipses": entries}
    raise InputError(
        f"None of {MAX_REJECTIONS:,} draws of {ellipse_count} ellipses satisfied "
        f"clearance={settings.clearance:g}: lower clearance, or raise reach."
    )


def parse_ellipses(params: Params, settings: Settings, sensors: Array) -> list[Ellipse]:
    """Validate `params`, and return ellipses that lie in the domain and can be meshed."""
    entries = params.get("ellipses")
    if set(params) != {"ellipses"} or not isinstance(entries, list | tuple):
        raise InputError(
            f"The parameters must have the form {PARAMS_EXAMPLE}; got {str(params)[:300]}."
        )
    require(
        1 <= len(entries) <= MAX_ELLIPSES,
        f"ellipses must have 1 to {MAX_ELLIPSES} entries, got {len(entries)}.",
    )
    ellipses = []
    for number, entry in enumerate(entries, 1):
        name = f"Ellipse {number}"
        _validate_entry_format(name, entry)
        _validate_entry_ranges(name, entry, settings)
        ellipse = _build_ellipse(entry)
        _validate_position(name, ellipse, settings, sensors)
        ellipses.append(ellipse)
    min_gap = MIN_GAP_FRACTION * settings.size
    for (i, first), (j, second) in itertools.combinations(enumerate(ellipses, 1), 2):
        gap = abs(first.compute_signed_distance(second))
        require(
            gap >= min_gap,
            f"Ellipses {i} and {j} only just touch: their gap or overlap must be at least "
            f"{min_gap:g} m, got {gap:.3g}.",
        )
    return ellipses


def _draw_entry(settings: Settings, rng: np.random.Generator) -> Params:
    return {
        "centre": rng.uniform(-settings.reach, settings.reach, 2).tolist(),
        "major": rng.uniform(*settings.major),
        "aspect": rng.uniform(*settings.aspect),
        "angle": rng.uniform(-math.pi / 2, math.pi / 2),
    }


def _build_ellipse(entry: Params) -> Ellipse:
    semi_major = entry["major"] / 2
    rotation = cmath.exp(1j * entry["angle"])
    return Ellipse(complex(*entry["centre"]), semi_major, semi_major * entry["aspect"], rotation)


def _validate_entry_format(name: str, entry: object) -> None:
    """Require a mapping with exactly the keys of `VALUE_SHAPES`, and finite numbers."""
    advice = f"The parameters must have the form {PARAMS_EXAMPLE}."
    if not isinstance(entry, Mapping):
        raise InputError(f"{name} is not an object. {advice}")
    for key in (*entry, *VALUE_SHAPES):
        require(key in VALUE_SHAPES, f"{name} has the unknown key {key!r}. {advice}")
        require(key in entry, f"{name} has no {key}. {advice}")
        values = np.array(entry[key], dtype=object)
        if values.shape != VALUE_SHAPES[key] or not all(map(_is_finite_number, values.flat)):
            raise InputError(f"{name} cannot have the {key} {repr(entry[key])[:100]}. {advice}")


def _is_finite_number(value: object) -> bool:
    array = np.asarray(value)
    return array.ndim == 0 and array.dtype.kind in "fi" and math.isfinite(array)


def _validate_entry_ranges(name: str, entry: Params, settings: Settings) -> None:
    min_major = MIN_MAJOR_FRACTION * settings.size
    require(
        entry["major"] >= min_major,
        f"{name}'s major must be at least {min_major:g} m, got {entry['major']:g}.",
    )
    require(
        MIN_ASPECT <= entry["aspect"] <= 1,
        f"{name}'s aspect (minor over major axis) must be in [{MIN_ASPECT}, 1], "
        f"got {entry['aspect']:g}.",
    )
    require(
        abs(entry["angle"]) <= math.tau + 1e-3,
        f"{name}'s angle is in radians and must be in [-2 pi, 2 pi], got {entry['angle']:g}.",
    )


def _validate_position(name: str, ellipse: Ellipse, settings: Settings, sensors: Array) -> None:
    half_size = settings.size / 2
    extent = ellipse.compute_support(1j ** np.arange(4)).max()
    require(
        extent <= half_size,
        f"{name} extends {extent:.6g} m from the origin along an axis, outside the domain, "
        f"which ends at {half_size:g} m.",
    )
    min_gap = MIN_GAP_FRACTION * settings.size
    padded = ellipse._replace(
        semi_major=ellipse.semi_major + min_gap, semi_minor=ellipse.semi_minor + min_gap
    )
    require(
        padded.compute_normalized_radius(sensors).min() >= 1,
        f"{name} covers a sensor, or is within {min_gap:g} m of one.",
    )
