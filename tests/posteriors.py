"""Problems with exact posterior samplers, on which the evaluation itself is tested.

Each function takes a generator and the numbers of cases and samples, and returns `Draws`.
"""

from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import special

from insonify_sims.problem import Quantity
from insonify_training.metrics.calibration import MetricAccumulator
from toys import SHAPE, Squares, Waves


class Draws(NamedTuple):
    x: Quantity
    truths: np.ndarray
    measurements: np.ndarray
    samples: np.ndarray
    """[case, sample, *x.shape]"""

    def evaluate(self, prior_draws=None, seed=0):
        truths = self.truths.astype(np.float32)
        accumulator = MetricAccumulator(self.x, truths, seed, lambda: prior_draws)
        for index, samples in enumerate(self.samples.astype(np.float32)):
            y = self.measurements[index]
            accumulator.add(accumulator.evaluator.evaluate_case(samples, truths[index], index, y))
        return accumulator.compute_report()


def create_scalars(count):
    return Quantity.scalars(**{f"p{index}": "" for index in range(count)})


def draw_gaussian(rng, case_count=200, sample_count=100, size=3):
    """The prior is N(0, 1) and the noise N(0, 0.25), so that x | y is N(0.8 y, 0.2)."""
    truths = rng.normal(size=(case_count, size))
    y = truths + 0.5 * rng.normal(size=truths.shape)
    samples = 0.8 * y[:, None] + 0.2**0.5 * rng.normal(size=(case_count, sample_count, size))
    return Draws(create_scalars(size), truths, y, samples)


def draw_bounded(rng, case_count=200, sample_count=100, size=3):
    """The prior is U(0, 1) and the noise N(0, 0.01), so that x | y is a truncated normal."""
    truths = rng.random((case_count, size))
    y = truths + 0.1 * rng.normal(size=truths.shape)
    low, high = (special.ndtr((bound - y[:, None]) / 0.1) for bound in (0, 1))
    quantiles = rng.uniform(low, high, (case_count, sample_count, size))
    return Draws(create_scalars(size), truths, y, y[:, None] + 0.1 * special.ndtri(quantiles))


def draw_heavy_tailed(rng, case_count=200, sample_count=100):
    """x is y plus Student's t with two degrees of freedom."""
    y = 10 * rng.normal(size=(case_count, 2))
    candidates = y[:, None] + rng.standard_t(2, (case_count, sample_count + 1, 2))
    return Draws(create_scalars(2), candidates[:, 0], y, candidates[:, 1:])


def draw_moon_offsets(rng, shape):
    angles = rng.uniform(-np.pi / 2, np.pi / 2, shape)
    radii = rng.normal(0.1, 0.01, shape)
    return np.stack([radii * np.cos(angles) + 0.25, radii * np.sin(angles)], axis=-1)


def simulate_two_moons(x, rng):
    """The two moons task of Lueckmann et al. (2021), whose prior is U(-1, 1)^2."""
    center = np.stack([-np.abs(x[..., 0] + x[..., 1]), x[..., 1] - x[..., 0]], axis=-1) / 2**0.5
    return center + draw_moon_offsets(rng, x.shape[:-1])


def draw_two_moons(rng, case_count=200, sample_count=100):
    truths = rng.uniform(-1, 1, (case_count, 2))
    y = simulate_two_moons(truths, rng)
    samples = []
    for measurement in y:
        accepted = np.empty((0, 2))
        while len(accepted) < sample_count:
            along, across = (measurement - draw_moon_offsets(rng, 4 * sample_count)).T
            signed = along * rng.choice([-1, 1], len(along))
            x = np.stack([signed - across, signed + across], axis=1) / 2**0.5
            accepted = np.concatenate([accepted, x[(along <= 0) & (np.abs(x) <= 1).all(axis=1)]])
        samples.append(accepted[:sample_count])
    return Draws(create_scalars(2), truths, y, np.array(samples))


def draw_discrete(rng, states, x, noise_std, case_count, sample_count):
    """The prior is uniform on `states`, and y is x plus white noise."""
    values = states.reshape(len(states), -1)
    indices = rng.integers(len(states), size=case_count)
    y = values[indices] + noise_std * rng.normal(size=(case_count, values.shape[1]))
    misfits = np.square(y[:, None] - values).sum(axis=2) / (2 * noise_std**2)
    samples = [rng.choice(states, sample_count, p=special.softmax(-row)) for row in misfits]
    return Draws(x, states[indices], y, np.array(samples))


def draw_integers(rng, case_count=200, sample_count=100):
    states = np.indices((6, 6)).reshape(2, -1).T
    return draw_discrete(rng, states, create_scalars(2), 0.7, case_count, sample_count)


def draw_simplex(rng, case_count=200, sample_count=100):
    """The prior is a flat Dirichlet, and y counts 20 draws of a category."""
    truths = rng.dirichlet(np.ones(3), case_count)
    y = rng.multinomial(20, truths)
    samples = np.array([rng.dirichlet(1 + counts, sample_count) for counts in y])
    return Draws(create_scalars(3), truths, y, samples)


def draw_ordered(rng, case_count=200, sample_count=100):
    """The sorted scalars of `draw_gaussian`."""
    draws = draw_gaussian(rng, case_count, sample_count, size=2)
    return draws._replace(truths=np.sort(draws.truths), samples=np.sort(draws.samples))


def draw_squares(rng, case_count=200, sample_count=100):
    x = Squares.create_problem().description.x
    return draw_discrete(rng, Squares.fields, x, 3.0, case_count, sample_count)


def draw_waves(rng, case_count=200, sample_count=100):
    """A smooth image, whose four amplitudes are the scalars of `draw_gaussian`."""
    draws = draw_gaussian(rng, case_count, sample_count, size=4)
    truths, samples = (np.tensordot(x, Waves.modes, 1) for x in (draws.truths, draws.samples))
    return Draws(Quantity("x", "", SHAPE), truths, draws.measurements, samples)


def draw_unsigned_waves(rng, case_count=200, sample_count=100):
    """The measurement cannot tell x from -x, so the posterior has two modes."""
    draws = draw_waves(rng, case_count, sample_count)
    signs = rng.choice([-1, 1], (case_count, sample_count + 1, 1, 1))
    return draws._replace(
        truths=signs[:, 0] * (draws.truths + 4), samples=signs[:, 1:] * (draws.samples + 4)
    )


def draw_materials(rng, case_count=200, sample_count=100):
    """A line with a layer of one of two materials, whose labels are in no order."""
    positions = np.arange(24)
    layers = [np.abs(positions - center) <= 2 for center in range(2, 22)]
    states = np.array([np.where(layer, label, 1.0) for layer in layers for label in (0, 2)])
    x = Quantity("x", "", 24, phases=(1.0, 2.0, 0.0))
    return draw_discrete(rng, states, x, 0.7, case_count, sample_count)


EXACT_POSTERIORS = {
    "one scalar": partial(draw_gaussian, size=1),
    "64 scalars": partial(draw_gaussian, size=64),
    "bounded": draw_bounded,
    "heavy tails": draw_heavy_tailed,
    "two moons": draw_two_moons,
    "integers": draw_integers,
    "simplex": draw_simplex,
    "ordered": draw_ordered,
    "smooth image": draw_waves,
    "unsigned image": draw_unsigned_waves,
    "two phases": draw_squares,
    "three phases": draw_materials,
}
