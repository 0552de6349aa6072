"""The result of a classical inversion."""

from typing import NamedTuple

from insonify_sims.problem.quantity import Array


class Estimate(NamedTuple):
    """A classical method's estimate of x.

    Args:
        mean: The point estimate, with the shape and units of x.
        std: Its standard deviation, with the same shape and units, if the method gives one.
    """

    mean: Array
    std: Array | None = None
