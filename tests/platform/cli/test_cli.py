"""The command line: results, error messages and import cost."""

import inspect
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import insonify
from insonify.simulation.catalog import resolve_problem
from insonify_sims import problems

SMALL_GRID = "--set pixels=24"
PROBLEM_SOURCE = '''"""Twice x."""
from dataclasses import asdict, dataclass
from insonify_sims.problem import Description, GaussianNoise, Problem, Quantity

@dataclass(frozen=True)
class Settings:
    length: int = 5
    """The length of x."""

def build(settings):
    x, y = (Quantity(name, "", (settings.length,)) for name in "xy")
    description = Description("doubling", x, y, GaussianNoise(0.1), settings=asdict(settings))
    return Problem(description, lambda rng: rng.random(x.shape), lambda x: 2 * x)
'''


def test_simulate_sample_and_invert_agree(model, command):
    Path("p.json").write_text('{"centre": [0.3, 0.6]}')
    command(f"simulate inclusion --params p.json {SMALL_GRID} --set noise=0.025 -o case.npz")
    output = json.loads(command("sample small/1 case.npz -n 40 --seed 3 -o post.npz --json"))
    command(f"invert inclusion case.npz --method monte-carlo {SMALL_GRID} -o exact.npz")
    case, posterior, exact = (np.load(f"{name}.npz") for name in ("case", "post", "exact"))
    assert (output["model"], posterior["samples"].shape) == ("small/1", (40, 24, 24))
    assert np.std(case["y"] - case["y_clean"]) == pytest.approx(0.025 * 0.01, rel=0.1)
    assert np.allclose(posterior["std"], posterior["samples"].std(axis=0), atol=1e-5)
    assert np.array_equal(posterior["samples"], model.sample(case["y"], 40, 3).samples)
    assert np.std(posterior["mean"] - exact["mean"]) < 0.25 * np.std(case["x"])
    assert Path("post.png").read_bytes().startswith(b"\x89PNG")


def test_batch_axis_is_preserved(model, command):
    cases = [insonify.simulate("inclusion", seed=seed, settings={"pixels": 24}) for seed in (1, 2)]
    np.save("batch.npy", [case.y for case in cases])
    command(f"invert inclusion batch.npy --method monte-carlo {SMALL_GRID} -o exact.npz")
    posterior = insonify.sample(model, "batch.npy", 7, sampler="ald", out="post.npz")
    assert np.load("exact.npz")["std"].shape == posterior.std.shape == (2, 24, 24)
    assert posterior.quantile([0.05, 0.5, 0.95]).shape == (3, 2, 24, 24)
    for mean, case in zip(posterior.mean, cases, strict=True):
        assert np.corrcoef(mean.ravel(), case.x.ravel())[0, 1] > 0.8


def test_evaluate_writes_a_report_and_logs_it_to_mlflow(model, command, latest_run):
    sizes = "--set cases=20 --set samples=20 --set reference_cases=1 --set reference_samples=50"
    result = json.loads(command(f"evaluate small/1 {sizes} -o report --json"))
    assert result["metrics"]["contraction"] > 0.5
    assert [row["noise"] for row in result["reference_errors"]] == [0.025, 0.05, 0.1]
    client, run = latest_run("evaluate small/1")
    assert run.data.metrics["crps"] == result["metrics"]["crps"]
    logged = {file.path for file in client.list_artifacts(run.info.run_id)}
    assert logged == {file.name for file in Path("report").iterdir()}
    assert logged == {"report.html", "posteriors.png", "calibration.png", "evaluation.json"}


def test_problems_and_models_are_listed(model, command):
    assert "shear modulus in kPa, 56 x 56" in command("problems")
    entries = json.loads(command("problems --json"))["problems"]
    entries_by_name = {entry["name"]: entry for entry in entries}
    assert entries_by_name["inclusion"]["settings"]["radius"]["default"] == 0.12
    assert "small/1" in command("models")


def test_status_alias_and_nodes_print_their_results(model, dataset, command):
    assert "finished" in command(f"status {dataset.path}")
    assert "small/1" in command("alias small listed")
    assert insonify.load("small@listed").label == "small/1"
    (node,) = json.loads(command("nodes --json"))["nodes"]
    assert node["cores"] >= 1


def test_new_module_is_discovered_as_a_problem(command, tmp_path, monkeypatch):
    (tmp_path / "doubling.py").write_text(PROBLEM_SOURCE)
    monkeypatch.setattr(problems, "__path__", [*problems.__path__, str(tmp_path)])
    assert "doubling: Twice x." in command("problems")
    command("simulate doubling --set length=7 -o case.npz")
    case = np.load("case.npz")
    assert case["x"].shape == (7,)
    assert np.array_equal(case["y_clean"], 2 * case["x"])


def test_set_overrides_a_config_file_saved_on_windows(command):
    Path("c.toml").write_bytes(b"\xef\xbb\xbfpixels = 16\r\nnoise = [0.2, 0.3]\r\n")
    output = json.loads(
        command("simulate inclusion --config c.toml --set pixels=20 -o a.npz --json")
    )
    assert np.load("a.npz")["y"].shape == (20, 20)
    assert 0.2 < output["noise"] < 0.3


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("simulate inclusoin -o a.npz", "did you mean 'inclusion'"),
        ("simulate inclusion --set raduis=0.1 -o a.npz", "did you mean 'radius'"),
        ("simulate inclusion --set radius=big -o a.npz", "radius cannot be 'big'"),
        ("simulate inclusion --set radius=nan -o a.npz", "finite"),
        ("simulate inclusion --set radius=0.3 -o a.npz", "margin must be at least"),
        ("simulate inclusion --set noise=5 -o a.npz", "0.05 for 5%"),
        ("simulate inclusion --set noise -o a.npz", "key=value"),
        ("simulate inclusion --seed -1 -o a.npz", "seed"),
        ("simulate inclusion --params text.npy -o a.npz", "not valid JSON"),
        ("simulate inclusion -o a.csv", ".npz"),
        ("invert inclusion valid.npz --method mc -o a.npz", "monte-carlo"),
        ("sample small/1 wide.npy -o a.npz", "shape (24, 25)"),
        ("sample small/1 with_nan.npy -o a.npz", "NaN"),
        ("sample small/1 text.npy -o a.npz", "has shape (2,)"),
        ("sample small/1 pickled.npy -o a.npz", "no pickle is loaded"),
        ("sample small/1 two.npz -o a.npz", "several arrays; it has a"),
        ("sample small/1 absent.npy -o a.npz", "No such file"),
        ("sample small/1 valid.npz -o valid.npz", "overwrite the input"),
        ("sample small/1 valid.npz -n 0 -o a.npz", "n must be a whole number"),
        ("sample small/1 valid.npz --sampler euler -o a.npz", "'ald' or 'ode'"),
        ("sample smal valid.npz -o a.npz", "did you mean 'small'"),
        ("sample small/9 valid.npz -o a.npz", "Unknown version"),
        ("sample small@none valid.npz -o a.npz", "Unknown alias"),
        ("train nowhere --name a", "not a dataset"),
        ("train DATA --name a/b", "name"),
        ("train DATA --name a --steps 1 --minutes 1", "not both"),
        ("train DATA --name a --set batch_size=4096 --workers 4000", "workers must be"),
        ("train DATA --name a --memory 0", "positive"),
        ("generate inclusion -n 0 -o d", "n must be a whole number"),
        ("generate inclusion -n 9 -o d --detach", "set RAY_ADDRESS"),
        ("generate inclusion -n 9 -o d --ranks 999", "share one node"),
        ("generate inclusion -n 9 -o gs://bucket/d", "a path or an s3:// URI"),
        ("generate inclusion -n 9 -o s3://key:se/cret@bucket/d", "AWS_ACCESS_KEY_ID"),
        ("generate inclusion -n 9 -o s3://127.0.0.1:9000/d", "AWS_ENDPOINT_URL"),
        ("status nowhere", "not a dataset"),
    ],
)
def test_invalid_command_prints_a_one_line_error(model, dataset, failing_command, line, message):
    np.savez("valid.npz", y=np.zeros((24, 24)))
    np.savez("two.npz", a=[1], b=[2])
    np.save("wide.npy", np.zeros((24, 25)))
    np.save("with_nan.npy", np.where(np.eye(24), np.nan, 0))
    np.save("pickled.npy", np.array([{}]))
    Path("text.npy").write_text("1, 2")
    error = failing_command(line.replace("DATA", str(dataset.path)))
    assert error.startswith("Error: ")
    assert message in error
    assert "\n" not in error
    assert not Path("a.npz").exists()


@pytest.mark.parametrize(
    ("option", "text", "message"),
    [
        ("--config in.txt", "radius = " + "[" * 5000 + "]" * 5000, "nested too deeply"),
        ("--config in.txt", "radius" + ".a" * 900 + " = 1", "recursion limit"),
        ("--config in.txt", f"radius = {list(range(10**5))}", "radius cannot be [0, 1,"),
        ("--config in.txt", f"{'k' * 10**5} = 1", "Unknown setting"),
        ("--set radius=" + "[" * 5000 + "]" * 5000, "", "nested too deeply"),
        ("--params in.txt", "[" * 10**5 + "]" * 10**5, "nested"),
        ("--params in.txt", json.dumps({"centre": list(range(10**5))}), "centre"),
    ],
    ids=lambda value: value[:24],
)
def test_oversized_input_prints_a_short_error(failing_command, option, text, message):
    Path("in.txt").write_text(text)
    error = failing_command(f"simulate inclusion {option} -o a.npz")
    assert message in error
    assert len(error) < 1000


@pytest.mark.parametrize(
    ("problem", "name", "value", "expected"),
    [
        ("elastography", "inclusions", 1, (1, 1)),
        ("scattering", "major", 0.5, (0.5, 0.5)),
        ("spheroid", "hydrogel", 7, (7, 7)),
        ("spheroid", "snr", 5, (5,)),
    ],
)
def test_scalar_setting_expands_to_a_range(problem, name, value, expected):
    assert resolve_problem(problem, {name: value}).description.settings[name] == expected


def test_command_fixture_raises_when_the_command_fails(command):
    with pytest.raises(AssertionError, match="Unknown problem"):
        command("simulate nothing -o a.npz")


def get_imported_modules(code):
    """Run code in a new interpreter, and return the names in its `sys.modules`."""
    command = [sys.executable, "-c", f"{code}\nimport sys; print(*sys.modules)"]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    return set(process.stdout.split())


def test_help_loads_no_heavy_library():
    modules = get_imported_modules("import insonify.cli")
    assert not modules & {"torch", "ray", "mlflow", "numpy", "dolfinx"}


def test_sampling_needs_no_ray_mlflow_or_dolfinx(model):
    code = (
        "import insonify; y = insonify.load('small/1').ood_detector.get_example(0); "
        "insonify.sample('small/1', y, 2)"
    )
    assert not get_imported_modules(code) & {"ray", "mlflow", "dolfinx", "mpi4py"}


def test_every_exported_signature_can_be_inspected():
    for export_name in insonify.__all__:
        export = getattr(insonify, export_name)
        members = [value for name, value in inspect.getmembers(export) if not name.startswith("_")]
        for function in filter(inspect.isfunction, [export, *members]):
            assert inspect.signature(function).return_annotation is not inspect.Signature.empty
    assert "samples" in inspect.signature(insonify.Posterior).parameters
