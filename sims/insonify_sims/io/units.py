"""Find units in names and headings, and compute the factors between units with Pint."""

import math
import re
import unicodedata
from collections.abc import Iterator
from functools import cache, lru_cache
from typing import TYPE_CHECKING, NamedTuple

from insonify_sims.io.names import MAX_NAME_LENGTH

if TYPE_CHECKING:
    import pint

BRACKETED = re.compile(r"[(\[{]+((?:[^()\[\]{}]|\([^()]*\))*)[)\]}]")
UNIT_WORD = r"(?:kilo|mega|centi|milli|micro|nano)?(?:met(?:er|re)|second|volt|newton|pascal)"
COMMON_UNIT = (
    r"[GMkcmuμnp](?:m|s|V|A|N|W|g|rad|ohm|Ω)|[CMUN]M|[msV]|rad|deg|(?i:[gmk]?(?:hz|pa)"
    rf"|{UNIT_WORD}s|(?:kilo|mega)?hertz|inch(?:es)?|sec|degrees|radians|microns?)"
)
"""Outside brackets only these are units: to Pint, `in`, `rod` and `min` would be too. A singular
such as `micrometer` may name the instrument."""
BARE_UNIT = re.compile(
    rf"(?:(?<=[ _/,(\[<.-])|(?<=[a-z]{{2}})(?=[CMUN]m$))({COMMON_UNIT}|[CUN]m$)"
    r"((?:[/_.]|[ _]per[ _])s)?(?![^\W_])"
)
UNIT_CELL = re.compile(rf"[(\[<]?(?:{COMMON_UNIT}|(?i:{UNIT_WORD}))(?:/s)?[)\]>]?")
AFTER_NUMBER = re.compile(r"(?<![^\W_])\d+[ _-]$")
NUMERIC_FACTOR = re.compile(
    r"10 ?(\^|\*\*|[⁻²³])|(?<![\d-])10 ?[-\u2212] ?1?\d(?![\d-])|\de[-+]?\d"
    r"|(?<![a-z])[x*\u00d7] ?10",
    re.I,
)
UNIT_EXPRESSION = re.compile(r"(1 ?/)?([^\W\d_]|[°%‰ /*·()]|\^-?\d(?![\d^*]))+")
"""Pint evaluates what it is given, so numbers are limited to exponents of one digit."""


class BareUnits(NamedTuple):
    """The units outside brackets in a heading, the last first."""

    certain: list[str]
    doubtful: list[str]


def has_numeric_factor(text: str) -> bool:
    """Whether a unit includes a power of ten, as `10^-3 m` does."""
    return bool(NUMERIC_FACTOR.search(text))


def is_unit_cell(cell: str) -> bool:
    """Whether the cell is a common unit and nothing else."""
    return bool(UNIT_CELL.fullmatch(cell.replace("\xb5", "\u03bc")))


def find_units(text: str) -> list[str]:
    """Return what may be a unit in a heading or a title."""
    text = text[:MAX_NAME_LENGTH]
    return [*find_bracketed_units(text), *find_bare_units(text).certain]


def find_bracketed_units(heading: str) -> list[str]:
    """Return the texts in brackets, the last first. Numbers and dashes there are no units."""
    texts = [text.strip() for text in reversed(BRACKETED.findall(heading))]
    return [text for text in texts if text.strip("-0123456789 ")]


def find_bare_units(heading: str) -> BareUnits:
    bare_units = BareUnits(certain=[], doubtful=[])
    for match in BARE_UNIT.finditer(heading.replace("\xb5", "\u03bc")):
        unit = f"{match[1]}/s" if match[2] else match[1]
        prefix = heading[: match.start()]
        # `u_m` may mean measured, `gauge 2 cm` a position, and `dispMm` is no megameter.
        is_camel_case = prefix[-1].isalpha()
        is_doubtful = (len(unit) == 1 and prefix[-1] in "_.-") or AFTER_NUMBER.search(prefix)
        units = bare_units.doubtful if is_doubtful or is_camel_case else bare_units.certain
        units.insert(0, unit.lower() if is_camel_case else unit)
    return bare_units


@lru_cache(maxsize=256)
def compute_factor(unit: str, target_unit: str) -> float | None:
    """Return the factor to `target_unit`: NaN if there is none, None if either unit is unknown."""
    if unit in (target_unit, target_unit.upper()):
        return 1.0
    target = next(_parse_unit(target_unit), None)
    sources = list(_parse_unit(unit))
    if target is None or not sources:
        return None
    for source in sources:
        # Root units keep the radian, so that Hz and rad/s differ.
        if source.units == target.units and not math.isnan(source.magnitude / target.magnitude):
            return float(f"{source.magnitude / target.magnitude:.14g}")
    is_same_unit = next(_list_spellings(unit)).removeprefix("°") == target_unit.removeprefix("°")
    return 1.0 if is_same_unit else math.nan


def _list_spellings(unit: str) -> Iterator[str]:
    """Yield the unit in Pint's notation: as written, and then with its usual capitalization."""
    text = re.sub(r"⁻?[¹²³]", lambda match: f"^{match[0]}", unit.replace("**", "^"))
    text = unicodedata.normalize("NFKC", text).replace("\u2212", "-")
    # UDUNITS writes `m s-1` and `kg m3`.
    text = re.sub(r"(?<=[^\W\d_])(-?\d)\b", r"^\1", text)
    yield text
    if match := re.fullmatch(r"([kmg]?)(hz|pa|ohms?)", text.lower()):
        prefix = "k" if match[1] == "k" else match[1].upper()
        yield prefix + {"hz": "Hz", "pa": "Pa"}.get(match[2], "ohm")
    elif len(text) > 1:
        yield text.lower()


def _parse_unit(unit: str) -> Iterator[pint.Quantity]:
    """Yield one of the unit in root units, with magnitude NaN if it is not a plain multiple."""
    for spelling in _list_spellings(unit):
        if len(spelling) > 40 or not UNIT_EXPRESSION.fullmatch(spelling):
            continue
        registry = _load_registry()
        try:
            parsed = registry.parse_units(spelling)
            zero = registry.Quantity(0.0, parsed).to_root_units()
            quantity = registry.Quantity(1.0, parsed).to_root_units()
        except Exception:  # Pint's parser raises errors of many unrelated types.
            continue
        # A temperature in °C may be a difference, so its offset is not applied.
        yield quantity if zero.magnitude == 0 else quantity * math.nan


@cache
def _load_registry() -> pint.UnitRegistry:
    import pint

    return pint.UnitRegistry()
