"""The grid of a scan under a probe, and the tissue beyond it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from insonify_sims.problem import Array
from insonify_sims.problems.elastography.settings import Settings, get_bounds

MARGIN_CELLS = 5
MARGIN_FRACTION = 0.6
"""How far the mesh extends beyond the image, relative to the image's size."""
LAYER_FRACTION = 0.05
"""The std over which the median modulus at each depth is smoothed, relative to the height."""
CONTINUATION_FRACTION = 0.1
"""The distance over which a body on the image's edge fades, relative to the image's size."""


@dataclass(frozen=True)
class ProbeGrid:
    """The nodes lie at `x`, from the image's center, and at the depths `z`, in mm."""

    settings: Settings

    @cached_property
    def x(self) -> Array:
        settings = self.settings
        half = settings.width / 2
        inside = np.linspace(-half, half, settings.columns * settings.refinement + 1)
        margin = half + _grade_margin(inside[1] - inside[0], settings.width)
        return np.concatenate([-margin[::-1], inside, margin])

    @cached_property
    def z(self) -> Array:
        settings = self.settings
        inside = np.linspace(0, settings.height, settings.rows * settings.refinement + 1)
        return np.append(inside, settings.height + _grade_margin(inside[1], settings.height))

    @cached_property
    def node_areas(self) -> Array:
        """The area that belongs to each node [row, column]."""
        return np.outer(*(np.convolve(np.diff(nodes), [0.5, 0.5]) for nodes in (self.z, self.x)))

    @property
    def contact_mask(self) -> Array:
        """The columns of nodes that the narrowest probe touches."""
        min_width = get_bounds(self.settings.probe_width)[0] * self.settings.width
        return np.abs(self.x) <= 1.001 * min_width / 2

    def crop_nodes(self, values: Array) -> Array:
        """Keep the nodes of the image, in `values` [..., row, column]."""
        return values[..., :-MARGIN_CELLS, MARGIN_CELLS:-MARGIN_CELLS]

    def extend_modulus(self, x: Array, outside: Sequence[Sequence[float]]) -> tuple[Array, Array]:
        """Return the modulus of each cell [row, column], and that of the layers [row, 1] around it.

        `x` is log10 of the image's modulus. `outside` lists discs [x, depth, radius, contrast],
        which apply only beyond the image.
        """
        from scipy.ndimage import gaussian_filter1d

        settings = self.settings
        image = x.repeat(settings.refinement, 0).repeat(settings.refinement, 1)
        edges = np.pad(image, [(0, MARGIN_CELLS), (MARGIN_CELLS, MARGIN_CELLS)], "edge")
        layers = np.median(np.pad(x, [(0, 0), (MARGIN_CELLS,) * 2], "edge"), axis=1, keepdims=True)
        layers = np.pad(layers.repeat(settings.refinement, 0), [(0, MARGIN_CELLS), (0, 0)], "edge")
        layers = gaussian_filter1d(layers, LAYER_FRACTION * len(image), axis=0, mode="nearest")
        cell_x, cell_z = np.meshgrid(*((nodes[1:] + nodes[:-1]) / 2 for nodes in (self.x, self.z)))
        distance = np.hypot(
            (np.abs(cell_x) / settings.width - 0.5).clip(0), (cell_z / settings.height - 1).clip(0)
        )
        log_modulus = layers + (edges - layers) * np.exp(-distance / CONTINUATION_FRACTION)
        for center_x, depth, radius, contrast in outside:
            is_inside = np.hypot(cell_x - center_x, cell_z - depth) < radius
            log_modulus += np.log10(contrast) * (is_inside & (distance > 0))
        return 10**log_modulus, 10**layers


def _grade_margin(cell_size: float, image_size: float) -> Array:
    """Return the distances of the margin's nodes from the image's edge."""
    return np.geomspace(
        min(1.5 * cell_size, image_size / 8), MARGIN_FRACTION * image_size, MARGIN_CELLS
    )
