"""The option `repeats`: the leading axis holds repeated measurements of one specimen."""

from numbers import Integral

import numpy as np

from insonify.modalities.option_values import format_value, parse_number
from insonify_sims.problem import Array, Description, InputError, require
from insonify_training.settings import REPEATS_REQUIREMENT, supports_repeats


def parse_repeats(value: object) -> bool | int:
    """Return whether the measurement is a stack of repeats, or else their expected number."""
    if isinstance(value, bool | np.bool_ | str) and str(value).lower() in ("true", "false"):
        return str(value).lower() == "true"
    if isinstance(value, Integral) or (isinstance(value, str) and value.isdecimal()):
        return int(parse_number("repeats", value))
    raise InputError(f"repeats must be true, false or their number; got {format_value(value)}.")


def stack_repeats(values: Array, expected: bool | int, description: Description) -> Array:
    """Validate repeats that a model is to combine, and return them as [repeat, *y.shape]."""
    stack, _ = description.to_batch(values)
    count = len(stack)
    require(
        expected is True or expected == count,
        f"repeats is {expected}, but the measurement holds {count}: stack all of them along a "
        "leading axis.",
    )
    require_repeats_within_limit(count, description)
    return stack


def require_repeats_within_limit(count: int, description: Description) -> None:
    max_repeats = description.covariates.max_repeats
    advice = f"train one with --set max_repeats={count}"
    if not supports_repeats(description):
        advice = f"combining them needs {REPEATS_REQUIREMENT}"
    training = f"at most {max_repeats}" if max_repeats > 1 else "single measurements"
    require(
        count <= max_repeats,
        f"The measurement has {count} repeats, but this model was trained for {training}: "
        f"{advice}.",
    )
