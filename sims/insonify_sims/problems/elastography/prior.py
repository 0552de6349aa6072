"""The prior of `elastography`: inclusions on a smooth background, and a random load."""

from collections.abc import Callable

import numpy as np

from insonify_sims.problem import Array, Params, sample_log_uniform
from insonify_sims.problems.elastography.settings import Settings, get_bounds

MAX_BACKGROUND_ORDER = 4
GRADIENT_PROBABILITY = 0.5
BOUNDARY_HARMONICS = np.arange(3, 6)
"""Angular orders that perturb an inclusion's elliptical boundary."""


def draw_params(
    settings: Settings, draw_x: Callable[[np.random.Generator], Array], rng: np.random.Generator
) -> Params:
    """Draw x with `draw_x`, and then the loading."""
    return {
        "x": draw_x(rng),
        "compression": sample_log_uniform(rng, *get_bounds(settings.compression)),
        "offset": rng.uniform(*get_bounds(settings.offset)),
        "tilt": rng.uniform(-settings.tilt, settings.tilt),
        "top_slip": rng.uniform(*get_bounds(settings.slip)),
        "bottom_slip": rng.uniform(*get_bounds(settings.slip)),
    }


def draw_log_modulus(settings: Settings, rng: np.random.Generator) -> Array:
    """Draw log10 of the modulus [rows, columns], relative to the background's geometric mean."""
    pixel_x, pixel_y = settings.x_quantity.pixel_centres()
    pixel_positions = pixel_x + 1j * pixel_y
    background = _draw_background(settings, rng)
    if settings.gradient > 1 and rng.random() < GRADIENT_PROBABILITY:
        log_ratio = rng.uniform(-1, 1) * np.log10(settings.gradient)
        background += log_ratio * (pixel_y / settings.height - 0.5)
    log_modulus = background
    min_count, max_count = settings.inclusions
    for _ in range(rng.integers(min_count, max_count + 1)):
        mask = _draw_inclusion_mask(settings, pixel_positions, rng)
        contrast = sample_log_uniform(rng, *get_bounds(settings.contrast))
        log_modulus = log_modulus + mask * (background + np.log10(contrast) - log_modulus)
    return log_modulus


def _draw_inclusion_mask(
    settings: Settings, pixel_positions: Array, rng: np.random.Generator
) -> Array:
    """Draw a perturbed ellipse: 1 inside and 0 outside, with a linear ramp of 1 to 3 pixels."""
    radius = min(settings.width, settings.height) * rng.uniform(*get_bounds(settings.radius))
    center = rng.uniform(0.1, 0.9, 2) * (settings.width, settings.height)
    rotated = (pixel_positions - complex(*center)) * np.exp(-2j * np.pi * rng.random())
    stretch = np.sqrt(rng.uniform(1, 2))
    local = rotated.real / stretch + 1j * rotated.imag * stretch
    cosine_weights, sine_weights = (
        rng.uniform(0, 0.25) * rng.normal(size=(2, len(BOUNDARY_HARMONICS))) / BOUNDARY_HARMONICS
    )
    phases = np.angle(local)[..., None] * BOUNDARY_HARMONICS
    perturbation = np.cos(phases) @ cosine_weights + np.sin(phases) @ sine_weights
    boundary_radius = radius * np.exp(perturbation)
    pixel_size = np.sqrt(settings.width * settings.height / pixel_positions.size)
    ramp_width = pixel_size * rng.uniform(1, 3)
    return np.clip(0.5 + (boundary_radius - np.abs(local)) / ramp_width, 0, 1)


def _draw_background(settings: Settings, rng: np.random.Generator) -> Array:
    """Draw a zero-mean cosine series [rows, columns]."""
    orders = np.arange(MAX_BACKGROUND_ORDER + 1)
    row_basis, column_basis = (
        np.cos(np.pi * np.outer((np.arange(size) + 0.5) / size, orders))
        for size in (settings.rows, settings.columns)
    )
    damping = 1 + np.add.outer(orders**2, orders**2) / 4
    amplitudes = rng.normal(size=damping.shape) / damping
    amplitudes[0, 0] = 0
    field = row_basis @ amplitudes @ column_basis.T
    return field * rng.uniform(0, settings.variation) / field.std()
