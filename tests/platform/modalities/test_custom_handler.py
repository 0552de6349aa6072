"""A handler that another distribution registers reaches every interface."""

import json
import shutil
from dataclasses import dataclass, replace

import h5py
import numpy as np
import pytest
import scipy.io

import insonify
from insonify.modalities.base import ModalityHandler
from insonify.modalities.derived_outputs import DerivedOutputs
from insonify.modalities.registry import HANDLERS, get_handler
from insonify.plotting.plotter import Plotter
from insonify_sims.io.api import LoadedArray
from insonify_sims.problem import Estimate, Modality, Problem
from insonify_sims.problem.modalities.resolver import CUSTOM_MODALITIES
from local_service import JSON, STORED_MODELS, TOKEN, run_local_service, send_request

GAIN = 4.0
NOTE = "Removed the gain."


@dataclass(frozen=True)
class AmplifiedModality(Modality):
    name = "amplified"


@dataclass(frozen=True)
class UnhandledModality(Modality):
    name = "unhandled"


class TitledPlotter(Plotter):
    def plot_rows(self, rows, on_screen=False):
        figure = super().plot_rows(rows, on_screen)
        figure.suptitle("Amplified")
        return figure


class AmplifiedHandler(ModalityHandler):
    def preprocess(self, source, options):
        values, notes = super().preprocess(source, options)
        return LoadedArray(values / GAIN, (*notes, NOTE))

    def compute_derived_outputs(self, samples, measurement):
        peak = samples.max(axis=(-2, -1)).astype(float)
        # A strided view and a 0-d array, neither of which the service's JSON encoder takes.
        arrays = {"peak": np.array(peak), "first_sample": samples[..., 0, ::2]}
        return DerivedOutputs(arrays, summary=f"Peak: {peak.max():.3f}.")

    def diagnose_samples(self, samples, batch):
        return "One sample has no spread." if samples.shape[1] == 1 else ""

    def diagnose_estimates(self, means, batch):
        return "The estimate is constant." if np.ptp(means) == 0 else ""

    def create_plotter(self):
        return TitledPlotter(self.description)


@pytest.fixture(autouse=True)
def install_distribution(tmp_path, monkeypatch):
    metadata_directory = tmp_path / "amplified-1.dist-info"
    metadata_directory.mkdir()
    (metadata_directory / "METADATA").write_text("Name: amplified\nVersion: 1\n")
    (metadata_directory / "entry_points.txt").write_text(
        f"[insonify.problem_modalities]\namplified = {__name__}:AmplifiedModality\n"
        f"[insonify.platform_modalities]\namplified = {__name__}:AmplifiedHandler\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    for registry in (CUSTOM_MODALITIES, HANDLERS):
        monkeypatch.setattr(registry, "_loaded", {})


@pytest.fixture
def grid_model():
    return insonify.load(STORED_MODELS / "grid-line")


@pytest.fixture
def y(grid_model):
    return grid_model.ood_detector.get_example(0).numpy()


@pytest.fixture
def model_path(tmp_path):
    """A copy of `grid_model` whose description has the custom modality."""
    path = shutil.copytree(STORED_MODELS / "grid-line", tmp_path / "amplified")
    header = json.loads((path / "model.json").read_text())
    header["description"]["custom_modality"] = {"name": "amplified", "parameters": {}}
    (path / "model.json").write_text(json.dumps(header))
    return path


def test_modality_without_handler_uses_grid_defaults(grid_model):
    description = replace(grid_model.description, custom_modality=UnhandledModality())
    assert type(get_handler(description)) is ModalityHandler


def test_handler_reaches_posterior_and_result_files(model_path, grid_model, y, tmp_path):
    model = insonify.load(model_path)
    posterior = model.sample(GAIN * y, 3, seed=0)
    assert np.array_equal(posterior.samples, grid_model.sample(y, 3, seed=0).samples)
    assert posterior.note == NOTE
    assert posterior.void_fraction is None
    peak = posterior.samples.max()
    assert posterior.derived.arrays["peak"] == peak
    for suffix in ("npz", "mat", "h5"):
        posterior.save(tmp_path / f"out.{suffix}")
    assert np.load(tmp_path / "out.npz")["peak"] == peak
    assert scipy.io.loadmat(tmp_path / "out.mat")["peak"] == peak
    with h5py.File(tmp_path / "out.h5") as file:
        assert file["peak"][()] == peak
    assert posterior.plot(tmp_path / "out.png").get_suptitle() == "Amplified"
    with pytest.warns(insonify.PosteriorWarning, match="no spread"):
        model.sample(GAIN * y, 1)


def test_handler_reaches_inversion(grid_model, y, tmp_path):
    description = replace(
        grid_model.description,
        noise=insonify.GaussianNoise(0.1),
        custom_modality=AmplifiedModality(),
    )
    inversions = {"constant": lambda y, noise: Estimate(np.full(description.x.shape, y.max()))}
    problem = Problem(description, lambda rng: None, lambda x: x, inversions=inversions)
    path = tmp_path / "out.npz"
    with pytest.warns(insonify.PosteriorWarning, match="is constant"):
        inversion = insonify.invert(problem, [GAIN * y] * 2, method="constant", out=path)
    assert inversion.derived.to_json()["peak"] == np.load(path)["peak"].tolist() == [y.max()] * 2
    assert np.load(path)["warning"] == inversion.warning


def test_handler_reaches_cli(model_path, y, command):
    np.save("y.npy", GAIN * y)
    command_line = f"sample {model_path} y.npy -n 2 --seed 0 -o out.npz"
    record = json.loads(command(f"{command_line} --json"))
    assert record["peak"] == np.load("out.npz")["samples"].max()
    assert f"Peak: {record['peak']:.3f}." in command(command_line)


def test_handler_reaches_http_and_client(model_path, y):
    expected = insonify.load(model_path).sample(GAIN * y, 2, seed=0).derived.to_json()
    with run_local_service([model_path]) as service:
        body = {"measurement": (GAIN * y).tolist(), "n": 2, "seed": 0}
        url = f"{service.url}/v1/models/amplified/posterior"
        response = send_request(url, body, accept=JSON).json()
        remote_posterior = insonify.Client(service.url, token=TOKEN).sample(GAIN * y, 2, seed=0)
    assert response["note"] == remote_posterior.note == NOTE
    for name, value in expected.items():
        assert response[name] == pytest.approx(value)
        assert remote_posterior.derived.arrays[name] == pytest.approx(value)
