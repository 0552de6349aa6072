"""What the name of a variable, column or row says about its content."""

import re
import string
import unicodedata
from collections.abc import Callable, Collection, Sequence

import numpy as np

from insonify_sims.problem import Array

MAX_NAME_LENGTH = 200
MAX_LISTED = 12
BRACKETS = re.compile(r"[(\[{].*")
UNIT_SUFFIX = r"( in)?( ([kmcuµμn]?(m|s|hz)|sec|min|px|pixels?|deg|rad))?"
AXIS = r"(axial|lateral|vertical|horizontal|radial|sensor|elapsed|[xyzr])"
INDEX = re.compile(
    r"(index|idx|id|no|nr|number|num|i|n|row|unnamed 0|(row|sample|point|sensor|frame|run) "
    r"(index|id|no|number))"
)
SERIES_SUFFIX = r"(grid|mesh|vec|vector|array|axis|values|points)"
TIME = re.compile(rf"((elapsed ?)?times?|timestamp|zeit|temps|t)( ?{SERIES_SUFFIX})?{UNIT_SUFFIX}")
POSITION = re.compile(
    rf"(({AXIS} ?)?(pos|positions?|coord|coords|coordinates?|location|depths?|distance|axis|times?"
    rf"|timestamp|freq|frequency|frequencies|tiefe|zeit|ort|profondeur|temps)( {AXIS})?"
    rf"|[xyzt]|xx|yy|zz|lat|lon|latitude|longitude)( ?{SERIES_SUFFIX})?{UNIT_SUFFIX}"
)
UNCERTAINTY_WORDS = r"std|stdev|stddev|sd|sem|err|errors?|uncertainty|uncertainties|variance|snr"
UNCERTAINTY = re.compile(
    rf"(^| )({UNCERTAINTY_WORDS}|standard deviation|weights?)( dev)?( of .*| [a-z])?{UNIT_SUFFIX}$"
)
MASK_WORDS = frozenset(["mask", "roi", "valid", "good", "bad", "flag", "flags", "quality"])
MIN_LETTERED_COLUMNS = 6
STATISTIC = re.compile(
    r"((column|col|row|grand) )?(means?|avg|averages?|sums?|totals?|median|min|max|minimum|maximum"
    r"|std|std ?dev|stdev|sd|sem|standard (deviation|error)|var|variance|rms|count|mittelwert"
    r"|mittel|summe|gesamt|moyenne|somme|media|promedio|suma)( (values?|[ps]))?"
)
UNIT_VARIABLE = re.compile(r"(?P<prefix>.*?)[_ ]?units?|units?_(?P<suffix>.+)", re.I)
PLACEHOLDER = re.compile(r"(v|x|var|col|column|field|ch|channel|unnamed) ?(\d+)")


def split_words(name: str) -> str:
    """Return the name's words, lowercase and separated by single spaces."""
    text = unicodedata.normalize("NFKC", name[:MAX_NAME_LENGTH])
    return " ".join(re.findall(r"[^\W_]+", text.casefold()))


def get_base_name(path: str) -> str:
    """Return the last component of `group/name` or `struct.field`."""
    return re.split(r"[./]", path)[-1]


def parse_unit_variable_name(path: str) -> str | None:
    """Return "y" for `y_unit`, `yUnits` or `unit_y`, "" for `unit`, and None for other names."""
    match = UNIT_VARIABLE.fullmatch(get_base_name(path)[:MAX_NAME_LENGTH])
    if not match:
        return None
    return match["prefix"] or match["suffix"] or ""


def strip_unit(name: str) -> str:
    return BRACKETS.sub("", name[:MAX_NAME_LENGTH]).strip()


def normalize_name(name: str) -> str:
    return split_words(strip_unit(name))


def is_index_name(name: str) -> bool:
    return bool(INDEX.fullmatch(normalize_name(name)))


def is_position_name(name: str) -> bool:
    """Whether it names positions, times or an index. `x displacement` and `x1` do not."""
    return is_index_name(name) or bool(POSITION.fullmatch(normalize_name(name)))


def is_time_name(name: str) -> bool:
    return bool(TIME.fullmatch(normalize_name(name)))


def find_surplus_positions(names: Sequence[str]) -> list[str]:
    """Return the position names besides a line's one axis, which is time or else the first."""
    positions = [name for name in names if is_position_name(name) and not is_index_name(name)]
    others = [name for name in positions if not is_time_name(name)]
    return others if len(others) < len(positions) else others[1:]


def are_consecutive_letters(names: Sequence[str]) -> bool:
    """Whether they are a sequence such as I, J, K, in which `I` is a label, not an index."""
    letters = [name.lower() for name in names[:MIN_LETTERED_COLUMNS]]
    return (
        len(letters) == MIN_LETTERED_COLUMNS
        and all(len(character) == 1 for character in letters)
        and "".join(letters) in string.ascii_lowercase
    )


def is_uncertainty_name(name: str) -> bool:
    return bool(UNCERTAINTY.search(normalize_name(name)))


def has_mask_word(name: str) -> bool:
    return not MASK_WORDS.isdisjoint(normalize_name(name).split())


def is_mask(name: str, load_values: Callable[[], Array]) -> bool:
    """A name with other words, such as `u_good`, is a mask's only if it holds two values."""
    return has_mask_word(name) and (
        MASK_WORDS.issuperset(normalize_name(name).split()) or len(np.unique(load_values())) <= 2
    )


def is_statistic_name(name: str) -> bool:
    return bool(STATISTIC.fullmatch(normalize_name(name)))


def are_placeholders(names: list[str]) -> bool:
    """Whether a program generated them, in ascending order, as R does with V1, V2, V3."""
    matches = [PLACEHOLDER.fullmatch(normalize_name(name)) for name in names]
    numbers = [int(match[2]) for match in matches if match]
    return len(numbers) == len(names) and numbers == sorted(set(numbers))


def format_names(names: Collection[str]) -> str:
    listed = [name[:80] for name in names if name]
    if len(listed) > MAX_LISTED:
        listed[MAX_LISTED:] = ["..."]
    return ", ".join(listed)
