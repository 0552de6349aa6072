"""The options of a measurement. The CLI's flags and the HTTP schema are derived from them.

`--help` imports this module, so it must not import NumPy.
"""

from __future__ import annotations

from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING, TypedDict

if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence

    from numpy.typing import ArrayLike

    from insonify.io.measurement_sources import Measurement
    from insonify.io.option_records import ConditionRecord, OptionRecord

SPECTRUM_OPTIONS = ("frequency_unit", "attenuation_unit", "path_length", "loss_sign")
ARRAY_OPTIONS = ("mask", "before")
"""Each is a file or an array, which an HTTP request cannot name."""
COVARIATE_OPTIONS = ("condition", "repeats")
"""They go to the network along with the preprocessed measurement, so only `sample` has them."""


def _describe_option(metavar: str, help_text: str) -> dict[str, str]:
    return {"metavar": metavar, "help": help_text}


@dataclass(frozen=True, kw_only=True)
class PreprocessingOptions:
    """How a measurement differs from what a model takes. Create it with `parse_options`."""

    scale: float | None = field(
        default=None,
        metadata=_describe_option(
            "NUMBER", "Multiplies the measurement, to change its unit or sign."
        ),
    )
    pixel: tuple[float, ...] | None = field(
        default=None,
        metadata=_describe_option(
            "NUMBERS", "For a scan on another grid: its pixels' SIZE, or HEIGHT,WIDTH."
        ),
    )
    extent: tuple[float, ...] | None = field(
        default=None,
        metadata=_describe_option(
            "NUMBERS", "Or its edges in the model's coordinates: LEFT,RIGHT,BOTTOM,TOP."
        ),
    )
    mask: Measurement | None = field(
        default=None,
        metadata=_describe_option("FILE", "An array that is not zero where the scan is good."),
    )
    before: Measurement | None = field(
        default=None,
        metadata=_describe_option(
            "FILE", "For a phase: the complex B-scan before the one that is given."
        ),
    )
    reference: float | None = field(
        default=None,
        metadata=_describe_option(
            "NUMBER", "Where x is relative: the background's value, such as its modulus in kPa."
        ),
    )
    frequency_unit: str | None = field(
        default=None,
        metadata=_describe_option("TEXT", "For a spectrum whose header lacks it: Hz, kHz or MHz."),
    )
    attenuation_unit: str | None = field(
        default=None,
        metadata=_describe_option("TEXT", "The same for its loss, such as dB/m, Np/cm or dB."),
    )
    path_length: float | None = field(
        default=None,
        metadata=_describe_option("NUMBER", "In m, for a loss over a whole path."),
    )
    loss_sign: str | None = field(
        default=None,
        metadata=_describe_option(
            "TEXT", "Of a loss: positive or negative. Default: the one that prevails."
        ),
    )
    condition: ConditionRecord | None = field(
        default=None,
        metadata=_describe_option(
            "NAME=VALUE", "A nuisance parameter that is known; may be given several times."
        ),
    )
    repeats: bool | int = field(
        default=False,
        metadata=_describe_option(
            "", "The leading axis holds repeats of one specimen, which give one posterior."
        ),
    )

    @property
    def needs_regridding(self) -> bool:
        return self.pixel is not None or self.extent is not None

    def to_record(self) -> OptionRecord:
        """Return the options that differ from their defaults, as JSON values."""
        record: OptionRecord = {}
        for option in fields(self):
            value = getattr(self, option.name)
            if value is None:
                continue
            if option.name in ARRAY_OPTIONS:
                record[option.name] = str(value) if isinstance(value, str | Path) else "array"
            elif isinstance(value, tuple):
                record[option.name] = list(value) if len(value) > 1 else value[0]
            elif value != option.default:
                record[option.name] = value
        return record


OPTION_NAMES = tuple(option.name for option in fields(PreprocessingOptions))
OPTION_SCOPES = {
    "pixel": "a y with an extent",
    "extent": "a y with an extent",
    "before": "a wrapped phase",
    **dict.fromkeys(SPECTRUM_OPTIONS, "spectra of bubbles"),
}
"""What an option is for, as the error message for any other measurement states it."""


class OptionArguments(TypedDict, total=False):
    """The fields of `PreprocessingOptions` as keyword arguments. A number may be given as text."""

    scale: float | str | None
    """Multiplies the measurement, to change its unit or sign."""
    pixel: ArrayLike | None
    """The pixel size of a scan on another grid, or its (height, width), in y's length unit."""
    extent: ArrayLike | None
    """Instead of `pixel`: the scan's (left, right, bottom, top), or a line's (start, end)."""
    mask: Measurement | None
    """An array on the scan's grid that is nonzero where the scan is valid."""
    before: Measurement | None
    """For a wrapped phase: the complex B-scan that precedes the measurement."""
    reference: float | str | None
    """Where x is log10 of a ratio: the result is then `reference * 10 ** x`."""
    frequency_unit: str | None
    """For a spectrum whose header lacks it: Hz, kHz, MHz or rad/s."""
    attenuation_unit: str | None
    """For a spectrum whose header lacks it, such as dB/m, Np/cm or dB."""
    path_length: float | str | None
    """In m, for a spectrum of losses over a whole path."""
    loss_sign: str | None
    """For a spectrum: "positive" or "negative". By default, the sign that prevails."""
    condition: Mapping[str, ArrayLike] | Sequence[str] | None
    """For sampling: known nuisance parameters by name, each with one value or one for each
    measurement of a batch. The posterior averages over the others."""
    repeats: bool | int | None
    """For sampling: whether the leading axis holds repeats of one specimen, or their number."""
