"""Reproducible model errors and noise for a single simulated measurement."""

import numpy as np

from insonify_sims.problem import Array, Description, Noise, Problem, Stream

MODEL_ERROR_KEY = 1
"""Separates the seed of the model errors from that of the noise."""


def simulate_instrument(
    problem: Problem | None,
    description: Description,
    y_clean: Array,
    noise: Noise | None,
    stream: Stream,
    seed: int,
    index: int,
) -> Array:
    """Apply the description's model errors and the noise, in the order that training does."""
    key = stream, seed, index
    if noise:
        return add_measurement_noise(
            None, add_model_errors(description, y_clean, *key), noise, *key
        )
    # A dataset stores y with any undeclared noise.
    return add_model_errors(description, add_measurement_noise(problem, y_clean, None, *key), *key)


def add_measurement_noise(
    problem: Problem | None,
    y_clean: Array,
    noise: Noise | None,
    stream: Stream,
    seed: int,
    index: int,
) -> Array:
    """Apply the declared `noise`, or the problem's noise function if `noise` is None.

    `stream`, `seed` and `index` determine the realization.
    """
    import torch

    from insonify_training.data.noise import add_noise
    from insonify_training.seeding import create_generator, derive_seed

    if problem and not noise:
        rng = np.random.default_rng(derive_seed(seed, stream, index, 0))
        with problem.preserve_random_state():
            return problem.apply_noise_function(y_clean, rng)
    generator = create_generator("cpu", seed, stream, index)
    batch = add_noise(torch.tensor(y_clean)[None], noise, generator)
    return batch[0].numpy()


def add_model_errors(
    description: Description, y_clean: Array, stream: Stream, seed: int, index: int
) -> Array:
    """Apply the description's model errors, as `stream`, `seed` and `index` determine them."""
    if not description.model_errors:
        return y_clean
    import torch

    from insonify_training.data.model_errors import apply_model_errors
    from insonify_training.seeding import create_generator

    generator = create_generator("cpu", seed, stream, index, MODEL_ERROR_KEY)
    return apply_model_errors(
        torch.tensor(y_clean)[None], description, generator, is_physical=True
    )[0].numpy()
