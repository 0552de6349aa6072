"""Load and validate a TOML case file and the mesh that it names."""

from dataclasses import fields
from importlib.resources import files
from pathlib import Path
from typing import Any

from insonify.core.config import Settings, read_settings, require_known, validate_settings
from insonify.core.paths import PathLike
from insonify_sims.design.case import (
    METERS_PER_UNIT,
    Case,
    Fluid,
    Load,
    Objective,
    Solid,
    Support,
)
from insonify_sims.design.mesh_io import read_mesh
from insonify_sims.design.settings import MaterialSettings, ShapeSettings
from insonify_sims.design.study import Study
from insonify_sims.problem import InputError, require

BUILTIN_CASE_DIRECTORY = Path(str(files("insonify_sims.design") / "cases"))
SETTINGS_CLASSES: dict[str, type[MaterialSettings | ShapeSettings]] = {
    "material": MaterialSettings,
    "shape": ShapeSettings,
}
NAMED_TABLES = {"solids": Solid, "fluids": Fluid}
TABLE_ARRAYS = {"loads": Load, "supports": Support}
FREQUENCY_KEYS = ("frequency", "angular_frequency")


def load_study(kind: str, case: PathLike, settings: Settings, seed: int) -> tuple[Study, Path]:
    """Return the study and the path of its mesh.

    `settings` override the file's table for `kind`, and may replace its mesh and frequency.
    """
    require_known(kind, SETTINGS_CLASSES, "kind of design")
    case_path = _resolve_case_path(case)
    case_values = read_settings(case_path, None)
    overrides = dict(settings or {})
    _validate_keys(kind, case_values, overrides, case_path.name)

    settings_tables = {name: case_values.pop(name, {}) for name in SETTINGS_CLASSES}
    file_settings = settings_tables[kind]
    require(
        isinstance(file_settings, dict), f"In {case_path.name}, {kind} must be a table: [{kind}]."
    )
    frequency = {key: overrides.pop(key) for key in FREQUENCY_KEYS if key in overrides}
    if frequency:
        for key in FREQUENCY_KEYS:
            case_values.pop(key, None)
        case_values |= frequency
    if "mesh" in overrides:
        case_values["mesh"] = str(Path(str(overrides.pop("mesh"))).expanduser().absolute())

    _validate_tables(case_values, case_path.name)
    parsed_case = _parse_table(Case, case_values, case_path.name)
    parsed_settings = validate_settings(SETTINGS_CLASSES[kind], file_settings | overrides)
    mesh_path = case_path.parent / Path(parsed_case.mesh).expanduser()
    require(mesh_path.is_file(), f"The mesh {mesh_path} does not exist.")
    mesh = read_mesh(mesh_path, METERS_PER_UNIT[parsed_case.mesh_unit])
    return Study(parsed_case, mesh, parsed_settings, seed), mesh_path


def _resolve_case_path(case: PathLike) -> Path:
    builtin_paths = {path.stem: path for path in sorted(BUILTIN_CASE_DIRECTORY.glob("*.toml"))}
    if str(case) in builtin_paths:
        return builtin_paths[str(case)]
    path = Path(case)
    if not path.is_file() and not path.suffix:
        require_known(str(case), builtin_paths, "case")
    require(path.is_file(), f"The case {case} does not exist.")
    require(
        path.suffix.lower() not in (".msh", ".geo"),
        f'case must be a TOML file, got a mesh: write one with mesh = "{path.name}", the '
        "materials and the loads.",
    )
    return path


def _validate_keys(
    kind: str, case_values: dict[str, Any], overrides: dict[str, Any], file_name: str
) -> None:
    setting_names = [field.name for field in fields(SETTINGS_CLASSES[kind])]
    for key in overrides:
        require_known(key, [*setting_names, *FREQUENCY_KEYS, "mesh"], "setting")
    for key in case_values:
        require(key not in setting_names, f"In {file_name}, {key} belongs under [{kind}].")
    case_keys = [field.name for field in fields(Case)]
    for key in case_values:
        require_known(key, [*case_keys, *SETTINGS_CLASSES], f"key in {file_name}:")


def _validate_tables(case_values: dict[str, Any], file_name: str) -> None:
    """Validate each table separately, so that an error can name the table."""
    for key, cls in (NAMED_TABLES | TABLE_ARRAYS).items():
        container_type = dict if key in NAMED_TABLES else list
        header = f"[{key}.NAME]" if key in NAMED_TABLES else f"[[{key}]]"
        message = f"In {file_name}, each of the {key} starts with {header}."
        tables = case_values.get(key, container_type())
        require(isinstance(tables, container_type), message)
        entries = tables.items() if key in NAMED_TABLES else enumerate(tables, 1)
        for name, table in entries:
            require(isinstance(table, dict), message)
            _parse_table(cls, table, f"{key}.{name} of {file_name}")
    if isinstance(case_values.get("objective"), dict):
        _parse_table(Objective, case_values["objective"], f"the objective of {file_name}")


def _parse_table[T](cls: type[T], values: dict[str, Any], location: str) -> T:
    try:
        return validate_settings(cls, values)
    except InputError as error:
        raise InputError(f"In {location}: {error}") from None
