"""Parse the units of frequency, loss and path length in a spectrum's headings and options.

Pint, which `io.units` uses, does not convert dB per length or find a unit within free text.
"""

import math
import re
from typing import NamedTuple

from insonify_sims.io.names import MAX_NAME_LENGTH
from insonify_sims.io.units import has_numeric_factor
from insonify_sims.problem import require

HERTZ_PER_UNIT = {"hz": 1.0, "khz": 1e3, "mhz": 1e6, "rad/s": 1 / math.tau}
METERS_PER_UNIT = {
    "mm": 1e-3,
    "cm": 1e-2,
    "dm": 0.1,
    "m": 1.0,
    "km": 1e3,
    "ft": 0.3048,
    "yd": 0.9144,
}
DECIBELS_PER_UNIT = {"db": 1.0, "np": 20 / math.log(10)}
ABBREVIATIONS = {
    r"kilo-?hertz": "khz",
    r"mega-?hertz": "mhz",
    r"hertz": "hz",
    r"decibels?": "db",
    r"nepers?": "np",
    r"centimet(er|re)s?": "cm",
    r"millimet(er|re)s?": "mm",
    r"kilomet(er|re)s?": "km",
    r"met(er|re)s?": "m",
    r"foot|feet": "ft",
    r"(?<![a-z])per(?![a-z])|(?<=db)p(er)?(?=[ck]?m\b)": "/",
    r"(?<=[a-z])\^?\{?(-1|⁻¹)\}?": "^",
}
LENGTH = rf"(?P<count>\d+(?:[.,]\d+)?)? ?(?P<unit>{'|'.join(METERS_PER_UNIT)})(?![a-z\d])"
UNSUPPORTED_FREQUENCY_UNIT = re.compile(
    r"(?<![A-Za-z])(mHz|(?i:[gtuµμn]hz|(giga|milli)-?hertz))(?![A-Za-z])"
)
SOUND_LEVEL = re.compile(r"(?<![a-z])(spl|level)(?![a-z])", re.I)


class LossUnit(NamedTuple):
    decibels: float
    """The size of the unit's numerator in dB."""
    meters: float | None
    """The length in its denominator; None for a loss over the whole path."""


def parse_frequency_unit(text: str) -> float | None:
    """Return the factor to Hz, or None if `text` has no unit of frequency."""
    is_supported = not has_numeric_factor(text) and not UNSUPPORTED_FREQUENCY_UNIT.search(text)
    _require_supported_unit(text, is_supported)
    match = re.search(r"(?<![a-z])([km]?hz|rad/s)(?![a-z])", _normalize_text(text))
    return HERTZ_PER_UNIT[match[1]] if match else None


def parse_loss_unit(text: str) -> LossUnit | None:
    """Parse a unit such as dB, dB/cm, Np m^-1, dB per 10 m or dB_m. Return None if it has none."""
    match = re.search(r"(?<![a-z])(db|np)(?![a-z])(.*)", _normalize_text(text))
    if not match:
        return None
    numerator, suffix = match.groups()
    meters = None
    if denominator := re.match(rf"[\])]? ?(?P<operator>[/.*·]?) ?[(\[]?{LENGTH}\^?", suffix):
        suffix = suffix[denominator.end() :]
        # "dB 2 m" may give a path length or a depth, but "dB m" can only mean per meter.
        if not denominator["count"] or denominator["operator"] == "/":
            meters = _convert_length(denominator)
    has_other_terms = re.search(r"^[\])]? ?/|hz|λ|\bre\b", suffix) or SOUND_LEVEL.search(text)
    _require_supported_unit(text, not has_other_terms and not has_numeric_factor(text))
    return LossUnit(DECIBELS_PER_UNIT[numerator], meters)


def parse_length(text: str) -> float | None:
    """Return in meters a length such as "50 cm", or the unit in a heading such as "path (cm)"."""
    match = re.search(rf"(?<![a-z\d.,]){LENGTH}", _normalize_text(text))
    return _convert_length(match) if match else None


def parse_path_length(heading: str) -> float | None:
    """Return in meters the path length in a heading such as "loss over 50 cm"."""
    pattern = r"(?:over|across|through|path(?: length)?) ?[=:]? ?(\d.*)"
    match = re.search(pattern, _normalize_text(heading))
    return parse_length(match[1]) if match else None


def has_unit(heading: str) -> bool:
    """Whether a loss's heading has any unit, supported or not."""
    return bool(re.search(r"[(\[/%]|db|(?<![a-z])np(?![a-z])", heading.lower()))


def is_insertion_loss(heading: str) -> bool:
    return bool(re.search(r"insertion|transmission.?loss|^\W*[it]l(?![a-z])", heading.lower()))


def _require_supported_unit(text: str, is_supported: bool) -> None:
    require(
        is_supported,
        f"The unit in {text[:40]!r} is not one that is read: give frequencies in Hz, kHz or MHz, "
        f"and a loss in dB or Np, per {', '.join(METERS_PER_UNIT)} or whole path, with no other "
        "factor.",
    )


def _convert_length(match: re.Match[str]) -> float:
    """Return the meters in a match of `LENGTH`."""
    count = float((match["count"] or "1").replace(",", "."))
    return count * METERS_PER_UNIT[match["unit"]]


def _normalize_text(text: str) -> str:
    """Return lowercase words, with units abbreviated."""
    # Split camel case, as in freqKHz and lossDb.
    word_boundary = r"(?<=[a-z]{2})(?=[kKM]?Hz|[dD][bB]|Np)(?<![a-z][kd])"
    text = re.sub(word_boundary, " ", text[:MAX_NAME_LENGTH])
    text = re.sub(r"[_\s]+", " ", text.lower())
    for pattern, abbreviation in ABBREVIATIONS.items():
        text = re.sub(pattern, abbreviation, text)
    return text
