"""The parameters of `spheroid`: an ellipse, circular nuclei, and their power diagram as cells."""

import math
from dataclasses import dataclass, fields
from typing import Self

import numpy as np
from scipy.special import ndtr, ndtri

from insonify_sims.problem import Array, InputError, Params, require
from insonify_sims.problems.spheroid.settings import MAX_NUCLEI, NormalRange, Settings

CANDIDATES_PER_RADIUS = 6
"""Resolution of the grid of candidate positions for a nucleus."""
MAX_CANDIDATES_PER_AXIS = 512
MAX_CONTRAST = 1000
PARAMS_EXAMPLE = (
    '{"centre": [x, y], "width": 100, "height": 90, "hydrogel": 7.5, "compression": 2.2, '
    '"cells": [[x, y, radius, nucleus modulus, cytoplasm modulus], ...]}'
)


@dataclass(frozen=True)
class Spheroid:
    """One specimen and its load. The field names are the keys of the stored parameters.

    Lengths are in um and moduli in kPa. The origin is the window's center, and y points up.
    """

    centre: Array
    width: float
    height: float
    hydrogel: float
    """Young's modulus of the hydrogel."""
    compression: float
    cells: Array
    """[cell, 5]: the x, y, radius and modulus of the nucleus, and the cytoplasm's modulus."""

    @classmethod
    def from_params(cls, params: Params, settings: Settings) -> Self:
        """Validate `params`, and convert them."""
        names = [field.name for field in fields(cls)]
        requirement = f"The parameters must have the form {PARAMS_EXAMPLE}"
        for key in params:
            require(key in names, f"{requirement}, with no {str(key)[:50]!r}.")
        for name in names:
            require(name in params, f"{requirement}; {name} is missing.")
        try:
            center, *scalars, cells = (np.array(params[name], float) for name in names)
        except (TypeError, ValueError) as error:
            raise InputError(f"{requirement}, with numbers only.") from error
        require(
            center.shape == (2,)
            and all(scalar.ndim == 0 for scalar in scalars)
            and cells.shape[1:] == (5,)
            and np.isfinite([*center, *scalars, *cells.flat]).all(),
            f"{requirement}, with finite numbers and at least one cell.",
        )
        width, height, hydrogel, compression = map(float, scalars)
        spheroid = cls(center, width, height, hydrogel, compression, cells)
        spheroid._validate_values(settings)
        return spheroid

    def to_params(self) -> Params:
        return {key: np.asarray(value).tolist() for key, value in vars(self).items()}

    def compute_log_modulus(self, x: Array, y: Array) -> Array:
        """Return log10(E / hydrogel) on the grid of the coordinates `x` and `y`, as [y, x]."""
        x_terms = np.square(2 * (x - self.centre[0]) / self.width)
        y_terms = np.square(2 * (y - self.centre[1]) / self.height)
        columns = np.flatnonzero(x_terms < 1)
        rows = np.flatnonzero(y_terms < 1)
        # A point belongs to the cell with the smallest power, which is negative in a nucleus.
        min_power = np.full((len(rows), len(columns)), np.inf, np.float32)
        cell_indices = np.zeros(min_power.shape, np.int16)
        for index, (nucleus_x, nucleus_y, radius) in enumerate(self.cells[:, :3]):
            row_power = (np.square(y[rows] - nucleus_y) - radius**2).astype(np.float32)
            column_power = np.square(x[columns] - nucleus_x).astype(np.float32)
            power = np.add.outer(row_power, column_power)
            np.putmask(cell_indices, power < min_power, index)
            np.minimum(min_power, power, out=min_power)
        log_moduli = np.log10(self.cells[:, 3:] / self.hydrogel).ravel()
        in_cytoplasm = min_power >= 0
        in_spheroid = y_terms[rows, None] + x_terms[columns] < 1
        image = np.zeros((len(y), len(x)))
        image[np.ix_(rows, columns)] = log_moduli[2 * cell_indices + in_cytoplasm] * in_spheroid
        return image

    def _validate_values(self, settings: Settings) -> None:
        require(
            len(self.cells) <= MAX_NUCLEI,
            f"cells may have at most {MAX_NUCLEI:,} rows, got {len(self.cells):,}.",
        )
        for name in ("width", "height", "hydrogel"):
            value = getattr(self, name)
            require(value > 0, f"{name} must be positive, got {value:g}.")
        min_value = self.cells[:, 2:].min()
        require(
            min_value > 0, f"The radii and moduli in cells must be positive, got {min_value:g}."
        )
        moduli = self.cells[:, 3:]
        require(
            np.abs(np.log(moduli / self.hydrogel)).max() <= math.log(MAX_CONTRAST),
            f"The moduli in cells must be within a factor of {MAX_CONTRAST} of "
            f"hydrogel={self.hydrogel:g}, got {moduli.min():g} to {moduli.max():g}.",
        )
        axes = self.width, self.height
        extent = (np.abs(self.centre) + np.divide(axes, 2)).max()
        require(
            extent <= settings.window / 2,
            f"The spheroid must lie in the window, within {settings.window / 2:g} um of [0, 0]; "
            f"it extends to {extent:g} um.",
        )
        is_inside = np.square(2 * (self.cells[:, :2] - self.centre) / axes).sum(axis=1) < 1
        require(
            is_inside.all(),
            f"Each nucleus must lie in the spheroid, and that of cell {is_inside.argmin() + 1} "
            "does not. Its x and y are relative to the centre of the window.",
        )


def draw_params(settings: Settings, rng: np.random.Generator) -> Params:
    return draw_spheroid(settings, rng).to_params()


def draw_spheroid(settings: Settings, rng: np.random.Generator) -> Spheroid:
    """Draw from the prior of the thesis's Table 4.6."""
    width = float(_draw_truncated_normal(settings.width, rng))
    aspect = float(_draw_truncated_normal(settings.aspect, rng))
    density = float(_draw_truncated_normal(settings.density, rng))
    hydrogel = float(_draw_truncated_normal(settings.hydrogel, rng))
    compression = float(_draw_truncated_normal(settings.compression, rng))
    center = _draw_truncated_normal(settings.position, rng, 2)
    height = aspect * width
    requested_count = max(1, round(density * 1e-6 * math.pi / 4 * width**2 * aspect))
    radii = _draw_truncated_normal(settings.radius, rng, min(requested_count, MAX_NUCLEI))
    offsets = _draw_nucleus_positions(width / 2, height / 2, radii, settings.spacing, rng)
    count = len(offsets)
    nucleus_moduli = _draw_truncated_normal(settings.nucleus, rng, count)
    cytoplasm_moduli = _draw_truncated_normal(settings.cytoplasm, rng, count)
    cells = np.column_stack([center + offsets, radii[:count], nucleus_moduli, cytoplasm_moduli])
    return Spheroid(center, width, height, hydrogel, compression, cells)


def _draw_truncated_normal(
    bounds: NormalRange, rng: np.random.Generator, size: int | None = None
) -> Array:
    low, high = bounds
    z = ndtri(rng.uniform(ndtr(-3), ndtr(3), size))
    return np.asarray((low + high) / 2 + (high - low) / 6 * z)


def _draw_nucleus_positions(
    a: float, b: float, radii: Array, spacing: float, rng: np.random.Generator
) -> Array:
    """Return centers [nucleus, 2] in the ellipse with semi-axes a and b.

    Random sequential addition: each center is uniform over the grid points at which its nucleus
    fits. It stops at the first nucleus that does not fit.
    """
    step = max(radii.min() / CANDIDATES_PER_RADIUS, 2 * a / MAX_CANDIDATES_PER_AXIS)
    x_grid = np.arange(step * rng.random() - a, a, step)
    y_grid = np.arange(step * rng.random() - b, b, step)
    x, y = np.meshgrid(x_grid, y_grid)
    is_inside = (x / a) ** 2 + (y / b) ** 2 < 1
    x, y = x[is_inside], y[is_inside]
    clearance = _compute_ellipse_distance(np.abs(x), np.abs(y), a, b)
    centers = []
    for radius in radii:
        is_usable = clearance >= radii.min() + spacing
        x, y, clearance = x[is_usable], y[is_usable], clearance[is_usable]
        candidates = np.flatnonzero(clearance >= radius + spacing)
        if not len(candidates):
            break
        index = rng.choice(candidates)
        centers.append((x[index], y[index]))
        distances = np.sqrt((x - x[index]) ** 2 + (y - y[index]) ** 2)
        clearance = np.minimum(clearance, distances - radius)
    return np.reshape(centers or [(0.0, 0.0)], (-1, 2))


def _compute_ellipse_distance(x: Array, y: Array, a: float, b: float) -> Array:
    """Return the distance from points in the first quadrant to the ellipse (a cos t, b sin t).

    The nearest point is a fixed point of tan t = (b y + (a^2 - b^2) sin t) / (a x).
    """
    sine = np.ones(x.shape)
    for _ in range(16):
        numerator = b * y + (a * a - b * b) * sine
        norm = np.sqrt(numerator**2 + (a * x) ** 2) + 1e-12
        sine = numerator / norm
    return np.sqrt((a * a * x / norm - x) ** 2 + (b * sine - y) ** 2)
