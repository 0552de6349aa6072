"""Match a table's headings to a quantity's channels or named scalars."""

import re
import unicodedata
from collections.abc import Sequence

from insonify_sims.io.conversion import Declaration
from insonify_sims.io.names import (
    are_placeholders,
    format_names,
    is_uncertainty_name,
    normalize_name,
    split_words,
    strip_unit,
)
from insonify_sims.problem import Quantity, require

MAX_MATCHED_NAMES = 10_000


def match_channels(names: Sequence[str], channels: Sequence[str], file_name: str) -> list[int]:
    """Return each channel's index in `names`, or nothing if none of them names a channel."""
    names = names[: max(MAX_MATCHED_NAMES, 2 * len(channels))]
    labels = [unicodedata.normalize("NFC", strip_unit(name)) for name in names]
    words = list(map(normalize_name, names))
    all_words = list(map(split_words, names))

    def find_indices(channel: str) -> list[int]:
        key = split_words(channel)
        # From the strictest rule to the loosest, so that `f1` is not confused with `f1 std`.
        return (
            [index for index, label in enumerate(labels) if label == channel]
            or [index for index, text in enumerate(all_words) if text == key]
            or [index for index, text in enumerate(words) if text == key]
            or [
                index
                for index, text in enumerate(all_words)
                if f" {key} " in f" {text} " and not is_uncertainty_name(names[index])
            ]
        )

    matches = [find_indices(channel) for channel in channels]
    if not any(matches):
        return []
    order = [indices[0] for indices in matches if len(indices) == 1]
    require(len(set(order)) == len(channels), _describe_mismatch(names, channels, file_name))
    return order


def require_unnamed(names: Sequence[str], channels: Sequence[str], file_name: str) -> None:
    """The file's order is used for the channels only if the file has no other names."""
    require(
        len(channels) == 1 or not any(names) or are_placeholders(list(names)),
        _describe_mismatch(names, channels, file_name),
    )


def _describe_mismatch(names: Sequence[str], channels: Sequence[str], file_name: str) -> str:
    return (
        f"{file_name} must name each of {', '.join(channels)} once; it has {format_names(names)}. "
        "Rename them, or list them in that order, as in FILE:NAME,NAME or FILE:1,2."
    )


def declare_channels(names: Sequence[str], quantity: Quantity) -> list[Declaration]:
    """The channel's name is removed from each heading, as it may look like a unit."""
    return [
        Declaration(channel, unit, re.sub(re.escape(channel), "_", name, count=1, flags=re.I))
        for name, channel, unit in zip(names, quantity.channels, quantity.units, strict=True)
    ]
