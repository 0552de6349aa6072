"""The options of a network for a field, and their detection from training rows."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, Self

import torch
from torch import Tensor

from insonify_sims.problem import MAX_PHASES, Quantity, find_background
from insonify_training.data.batches import DatasetSplit
from insonify_training.data.loaders import MIN_ROWS
from insonify_training.data.noise import add_noise
from insonify_training.nn.constants import find_constants
from insonify_training.nn.features.compression import TailCompressor
from insonify_training.nn.features.outliers import OutlierFilter
from insonify_training.nn.heads.background import MASK_CHANNELS
from insonify_training.nn.normalization import Normalizer
from insonify_training.nn.patching import FieldLayout
from insonify_training.nn.pca import approximate_principal_components

MAX_ROWS = 4096
MAX_BYTES = 2**26
MAX_PHASE_ROWS = 50_000
REGRESSION_COMPONENTS = 48
ROWS_PER_COMPONENT = 32
MAX_COMPRESSED_ERROR = 0.9
"""y is compressed if that lowers the regression's squared error to this fraction."""
MAX_FILTERED_ERROR = 0.5
"""The same for the outlier filter. It is stricter, as the filter discards information."""
TESTED_DIRECTIONS = 4
MIN_MULTIMODAL_ROWS = 256
MIN_UNIMODAL_RATIO = 0.4
COMPONENT_COUNT = 4


@dataclass(frozen=True)
class FieldOptions:
    """The defaults give the networks of release 0.1.0. The fields' names are stored keys."""

    phases: list[float] | None = None
    """The values of a categorical head."""
    background: list[float] | None = None
    """The value of each part of x outside its bodies."""
    components: int = 1
    """The number of initial estimates, among which a multimodal posterior is divided."""
    has_constants: bool = False
    """Whether some values of x are equal in all rows."""
    is_robust: bool = False
    """Whether y has constant values, heavy tails or mixed units."""
    has_outliers: bool = False
    """Whether the stored noise has outliers that the other values of y reveal."""

    @classmethod
    def from_record(cls, x: Quantity, architecture: Mapping[str, Any]) -> Self:
        """Read the options of an architecture record, and add what `x` declares."""
        declared: dict[str, Any] = {}
        if x.phases and len(x.phases) > 2:
            declared["phases"] = list(x.phases)
        if x.background is not None:
            declared["background"] = [x.background] * len(x.parts)
        return cls(**declared | architecture.get("field", {}))

    def to_record(self) -> dict[str, Any]:
        """Return the entry of an architecture record, which is empty for the defaults."""
        defaults = asdict(FieldOptions())
        changed = {name: value for name, value in asdict(self).items() if value != defaults[name]}
        return {"field": changed} if changed else {}

    def count_state_channels(self, x: Quantity) -> int:
        if self.phases:
            return len(self.phases)
        return len(x.parts) + (MASK_CHANNELS if self.background else 0)


def detect_field_options(training: DatasetSplit, generator: torch.Generator) -> FieldOptions:
    """Choose the options from training rows. This also draws from PyTorch's global generator."""
    description = training.description
    quantity = description.x
    row_count = min(MAX_ROWS, max(MIN_ROWS, MAX_BYTES // description.row_bytes))
    x, y_stored = training.augment(training.rows[:row_count], generator)
    field = FieldLayout(quantity).pack(x)
    is_constant = find_constants(field)
    phases = list(quantity.phases) if quantity.phases else _detect_phases(training)
    background = FieldOptions.from_record(quantity, {}).background
    if not phases and not background:
        pixels = field[:, ~is_constant.all(dim=-1)].flatten(0, 1)
        background = find_background(pixels.cpu().numpy())

    normalizer = Normalizer(quantity).to(x.device)
    normalizer.fit(x)
    states = normalizer.normalize(x).flatten(1)
    y = FieldLayout(description.y).pack(add_noise(y_stored, description.noise, generator))
    features, is_robust = _compute_features(y, states)
    has_outliers = False
    if description.noise is None and not description.relative:
        outlier_filter = OutlierFilter(description.y.float_count).to(x.device)
        outlier_filter.fit(y.flatten(1))
        filtered, _ = _compute_features(outlier_filter(y.flatten(1)).view_as(y), states)
        has_outliers = _compute_error_ratio(filtered, features, states) < MAX_FILTERED_ERROR
    is_multimodal = (
        len(x) >= MIN_MULTIMODAL_ROWS
        and _compute_unimodal_ratio(states, features) < MIN_UNIMODAL_RATIO
    )
    return FieldOptions(
        phases=phases,
        background=background,
        components=COMPONENT_COUNT if is_multimodal else 1,
        has_constants=bool(is_constant.any()),
        is_robust=is_robust and not description.relative,
        has_outliers=has_outliers,
    )


def _detect_phases(training: DatasetSplit) -> list[float] | None:
    """Return the values of a field that has only a few, the most frequent first."""
    x = training.description.x
    if x.channels or x.is_complex or x.background is not None:
        return None
    values = training.x.new_empty(0)
    for rows in training.rows[:MAX_PHASE_ROWS].split(64):
        block = training.x[rows]
        values = torch.cat([values, block[~torch.isin(block, values)].unique()])
        if len(values) > MAX_PHASES:
            return None
    counts = torch.stack([(block == value).sum() for value in values])
    return values[counts.argsort(descending=True)].tolist() if len(values) > 1 else None


def _compute_features(y: Tensor, states: Tensor) -> tuple[Tensor, bool]:
    """Return orthonormal features of `y` [row, *spatial, part], and whether y is compressed."""
    compressor = TailCompressor(y[0].numel()).to(y.device)
    compressor.fit(y.flatten(1))
    centered = y.double() - y.double().mean(dim=0)
    centered /= centered.square().flatten(0, -2).mean(dim=0).sqrt().clamp_min(1e-300)
    plain = _compute_orthonormal_scores(centered.float().flatten(1))
    compressed = _compute_orthonormal_scores(compressor(y.flatten(1)))
    if _compute_error_ratio(compressed, plain, states) < MAX_COMPRESSED_ERROR:
        return compressed, True
    return plain, bool(compressor.is_constant.any())


def _compute_error_ratio(candidate: Tensor, baseline: Tensor, states: Tensor) -> float:
    candidate_error, baseline_error = (
        _compute_residuals(states, features).square().sum() for features in (candidate, baseline)
    )
    return float(candidate_error / baseline_error)


def _compute_orthonormal_scores(rows: Tensor) -> Tensor:
    """Return a constant column and the scores of the leading components of centered `rows`."""
    count = max(1, min(REGRESSION_COMPONENTS, rows.shape[1], len(rows) // ROWS_PER_COMPONENT))
    scores = rows @ approximate_principal_components(rows, count)
    norms = scores.norm(dim=0)
    columns = [torch.ones_like(rows[:, :1]), scores[:, norms > 1e-4 * norms.max()]]
    return torch.linalg.qr(torch.cat(columns, dim=1))[0]


def _compute_residuals(targets: Tensor, orthonormal_features: Tensor) -> Tensor:
    return targets - orthonormal_features @ (orthonormal_features.T @ targets)


def _compute_unimodal_ratio(states: Tensor, features: Tensor) -> float:
    """Test whether the regression's error r, along one of its strongest directions, is bimodal.

    If r takes two values given y, then r^2 = a(y) + b(y) r. This returns the least fraction of
    E r^4 that such a fit leaves: 2/3 for Gaussian errors whatever their variance given y, 4/9 for
    uniform ones, and 0 for two narrow modes.
    """
    residuals = _compute_residuals(states, features)
    count = min(TESTED_DIRECTIONS, residuals.shape[1])
    ratios = []
    for errors in (residuals @ approximate_principal_components(residuals, count)).T[..., None]:
        errors = errors.double()
        extended = torch.linalg.qr(torch.cat([features, errors * features], dim=1))[0]
        squares = errors.square()
        # Leave-one-out residuals, or the fit would absorb the largest errors of a small dataset.
        leverages = extended.square().sum(dim=1, keepdim=True).clamp_max(0.9)
        misfits = _compute_residuals(squares, extended) / (1 - leverages)
        ratios.append(misfits.square().sum() / squares.square().sum())
    return float(torch.stack(ratios).nan_to_num(1).min())
