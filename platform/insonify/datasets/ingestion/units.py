"""Check the units that imported files declare, as their values are stored unconverted."""

from pathlib import Path

from insonify.datasets.ingestion.readers import Column
from insonify_sims.io.conversion import compute_factor
from insonify_sims.problem import require


def require_consistent_units(
    columns_by_path: dict[Path, list[Column]], names: list[str], setting_units: list[str]
) -> None:
    """Raise if a file's unit for a variable differs from the setting's, or from another file's.

    Each list has an entry for each of `names`. A unit that is not declared is empty.
    """
    expected_units = list(setting_units)
    origins = ["the settings"] * len(names)
    for path, columns in columns_by_path.items():
        for index, column in enumerate(columns):
            if not expected_units[index]:
                expected_units[index] = column.unit
                origins[index] = str(path)
            require(
                not column.unit or compute_factor(column.unit, expected_units[index]) in (1, None),
                f"{names[index]} is in {column.unit} in {path}, but in {expected_units[index]} in "
                f"{origins[index]}. import converts no unit: make them agree.",
            )
