"""The one path from a user's file or array to a measurement in a model's unit and on its grid."""

from typing import NamedTuple

import numpy as np

from insonify.io.measurement_sources import Measurement, Upload, get_variable
from insonify.io.option_records import OptionRecord
from insonify.modalities.options import PreprocessingOptions
from insonify.modalities.registry import get_handler
from insonify.modalities.repeats import stack_repeats
from insonify_sims.io.api import LoadedArray
from insonify_sims.problem import Array, Description


class PreprocessedMeasurement(NamedTuple):
    values: Array
    options: OptionRecord
    """The options that were applied, and the `variable` if one was named."""
    note: str
    """What the reader and the preprocessing chose, dropped or converted."""
    repeats: Array | None = None
    """The repeated measurements [repeat, *y.shape], if `values` is their mean."""


def preprocess_measurement(
    source: Measurement | Upload, description: Description, options: PreprocessingOptions
) -> PreprocessedMeasurement:
    """Read and convert `source` with the handler of its modality. This is not idempotent."""
    result = get_handler(description).preprocess(source, options)
    return combine_repeats(record_preprocessing(result, source, options), description, options)


def combine_repeats(
    measurement: PreprocessedMeasurement, description: Description, options: PreprocessingOptions
) -> PreprocessedMeasurement:
    """With the option `repeats`, take the mean. A value that any repeat lacks is missing in it."""
    if options.repeats is False:
        return measurement
    stack = stack_repeats(measurement.values, options.repeats, description)
    mean = stack.mean(axis=0, dtype=np.result_type(stack, float))
    record = measurement.options | {"repeats": len(stack)}
    return PreprocessedMeasurement(mean, record, measurement.note, stack)


def record_preprocessing(
    result: LoadedArray, source: Measurement | Upload, options: PreprocessingOptions
) -> PreprocessedMeasurement:
    """Attach to a handler's `result` the record of how it was obtained from `source`."""
    record = options.to_record()
    if variable := get_variable(source):
        record = {"variable": variable, **record}
    return PreprocessedMeasurement(result.values, record, " ".join(result.notes).strip())
