"""The handler of a y that is a wrapped phase."""

from typing import TYPE_CHECKING, override

import numpy as np

from insonify.io.measurement_sources import Measurement, Upload, load_source
from insonify.modalities import grid
from insonify.modalities.base import ModalityHandler
from insonify.modalities.options import PreprocessingOptions
from insonify.modalities.wrapped_phase import phasors
from insonify_sims.io.api import LoadedArray
from insonify_sims.io.arrays import stack_b_scans
from insonify_sims.problem import Array, require

if TYPE_CHECKING:
    from insonify.plotting.plotter import Plotter

ROW_SMOOTHING_SIGMA = 4.0
"""In rows, for the estimate of each row's noise level."""


class WrappedPhaseHandler(ModalityHandler):
    """Takes a phase in rad, a pair of complex B-scans, or their conjugate product."""

    @property
    @override
    def option_names(self) -> set[str]:
        return super().option_names | {"before"}

    @override
    def read(self, source: Measurement | Upload, options: PreprocessingOptions) -> LoadedArray:
        values, notes = grid.load_scan(source, self.description, options)
        if options.before is not None:
            before = load_source(options.before, grid.build_array_spec(self.description, options))
            values = stack_b_scans(before.values, values, "The scan and before")
            notes += tuple(f"before: {note}" for note in before.notes)
        if not np.iscomplexobj(values):
            return LoadedArray(grid.apply_scale(values, options.scale), notes)
        require(
            options.scale in (None, 1, -1),
            f"For complex B-scans, scale can only be 1 or -1; got {options.scale}.",
        )
        if options.scale == -1:
            values = values.conj()
        return LoadedArray(phasors.compute_conjugate_product(values), notes)

    @override
    def to_model_grid(self, values: Array, edges: Array | None) -> Array:
        y = self.description.y
        if edges is not None:
            from insonify.io.regridding import locate_pixels

            # Reject a wrong pixel or extent before the slow unwrapping.
            locate_pixels(values.shape[-2:], edges, y)
        scan = phasors.mask_incoherent_regions(phasors.to_phasors(values), self.description)
        if edges is not None:
            scan = phasors.regrid_phasors(scan, edges, y)
        return phasors.extract_phase(scan, self.description.missing)

    @override
    def create_plotter(self) -> Plotter:
        from insonify.modalities.wrapped_phase.plotting import WrappedPhasePlotter

        return WrappedPhasePlotter(self.description)

    @override
    def match_noise_level(
        self, noise: Array, residuals: Array, levels: tuple[float, float]
    ) -> Array:
        """Match row by row, without bounds: the model estimates the noise from the scan too."""
        gains = np.sqrt(_compute_row_powers(residuals) / _compute_row_powers(noise))
        return noise * gains[:, None]


def _compute_row_powers(images: Array) -> Array:
    """Return the squared differences between measured neighbors around each row of `images`."""
    from scipy.ndimage import gaussian_filter1d

    powers = []
    for row_index, is_measured in enumerate(~np.isnan(images[0])):
        differences = np.diff(images[:, row_index, is_measured])
        powers.append(np.square(differences).sum() / len(images))
    return gaussian_filter1d(np.array(powers), ROW_SMOOTHING_SIGMA) + 1e-12
