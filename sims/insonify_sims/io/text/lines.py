"""Decode a text file, and find the separator of its cells."""

import csv
import re
from itertools import compress
from typing import BinaryIO, NamedTuple

import numpy as np

from insonify_sims.io.errors import SUPPORTED_FORMATS
from insonify_sims.io.text.numbers import is_named_value, is_numeric
from insonify_sims.problem import Array, InputError, require

MAX_TEXT_BYTES = 2**27
ENCODINGS = ["utf_8", "utf_16", "cp1252", "latin_1"]
"""In order of preference. Latin-1 accepts the bytes that Windows-1252 leaves undefined."""
ASCII_REPLACEMENTS = {
    **dict(zip("\u2212\u2013\xa0\u202f\uff08\uff09\uff3b\uff3d", "--  ()[]", strict=True)),
    "\ufeff": "",
}
COMMENT = re.compile(r"\s*(%|#(?!N/A|[A-Z/0]+[!?]))")
"""A spreadsheet's error value, such as #DIV/0!, is no comment."""
MAX_SAMPLED_CHARACTERS = 4096


class Lines(NamedTuple):
    """The lines that are neither empty nor comments."""

    texts: list[str]
    numbers: Array
    """In the file, from 1."""
    separator: str

    def get_cells(self, index: int) -> list[str]:
        return split_cells(self.texts[index], self.separator)


def read_lines(file: BinaryIO, file_name: str) -> Lines:
    texts = _decode_text(file, file_name).splitlines()
    is_filled = [bool(text.strip(" \x1a")) for text in texts]
    is_kept = [
        filled and not (("#" in text or "%" in text) and COMMENT.match(text))
        for text, filled in zip(texts, is_filled, strict=True)
    ]
    separator = _detect_separator(list(compress(texts, is_kept)), file_name)
    first_index = is_kept.index(True)
    comment_indices = (index for index in reversed(range(first_index)) if is_filled[index])
    comment_index = next(comment_indices, None)
    if comment_index is not None and is_numeric(split_cells(texts[first_index], separator)):
        # NumPy writes its header as a comment.
        texts[comment_index] = texts[comment_index].lstrip(" \t#%")
        is_kept[comment_index] = bool(texts[comment_index]) and not is_numeric(
            split_cells(texts[comment_index], separator)
        )
    return Lines(list(compress(texts, is_kept)), np.flatnonzero(is_kept) + 1, separator)


def _decode_text(file: BinaryIO, file_name: str) -> str:
    from charset_normalizer import from_bytes

    file.seek(0)
    data = file.read(MAX_TEXT_BYTES + 1)
    require(
        len(data) <= MAX_TEXT_BYTES,
        f"{file_name} is over {MAX_TEXT_BYTES:,} bytes: save it as npy or HDF5.",
    )
    # The default threshold rejects a short table of symbols, such as `µm;°C`, as noise.
    matches = from_bytes(data, cp_isolation=ENCODINGS, threshold=np.inf)
    # Its own ranking can prefer Windows-1252 for a short header that is valid UTF-8.
    match = min(matches, key=lambda match: ENCODINGS.index(match.encoding), default=None)
    if match is None or "\0" in (text := str(match)):
        raise InputError(
            f"{file_name} is not a file of a kind that is read: save it as {SUPPORTED_FORMATS}."
        )
    for character, replacement in ASCII_REPLACEMENTS.items():
        text = text.replace(character, replacement)
    return text


def _detect_separator(texts: list[str], file_name: str) -> str:
    """Return the one that gives the most numbers; a comma only if no other does as well."""
    sample = texts[len(texts) // 2 :: 1 + len(texts) // 40] + texts[-3:]
    sample = [text[:MAX_SAMPLED_CHARACTERS] for text in sample]

    def compute_score(separator: str) -> tuple[int, bool]:
        rows = (split_cells(text, separator) for text in sample)
        numeric_rows = [
            row
            for row in rows
            if (is_numeric(row) and any(row)) or (separator != " " and is_named_value(row))
        ]
        return len(numeric_rows), any(len(row) > 1 for row in numeric_rows)

    # The first of equal scores wins: "1,5 2,5" is two numbers, and "1, 5, 2" is three.
    has_spaced_commas = any(re.search(r",\s|\s,|,$", text) for text in sample)
    separators = "\t;|" + (", " if has_spaced_commas else " ,")
    scores = {separator: compute_score(separator) for separator in separators}
    require(any(count for count, _ in scores.values()), f"{file_name} holds no table of numbers.")
    return max(scores, key=scores.__getitem__)


def split_cells(text: str, separator: str) -> list[str]:
    return list(map(str.strip, split_rows([text], separator)[0]))


def split_rows(texts: list[str], separator: str) -> list[list[str]]:
    """Split many lines quickly. The cells keep any surrounding whitespace."""
    delimiter = None if separator == " " else separator
    return [
        _split_quoted(text, separator) if '"' in text else text.split(delimiter) for text in texts
    ]


def _split_quoted(text: str, separator: str) -> list[str]:
    if separator == " ":
        text = " ".join(text.split())
    # One reader for each line, so that an unclosed quote does not consume the next lines.
    return next(csv.reader([text], delimiter=separator, skipinitialspace=True))
