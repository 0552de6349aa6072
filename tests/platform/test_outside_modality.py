"""A modality from another distribution, with no change to insonify's own packages."""

import importlib
import json
import sys

import numpy as np
import pytest

import insonify
from insonify.modalities.registry import HANDLERS
from insonify_sims.problem.modalities.resolver import CUSTOM_MODALITIES
from insonify_training.modalities.base import REGISTRY
from local_service import TOKEN, run_local_service

PLUGIN_SOURCE = '''
"""Signals whose polarity is unknown."""

from dataclasses import dataclass

import numpy as np
import torch

import insonify
from insonify_training.architectures.scalar import build_scalar_network
from insonify_training.nn.features.pca_regression import PCARegression
from insonify_training.ood.pca import PCADetector


@dataclass(frozen=True)
class Unsigned(insonify.Modality):
    name = "unsigned"
    reference_index: int = 0


def align_polarity(y, description):
    return y * y[:, [description.modality.reference_index]].sign()


class AlignedRegression(PCARegression):
    def forward(self, y, covariates=None):
        return super().forward(align_polarity(y, self.description), covariates)


class AlignedDetector(PCADetector):
    def compute_statistics(self, y):
        return super().compute_statistics(align_polarity(y, self.description))


class UnsignedTraining(insonify.TrainingModality):
    ood_detector_class = AlignedDetector

    def select_recipe(self):
        return "aligned"

    def build_network(self, recipe, options):
        extractor = AlignedRegression(self.description, max_features=4)
        return build_scalar_network(self.description, options["width"], extractor)

    def simulate_measurement(self, y_clean, generator):
        signs = torch.randn(len(y_clean), 1, generator=generator).sign()
        return signs * super().simulate_measurement(y_clean, generator)


class UnsignedHandler(insonify.ModalityHandler):
    def compute_derived_outputs(self, samples, measurement):
        return insonify.DerivedOutputs({"energy": np.mean(samples**2, axis=(-2, -1), dtype=float)})
'''
ENTRY_POINTS = """
[insonify.problem_modalities]
unsigned = unsigned_plugin:Unsigned
[insonify.training_modalities]
unsigned = unsigned_plugin:UnsignedTraining
[insonify.platform_modalities]
unsigned = unsigned_plugin:UnsignedHandler
"""
PROBLEM_SOURCE = """
import numpy as np
from unsigned_plugin import Unsigned

from insonify import Description, GaussianNoise, Problem, Quantity

description = Description(
    "pulse",
    Quantity.scalars(amplitude="V"),
    Quantity("signal", "V", (4,)),
    GaussianNoise(0.1),
    custom_modality=Unsigned(reference_index=3),
)
problem = Problem(
    description,
    lambda rng: {"amplitude": rng.normal()},
    lambda params: np.array([params["amplitude"]] * 3 + [5.0]),
)
"""


@pytest.fixture
def site_directory(tmp_path, monkeypatch):
    directory = tmp_path / "site"
    metadata_directory = directory / "unsigned-1.dist-info"
    metadata_directory.mkdir(parents=True)
    (metadata_directory / "METADATA").write_text("Name: unsigned\nVersion: 1\n")
    (metadata_directory / "entry_points.txt").write_text(ENTRY_POINTS)
    (directory / "unsigned_plugin.py").write_text(PLUGIN_SOURCE)
    monkeypatch.syspath_prepend(directory)
    for registry in (CUSTOM_MODALITIES, REGISTRY, HANDLERS):
        monkeypatch.setattr(registry, "_loaded", {})
    yield directory
    sys.modules.pop("unsigned_plugin", None)


def test_outside_modality_trains_saves_loads_and_serves(site_directory, command, tmp_path):
    (tmp_path / "pulse.py").write_text(PROBLEM_SOURCE)
    command("generate pulse.py:problem -n 300 -o data")
    command("train data --name unsigned --steps 60 --set width=4")
    insonify.load("unsigned").save("exported")
    header = json.loads((tmp_path / "exported" / "model.json").read_text())
    assert header["architecture"]["recipe"] == "aligned"
    assert header["description"]["custom_modality"]["parameters"] == {"reference_index": 3}

    y = np.array([0.8, 0.7, 0.9, 5.0])
    posterior = insonify.load("exported").sample(y, 500, seed=0)
    precision = 1 + 3 / 0.1**2
    exact_mean, exact_std = y[:3].sum() / 0.1**2 / precision, precision**-0.5
    assert posterior.mean == pytest.approx(exact_mean, abs=0.5 * exact_std)
    assert posterior.std == pytest.approx(exact_std, rel=0.4)
    with run_local_service(["exported"]) as service:
        served = insonify.Client(service.url, token=TOKEN).sample(-y, 500, seed=0)
    assert np.array_equal(served.samples, posterior.samples)
    assert served.derived.arrays["energy"] == pytest.approx(np.mean(posterior.samples**2))

    (site_directory / "unsigned-1.dist-info" / "entry_points.txt").unlink()
    CUSTOM_MODALITIES._loaded.clear()
    importlib.invalidate_caches()
    with pytest.raises(insonify.InputError, match="'unsigned' is not installed"):
        insonify.load("exported")
