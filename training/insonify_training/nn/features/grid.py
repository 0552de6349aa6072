"""Features for a field x: the PCA regression, and y itself resampled onto the grid of x."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from insonify_sims.problem import Description
from insonify_training.data.noise import add_noise
from insonify_training.nn.features.base import FeatureExtractor, Features
from insonify_training.nn.features.outliers import OutlierFilter
from insonify_training.nn.features.pca_regression import (
    PCARegression,
    RegressionFeatures,
    compute_channel_rms,
)
from insonify_training.nn.patching import (
    get_patch_shape,
    get_spatial_axes,
    get_spatial_shape,
    patchify,
    resize_field,
)

MAX_VECTOR_FEATURES = 32
SLOPE_FIT_ROWS = 64


class GridFeatureExtractor(FeatureExtractor):
    """The patches hold y, its slopes and its missing mask, if y has as many dimensions as x."""

    slope_scales: Tensor

    def __init__(
        self, description: Description, part_count: int, is_robust: bool, has_outliers: bool
    ) -> None:
        super().__init__()
        x, y = description.x, description.y
        self.description = description
        self.dim = len(x.grid)
        self.regression = PCARegression(description, MAX_VECTOR_FEATURES, is_robust, part_count)
        self.outlier_filter = OutlierFilter(y.float_count) if has_outliers else None
        self.part_count = part_count
        self.vector_size = self.regression.vector_size
        self.conditioning_size = self.regression.conditioning_size
        y_part_count = self.regression.y_layout.channel_count
        self.register_buffer("slope_scales", torch.ones(self.dim, y_part_count))
        if len(y.grid) != self.dim:
            return
        self.patch: list[int] = []
        self.resampled_shape: list[int] = []
        axes = zip(get_patch_shape(x), get_spatial_shape(x), get_spatial_shape(y), strict=True)
        for side, x_size, y_size in axes:
            # A finer y is resampled onto a finer grid, with more values in each patch.
            refinement = 2 if y_size >= 1.5 * x_size else 1
            self.patch.append(side * refinement)
            self.resampled_shape.append(x_size * refinement)
        field_count = 1 + self.dim + (description.missing > 0)
        self.patch_channels = math.prod(self.patch) * y_part_count * field_count

    def fit(self, x_centered: Tensor, y_stored: Tensor) -> Tensor:
        if self.outlier_filter:
            self.outlier_filter.fit(self.regression.y_layout.pack(y_stored).flatten(1))
        y_stored = self._filter_outliers(y_stored)
        residuals = self.regression.fit(x_centered, y_stored)
        if self.patch_channels:
            y = add_noise(y_stored[:SLOPE_FIT_ROWS], self.description.noise, None)
            slopes = self._compute_slopes(self.regression(y))
            for scale, slope in zip(self.slope_scales, slopes, strict=True):
                scale.copy_(compute_channel_rms(slope).clamp_min(1e-12))
        return residuals

    def forward(self, y: Tensor, covariates: Tensor | None = None) -> Features:
        features = self.regression(self._filter_outliers(y), covariates)
        if not self.patch_channels:
            return features
        fields = [features.y_standardized * features.is_measured]
        fields += map(torch.div, self._compute_slopes(features), self.slope_scales)
        if self.description.missing:
            fields.append(2.0 * ~features.is_measured)
        resampled = resize_field(torch.cat(fields, dim=-1), self.resampled_shape)
        return replace(features, patches=patchify(resampled, self.patch))

    def _filter_outliers(self, y: Tensor) -> Tensor:
        if self.outlier_filter is None:
            return y
        field = self.regression.y_layout.pack(y)
        return self.regression.y_layout.unpack(self.outlier_filter(field.flatten(1)).view_as(field))

    def _compute_slopes(self, features: RegressionFeatures) -> list[Tensor]:
        """Differences between measured neighbors, which a large smooth part of y would hide."""
        field = features.y_standardized.where(features.is_measured, torch.nan)
        return [
            field.diff(dim=axis, append=field.narrow(axis, -1, 1)).nan_to_num(0)
            for axis in get_spatial_axes(field)[-self.dim :]
        ]
