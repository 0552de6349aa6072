"""Every model can warn, and a warning reaches the user once."""

import warnings
from dataclasses import replace

import numpy as np
import pytest
import torch

import insonify
from insonify_training.ood import conformal
from local_service import STORED_MODELS

MODEL_PATH = STORED_MODELS / "grid-wiener"


def recalibrate_model(model, y, row_count):
    """Return the model with `row_count` calibration rows, all of which `y` slightly exceeds."""
    detector = model.ood_detector
    batch = torch.from_numpy(y)[None]
    statistics = detector.compute_statistics(batch).values
    generator = torch.Generator().manual_seed(0)
    margins = 1e-3 + 1e-2 * torch.rand(row_count, statistics.shape[1], generator=generator)
    references = torch.stack([conformal.build_reference(statistics - margins)] * 2)
    return replace(
        model, core=replace(model.core, ood_detector=replace(detector, references=references))
    )


@pytest.mark.parametrize("row_count", [64, 2048])
@pytest.mark.parametrize("name", ["grid-wiener", "phase", "spectrum"])
def test_lowest_typicality_warns_at_any_calibration_size(name, row_count):
    model = insonify.load(STORED_MODELS / name)
    y = model.ood_detector.get_example(0).numpy()
    posterior = model.sample(y, 1, warn=False)
    model = recalibrate_model(model, posterior.measurement, row_count)
    with pytest.warns(insonify.PosteriorWarning, match="stranger than all") as caught:
        posterior = model.sample(y, 1)
    assert [(warning.filename, str(warning.message)) for warning in caught] == [
        (__file__, posterior.warning)
    ]
    if name == "phase":
        assert posterior.typicality > 0.003


def test_sample_warns_once_and_cli_only_prints(command, capsys):
    np.save("y.npy", np.random.default_rng(0).normal(size=(8, 10)))
    with pytest.warns(insonify.PosteriorWarning, match="far outside") as caught:
        insonify.sample(MODEL_PATH, "y.npy", 2, allow_atypical=True, check=True)
    assert [warning.filename for warning in caught] == [__file__]
    with warnings.catch_warnings(action="error", category=insonify.PosteriorWarning):
        output = command(f"sample {MODEL_PATH} y.npy -n 2 --allow-atypical -o out.npz")
    assert output.count("far outside") == 1


def test_invert_warns_of_large_residual():
    table = {"f (kHz)": [5, 7, 10, 20, 50, 100], "dB/m": [0.1, 0.2, 0.5, 2, 5, 3]}
    settings = {"radius_count": 48, "frequency_count": 32}
    with pytest.warns(insonify.PosteriorWarning, match="unexplained"):
        insonify.invert("bubbles", table, method="convex", settings=settings)
