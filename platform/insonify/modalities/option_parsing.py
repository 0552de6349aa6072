"""Validating the options of a measurement against a model's description."""

from collections.abc import Collection, Mapping
from typing import Any

from insonify.core.config import require_known
from insonify.modalities.conditions import parse_condition
from insonify.modalities.option_values import (
    parse_factor,
    parse_number,
    parse_reference,
    split_numbers,
)
from insonify.modalities.options import COVARIATE_OPTIONS, OPTION_NAMES, PreprocessingOptions
from insonify.modalities.registry import get_handler
from insonify.modalities.repeats import parse_repeats
from insonify_sims.problem import Description, Quantity, require

MAX_NAME_LENGTH = 100


def require_known_options(names: Collection[str], other_names: Collection[str] = ()) -> None:
    """Reject unknown `names`. The suggestion may also be one of the caller's `other_names`."""
    for name in names:
        require_known(name[:MAX_NAME_LENGTH], [*OPTION_NAMES, *other_names], "option")


def parse_options(values: Mapping[str, Any], description: Description) -> PreprocessingOptions:
    """Parse options from Python values or text. A value of None selects the default."""
    require_known_options(values)
    options = {name: value for name, value in values.items() if value is not None}
    handler = get_handler(description)
    handler.validate_option_names([name for name in options if name not in COVARIATE_OPTIONS])
    require("pixel" not in options or "extent" not in options, "Give pixel or extent, not both.")
    for name in options.keys() & {"scale", "path_length"}:
        options[name] = parse_factor(name, options[name], signed=name == "scale")
    if "reference" in options:
        options["reference"] = parse_reference(options["reference"])
        # Raises unless x is the logarithm of a ratio.
        description.x.to_absolute(options["reference"])
    if "pixel" in options:
        sizes = split_numbers("pixel", options["pixel"], (1, len(description.y.grid)))
        options["pixel"] = tuple(parse_factor("pixel", size) for size in sizes)
    if "extent" in options:
        options["extent"] = _parse_extent(options["extent"], description.y)
    parsed_options = PreprocessingOptions(**options | parse_covariate_options(options, description))
    handler.validate_option_values(parsed_options)
    return parsed_options


def parse_covariate_options(values: Mapping[str, Any], description: Description) -> dict[str, Any]:
    """Parse those of `values` that are in `COVARIATE_OPTIONS`, which no handler needs to know."""
    options: dict[str, Any] = {}
    if (condition := values.get("condition")) is not None:
        options["condition"] = parse_condition(condition, description) or None
    if (repeats := values.get("repeats")) is not None:
        options["repeats"] = parse_repeats(repeats)
    return options


def _parse_extent(value: object, y: Quantity) -> tuple[float, ...]:
    items = split_numbers("extent", value, (2 * len(y.grid),))
    edges = tuple(parse_number("extent", item) for item in items)
    # A Quantity validates the order of the edges.
    return Quantity("the scan", "", y.grid, extent=edges).extent or ()
