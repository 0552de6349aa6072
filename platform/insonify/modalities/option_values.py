"""Parsing the numbers of options, which come as Python values or as text with decimal commas."""

import re
import reprlib
from collections.abc import Collection, Sequence
from typing import Any

from insonify_sims.problem import InputError, require

MAX_MAGNITUDE = 1e30
"""Beyond any conversion of units, and within the range of float32."""
MAX_REFERENCE = 1e15
"""So that the variance of the result is within the range of float32 too."""
MAX_TEXT_LENGTH = 200
THOUSANDS_OR_DECIMALS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")
SINGLE_DECIMAL_NUMBER = re.compile(r"(\+?0?,\d+|\d+,0\d*)(e[+-]?\d+)?", re.IGNORECASE)
"""Text that cannot be two sizes, since one would be zero or have a leading zero."""


def format_value(value: object) -> str:
    """Return a repr that fits one line of an error message."""
    if isinstance(value, int) and abs(value) > MAX_MAGNITUDE:
        return f"an integer of {value.bit_length():,} bits"
    return " ".join(reprlib.Repr(maxlevel=2, maxlist=5, maxtuple=5).repr(value).split())


def parse_number(name: str, value: object) -> float:
    """Parse a number of at most `MAX_MAGNITUDE`. Text may have a decimal comma or point."""
    number: Any = _replace_decimal_comma(name, value) if isinstance(value, str) else value
    if getattr(number, "shape", None) in ((), (1,), (1, 1)):
        number = number.item()
    try:
        number = float(number)
    except OverflowError:
        number = float("inf")
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be a number; got {format_value(value)}.") from error
    require(
        abs(number) <= MAX_MAGNITUDE,
        f"{name} must be finite and at most {MAX_MAGNITUDE:g} in magnitude; "
        f"got {format_value(value)}.",
    )
    return number


def parse_factor(name: str, value: object, *, signed: bool = False) -> float:
    """Parse a nonzero number whose reciprocal is bounded too. Unless `signed`, it is positive."""
    number = parse_number(name, value)
    magnitude = abs(number) if signed else number
    expected = "a number other than 0" if signed else "positive"
    require(magnitude > 0, f"{name} must be {expected}; got {format_value(value)}.")
    require(
        magnitude >= 1 / MAX_MAGNITUDE,
        f"{name} must be at least {1 / MAX_MAGNITUDE:g} in magnitude; got {format_value(value)}.",
    )
    return number


def parse_reference(value: object) -> float:
    reference = parse_factor("reference", value)
    require(
        1 / MAX_REFERENCE <= reference <= MAX_REFERENCE,
        f"reference must be from {1 / MAX_REFERENCE:g} to {MAX_REFERENCE:g}; got {reference:g}.",
    )
    return reference


def split_numbers(name: str, value: object, counts: Collection[int]) -> Sequence[object]:
    """Split a list into its unparsed items. Their number must be one of `counts`."""
    items: Sequence[object]
    if isinstance(value, str):
        items = _split_text(value, counts) if len(value) <= MAX_TEXT_LENGTH else []
    else:
        items = _flatten_rows(value, max(counts))
    if len(items) in counts:
        return items
    expected = " or ".join(map(str, sorted(set(counts))))
    noun = "numbers" if max(counts) > 1 else "number"
    message = f"{name} needs {expected} {noun}; got {format_value(value)}."
    if isinstance(value, str) and "," in value:
        message += " With decimal commas, separate the numbers by semicolons."
    raise InputError(message)


def _split_text(text: str, counts: Collection[int]) -> list[str]:
    """Split at commas, unless `text` has a semicolon or only decimal commas give a valid count."""
    items = text.replace(",", " ").split()
    is_single_number = 1 in counts and SINGLE_DECIMAL_NUMBER.fullmatch(text.strip()) is not None
    if ";" not in text and len(items) in counts and not is_single_number:
        return items
    decimal_items = re.sub(r",\s|;", " ", text).split()
    if ";" in text or all(item.count(",") < 2 for item in decimal_items):
        return decimal_items
    return items


def _flatten_rows(value: object, max_count: int) -> list[object]:
    """Return the items of a number, a sequence, or a sequence of pairs such as ((0, 4), (0, 2))."""
    items: list[Any] = [value]
    for _ in range(2):
        rows = [item.tolist() if hasattr(item, "tolist") else item for item in items]
        rows = [row if isinstance(row, list | tuple | range) else [row] for row in rows]
        items = [item for row in rows for item in row[: max_count + 1]]
    return items


def _replace_decimal_comma(name: str, text: str) -> str:
    text = text.strip().replace("\N{MINUS SIGN}", "-")
    if THOUSANDS_OR_DECIMALS.fullmatch(text):
        raise InputError(
            f"{name} {text!r} is ambiguous: write {text.replace(',', '')} or "
            f"{float(text.replace(',', '.')):g}."
        )
    require(
        "," not in text or text.count(",") + text.count(".") == 1,
        f"{name} must be one number with no thousands separator; got {format_value(text)}.",
    )
    return text.replace(",", ".")
