"""Map a description's fields, or a stored name, to a modality."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING

from insonify_sims.problem.errors import InputError, summarize_error
from insonify_sims.problem.modalities.base import Modality
from insonify_sims.problem.modalities.bubble_spectrum import BubbleSpectrumModality
from insonify_sims.problem.modalities.grid import GridModality
from insonify_sims.problem.modalities.registry import ModalityRegistry
from insonify_sims.problem.modalities.sensor_array import SensorArrayModality
from insonify_sims.problem.modalities.wrapped_phase import WrappedPhaseModality
from insonify_sims.problem.validation import require

if TYPE_CHECKING:
    from insonify_sims.problem.description import Description

BUILT_IN_NAMES = frozenset(
    cls.name
    for cls in (GridModality, SensorArrayModality, WrappedPhaseModality, BubbleSpectrumModality)
)
CUSTOM_MODALITIES: ModalityRegistry[type[Modality]] = ModalityRegistry(
    "insonify.problem_modalities", built_in={}
)


def resolve_modality(description: Description) -> Modality:
    """Return the modality that `description` declares, by default the grid."""
    declared: dict[str, Modality] = {}
    if description.array is not None:
        declared["array"] = SensorArrayModality(description.array)
    if description.cloud is not None:
        declared["cloud"] = BubbleSpectrumModality(description.cloud)
    if description.x.wrapped or description.y.wrapped:
        declared["wrapped=True"] = WrappedPhaseModality()
    if description.custom_modality is not None:
        _validate_custom_modality(description.custom_modality)
        declared["custom_modality"] = description.custom_modality
    require(
        len(declared) <= 1,
        f"A description has one modality, so {' and '.join(declared)} cannot be combined.",
    )
    return next(iter(declared.values()), GridModality())


def _validate_custom_modality(modality: Modality) -> None:
    require(
        isinstance(modality, Modality),
        f"custom_modality must be an instance of a Modality subclass, got {modality!r}.",
    )
    class_name = type(modality).__name__
    name = getattr(modality, "name", None)
    require(
        isinstance(name, str) and name and name not in BUILT_IN_NAMES,
        f"{class_name}.name must be a string that names no built-in modality, got {name!r}.",
    )
    try:
        json.dumps(modality.get_parameters())
    except TypeError as error:
        raise InputError(
            f"The fields of {class_name} must hold JSON values: {summarize_error(error)}."
        ) from error
