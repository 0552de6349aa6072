"""The figure of `track`."""

import numpy as np
from matplotlib.figure import Figure

from insonify.io.displacement_files import DisplacementField
from insonify_sims.problem import Array

DYNAMIC_RANGE_DB = (-25, 10)
"""Relative to the RMS echo."""
MICROMETERS_PER_MM = 1000


def plot_tracking(field: DisplacementField, envelope: Array) -> Figure:
    """Plot the B-mode image, both displacements, the strain, the correlation and the error."""
    decibels = 20 * np.log10(envelope / np.sqrt(np.mean(envelope**2)) + 1e-6)
    panels = [
        ("B-mode (dB)", decibels, "gray", DYNAMIC_RANGE_DB),
        ("displacement toward the probe (mm)", field.y, "viridis", None),
        ("axial compression (%)", 100 * field.strain, "magma", None),
        ("correlation", field.correlation, "cividis", None),
        ("displacement to the right (mm)", field.lateral, "viridis", None),
        ("estimated axial error (um)", MICROMETERS_PER_MM * field.std, "cividis", None),
    ]
    left, right, bottom, top = field.extent
    figure = Figure((13, 8), layout="constrained")
    for ax, (title, image, colormap, limits) in zip(
        figure.subplots(2, 3, sharex=True, sharey=True).flat, panels, strict=True
    ):
        low, high = limits or np.nanquantile(image[~np.isnan(field.y)], [0.01, 0.99])
        mappable = ax.imshow(
            image, colormap, vmin=low, vmax=high, extent=(left, right, -bottom, -top)
        )
        figure.colorbar(mappable, ax=ax)
        ax.set_title(title, fontsize=10)
        ax.set(xlabel="mm", ylabel="depth (mm)")
        ax.label_outer()
    return figure
