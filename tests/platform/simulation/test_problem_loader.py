"""Problems that are loaded from users' files, including the examples at a small size."""

import csv
import json
import shutil
from pathlib import Path

import h5py
import numpy as np
import pyarrow.parquet as pq
import pytest
import scipy.io

import insonify
from insonify import InputError, SolveError, StorageError
from insonify.simulation.catalog import resolve_problem
from insonify_sims.problem import is_validation
from insonify_training.data.loaders import InMemoryLoader
from insonify_training.engine.loop import run_training
from insonify_training.engine.trainer import Trainer
from insonify_training.settings import Budget, TrainingSettings
from toys import compute_rms

EXAMPLES = Path(__file__).parents[3] / "examples"
PROBLEM_SOURCE = """\
import numpy as np
from insonify import Description, GaussianNoise, Problem, Quantity
import helper

def prior(rng):
    return rng.normal(size=5)

def forward(x):
    return helper.scale_values(x) * np.loadtxt("inputs/gain.txt")

x, y = Quantity("x", "", 5), Quantity("y", "", 5)
problem = Problem(Description("line", x, y, GaussianNoise(0.1)), prior, forward, files=["inputs"])
"""


@pytest.fixture
def write_problem(tmp_path):
    """Return a function that writes the problem's file, with one replacement, and references it."""
    directory = tmp_path / "my work"
    (directory / "inputs").mkdir(parents=True)
    (directory / "inputs/gain.txt").write_text("3")
    (directory / "helper.py").write_text("def scale_values(x):\n    x *= 2\n    return x\n")

    def write_file(old="", new=""):
        path = directory / "line.py"
        path.write_text(PROBLEM_SOURCE.replace(old, new))
        return f"{path}:problem"

    return write_file


def train_in_process(dataset, steps):
    """Train without Ray Train, whose startup would take longer than the training."""
    import torch

    rows = dataset.read()
    settings = TrainingSettings(width=12, batch_size=32)
    loader = InMemoryLoader.from_arrays(
        dataset.description, rows.x, rows.y, settings, torch.device("cpu")
    )
    trainer = Trainer(loader, settings)
    run_training(trainer, Budget(steps=steps))
    return insonify.Model(trainer.build_final_model(), dataset.description.name)


@pytest.mark.ray
def test_files_reach_workers_and_changes_are_rejected(write_problem, tmp_path):
    rows = insonify.generate(write_problem(), 12, tmp_path / "data").read()
    assert np.allclose(rows.y, 6 * rows.x)
    with_comment = write_problem("def prior", "# A comment.\ndef prior")
    assert insonify.generate(with_comment, 14, tmp_path / "data").size == 14
    (tmp_path / "my work/inputs/gain.txt").write_text("4")
    with pytest.raises(StorageError, match="files have changed"):
        insonify.generate(write_problem(), 16, tmp_path / "data")
    (tmp_path / "my work/helper.py").write_text("def scale_values(x):\n    return 5 * x\n")
    assert np.allclose(insonify.simulate(write_problem(), x=np.ones(5)).y_clean, 20)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("def forward(x):", "def forward(x)", r"line.py, line 8 .*SyntaxError"),
        ("size=5", "sise=5", r"prior failed at line.py, line 6 \(`return rng.normal\(sise=5\)`"),
        ("rng.normal", "np.random.normal", "two different draws for one seed"),
        ("rng.normal(size=5)", "np.ones(5)", "the same draw for every seed"),
        ('"x", "", 5', '"x", "", 5, (0, 0.1)', "past its phases"),
        ("scale_values(x)", "scale_values(None)", r"helper.py, line 2 \(`x \*= 2`\): TypeError"),
        ("scale_values(x)", "scale_values(x[:4])", r"y of shape \(4,\), not \(5,\)"),
        ("scale_values(x)", "scale_values(1j * x)", "is_complex=True"),
        pytest.param(
            ', files=["inputs"]',
            "",
            r"line 9 .*gain.txt.*only the files that the problem declares",
            marks=pytest.mark.ray,
        ),
        ('["inputs"]', '["input"]', "declares the file input, which is not in"),
        ('"x", "", 5', '"x", "", (5, 5, 5)', "line 12 .*3-D fields are not supported"),
        ("problem =", "problme =", "did you mean 'problme'"),
    ],
)
def test_user_error_is_reported_before_any_row(write_problem, tmp_path, old, new, message):
    with pytest.raises((InputError, SolveError), match=message):
        insonify.generate(write_problem(old, new), 1000, tmp_path / "data")
    assert not (tmp_path / "data" / "_manifest.json").exists()


@pytest.mark.slow
@pytest.mark.full_calibration
def test_deblurring_example_matches_exact_posterior(tmp_path):
    problem = f"{EXAMPLES}/deblurring.py:problem"
    dataset = insonify.generate(problem, 4000, tmp_path / "data", settings={"pixels": 9})
    model = train_in_process(dataset, 100)
    settings = {"cases": 100, "samples": 20, "reference_cases": 3}
    result = insonify.evaluate(model, problem=problem, settings=settings, out=tmp_path)
    assert result.passed
    (errors,) = result.reference_errors
    assert errors["relative_mean_error"] < 0.2
    assert errors["relative_std_error"] < 0.1

    y = insonify.simulate(problem, settings={"pixels": 9}).y
    check = insonify.sample(model, y, check=True, problem=problem, seed=0).check
    assert check.passed
    assert check.ratio == pytest.approx(1, abs=0.2)
    striped_y = y + 0.15 * (-1) ** np.arange(9)
    posterior = insonify.sample(model, striped_y, check=True, problem=problem, allow_atypical=True)
    assert not posterior.check.passed
    with pytest.raises(InputError, match="Unknown setting 'pixel': did you mean 'pixels'"):
        resolve_problem(problem, {"pixel": 9})


@pytest.mark.slow
@pytest.mark.full_calibration
def test_heat_example_matches_uniform_plate_and_gives_posterior(tmp_path):
    problem = f"{EXAMPLES}/heat.py:problem"
    settings = {"pixels": 8}
    # At high conductivity, edge losses are negligible and the temperature is linear.
    uniform = insonify.simulate(problem, x=np.full((8, 8), 1e4), settings=settings).y_clean
    assert np.allclose(1e4 * uniform[0, 8:16], 0.5, atol=1e-3)
    assert np.allclose(1e4 * uniform[1, 8:16], (np.arange(8) - 3.5) / 8, atol=1e-3)
    dataset = insonify.generate(problem, 600, tmp_path / "data", settings=settings)
    model = train_in_process(dataset, 60)
    case = insonify.simulate(problem, settings=settings)
    posterior = insonify.sample(model, case.y, seed=0, out=tmp_path / "posterior.csv")
    assert posterior.samples.min() > 0
    assert compute_rms(np.log(posterior.mean / case.x)) < 0.6 * compute_rms(np.log(case.x))
    row = list(csv.DictReader((tmp_path / "posterior.csv").read_text().splitlines()))[1]
    assert (row["across (m)"], row["up (m)"]) == ("0.1875", "0.9375")
    assert np.float32(row["mean"]) == posterior.mean[0, 1]
    assert row["unit"] == "W/(m K)"


def test_model_finds_problem_file_or_held_out_rows(write_problem, command, failing_command):
    reference = write_problem()
    insonify.generate(reference, 400, "data")
    model = insonify.train("data", "own-line", steps=2, settings={"width": 4, "batch_size": 8})
    command(f"simulate '{reference}' -o case.npz")
    assert model.resolve_problem().description.digest == model.description.digest
    model.save("exported")
    assert "--problem" in failing_command("sample ./exported case.npz --check -o a.npz")
    command(f"sample ./exported case.npz --check --problem '{reference}' -o a.npz")
    assert np.load("a.npz")["residual"].shape == (5,)
    write_problem("size=5", "scale=2, size=5")
    assert "have changed" in failing_command("evaluate own-line")
    report = json.loads(command("evaluate own-line --dataset data --set samples=10 --json"))
    assert report["settings"]["cases"] == np.count_nonzero(is_validation(np.arange(400)))


@pytest.mark.slow
def test_external_solver_example_gives_self_contained_model(command, failing_command, tmp_path):
    shutil.copytree(EXAMPLES, tmp_path / "mine")
    command("generate mine/ringing.py:problem -n 700 -o data")
    table = pq.read_table(tmp_path / "data")
    assert table.column_names == ["index", "params", "x", "y"]
    y_clean = (
        resolve_problem("mine/ringing.py").solve(json.loads(table["params"][3].as_py())).y_clean
    )
    assert 0.03 < np.std(table["y"][3].as_py() - y_clean) < 0.12
    command("train data --name ringing --steps 200")
    command("simulate mine/ringing.py -o case.mat")

    output = command("sample ringing case.mat --check --seed 0 -o posterior.h5")
    assert "frequency" in output
    assert "no mismatch shows" in output
    assert (tmp_path / "posterior-check.png").exists()
    truth = scipy.io.loadmat(tmp_path / "case.mat")["x"].ravel()
    with h5py.File(tmp_path / "posterior.h5") as file:
        assert list(file["mean"].attrs["units"]) == ["Hz", "", "mm/s"]
        assert (abs(file["mean"] - truth) < 4 * file["std"][:]).all()
    assert "200 unseen" in command("evaluate ringing --set samples=10")

    # An exported model must not cause a file to be executed.
    insonify.load("ringing").save("exported")
    assert "--problem" in failing_command("sample ./exported case.mat --check -o again.npz")
    with (tmp_path / "mine/ringing.awk").open("a") as program:
        program.write("END { exit 1 }")
    assert "have changed" in failing_command("evaluate ringing")
    shutil.rmtree(tmp_path / "mine")
    assert "Wrote" in command("sample ringing case.mat -o again.mat")
    assert "23 unseen" in command("evaluate ringing --set samples=10")
