"""Drawing a wrapped phase."""

from typing import override

from insonify.plotting.plotter import Plotter
from insonify_sims.problem import Array, wrap_phase


class WrappedPhasePlotter(Plotter):
    """Draws y in [-pi, pi] with a cyclic colormap."""

    colormap = "twilight"
    # The default, white, is nearly the color of pi.
    missing_color = "darkseagreen"

    @override
    def to_images(self, y: Array) -> Array:
        return super().to_images(wrap_phase(y))
