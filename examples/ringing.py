"""Three numbers of a struck resonator, with an external program as the solver."""

import numpy as np

from insonify import Description, Problem, Quantity, Scratch


def prior(random):
    return {
        "frequency": random.uniform(3, 5),
        "damping": random.uniform(0.02, 0.2),
        "speed": random.uniform(10, 30),
    }


def forward(params):
    with Scratch("ringing.awk") as scratch:
        (scratch / "in.txt").write_text("{frequency} {damping} {speed}\n".format(**params))
        scratch.run("awk", "-f", "ringing.awk", "in.txt", seconds=10)
        return np.loadtxt(scratch / "out.txt")


def noise(y, random):
    return y + 0.05 * random.standard_t(5, y.shape)


x = Quantity.scalars(frequency="Hz", damping="", speed="mm/s")
y = Quantity("displacement", "mm", (75,), extent=(0, 1), length_unit="s")
problem = Problem(Description("ringing", x, y), prior, forward, noise=noise, files=["ringing.awk"])
