"""Statistics of samples of a field with phases. Between more than two, a mean is meaningless."""

import numpy as np

from insonify.modalities.derived_outputs import DerivedOutputs
from insonify_sims.problem import Array, Quantity, require


def compute_phase_probabilities(samples: Array, x: Quantity) -> Array:
    """Reduce `samples` [..., sample, *x.shape] to frequencies [..., phase, *x.shape]."""
    return _average_phase_masks(samples, x, (-1 - len(x.shape),), -1 - len(x.shape))


def find_most_probable(probabilities: Array, x: Quantity) -> Array:
    """Reduce `probabilities` [..., phase, *x.shape] to each pixel's most probable phase."""
    return np.array(x.phases, x.dtype)[probabilities.argmax(axis=-1 - len(x.shape))]


def summarize_phases(samples: Array, x: Quantity) -> DerivedOutputs:
    """Report the fraction of the field that each phase fills, with its 90% interval."""
    fractions = _average_phase_masks(samples, x, tuple(range(-len(x.shape), 0)), -1)
    mean = fractions.mean(axis=-2)
    arrays = {"phases": np.broadcast_to(x.phases or (), mean.shape), "phase_fractions": mean}
    if mean.ndim > 1:
        return DerivedOutputs(arrays)
    columns = zip(x.phases or (), mean, *np.quantile(fractions, [0.05, 0.95], axis=0), strict=True)
    lines = [
        f"Phase {phase:g} fills {fraction:.1%} of the field"
        + (f" (90% interval: {low:.1%} to {high:.1%})." if len(fractions) > 1 else ".")
        for phase, fraction, low, high in columns
    ]
    return DerivedOutputs(arrays, "\n".join(lines))


def _average_phase_masks(
    samples: Array, x: Quantity, axes: tuple[int, ...], phase_axis: int
) -> Array:
    """Average over `axes` the mask of the values that are nearest to each phase."""
    require(x.phases, f"{x.name} declares no phases: give its Quantity phases=(...).")
    phases = np.sort(x.phases or ())
    edges = np.r_[-np.inf, (phases[:-1] + phases[1:]) / 2, np.inf]
    means = [
        ((edges[index] <= samples) & (samples < edges[index + 1])).mean(axis=axes)
        for index in phases.searchsorted(x.phases or ())
    ]
    return np.stack(means, axis=phase_axis)
