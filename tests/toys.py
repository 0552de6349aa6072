"""Small NumPy problems whose posteriors are known exactly, and other shared test helpers."""

from dataclasses import replace

import numpy as np

from insonify_sims.problem import (
    Description,
    GaussianNoise,
    Mirror,
    Problem,
    Quantity,
    SensorArray,
    Stream,
    View,
)

SHAPE = (6, 10)
ROWS, COLUMNS = np.indices(SHAPE)
SMALL_CLOUD = {
    "radii": (1000, 4000),
    "radius_count": 200,
    "band": (800, 5000),
    "frequency_count": 120,
}


class Squares:
    """A 3 x 3 square at one of 32 positions, measured with noise. The posterior is discrete."""

    noise_std = 1.0
    fields = np.array(
        [
            2.0 + 3.0 * ((abs(ROWS - row) <= 1) & (abs(COLUMNS - column) <= 1))
            for row in range(1, 5)
            for column in range(1, 9)
        ]
    )

    @classmethod
    def create_problem(cls):
        description = Description(
            "squares",
            Quantity("modulus", "kPa", SHAPE, phases=(2.0, 5.0)),
            Quantity("echo", "V", SHAPE),
            GaussianNoise((0.1, 0.1), scale=10 * cls.noise_std),
            symmetries=(Mirror(),),
            few_parameters=True,
        )
        return Problem(
            description,
            prior=lambda rng: {"index": int(rng.integers(len(cls.fields)))},
            forward=lambda params: (cls.fields[params["index"]], cls.fields[params["index"]] / 3),
        )

    @classmethod
    def compute_posterior(cls, y):
        return compute_discrete_posterior(cls.fields, cls.fields / 3, y, cls.noise_std)


class Echoes:
    """The same squares as weak scatterers before a line of sensors, in the Born approximation."""

    noise_std = 4.0
    fields = Squares.fields
    array = SensorArray((0.4, 0.6, 0.8), tuple((14.0, y) for y in range(-4, 11, 2)), (-1.0, 0.0))
    pixel_positions = COLUMNS + 0.5 + 1j * (5.5 - ROWS)
    distances = abs((np.array(array.positions) @ [1, 1j])[:, None, None] - pixel_positions)
    phases = np.multiply.outer(array.wavenumbers, distances - pixel_positions.real)
    born_operator = np.exp(1j * phases) / distances**0.5
    echoes = np.tensordot(fields - 2, born_operator, ((1, 2), (2, 3)))

    @classmethod
    def create_problem(cls):
        problem = Squares.create_problem()
        description = replace(
            problem.description,
            y=Quantity("echo", "Pa", (3, 8), is_complex=True),
            noise=GaussianNoise((1.0, 1.0), scale=cls.noise_std),
            symmetries=(Mirror(0, tuple(range(7, -1, -1))),),
            array=cls.array,
            views={"top": View((2,), (0, 1, 6, 7), (4,))},
        )
        return replace(
            problem,
            description=description,
            forward=lambda params: (cls.fields[params["index"]], cls.echoes[params["index"]]),
        )

    @classmethod
    def compute_posterior(cls, y):
        return compute_discrete_posterior(cls.fields, cls.echoes, y, cls.noise_std)


class Waves:
    """A Gaussian field of four modes, measured with noise. The posterior is Gaussian."""

    noise_std = 3.0
    modes = np.array(
        [np.ones(SHAPE), np.cos(ROWS * 0.6), np.cos(COLUMNS * 0.35), np.sin(COLUMNS * 0.7)]
    )

    @classmethod
    def create_problem(cls):
        def forward(params):
            field = np.tensordot(params["amplitudes"], cls.modes, 1)
            return 10 + field, field

        description = Description(
            "waves",
            Quantity("speed", "m/s", SHAPE),
            Quantity("delay", "s", SHAPE),
            GaussianNoise((1.0, 1.0), scale=cls.noise_std),
        )
        return Problem(
            description, lambda rng: {"amplitudes": rng.normal(size=4).tolist()}, forward
        )

    @classmethod
    def compute_posterior(cls, y):
        modes = cls.modes.reshape(4, -1)
        covariance = np.linalg.inv(np.eye(4) + modes @ modes.T / cls.noise_std**2)
        mean = 10 + modes.T @ covariance @ modes @ y.ravel() / cls.noise_std**2
        std = np.sqrt(np.diag(modes.T @ covariance @ modes))
        return mean.reshape(SHAPE), std.reshape(SHAPE)


def compute_discrete_posterior(fields, y_clean, y, noise_std):
    """Return the posterior mean and standard deviation for a uniform prior over `fields`."""
    misfits = np.nansum(abs(y - y_clean) ** 2, axis=(1, 2)) / (2 * noise_std**2)
    weights = np.exp(misfits.min() - misfits)
    weights /= weights.sum()
    mean = np.tensordot(weights, fields, 1)
    return mean, np.sqrt(np.tensordot(weights, (fields - mean) ** 2, 1))


def simulate_rows(problem, count):
    """Return x and the noise-free y of the first `count` rows of a dataset with seed 0."""
    params = (problem.prior(Stream.DATASET.create_rng(0, index)) for index in range(count))
    x, y_clean = zip(*map(problem.solve, params), strict=True)
    return np.stack(x), np.stack(y_clean)


def simulate_measurements(toy, count):
    """Return `count` noisy measurements of a toy problem."""
    problem = toy.create_problem()
    rng = np.random.default_rng(5)
    y_clean = np.stack([problem.solve(problem.prior(rng)).y_clean for _ in range(count)])
    noise = rng.normal(size=y_clean.view(np.float32).shape).astype(np.float32)
    return y_clean + toy.noise_std * noise.view(y_clean.dtype)


def write_waves_shard(dataset, span):
    """Simulate the rows `span` of `Waves`, and write them to `dataset` as one shard."""
    problem = Waves.create_problem()
    params = [problem.prior(Stream.DATASET.create_rng(0, index)) for index in span]
    x, y_clean = zip(*map(problem.solve, params), strict=True)
    dataset.get_shard_file(span).write(dataset.encode_shard(span, params, x, y_clean))


def compute_rms(values, axis=None):
    return np.sqrt(np.mean(np.square(np.asarray(values)), axis), dtype=float)


def save_matlab_73(path, **arrays):
    """Write MATLAB's 7.3 format: a header, then HDF5 with reversed axes and complex pairs."""
    import h5py

    complex_dtype = [("real", float), ("imag", float)]
    with h5py.File(path, "w", userblock_size=512) as file:
        for name, array in arrays.items():
            values = np.ascontiguousarray(np.atleast_2d(array).T)
            file[name] = values.view(complex_dtype) if np.iscomplexobj(values) else values
            file[name].attrs["MATLAB_class"] = np.bytes_("double")
    with path.open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\2IM")
