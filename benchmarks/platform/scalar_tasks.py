"""Five problems of a few named scalars, with exact posterior samples for three observations each.

`two_moons`, `gaussian_mixture` and `slcp` are from Lueckmann et al., "Benchmarking
Simulation-Based Inference" (2021). Their observations and reference samples are read from a
directory that holds TASK/1 to TASK/3. Those of `source_location` and `layer_transmission` are
computed here, by rejection sampling.

Every problem has a noise function, so that a dataset stores one noisy y for each simulation.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from insonify import Description, Problem, Quantity
from insonify_sims.problem import Stream

SIMULATION_COUNT = 10_000
SAMPLE_COUNT = 10_000
OBSERVATION_NUMBERS = (1, 2, 3)
DATASET_SEED = 0
OBSERVATION_SEED = 2027
PROPOSAL_BATCH_SIZE = 2**14


class UniformPrior:
    """Independent uniform scalars. Each keyword is a scalar's name, with (low, high, unit)."""

    def __init__(self, **scalars):
        low, high, units = zip(*scalars.values(), strict=True)
        self.low, self.high = np.array(low, float), np.array(high, float)
        self.quantity = Quantity.scalars(**dict(zip(scalars, units, strict=True)))

    def __call__(self, rng):
        return rng.uniform(self.low, self.high)


def create_symmetric_prior(dimension, limit):
    return UniformPrior(**{f"x{index + 1}": (-limit, limit, "") for index in range(dimension)})


def compute_moon_center(x):
    return np.array([0.25 - abs(x[0] + x[1]) / math.sqrt(2), (x[1] - x[0]) / math.sqrt(2)])


def add_moon_noise(center, rng):
    angle = rng.uniform(-math.pi / 2, math.pi / 2)
    return center + rng.normal(0.1, 0.01) * np.array([math.cos(angle), math.sin(angle)])


TWO_MOONS_PRIOR = create_symmetric_prior(2, 1)
two_moons = Problem(
    Description("two_moons", x=TWO_MOONS_PRIOR.quantity, y=Quantity("y", "", (2,))),
    TWO_MOONS_PRIOR,
    compute_moon_center,
    noise=add_moon_noise,
)


def add_mixture_noise(y_clean, rng):
    return rng.normal(y_clean, rng.choice([1.0, 0.1]))


MIXTURE_PRIOR = create_symmetric_prior(2, 10)
gaussian_mixture = Problem(
    Description("gaussian_mixture", x=MIXTURE_PRIOR.quantity, y=Quantity("y", "", (2,))),
    MIXTURE_PRIOR,
    np.copy,
    noise=add_mixture_noise,
)

SLCP_PRIOR = create_symmetric_prior(5, 3)


def draw_slcp_parameters(rng):
    """Draw x, and the standard normal variates of y as nuisance parameters."""
    return {"x": SLCP_PRIOR(rng), "variates": rng.standard_normal((2, 4))}


def compute_slcp_points(draw):
    """Return four draws of a 2-D normal distribution, pair after pair."""
    x, (first, second) = draw["x"], draw["variates"]
    correlated = math.tanh(x[4]) * first + second / math.cosh(x[4])
    return (x[:2] + x[2:4] ** 2 * np.column_stack([first, correlated])).ravel()


slcp = Problem(
    Description("slcp", x=SLCP_PRIOR.quantity, y=Quantity("y", "", (8,))),
    draw_slcp_parameters,
    compute_slcp_points,
    noise=lambda y, rng: y,
)

# An acoustic emission in a plate. The sensors are nearly collinear, so the source's mirror image
# fits almost as well, and its distance trades off against the speed and the emission time.
SENSOR_POSITIONS_MM = [(-300, 4), (-180, -6), (-60, 2), (60, 7), (180, -3), (300, -5)]
PICK_SCALE_US = 2.0
PICK_DEGREES_OF_FREEDOM = 3
SOURCE_PRIOR = UniformPrior(
    along=(-400, 400, "mm"),
    across=(-300, 300, "mm"),
    speed=(4.5, 6.0, "km/s"),
    emission_time=(0, 20, "us"),
)


def compute_arrival_times(x):
    """Map x [4, ...] to the arrival times [sensor, ...]."""
    along, across, speed, emission_time = x
    distances = [np.sqrt((along - a) ** 2 + (across - b) ** 2) for a, b in SENSOR_POSITIONS_MM]
    return emission_time + np.array(distances) / speed


def add_pick_noise(times, rng):
    return times + PICK_SCALE_US * rng.standard_t(PICK_DEGREES_OF_FREEDOM, times.shape)


def compute_pick_log_density(residuals):
    """Return the log density of Student's t distribution, up to a constant."""
    degrees = PICK_DEGREES_OF_FREEDOM
    return -(degrees + 1) / 2 * np.log(1 + (residuals / PICK_SCALE_US) ** 2 / degrees)


source_location = Problem(
    Description("source_location", x=SOURCE_PRIOR.quantity, y=Quantity("arrival time", "us", (6,))),
    SOURCE_PRIOR,
    compute_arrival_times,
    noise=add_pick_noise,
)

# A polymer layer in water, at normal incidence. Its resonances fix thickness / speed far better
# than either of the two.
FREQUENCIES_MHZ = np.linspace(0.125, 2, 16, dtype=np.float32)
LAYER_DENSITY_G_CM3 = 1.2
WATER_IMPEDANCE_MRAYL = 1.48
TRANSMISSION_NOISE_STD = 0.02
LAYER_PRIOR = UniformPrior(
    thickness=(1, 3, "mm"), speed=(2, 3, "km/s"), attenuation=(0, 0.05, "Np/mm/MHz")
)


def compute_transmission(x):
    """Map x [3, ...] to the magnitudes [frequency, ...], for a real impedance of the layer."""
    thickness, speed, attenuation = x
    impedance = LAYER_DENSITY_G_CM3 * speed
    reflectance = ((impedance - WATER_IMPEDANCE_MRAYL) / (impedance + WATER_IMPEDANCE_MRAYL)) ** 2
    decay = np.exp(np.multiply.outer(FREQUENCIES_MHZ, -attenuation * thickness))
    round_trip_phase = np.multiply.outer(FREQUENCIES_MHZ, 2 * math.tau * thickness / speed)
    round_trip_gain = reflectance * decay**2
    resonance = 1 + round_trip_gain * (round_trip_gain - 2 * np.cos(round_trip_phase))
    return (1 - reflectance) * decay / np.sqrt(resonance)


def add_transmission_noise(magnitudes, rng):
    return rng.normal(magnitudes, TRANSMISSION_NOISE_STD)


def compute_transmission_log_density(residuals):
    return -0.5 * (residuals / TRANSMISSION_NOISE_STD) ** 2


layer_transmission = Problem(
    Description("layer_transmission", x=LAYER_PRIOR.quantity, y=Quantity("magnitude", "", (16,))),
    LAYER_PRIOR,
    compute_transmission,
    noise=add_transmission_noise,
)


class Reference(NamedTuple):
    """An observation, and independent samples [SAMPLE_COUNT, scalar] of its exact posterior."""

    y: np.ndarray
    samples: np.ndarray


@dataclass(frozen=True, eq=False)
class Task:
    """A problem and the uniform prior of its x."""

    problem: Problem
    prior: UniformPrior
    noise_log_density: Callable | None = None
    """The elementwise log density of additive noise. If None, sbibm has the references."""

    @property
    def name(self):
        return self.problem.description.name

    def simulate_pair(self, seed, index):
        """Return x and the noisy y of row `index`, as `insonify.generate` stores them."""
        x, y_clean = self.problem.solve(self.problem.draw(Stream.DATASET.create_rng(seed, index)))
        return x, self.problem.apply_noise_function(y_clean, Stream.NOISE.create_rng(seed, index))

    def simulate_pairs(self):
        """Return the training set: x [SIMULATION_COUNT, scalar] and the noisy y, in float32."""
        pairs = [self.simulate_pair(DATASET_SEED, index) for index in range(SIMULATION_COUNT)]
        x, y = zip(*pairs, strict=True)
        return np.array(x), np.array(y)

    def load_references(self, sbibm_directory, cache_directory):
        """Return a `Reference` for each observation. Computed ones are cached."""
        if self.noise_log_density is None:
            task_directory = Path(sbibm_directory) / self.name
            return [read_reference(task_directory / str(number)) for number in OBSERVATION_NUMBERS]
        cache_file = Path(cache_directory) / f"{self.name}-references.npz"
        if not cache_file.exists():
            y, samples = zip(*map(self.compute_reference, OBSERVATION_NUMBERS), strict=True)
            cache_file.parent.mkdir(parents=True, exist_ok=True)
            np.savez(cache_file, y=y, samples=samples)
        with np.load(cache_file) as arrays:
            return list(map(Reference, arrays["y"], arrays["samples"], strict=True))

    def compute_reference(self, number):
        """Simulate observation `number`, and sample its posterior by rejection from the prior.

        A proposal is accepted if its key, log likelihood - log uniform, exceeds a bound on the log
        likelihood. The largest keys are kept until all exceed the largest log likelihood so far.
        """
        _, y = self.simulate_pair(OBSERVATION_SEED, number)
        rng = np.random.default_rng([OBSERVATION_SEED, number])
        low, high = np.float32([self.prior.low, self.prior.high])[..., None]
        samples = np.zeros((SAMPLE_COUNT, len(low)), np.float32)
        keys = np.full(SAMPLE_COUNT, -np.inf)
        max_log_likelihood = -np.inf
        while keys.min() <= max_log_likelihood:
            x = low + (high - low) * rng.random((len(low), PROPOSAL_BATCH_SIZE), np.float32)
            log_likelihoods = self.noise_log_density(y[:, None] - self.problem.forward(x)).sum(0)
            max_log_likelihood = max(max_log_likelihood, log_likelihoods.max())
            new_keys = log_likelihoods + rng.standard_exponential(PROPOSAL_BATCH_SIZE)
            is_candidate = new_keys > keys.min()
            keys = np.concatenate([keys, new_keys[is_candidate]])
            kept_indices = np.argpartition(keys, -SAMPLE_COUNT)[-SAMPLE_COUNT:]
            keys = keys[kept_indices]
            samples = np.concatenate([samples, x.T[is_candidate]])[kept_indices]
        return Reference(y, rng.permutation(samples))


def read_reference(directory):
    y, samples = (
        np.loadtxt(directory / name, np.float32, delimiter=",", skiprows=1)
        for name in ("observation.csv", "reference_posterior_samples.csv.bz2")
    )
    return Reference(y, samples)


TASKS = {
    task.name: task
    for task in [
        Task(two_moons, TWO_MOONS_PRIOR),
        Task(gaussian_mixture, MIXTURE_PRIOR),
        Task(slcp, SLCP_PRIOR),
        Task(source_location, SOURCE_PRIOR, compute_pick_log_density),
        Task(layer_transmission, LAYER_PRIOR, compute_transmission_log_density),
    ]
}
