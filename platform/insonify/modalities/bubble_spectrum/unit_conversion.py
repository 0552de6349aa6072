"""Resolving the units of a spectrum's columns from their headings and the options."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from insonify.modalities.options import PreprocessingOptions
from insonify_sims.io.spectrum import units
from insonify_sims.io.spectrum.columns import LOSS_HEADING, SpectrumColumns
from insonify_sims.problem import Array, BubbleCloud, InputError, require

FREQUENCY_UNIT_NAMES = {1.0: "Hz", 1e3: "kHz", 1e6: "MHz"}
ANGULAR_FREQUENCY_WORDS = ("omega", "ω", "angular", "rad")
MAX_QUOTED_LENGTH = 40


class UnitConversion(NamedTuple):
    factor: Array | float
    """A number, or one per row."""
    unit: str
    """The source unit, as the result's note states it."""


def quote_heading(heading: str) -> str:
    return repr(heading[:MAX_QUOTED_LENGTH])


def resolve_frequency_unit(
    heading: str, frequencies: Array, cloud: BubbleCloud, options: PreprocessingOptions
) -> UnitConversion:
    """Return the conversion to Hz. An undeclared unit is inferred if only one fits the band."""
    if declared_factor := _parse_declared_unit(
        units.parse_frequency_unit, heading, options.frequency_unit
    ):
        return UnitConversion(declared_factor, FREQUENCY_UNIT_NAMES.get(declared_factor, "rad/s"))
    low = cloud.frequencies[0] / 2
    high = cloud.frequencies[-1] * 2
    factors = [
        factor
        for factor in FREQUENCY_UNIT_NAMES
        if np.mean((factor * frequencies >= low) & (factor * frequencies <= high)) > 0.5
    ]
    is_angular = any(word in heading.lower() for word in ANGULAR_FREQUENCY_WORDS)
    require(
        len(factors) == 1 and not is_angular,
        f"The frequencies, {frequencies.min():,g} to {frequencies.max():,g}, have no unit: put it "
        "in the header, as in 'frequency (kHz)', or give --frequency-unit.",
    )
    unit = FREQUENCY_UNIT_NAMES[factors[0]]
    return UnitConversion(factors[0], f"{unit}, as only that fits the band")


def resolve_loss_unit(
    columns: SpectrumColumns, rows: Array | slice, options: PreprocessingOptions
) -> UnitConversion:
    """Return the conversion to dB/m of the losses in `rows`."""
    loss_unit = _parse_declared_unit(
        units.parse_loss_unit, columns.loss.heading, options.attenuation_unit
    )
    if loss_unit is None:
        _require_implied_decibels(columns, options)
        loss_unit = units.LossUnit(1.0, None)
    name = "dB" if loss_unit.decibels == 1 else "Np"
    if loss_unit.meters:
        require(
            options.path_length is None,
            "The loss is per length already, so it takes no path length: remove --path-length.",
        )
        length = "m" if loss_unit.meters == 1 else f"{loss_unit.meters:g} m"
        return UnitConversion(loss_unit.decibels / loss_unit.meters, f"{name} per {length}")
    path_lengths = _resolve_path_lengths(columns, rows, options)
    if path_lengths is None:
        raise InputError(
            f"The loss is in {name} over a whole path: give the length of its bubbly part in "
            "metres, with --path-length."
        )
    unit = f"{name} over {np.max(path_lengths):g} m"
    if np.ptp(path_lengths):
        unit += " at most"
    return UnitConversion(loss_unit.decibels / path_lengths, unit)


def _require_implied_decibels(columns: SpectrumColumns, options: PreprocessingOptions) -> None:
    """A loss without a unit is in dB only if it is known to be over a whole path."""
    heading = columns.loss.heading
    is_unitless_loss = not heading or bool(
        LOSS_HEADING.search(heading) and not units.has_unit(heading)
    )
    is_over_path = bool(options.path_length or columns.path or units.is_insertion_loss(heading))
    subject = f"The loss in {quote_heading(heading)}" if heading else "The loss"
    require(
        is_unitless_loss and is_over_path,
        f"{subject} has no unit that is read: put one in the header, as in 'attenuation (dB/m)', "
        "or give --attenuation-unit. For dB over a path, give --path-length.",
    )


def _resolve_path_lengths(
    columns: SpectrumColumns, rows: Array | slice, options: PreprocessingOptions
) -> Array | float | None:
    """Return the lengths in m: from a column, else from the loss's heading, else the option."""
    lengths: Array | float | None
    if columns.path and (meters_per_unit := units.parse_length(columns.path.heading)):
        lengths = meters_per_unit * columns.path.values[rows]
    else:
        lengths = units.parse_path_length(columns.loss.heading)
    if lengths is None:
        return options.path_length
    require(np.all(np.greater(lengths, 0)), "Every row needs a path length above 0.")
    if options.path_length is not None:
        require(
            np.allclose(lengths, options.path_length),
            f"The table gives another path than --path-length {options.path_length:g}: change one "
            "of them.",
        )
    return lengths


def _parse_declared_unit[T](
    parse: Callable[[str], T | None], heading: str, option: str | None
) -> T | None:
    """Return the unit in `heading` or in `option`. If both have one, they must agree."""
    heading_unit = parse(heading)
    option_unit = parse(option or "")
    require(
        heading_unit is None or option_unit is None or heading_unit == option_unit,
        f"The header says {quote_heading(heading)}, and the option {option!r}: change one of them.",
    )
    return heading_unit or option_unit
