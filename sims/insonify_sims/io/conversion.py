"""Convert values from the unit that a file declares to the unit that the model takes."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from insonify_sims.io.array_spec import ArraySpec
from insonify_sims.io.names import MAX_NAME_LENGTH
from insonify_sims.io.units import (
    compute_factor,
    find_bare_units,
    find_bracketed_units,
    find_units,
    has_numeric_factor,
)
from insonify_sims.problem import Array, InputError, require

MAX_NOTES = 12
RATIO_UNITS = ("%", "percent", "‰", "ppm")


class Declaration(NamedTuple):
    """What a file says about the unit of a variable, a column or a row."""

    label: str
    target_unit: str
    heading: str = ""
    """Text that may hold the unit, such as `f1 (kHz)` or `uz_um`."""
    unit: str = ""
    """A unit from metadata, which takes precedence."""
    ambiguous_units: tuple[tuple[str, str], ...] = ()
    """The name and value of each string variable that may also declare the unit."""


class Conversion(NamedTuple):
    factor: float = 1.0
    note: str = ""
    error: str = ""


def convert_units(
    values: Array, declarations: Sequence[Declaration], axis: int, file_name: str, spec: ArraySpec
) -> tuple[Array, list[str]]:
    """Convert by one declaration, or by one for each index along `axis`. Return notes too."""
    conversions = [_resolve_conversion(declaration) for declaration in declarations]
    factors = np.array([conversion.factor for conversion in conversions])
    errors = [conversion.error for conversion in conversions if conversion.error]
    if spec.scale not in (None, -1) and (errors or (factors != 1).any()):
        scale = abs(spec.scale or 1)
        # A scale nearer to 1 than to the factor is a gain, and would leave the unit unconverted.
        require(
            errors
            or scale == 1
            or (np.ptp(factors) == 0 and abs(math.log(scale / factors[0])) < abs(math.log(scale))),
            f"{file_name} declares units that need the factors {np.unique(factors).tolist()}, and "
            f"scale={spec.scale:g} would replace that conversion: include it in scale, or omit "
            "scale.",
        )
        return values, [f"Applied scale={spec.scale:g} instead of converting the declared unit."]
    if errors and spec.scale is None:
        raise InputError(
            f"In {file_name}, {errors[0]}. Convert the values and correct the unit, or give the "
            "factor as scale: scale=1 takes the values as they are."
        )
    notes = list(dict.fromkeys(conversion.note for conversion in conversions if conversion.note))
    if errors:
        notes.append(f"Applied scale=-1 alone, though {errors[0]}.")
    if (factors != 1).any():
        shape = [1] * values.ndim
        if len(factors) > 1:
            shape[axis] = len(factors)
        values = values * factors.reshape(shape)
    return values, notes[:MAX_NOTES]


def _resolve_conversion(declaration: Declaration) -> Conversion:
    """Return an error if an ambiguous unit would give another factor than the declared one."""
    conversion = _find_conversion(declaration)
    if conversion.error or not declaration.target_unit:
        return conversion
    for variable_name, unit in declaration.ambiguous_units:
        factor = compute_factor(unit[:MAX_NAME_LENGTH], declaration.target_unit) if unit else None
        # A unit of another dimension cannot describe these values.
        if factor is not None and not math.isnan(factor) and factor != conversion.factor:
            return Conversion(
                error=f"the unit of {declaration.label} is ambiguous: the variable "
                f"{variable_name[:40]!r} declares {unit}, which may or may not apply to it"
            )
    return conversion


def _find_conversion(declaration: Declaration) -> Conversion:
    label = declaration.label
    target_unit = declaration.target_unit
    heading = declaration.heading[:MAX_NAME_LENGTH]
    declared_unit = declaration.unit[:MAX_NAME_LENGTH]
    explicit_units = [declared_unit] if declared_unit else find_bracketed_units(heading)
    if target_unit in explicit_units:
        return Conversion()
    if not target_unit:
        for unit in set(explicit_units) & set(RATIO_UNITS):
            return Conversion(error=f"{label} is in {unit}, but the model declares no unit for it")
        return Conversion()
    for unit in explicit_units:
        if has_numeric_factor(unit):
            return Conversion(error=f"the unit of {label}, {unit[:40]!r}, has a numeric factor")
    bare_units, doubtful_units = find_bare_units("" if declared_unit else heading)
    for unit in [*explicit_units, *bare_units]:
        factor = compute_factor(unit, target_unit)
        if factor == 1:
            return Conversion()
        if factor is not None and not math.isnan(factor):
            return Conversion(factor, f"Converted {label} from {unit} to {target_unit}.")
        if factor is not None and unit in explicit_units:
            return Conversion(
                error=f"{label} is in {unit}, which no factor converts to the model's {target_unit}"
            )
    if explicit_units:
        return Conversion(
            note=f"Read {label} as {target_unit}: {explicit_units[0][:40]!r} is no known unit."
        )
    return Conversion(
        note=_describe_doubtful_units(doubtful_units, f"the name {heading[:40]!r}", target_unit)
    )


def describe_unapplied_unit(text: str, target_unit: str) -> str:
    """Return a note if `text`, which may not describe the values, has a convertible unit."""
    return _describe_doubtful_units(find_units(text), repr(text[:40]), target_unit)


def _describe_doubtful_units(units: list[str], origin: str, target_unit: str) -> str:
    for unit in units:
        factor = compute_factor(unit, target_unit)
        if factor and factor != 1 and not math.isnan(factor):
            return (
                f"Did not convert to {target_unit}: if {unit} in {origin} is the values' unit, "
                f"give scale={factor:g}."
            )
    return ""
