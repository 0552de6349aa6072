"""`tune`, from Python and from the command line."""

import json
import signal
import subprocess
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

import insonify
from insonify.tracking import registry, runs as tracking
from insonify_training.diffusion import schedules
from stored_files import STORED

SMALL_SETTINGS = {"cases": 24, "samples": 8, "confirmation_cases": 100, "max_evaluations": 16}


def register_model(name, core):
    with tracking.start_run("train", name) as run:
        return registry.register_model(run, name, core)


def list_child_runs(latest_run, run_name):
    client, parent = latest_run(run_name)
    query = f"tags.mlflow.parentRunId = '{parent.info.run_id}'"
    return client.search_runs([parent.info.experiment_id], query)


@pytest.mark.slow
def test_tuning_starts_from_thesis_settings_and_replaces_poor_sampler(model, latest_run):
    poor_sampler = replace(model.core.sampler, sampler="ald", ald_step_size=0.02, ald_rescale=False)
    register_model("poor-ald", replace(model.core, sampler=poor_sampler))
    result = insonify.tune("poor-ald", sampler="ald", trials=12, workers=1, settings=SMALL_SETTINGS)

    levels = model.core.training["levels"]
    level_count = schedules.compute_level_count(levels["sigma_max"], levels["sigma_min"], 24**2)
    assert result.trials[0].origin == "thesis"
    assert result.trials[0].evaluations == 5 * level_count + 1
    assert all(trial.evaluations <= 16 for trial in result.trials if not trial.origin)
    assert result.registered == "poor-ald/2"
    tuned_sampler = insonify.load("poor-ald").core.sampler
    assert tuned_sampler.evaluation_count == result.winners[0].evaluations
    assert tuned_sampler.ode_steps == poor_sampler.ode_steps
    assert result.confirmations[0].score < result.confirmations[0].present_score
    assert (result.report.parent / "trials.png").stat().st_size > 10_000
    child_runs = list_child_runs(latest_run, "tune poor-ald/1")
    logged_scores = [run.data.metrics["score"] for run in child_runs]
    assert sorted(logged_scores) == sorted(trial.scores[-1] for trial in result.trials)


@pytest.mark.slow
@pytest.mark.ray
def test_killed_study_resumes_with_its_finished_trials(model, workspace, command, latest_run):
    register_model("killed", model.core)
    settings = SMALL_SETTINGS | {"tolerance": 0, "price": 0}
    options = " ".join(f"--set {key}={value}" for key, value in settings.items())
    command_line = f"tune killed --sampler ode --seed 5 --json {options}"
    other_journals = set(workspace.glob("studies/*/*.log"))
    process = psutil.Popen(
        ["insonify", *command_line.split(), "--trials", "500"], stderr=subprocess.DEVNULL
    )

    def count_finished_trials():
        journals = set(workspace.glob("studies/*/*.log")) - other_journals
        return sum(journal.read_text().count('"scores"') for journal in journals)

    while count_finished_trials() < 4 and process.poll() is None:
        time.sleep(0.1)
    for target in [process, *process.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            target.send_signal(signal.SIGKILL)
    process.wait()
    total_trials = count_finished_trials() + 3
    _, killed_run = latest_run("tune killed/1")

    result = json.loads(command(f"{command_line} --trials {total_trials}"))
    assert len(result["trials"]) == total_trials
    assert len({json.dumps(trial["parameters"]) for trial in result["trials"]}) == total_trials
    _, resumed_run = latest_run("tune killed/1")
    assert resumed_run.info.run_id == killed_run.info.run_id
    child_runs = list_child_runs(latest_run, "tune killed/1")
    assert "RUNNING" not in {run.info.status for run in child_runs}


@pytest.mark.slow
def test_training_search_prunes_trials_and_registers_better_model(dataset):
    insonify.train(dataset, "slow", steps=120, settings={"learning_rate": 3e-4, "width": 16})
    settings = SMALL_SETTINGS | {"trial_steps": 60}
    result = insonify.tune("slow", what="training", trials=9, workers=1, settings=settings)

    pruned_trials = [trial for trial in result.trials if trial.state == "pruned"]
    assert pruned_trials
    assert all(len(trial.scores) < 3 for trial in pruned_trials)
    assert result.registered == "slow/2"
    training_record = insonify.load("slow").core.training
    assert training_record["steps"] == 120
    _, new_learning_rate = result.changes["learning_rate"]
    assert training_record["settings"]["learning_rate"] == new_learning_rate > 3e-4


def test_sampling_and_training_searches_confirm_their_winners(command):
    dataset = STORED / "datasets/scalars"
    core = insonify.train(dataset, "tiny", steps=4, settings={"width": 4, "batch_size": 8}).core
    poor_sampler = replace(
        core.sampler, sampler="ald", ald_steps=20, ald_step_size=1e-4, ald_rescale=False
    )
    register_model("tiny", replace(core, sampler=poor_sampler))
    options = (
        f"--problem {STORED}/user_problems.py:scalars "
        "--set cases=10 --set samples=4 --set confirmation_cases=20 --json"
    )

    sampling_result = json.loads(command(f"tune tiny --trials 6 {options}"))
    assert {trial["search"] for trial in sampling_result["trials"]} == {"ald", "ode"}
    confirmations = sampling_result["confirmations"]
    assert confirmations
    is_improved = any(confirmation["better"] for confirmation in confirmations)
    assert sampling_result["registered"] == ("tiny/3" if is_improved else None)

    options += f" --dataset {dataset} --set trial_steps=4"
    training_result = json.loads(command(f"tune tiny/1 --what training --trials 4 {options}"))
    assert len({trial["parameters"]["learning_rate"] for trial in training_result["trials"]}) > 1
    assert len(training_result["winners"]) == 1


@pytest.mark.parametrize("partial_record", [b'{"op_code":4,"worker', bytes(50)])
def test_study_resumes_after_partial_journal_record(model, latest_run, partial_record):
    name = f"partial{len(partial_record)}"
    register_model(name, model.core)
    options = {
        "sampler": "ode",
        "seed": len(partial_record),
        "settings": {"cases": 10, "samples": 4, "confirmation_cases": 10},
    }
    first_result = insonify.tune(f"{name}/1", trials=1, **options)
    _, run = latest_run(f"tune {name}/1")
    with Path(run.data.tags["study"]).open("ab") as journal:
        journal.write(partial_record)

    resumed_result = insonify.tune(f"{name}/1", trials=2, **options)
    assert len(resumed_result.trials) == 2
    assert resumed_result.trials[0] == first_result.trials[0]


@pytest.mark.ray
def test_no_version_is_registered_without_improvement(model):
    register_model("unchanged", model.core)
    result = insonify.tune("unchanged", sampler="ode", seed=1, trials=1, settings=SMALL_SETTINGS)
    assert result.registered is None
    assert insonify.load("unchanged").label == "unchanged/1"


def test_invalid_arguments_are_rejected_with_their_name(model, failing_command, tmp_path):
    model.save(tmp_path / "saved")
    assert "did you mean 'training'" in failing_command("tune small --what train")
    assert "no name in the registry" in failing_command("tune saved")
    assert "did you mean 'cases'" in failing_command("tune small --set case=20")
    assert "trials must be" in failing_command("tune small --trials 0")
