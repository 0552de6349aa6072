"""Read settings from TOML files and `--set` options, and validate them against a dataclass."""

import dataclasses
import difflib
import json
import reprlib
import tomllib
from collections.abc import Collection, Mapping, Sequence
from numbers import Real
from pathlib import Path
from typing import Any, get_args, get_origin, get_type_hints

from pydantic import TypeAdapter, ValidationError, with_config

from insonify_sims.problem import InputError, require
from insonify_training.storage.json_files import to_json_value

type Settings = Mapping[str, Any] | None

_SHORT_REPR = reprlib.Repr(maxlevel=3, maxstring=80, maxother=80)


def read_settings(config: Path | None, assignments: Sequence[str] | None) -> dict[str, Any]:
    """Return the values of the TOML file `config`, overridden by `key=value` assignments."""
    try:
        values = tomllib.loads(read_config_text(config)) if config else {}
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{config} is not valid TOML: {error}.") from error
    except RecursionError:
        raise InputError(f"{config} is nested too deeply to hold settings.") from None
    for assignment in assignments or ():
        key, separator, text = (part.strip() for part in assignment.partition("="))
        require(key and separator, f"--set needs key=value, got {assignment!r}.")
        values[key] = _parse_value(text)
    return values


def read_config_text(config: Path) -> str:
    try:
        return config.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{config} is not UTF-8 text: save it as UTF-8.") from error


def _parse_value(text: str) -> object:
    """Parse a number or a TOML value. Any other text is a string."""
    for parse in (int, float, _parse_toml_value):
        try:
            return parse(text)
        except ValueError:
            continue
        except RecursionError:
            raise InputError("The value after --set is nested too deeply.") from None
    return text


def _parse_toml_value(text: str) -> object:
    return tomllib.loads(f"value = {text}")["value"]


def validate_settings[T](cls: type[T], values: Settings) -> T:
    """Build the dataclass `cls` from `values`, or raise an `InputError` that names the key."""
    values = values or {}
    field_names = [field.name for field in dataclasses.fields(cls)]  # type: ignore[arg-type]
    for key in values:
        require_known(key, field_names, "setting")
    try:
        return _build_adapter(cls).validate_json(json.dumps(dict(values), default=to_json_value))
    except RecursionError:
        raise InputError("The settings are nested too deeply.") from None
    except ValidationError as error:
        raise InputError(_format_validation_error(error, values)) from None


def _format_validation_error(error: ValidationError, values: Mapping[str, Any]) -> str:
    # Among the branches of a union, the error with the deepest location is the most specific.
    details = max(error.errors(), key=lambda candidate: len(candidate["loc"]))
    if not details["loc"]:
        return str(details["ctx"]["error"])
    key = str(details["loc"][0])
    if key not in values:
        return f"{key} is missing."
    return f"{key} cannot be {_SHORT_REPR.repr(values[key])}: {details['msg'].lower()}."


def expand_ranges(cls: type, settings: Settings) -> Settings:
    """Convert a single number to a range, or a list, in the fields of `cls` that are tuples."""
    expanded = dict(settings or {})
    for name, annotation in get_type_hints(cls).items():
        annotation = getattr(annotation, "__value__", annotation)
        if get_origin(annotation) is tuple and isinstance(expanded.get(name), Real):
            length = 1 if ... in get_args(annotation) else 2
            expanded[name] = (expanded[name],) * length
    return expanded


def describe_settings(cls: type) -> dict[str, dict[str, Any]]:
    """Return the default and the docstring of each field of the dataclass `cls`."""
    descriptions = {}
    # pydantic does not read inherited attribute docstrings.
    for base in reversed(cls.__mro__[:-1]):
        for key, schema in _build_adapter(base).json_schema()["properties"].items():
            if key in base.__annotations__:
                default = schema.get("default")
                descriptions[key] = {"default": default, "meaning": schema["description"]}
    return descriptions


def require_known(name: str, choices: Collection[str], category: str) -> None:
    """Raise an `InputError` that suggests the closest choice, unless `name` is in `choices`."""
    if name in choices:
        return
    if not choices:
        hint = "there are none yet."
    elif matches := difflib.get_close_matches(str(name).lower(), choices, n=1):
        hint = f"did you mean {matches[0]!r}?"
    else:
        hint = f"choose from {', '.join(choices)}."
    raise InputError(f"Unknown {category} {name!r}: {hint}")


def _build_adapter[T](cls: type[T]) -> TypeAdapter[T]:
    configure = with_config(strict=True, allow_inf_nan=False, use_attribute_docstrings=True)
    return TypeAdapter(configure(cls))
