"""The CF and NeXus attributes that HDF5 and netCDF variables share."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from insonify_sims.problem import Array

type Attributes = Mapping[str, Any]

MISSING_ATTRIBUTES = ("_FillValue", "missing_value", "valid_range", "valid_min", "valid_max")
PACKING_ATTRIBUTES = ("_Unsigned", "scale_factor", "add_offset")
UNIT_ATTRIBUTES = ("units", "unit", "Units", "Unit", "UNITS", "UNIT")
REFERENCE_ATTRIBUTES = ("coordinates", "bounds", "ancillary_variables", "axes")
"""Each lists the names of auxiliary variables."""


def get_text(attributes: Attributes, key: str) -> str:
    """Return a string attribute, or several joined by spaces; empty if it is absent."""
    return " ".join(_get_texts(attributes, key)).strip()


def _get_texts(attributes: Attributes, key: str) -> list[str]:
    items = np.ravel(attributes.get(key, ())).tolist()
    return [
        item.decode(errors="replace") if isinstance(item, bytes) else str(item) for item in items
    ]


def _get_units(attributes: Attributes) -> list[str]:
    for key in UNIT_ATTRIBUTES:
        if any(units := _get_texts(attributes, key)):
            return [unit.strip() for unit in units]
    return []


def get_unit(attributes: Attributes) -> str:
    return " ".join(dict.fromkeys(_get_units(attributes))).strip()


def get_channel_units(attributes: Attributes) -> tuple[str, ...]:
    units = _get_units(attributes)
    return tuple(units) if len(units) > 1 else ()


def find_auxiliary_names(owners: Iterable[Attributes]) -> set[str]:
    texts = (get_text(owner, key) for owner in owners for key in REFERENCE_ATTRIBUTES)
    return {name for text in texts for name in re.split(r"[\s:,]+", text)}


def declares_auxiliary(attributes: Attributes) -> bool:
    # `axis` is no evidence: it also gives the direction of a measured component.
    return any(key in attributes for key in ("flag_values", "flag_masks"))


def describe_decoding(attributes: Attributes) -> tuple[str, ...]:
    # xarray gives every float variable a _FillValue of NaN, which changes nothing.
    keys = [
        key
        for key in (*MISSING_ATTRIBUTES, *PACKING_ATTRIBUTES)
        if key in attributes and get_text(attributes, key) != "nan"
    ]
    if not keys:
        return ()
    noun = "attribute" if len(keys) == 1 else "attributes"
    return (f"Applied the {noun} {', '.join(keys)}.",)


def decode_values(values: Array, attributes: Attributes) -> Array:
    """Apply the CF attributes as netCDF4 does, for HDF5 files that it cannot safely open."""
    stored_dtype = values.dtype
    if get_text(attributes, "_Unsigned").lower() == "true" and stored_dtype.kind == "i":
        values = values.view(stored_dtype.str.replace("i", "u"))
    if not any(key in attributes for key in (*MISSING_ATTRIBUTES, "scale_factor", "add_offset")):
        return values

    def get_numbers(key: str) -> Array:
        numbers = np.ravel(attributes.get(key, ()))
        if stored_dtype.kind == "f" or numbers.dtype.kind == "S":
            # A float32 fill value is often declared in double precision.
            return numbers.astype(float).astype(stored_dtype)
        is_reinterpreted = values.dtype != stored_dtype
        return numbers.astype(stored_dtype).view(values.dtype) if is_reinterpreted else numbers

    is_missing = np.isin(values, get_numbers("_FillValue"))
    is_missing |= np.isin(values, get_numbers("missing_value"))
    valid_range = get_numbers("valid_range")
    has_range = valid_range.size == 2
    for lower_bound in valid_range[:1] if has_range else get_numbers("valid_min"):
        is_missing |= values < lower_bound
    for upper_bound in valid_range[1:] if has_range else get_numbers("valid_max"):
        is_missing |= values > upper_bound
    scale = np.float64(np.ravel(attributes.get("scale_factor", 1))[0])
    offset = np.float64(np.ravel(attributes.get("add_offset", 0))[0])
    return np.where(is_missing, np.nan, values * scale + offset)
