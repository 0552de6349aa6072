"""The option `condition`: nuisance parameters whose values are known for a measurement."""

import math
from collections.abc import Mapping
from typing import Any, cast

from insonify.core.config import require_known
from insonify.io.option_records import ConditionRecord, OptionRecord
from insonify.modalities.option_values import MAX_TEXT_LENGTH, format_value, parse_number
from insonify_sims.problem import Description, InputError, Nuisance, Params, require

CHOICE_TOLERANCE = 1e-6


def parse_condition(value: object, description: Description) -> ConditionRecord:
    """Validate a mapping, or `NAME=VALUE` texts, against the nuisances that a model accepts."""
    condition: ConditionRecord = {}
    for name, values in _split_assignments(value).items():
        nuisance = get_nuisance(name, description)
        values = values.tolist() if hasattr(values, "tolist") else values
        if isinstance(values, str) and ";" in values and values not in nuisance.choices:
            values = values.split(";")
        if isinstance(values, list | tuple):
            condition[name] = [_parse_value(item, nuisance) for item in values]
        else:
            condition[name] = _parse_value(values, nuisance)
    return condition


def get_nuisance(name: str, description: Description) -> Nuisance:
    """Return the nuisance of this name, or raise `InputError` if the model accepts none."""
    nuisances = {nuisance.name: nuisance for nuisance in description.covariates.nuisances}
    require(
        description.x.grid or name not in description.x.channels,
        f"condition names {name}, which is a part of x and not a nuisance parameter.",
    )
    require(
        nuisances,
        f"condition names {format_value(name)}, but this model of {description.name} was "
        "trained with no nuisance parameter: train again, on a prior that draws it besides x. "
        "If that does not select it, name it in Description(nuisances=...).",
    )
    require_known(str(name)[:MAX_TEXT_LENGTH], nuisances, "nuisance parameter")
    return nuisances[name]


def expand_condition(options: OptionRecord, measurement_count: int) -> list[Params]:
    """Return the known values of each measurement, from the record of the parsed options."""
    rows: list[dict[str, Any]] = [{} for _ in range(measurement_count)]
    for name, value in cast("ConditionRecord", options.get("condition", {})).items():
        values = value if isinstance(value, list) else [value]
        require(
            len(values) in (1, measurement_count),
            f"condition {name} has {len(values)} values: give one, or one for each measurement of "
            f"the batch ({measurement_count}).",
        )
        for index, row in enumerate(rows):
            row[name] = values[index % len(values)]
    return list(rows)


def _split_assignments(value: object) -> Mapping[str, Any]:
    if isinstance(value, Mapping):
        return value
    assignments = {}
    for item in value if isinstance(value, list | tuple) else [value]:
        require(
            isinstance(item, str) and "=" in item,
            f"condition must be NAME=VALUE or a dictionary; got {format_value(item)}.",
        )
        name, _, text = (part.strip() for part in str(item).partition("="))
        require(name not in assignments, f"condition names {format_value(name)} twice.")
        assignments[name] = text
    return assignments


def _parse_value(value: object, nuisance: Nuisance) -> float | str:
    label = f"condition {nuisance.name}"
    if not nuisance.choices:
        number = parse_number(label, value)
        require(
            number.is_integer() or not nuisance.is_integer,
            f"{label} must be a whole number, as in the prior; got {number:g}.",
        )
        low, high = nuisance.bounds
        require(
            low <= number <= high,
            f"{label} must be within the prior's range, about {low:.4g} to {high:.4g}; got "
            f"{number:g}. Check its unit, or widen the prior and train again.",
        )
        return int(number) if nuisance.is_integer else number
    text = str(value).strip() if isinstance(value, str | int | float) else None
    for choice in nuisance.choices:
        if isinstance(choice, str):
            is_match = text == choice.strip()
        elif text and text.lower() in ("true", "false"):
            is_match = choice == (text.lower() == "true")
        else:
            is_match = math.isclose(parse_number(label, value), choice, rel_tol=CHOICE_TOLERANCE)
        if is_match:
            return choice
    raise InputError(
        f"{label} must be one of the prior's values ({', '.join(map(str, nuisance.choices))}); got "
        f"{format_value(value)}."
    )
