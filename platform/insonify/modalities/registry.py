"""Look up the handler of a description's modality."""

from typing import TYPE_CHECKING

from insonify_sims.problem import Description, ModalityRegistry

if TYPE_CHECKING:
    from insonify.modalities.base import ModalityHandler

HANDLERS: ModalityRegistry[type[ModalityHandler]] = ModalityRegistry(
    "insonify.platform_modalities",
    {
        "grid": "insonify.modalities.base:ModalityHandler",
        "sensor_array": "insonify.modalities.sensor_array.handler:SensorArrayHandler",
        "wrapped_phase": "insonify.modalities.wrapped_phase.handler:WrappedPhaseHandler",
        "bubble_spectrum": "insonify.modalities.bubble_spectrum.handler:BubbleSpectrumHandler",
    },
    default="grid",
)


def get_handler(description: Description) -> ModalityHandler:
    """Return the handler that is registered for `description.modality`, bound to `description`."""
    return HANDLERS.get(description.modality.name)(description)
