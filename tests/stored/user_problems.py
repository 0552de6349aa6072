"""Users' problems behind the stored datasets. Their digests cover this code: do not edit it."""

import numpy as np

from insonify import Description, GaussianNoise, Mirror, Problem, Quantity, SensorArray

ROWS, COLUMNS = np.indices((6, 8))
IMAGE = Quantity("modulus", "kPa", (6, 8), extent=(0, 8, 0, 6), length_unit="mm")
COARSE = Quantity("displacement", "mm", (3, 4))


def draw_blob(rng):
    row, column = rng.uniform(1, 5), rng.uniform(1, 7)
    return np.exp(-((ROWS - row) ** 2 + (COLUMNS - column) ** 2) / 4)


def scalars(gain: float = 2.0):
    times = np.linspace(0, 1, 9)
    return Problem(
        Description(
            "scalars", Quantity.scalars(rate="1/s", size="mm"), Quantity("trace", "V", (9,))
        ),
        lambda rng: {"rate": 10 ** rng.uniform(-1, 1), "size": rng.uniform(1, 2)},
        lambda draw: gain * draw["size"] * np.exp(-draw["rate"] * times),
        noise=lambda y, rng: y + 0.05 * rng.normal(size=9),
    )


line = Problem(
    Description(
        "line",
        Quantity("speed", "m/s", (7,)),
        Quantity("delay", "s", (4,)),
        GaussianNoise.from_covariance(0.01 * (np.eye(4) + 0.5)),
    ),
    lambda rng: rng.normal(size=7),
    lambda x: x.cumsum()[::2],
)

channels = Problem(
    Description(
        "channels",
        Quantity("pair", "", (2, 6, 8), channels=("a", "b"), channel_units=("um", "GPa")),
        Quantity("wave", "Pa", (2, 3, 4), is_complex=True, channels=("left", "right")),
        GaussianNoise((0.01, 0.02), cut=3.0, kernel=[0.8, 0.6], profiles=[(1, 2)], offset=0.5),
    ),
    lambda rng: np.stack([draw_blob(rng), 100 * draw_blob(rng)]),
    lambda x: x[:, ::2, ::2] + 1j * x[:, 1::2, 1::2],
)

two_valued = Problem(
    Description(
        "two_valued",
        Quantity("modulus", "kPa", (6, 8), phases=(2.0, 5.0)),
        Quantity("echo", "V", (6, 8)),
        GaussianNoise(0.5),
        symmetries=[Mirror()],
    ),
    lambda rng: 2.0 + 3.0 * (draw_blob(rng) > 0.5),
    lambda x: x / 3,
)

blob = Problem(
    Description("blob", IMAGE, COARSE, GaussianNoise(0.1), few_parameters=True),
    draw_blob,
    lambda x: x.cumsum(axis=0)[1::2, ::2],
)

spot = Problem(
    Description("spot", two_valued.description.x, COARSE, GaussianNoise(0.1), few_parameters=True),
    two_valued.prior,
    blob.forward,
)

ARRAY = SensorArray((0.4, 0.8), ((14.0, -2.0), (14.0, 2.0), (14.0, 6.0), (14.0, 10.0)), (-1.0, 0.0))
STEERING = np.stack([*ARRAY.steering(IMAGE.pixel_centres().reshape(2, -1))])

echo = Problem(
    Description(
        "echo",
        IMAGE,
        Quantity("echo", "Pa", (2, 4), is_complex=True),
        GaussianNoise(0.1),
        array=ARRAY,
    ),
    draw_blob,
    lambda x: STEERING.conj() @ x.ravel(),
)
