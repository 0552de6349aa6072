"""TIFF files, with ImageJ's calibration and GDAL's nodata value, scale and offset."""

import math
import re
from collections.abc import Callable
from functools import cache, partial
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple

import numpy as np
from numpy.polynomial.polynomial import polyval

from insonify_sims.io.binary.variables import Variable
from insonify_sims.io.errors import require_unpacked_size
from insonify_sims.problem import Array, require

if TYPE_CHECKING:
    from tifffile import TiffPage, TiffPageSeries

SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
PHOTOMETRIC_RGB = 2
IMAGEJ_NO_FUNCTION = 20
IMAGEJ_FUNCTIONS: dict[int, tuple[int, Callable[[Array, list[float]], Array]]] = {
    **{degree - 1: (degree + 1, polyval) for degree in (1, 2, 3, 4)},
    4: (2, lambda raw, c: c[0] * np.exp(c[1] * raw)),
    5: (2, lambda raw, c: c[0] * raw ** c[1]),
}
"""By the code in ImageJ's `cf`: the number of coefficients, and the function."""
GDAL_ITEM = re.compile(r"<Item\b([^<>]*)>([^<]*)")


class GdalCalibration(NamedTuple):
    """Each field has a value for each sample of a pixel."""

    scale: Array
    offset: Array
    unit: list[str]


def list_variables(file: BinaryIO, file_name: str, max_bytes: float) -> dict[str, Variable]:
    import tifffile

    # OME metadata may name other files. Only a file that was opened by its path may follow them.
    is_local = str(getattr(file, "name", "")) == file_name
    all_series = list(tifffile.TiffFile(file, _multifile=is_local).series)
    require(all_series, f"{file_name} is damaged or cut short (it has no image).")
    variables = [_describe_series(series, file_name, max_bytes) for series in all_series]
    first = variables[0]
    if len(variables) == 1 or len({(item.shape, item.dtype, item.unit) for item in variables}) > 1:
        return {str(number): variable for number, variable in enumerate(variables, 1)}
    # Pages that were appended one by one are a series each.
    stack = Variable(
        (len(variables), *first.shape),
        first.dtype,
        lambda: np.stack([variable.load() for variable in variables]),
        unit=first.unit,
        notes=first.notes,
    )
    return {"": stack}


def _describe_series(series: TiffPageSeries, file_name: str, max_bytes: float) -> Variable:
    page = series.keyframe
    require_unpacked_size(series.dtype.itemsize * math.prod(page.chunks), file_name, max_bytes)
    imagej = page.parent.imagej_metadata or {}
    gdal = _read_gdal_calibration(page)
    notes = []
    if _is_calibrated(imagej, series.dtype):
        notes.append("Applied ImageJ's calibration.")
    if gdal:
        notes.append("Applied GDAL's scale and offset.")
    if (nodata := _get_nodata(page)) is not None:
        notes.append(f"Read the nodata value {nodata:g} as missing.")
    if page.photometric == PHOTOMETRIC_RGB and series.dtype == np.uint8:
        notes.append("The TIFF is a color picture: its color planes are read as separate images.")
    if page.tags.valueof("Orientation", 1) != 1:
        notes.append("Ignored the TIFF's orientation tag: the first stored row is on top.")
    units = set(gdal.unit) if gdal else {str(imagej.get("vunit", ""))}
    require(len(units) == 1, f"The bands of {file_name} differ in unit: save them separately.")
    unit = units.pop()
    load = cache(partial(_load_series, series, file_name, imagej, gdal))
    return Variable(
        series.shape,
        series.dtype,
        lambda *slices: load()[slices],
        is_sliceable=True,
        unit="" if unit.lower() == "gray value" else unit,
        notes=tuple(notes),
    )


def _load_series(
    series: TiffPageSeries, file_name: str, imagej: dict[str, Any], gdal: GdalCalibration | None
) -> Array:
    # tifffile would fill absent pages with zeros.
    require(
        not series.parent.is_ome or all(page is not None for page in series),
        f"{file_name} lacks pages that its metadata lists: save the whole series in one file.",
    )
    raw = series.asarray()
    values = raw
    if _is_calibrated(imagej, raw.dtype):
        values = _apply_imagej_calibration(raw, imagej, file_name)
    if gdal:
        band_shape = [-1 if axis == "S" else 1 for axis in _get_axes(series)]
        values = values * gdal.scale.reshape(band_shape) + gdal.offset.reshape(band_shape)
    if (nodata := _get_nodata(series.keyframe)) is not None:
        with np.errstate(over="ignore"):
            values = np.where(raw == nodata, np.nan, values)
    return values


def _get_axes(series: TiffPageSeries) -> str:
    """A series that tifffile wrote may call its axis of samples Q; the page's name for it is S."""
    page_axes = series.keyframe.axes
    return page_axes.rjust(series.ndim, "Q") if len(page_axes) <= series.ndim else series.axes


def _get_nodata(page: TiffPage) -> float | None:
    text = page.tags.valueof("GDAL_NODATA")
    return None if text is None else float(text.replace(",", "."))


def _is_calibrated(imagej: dict[str, Any], dtype: np.dtype[Any]) -> bool:
    """ImageJ calibrates only images of 8 or 16 bits."""
    has_function = imagej.get("cf", IMAGEJ_NO_FUNCTION) != IMAGEJ_NO_FUNCTION
    return has_function and dtype.kind in "iu" and dtype.itemsize <= 2


def _apply_imagej_calibration(raw: Array, imagej: dict[str, Any], file_name: str) -> Array:
    coefficient_count, function = IMAGEJ_FUNCTIONS.get(imagej["cf"], (0, polyval))
    keys = [f"c{index}" for index in range(coefficient_count)]
    require(
        keys and all(key in imagej for key in keys),
        f"{file_name} has an ImageJ calibration (cf={imagej['cf']}) that is not supported: "
        "convert the image to 32-bit in ImageJ, which applies it, and save it again.",
    )
    # ImageJ holds signed 16-bit pixels shifted to unsigned, and calibrates those.
    pixels = raw + (32768.0 if raw.dtype == np.int16 else 0.0)
    values = function(pixels, [float(imagej[key]) for key in keys])
    return values.clip(0) if imagej.get("zeroclip") is True else values


def _read_gdal_calibration(page: TiffPage) -> GdalCalibration | None:
    band_count = page.samplesperpixel
    calibration = GdalCalibration(np.ones(band_count), np.zeros(band_count), [""] * band_count)
    is_declared = False
    for attributes, text in GDAL_ITEM.findall(page.tags.valueof("GDAL_METADATA", "")):
        role = re.search(r'role="(scale|offset|unittype)"', attributes)
        if role and (band := re.search(r'sample="(\d+)"', attributes)):
            is_declared = True
            if role[1] == "unittype":
                calibration.unit[int(band[1])] = text.strip()
            else:
                getattr(calibration, role[1])[int(band[1])] = float(text)
    return calibration if is_declared else None
