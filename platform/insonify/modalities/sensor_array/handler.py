"""The handler of a y that is a table of frequencies by sensors."""

from typing import TYPE_CHECKING, override

from insonify.modalities.base import ModalityHandler
from insonify_sims.problem import Array

if TYPE_CHECKING:
    from insonify.plotting.plotter import Plotter


class SensorArrayHandler(ModalityHandler):
    """The axes of y are not spatial, so it is never regridded."""

    @property
    @override
    def option_names(self) -> set[str]:
        return super().option_names - {"pixel", "extent"}

    @override
    def create_plotter(self) -> Plotter:
        from insonify.modalities.sensor_array.plotting import SensorArrayPlotter

        return SensorArrayPlotter(self.description)

    @override
    def group_by_sensor(self, y: Array) -> Array:
        return y.reshape(self.description.table_shape)
