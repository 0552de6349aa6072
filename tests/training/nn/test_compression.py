"""The standardization of columns with heavy tails, constants and any unit."""

import numpy as np
import torch
from scipy.stats import kurtosis

from insonify_sims.problem import Description, Quantity
from insonify_training.nn.features.compression import TailCompressor
from insonify_training.nn.features.pca_regression import PCARegression


def test_only_heavy_tails_are_compressed_and_all_columns_invert():
    rng = np.random.default_rng(0)
    count = 4000
    columns = [
        1e-25 * rng.normal(size=count),
        1e25 * rng.uniform(size=count),
        np.full(count, 3.3),
        rng.uniform(size=count) + 0.05 * rng.standard_cauchy(count),
        rng.poisson(10 ** rng.uniform(0, 6, count)),
    ]
    rows = torch.tensor(np.stack(columns, axis=1), dtype=torch.float32)
    compressor = TailCompressor(5)
    compressor.fit(rows)
    standardized = compressor(rows)
    assert compressor.is_compressed.tolist() == [False, False, False, True, True]
    assert np.allclose(standardized.std(dim=0), [1, 1, 0, 1, 1], atol=1e-3)
    assert kurtosis(standardized[:, 4].numpy()) < 0
    errors = (compressor.invert(standardized) - rows).abs()
    assert (errors <= 1e-5 * (rows.abs() + compressor.scale)).all()


def test_robust_regression_uses_a_column_in_a_small_unit():
    x = torch.randn(2000, 2, generator=torch.Generator().manual_seed(0))
    y = x * torch.tensor([1e6, 1e-6])
    description = Description("table", Quantity.scalars(a="", b=""), Quantity("y", "", (2,)))
    residuals = PCARegression(description, 8, is_robust=True).fit(x[:, None, None], y)
    assert residuals.std() < 0.05
