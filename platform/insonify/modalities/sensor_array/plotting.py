"""Drawing the measurement of a sensor array."""

from typing import override

from insonify.plotting.plotter import Plotter
from insonify_sims.problem import Array, Part


class SensorArrayPlotter(Plotter):
    """Draws the real part of y as one image of frequencies by sensors."""

    image_title = "measurement, real part"
    index_labels = ("frequency number", "sensor number")

    @property
    @override
    def draws_image(self) -> bool:
        return True

    @property
    @override
    def image_parts(self) -> list[Part]:
        return [Part(self.description.y.name, self.description.y.unit)]

    @override
    def to_images(self, y: Array) -> Array:
        return y.real.reshape(1, *self.description.table_shape)
