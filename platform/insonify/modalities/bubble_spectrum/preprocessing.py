"""Converting a measured table of frequency and loss to attenuation in dB/m against Hz."""

from typing import NamedTuple

import numpy as np

from insonify.io.measurement_sources import Measurement, Upload, load_columns
from insonify.modalities.bubble_spectrum.unit_conversion import (
    quote_heading,
    resolve_frequency_unit,
    resolve_loss_unit,
)
from insonify.modalities.grid import apply_scale
from insonify.modalities.options import PreprocessingOptions
from insonify_sims.io.api import LoadedArray
from insonify_sims.io.spectrum import units
from insonify_sims.io.spectrum.columns import Column, SpectrumColumns
from insonify_sims.io.spectrum.reader import MAX_SPECTRUM_ROWS
from insonify_sims.problem import Array, BubbleCloud, require

MIN_SIGN_BALANCE = 0.5
"""The excess of one sign's squares over the other's, as a fraction of all, that fixes the sign."""
MIN_VALUES_TO_INFER_SIGN = 100
"""Without frequencies, fewer values could be negative from noise alone."""
FREQUENCY_TOLERANCE = 5e-4
"""Rows whose relative distance is under this are averaged: a resonance is 40 times as wide."""
PEAK_LIMITS = (1e-12, 1e12)
"""In dB/m. A model takes any void fraction, but only within the range of float32."""


class Spectrum(NamedTuple):
    frequencies: Array
    """In Hz, increasing."""
    attenuation: Array
    """In dB/m, indexed [..., frequency], with NaN where it is missing."""
    notes: tuple[str, ...]
    """Sentences on how the table was read."""

    @property
    def measured_frequencies(self) -> Array:
        return self.frequencies[_find_measured_rows(self.attenuation)]

    def describe_band(self) -> str:
        return f"The table runs from {self.frequencies[0]:,g} to {self.frequencies[-1]:,g} Hz"

    def bin_to_grid(self, cloud: BubbleCloud) -> Spectrum:
        """Average the rows at the nearest of `cloud.frequencies`. Empty bins are NaN."""
        grid = np.array(cloud.frequencies)
        half_steps = np.diff(grid) / 2
        edges = np.concatenate(
            [[grid[0] - half_steps[0]], grid[:-1] + half_steps, [grid[-1] + half_steps[-1]]]
        )
        bin_indices = np.searchsorted(edges, self.frequencies) - 1
        is_inside = (bin_indices >= 0) & (bin_indices < len(grid))
        band = f"the model's band of {grid[0]:,g} to {grid[-1]:,g} Hz"
        require(is_inside.any(), f"{self.describe_band()}, outside {band}.")
        notes = self.notes
        if not is_inside.all():
            notes += (f"Left out {np.sum(~is_inside):,} outside {band}.",)
        values = _average_bins(self.attenuation[..., is_inside], bin_indices[is_inside], len(grid))
        return Spectrum(grid, values, notes)


def load_spectrum(
    source: Measurement | Upload, cloud: BubbleCloud, options: PreprocessingOptions
) -> Spectrum:
    """Read a spectrum at its own frequencies. `options` supply the units that its header lacks."""
    columns = load_columns(source, cloud.y)
    require(
        all(
            column.values.dtype.kind in "iuf"
            for column in (columns.frequency, columns.loss)
            if column
        ),
        "Frequencies and losses must be real numbers.",
    )
    losses = apply_scale(columns.loss.values, options.scale)
    require(not np.isinf(losses).any(), "The measurement has infinite values.")
    columns = columns._replace(loss=columns.loss._replace(values=losses))
    if columns.frequency is None:
        return _convert_bare_losses(columns, cloud, options)
    return _convert_table(columns, columns.frequency, cloud, options)


def _convert_table(
    columns: SpectrumColumns,
    frequency_column: Column,
    cloud: BubbleCloud,
    options: PreprocessingOptions,
) -> Spectrum:
    rows = _select_rows(frequency_column, columns.loss)
    frequencies = frequency_column.values[rows]
    to_hertz = resolve_frequency_unit(frequency_column.heading, frequencies, cloud, options)
    to_db_per_meter = resolve_loss_unit(columns, rows, options)
    attenuation, sign_notes = _normalize_sign(
        columns.loss.values[..., rows] * to_db_per_meter.factor, options.loss_sign, is_table=True
    )
    frequencies = to_hertz.factor * frequencies.astype(float)
    bins, bin_indices = np.unique(
        np.rint(np.log(frequencies) / FREQUENCY_TOLERANCE), return_inverse=True
    )
    note = f"Read {len(frequencies):,} rows"
    if columns.loss.heading:
        note += f" of {quote_heading(columns.loss.heading)}"
    if len(bins) < len(frequencies):
        note += f", averaged at {len(bins):,} frequencies"
    note += f": {to_hertz.unit}, and {to_db_per_meter.unit}."
    return Spectrum(
        _average_bins(frequencies, bin_indices, len(bins)),
        _average_bins(attenuation, bin_indices, len(bins)),
        (*columns.notes, note, *sign_notes),
    )


def _select_rows(frequency: Column, loss: Column) -> Array:
    """Return the mask of the rows that have a loss and a positive frequency."""
    require(
        len(frequency.values) <= MAX_SPECTRUM_ROWS,
        f"A table may have {MAX_SPECTRUM_ROWS:,} rows; got {len(frequency.values):,}.",
    )
    has_loss = _find_measured_rows(loss.values)
    require(has_loss.any(), "The table holds no loss: every row is empty.")
    frequencies = frequency.values[has_loss]
    column_name = quote_heading(frequency.heading) if frequency.heading else "1"
    require(
        np.isfinite(frequencies).all() and (frequencies >= 0).all() and frequencies.any(),
        f"Every row needs a frequency above 0, and column {column_name} lacks one. The "
        "frequencies come first, unless the header says otherwise.",
    )
    # A spectrum analyzer's first row is at 0 Hz, where nothing is measured.
    return has_loss & (frequency.values > 0)


def _find_measured_rows(losses: Array) -> Array:
    """Return the mask of the frequencies at which any spectrum of a batch has a value."""
    return ~np.isnan(np.atleast_2d(losses)).all(axis=0)


def _convert_bare_losses(
    columns: SpectrumColumns, cloud: BubbleCloud, options: PreprocessingOptions
) -> Spectrum:
    """Losses without frequencies are at `cloud.frequencies`, and by default in dB/m."""
    heading, losses = columns.loss
    require(
        options.frequency_unit is None and losses.ndim <= 2 and losses.shape[-1:] == cloud.y.shape,
        f"The measurement has shape {losses.shape} and no frequencies. It must be a table of "
        f"frequency and loss, or the values at the problem's {cloud.y.shape[0]} frequencies.",
    )
    factor: Array | float = 1.0
    notes = columns.notes
    if (
        units.has_unit(heading)
        or units.is_insertion_loss(heading)
        or options.attenuation_unit
        or options.path_length
    ):
        factor, unit = resolve_loss_unit(columns, slice(None), options)
        notes += (f"Read the loss in {unit}.",)
    attenuation, sign_notes = _normalize_sign(losses * factor, options.loss_sign, is_table=False)
    return Spectrum(np.array(cloud.frequencies), attenuation, (*notes, *sign_notes))


def _normalize_sign(attenuation: Array, loss_sign: str | None, *, is_table: bool) -> LoadedArray:
    """Negate each spectrum whose losses are written as negative numbers."""
    _require_plausible_peak(attenuation)
    if loss_sign is None:
        is_negative = _detect_negative_losses(attenuation, is_table=is_table)
    else:
        is_negative = np.array(loss_sign == "negative")
    notes = ("Losses are taken as negative.",) if is_negative.any() else ()
    return LoadedArray(np.where(is_negative, -attenuation, attenuation), notes)


def _detect_negative_losses(attenuation: Array, *, is_table: bool) -> Array:
    """Return a mask [..., 1] of the spectra in which negative values prevail."""
    with np.errstate(invalid="ignore", over="ignore"):
        signed_power = np.nansum(attenuation * np.abs(attenuation), axis=-1, keepdims=True)
        balance = signed_power / np.nansum(attenuation**2, axis=-1, keepdims=True)
    is_negative = balance <= -MIN_SIGN_BALANCE
    counts = (~np.isnan(attenuation)).sum(axis=-1, keepdims=True)
    if not is_table:
        return is_negative & (counts >= MIN_VALUES_TO_INFER_SIGN)
    # One fill value such as -999 can dominate the power, so the rows' signs must agree with it.
    mean_sign = np.nansum(np.sign(attenuation), axis=-1, keepdims=True) / counts.clip(1)
    is_ambiguous = (np.abs(balance) < MIN_SIGN_BALANCE) | (np.sign(balance) * mean_sign <= -0.5)
    require(
        not is_ambiguous.any(),
        "The losses have both signs: delete any filler such as -999, or say whether a loss is "
        "positive or negative, with --loss-sign.",
    )
    return is_negative


def _require_plausible_peak(attenuation: Array) -> None:
    peak = np.nanmax(np.abs(attenuation), initial=0)
    low, high = PEAK_LIMITS
    require(
        peak == 0 or low <= peak <= high,
        f"The attenuation peaks at {peak:.3g} dB/m, outside {low:g} to {high:g}: check the scale, "
        "the unit and the path length.",
    )


def _average_bins(values: Array, bin_indices: Array, bin_count: int) -> Array:
    """Average along the last axis, ignoring NaN."""
    sums = np.zeros((*values.shape[:-1], bin_count))
    counts = np.zeros_like(sums)
    np.add.at(sums.T, bin_indices, np.nan_to_num(values).T.astype(float))
    np.add.at(counts.T, bin_indices, (~np.isnan(values)).T.astype(float))
    with np.errstate(invalid="ignore"):
        return sums / counts
