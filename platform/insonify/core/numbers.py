"""Formatting of numbers with their uncertainty."""

import math
from typing import SupportsFloat


def format_to_resolution(value: SupportsFloat, std: SupportsFloat) -> str:
    """Format `value` with 4 significant digits, or as many as resolve a tenth of its `std`."""
    ratio = abs(float(value)) / float(std) if float(std) > 0 else 1
    digit_count = math.ceil(math.log10(ratio)) + 2 if 1 < ratio < math.inf else 0
    return f"{float(value):.{min(max(digit_count, 4), 16)}g}"
