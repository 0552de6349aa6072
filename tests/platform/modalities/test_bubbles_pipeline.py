"""`bubbles` from a generated dataset to a void fraction, with both training methods."""

import json
from pathlib import Path

import numpy as np
import pytest
import urllib3

import insonify
from in_process import run_workers_in_process
from toys import SMALL_CLOUD

SET_ARGUMENTS = " ".join(
    f"--set {key}={json.dumps(value).replace(' ', '')}" for key, value in SMALL_CLOUD.items()
)
PEAK_PARAMS = {
    "components": [{"shape": "lognormal", "median": 2000, "spread": 0.25, "void_fraction": 1e-6}]
}
FREQUENCIES = [2500, 1250, 4000, 1600, 3150, 2000, 1400, 2800]


@pytest.fixture(scope="module")
def bubble_dataset(workspace):
    with run_workers_in_process():
        return insonify.generate("bubbles", 3000, workspace / "bubbles", settings=SMALL_CLOUD)


@pytest.fixture(scope="module")
def models(bubble_dataset):
    ensemble_settings = {"method": "ada-lista", "members": 3, "rank": 32}
    with run_workers_in_process():
        score_model = insonify.train(bubble_dataset, "cloud", steps=250, settings={"width": 16})
    return score_model, insonify.train(
        bubble_dataset, "ensemble", steps=200, workers=2, settings=ensemble_settings
    )


@pytest.fixture
def table_path(command):
    """Insertion loss over 40 cm, negative and unsorted."""
    y = insonify.simulate(
        "bubbles", params=PEAK_PARAMS, settings=SMALL_CLOUD | {"frequencies": FREQUENCIES}
    ).y_clean
    losses = dict(zip(sorted(FREQUENCIES), -0.4 * y, strict=True))
    rows = [f"{frequency / 1000};{losses[frequency]:.4f}" for frequency in FREQUENCIES]
    Path("tank.csv").write_text("\n".join(["f (kHz);IL (dB)", *rows]))
    return Path("tank.csv")


@pytest.mark.slow
def test_every_method_recovers_void_fraction_from_table(
    models, table_path, command, failing_command
):
    assert "--path-length" in failing_command("sample cloud tank.csv -o a.npz")
    for name in ("cloud", "ensemble"):
        record = json.loads(
            command(f"sample {name} tank.csv --path-length 0.4 --seed 0 -o a.npz --json")
        )
        low, high = record["void_fraction_interval"]
        assert 3e-7 < low < 1e-6 < high < 5e-6
        assert record["linear_model_holds"]
        assert np.load("a.npz")["void_fraction"] == record["void_fraction"]
    assert "does not hold" in command("sample cloud tank.csv --path-length 0.004 --check -o a.mat")
    assert "takes no sampler" in failing_command(
        "sample ensemble tank.csv --path-length 1 --sampler ode -o a.npz"
    )
    output = command(
        f"invert bubbles tank.csv --path-length 0.4 --method convex {SET_ARGUMENTS} -o c.npz"
    )
    assert "Only bubbles of" in output
    assert np.load("c.npz")["void_fraction"] == pytest.approx(1e-6, rel=0.1)


def test_batch_inversion_matches_single_inversions():
    cases = [insonify.simulate("bubbles", seed=seed, settings=SMALL_CLOUD) for seed in range(3)]
    batch = np.stack([case.y for case in cases])
    batch[1, 40:60] = np.nan
    batch_inversion = insonify.invert("bubbles", batch, method="convex", settings=SMALL_CLOUD)
    for y, mean in zip(batch, batch_inversion.mean, strict=True):
        inversion = insonify.invert("bubbles", y, method="convex", settings=SMALL_CLOUD)
        assert inversion.mean == pytest.approx(mean, abs=1e-6 * mean.max())


@pytest.mark.slow
def test_both_methods_are_evaluated_and_tuned(models, command, failing_command):
    report = json.loads(command("evaluate cloud ensemble --set cases=40 --set samples=20 --json"))
    for evaluation in report["evaluations"]:
        assert evaluation["metrics"]["crps_skill"] > 0.7
        assert evaluation["metrics"]["coverage_90/void_fraction"] > 0.7
    size_arguments = "--set cases=10 --set confirmation_cases=10 --set samples=4 --json"
    assert (
        len(json.loads(command(f"tune cloud --sampler ode --trials 2 {size_arguments}"))["trials"])
        == 2
    )
    assert "--what training" in failing_command("tune ensemble")
    tuning_record = json.loads(
        command(f"tune ensemble --what training --trials 1 --set trial_steps=8 {size_arguments}")
    )
    assert "robustness" in tuning_record["trials"][0]["parameters"]


def test_paper_preset_sets_hyperparameters_and_shape(bubble_dataset, command, failing_command):
    record = json.loads(
        command(f"train {bubble_dataset.path} --name paper --preset paper --steps 2 --json")
    )
    assert (record["settings"]["learning_rate"], record["settings"]["supervision"]) == (1e-4, 0.05)
    assert insonify.load("paper").core.network.members.weights.shape == (2, 20, 120, 120)
    assert "no setting of the method score" in failing_command(
        f"train {bubble_dataset.path} --name a --set members=3"
    )


@pytest.mark.slow
def test_service_matches_local_model_on_table(models, table_path):
    with insonify.serve(["cloud", "ensemble"], port=0, settings={"max_replicas": 1}) as service:
        for name, model in zip(("cloud", "ensemble"), models, strict=True):
            local_posterior = model.sample(table_path, 40, 3, path_length=0.4)
            remote_posterior = insonify.Client(service.url, name).sample(
                table_path, 40, 3, path_length=0.4
            )
            assert remote_posterior.void_fraction.interval == pytest.approx(
                local_posterior.void_fraction.interval, rel=0.02
            )
            response = urllib3.request(
                "POST",
                f"{service.url}/v1/models/{name}/posterior?n=40&seed=3&path_length=0.4",
                body=table_path.read_bytes(),
                headers={"Content-Type": "text/csv", "Accept": "application/json"},
            ).json()
            assert response["void_fraction"] == pytest.approx(remote_posterior.void_fraction.value)
            assert response["note"] == local_posterior.note == remote_posterior.note
