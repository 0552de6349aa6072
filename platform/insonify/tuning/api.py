"""`tune`: search for better settings, confirm the best trial, and register it if it is better."""

import safetensors.torch

from insonify.core.config import Settings, require_known, validate_settings
from insonify.core.lease import hold_lease
from insonify.core.paths import PathLike
from insonify.core.workspace import (
    compute_work_key,
    create_report_directory,
    get_shared_storage,
    get_workspace,
)
from insonify.evaluation.cases import (
    CaseSource,
    DatasetCaseSource,
    SimulatorCaseSource,
    open_model_dataset,
)
from insonify.evaluation.settings import apply_large_x_defaults
from insonify.inference.encoders import EncoderLike
from insonify.inference.model import Model, is_model_directory, load, remove_untrusted_sources
from insonify.plotting.report import write_report
from insonify.simulation.catalog import ProblemLike
from insonify.tracking import registry, runs as tracking
from insonify.tuning.plotting import plot_trials
from insonify.tuning.result import SettingValue, Tuning
from insonify.tuning.runner import SAMPLERS, Tuner
from insonify.tuning.settings import LARGE_X_DEFAULTS, TuningSettings
from insonify.tuning.worker import resolve_actor_count
from insonify_sims.problem import require, require_integer, require_seed
from insonify_training.data.dataset import Dataset
from insonify_training.model import ScoreModel
from insonify_training.serialization.records import SAMPLER_SETTINGS, decode_training_settings
from insonify_training.serialization.weights import encode_weights
from insonify_training.storage.paths import Location

DEFAULT_TRIALS = {"sampling": 60, "training": 16}
MAX_TRIALS = 10_000
STUDY_KEY_SETTINGS = {
    "sampling": ("cases", "samples", "max_evaluations"),
    "training": ("cases", "samples", "trial_minutes", "trial_steps"),
}
"""The settings that affect a trial's score. Their names and order are part of a study's key."""


def tune(
    model: Model | PathLike,
    *,
    what: str = "sampling",
    trials: int | None = None,
    sampler: str | None = None,
    name: str | None = None,
    problem: ProblemLike | None = None,
    dataset: Dataset | PathLike | None = None,
    encoder: EncoderLike | None = None,
    workers: int | None = None,
    seed: int = 0,
    out: PathLike | None = None,
    settings: Settings = None,
) -> Tuning:
    """Search for better sampler or training settings, and register a new version if any are found.

    Optuna proposes the settings, and Ray actors score them. The best trial is then compared with
    the current settings on separate cases. The study is stored in the workspace, so the same call
    resumes it. Each trial is a child run in MLflow.

    Args:
        model: A `Model`, `name`, `name@alias`, `name/version` or a model directory.
        what: "sampling" tunes the samplers' noise schedules and step counts. "training" tunes
            the learning rate, the noise distribution and the width, then trains a new model.
        trials: The total number of trials, including those of earlier runs of the study, from 1
            to 10,000. Defaults to 60 for sampling and 16 for training.
        sampler: "ald" or "ode", to tune only that sampler. Requires `what="sampling"`.
        name: The registry name of the new version. Defaults to the model's, and is required for
            a model directory.
        problem: The simulator of the cases: a built-in problem's name, `FILE.py:NAME` or a
            `Problem`. Defaults to the model's own.
        dataset: The model's dataset or its directory, if it has moved. Training trials train on
            it and, without a simulator, its held-out rows are the cases.
        encoder: The encoder that the model was trained with, as in `load`.
        workers: The number of trials that run at once. Defaults to one per GPU or, without GPUs,
            one per core.
        seed: The seed of the cases, the posterior samples and Optuna's proposals.
        out: The directory of the report. Defaults to a new one under `reports/` in the workspace.
        settings: Values for the fields of `TuningSettings`: `cases`, `samples`,
            `confirmation_cases`, `price`, `tolerance`, `max_evaluations`, `trial_minutes` and
            `trial_steps`.

    Returns:
        The trials, their confirmations and, in `registered`, the new version or None.

    Raises:
        InputError: An argument or a setting is invalid, the model is an ensemble and `what` is
            "sampling", or neither a simulator nor enough held-out rows are available.
        SolveError: The simulation of a case failed.
        StorageError: The model or the dataset cannot be read, or another process is running the
            same study.
        InsonifyError: A worker died. The same call resumes the study.
    """
    # Loading a model is slow, so the arguments are validated first.
    tuning_settings = validate_settings(TuningSettings, settings)
    require_known(what, DEFAULT_TRIALS, "--what")
    total_trials = DEFAULT_TRIALS[what] if trials is None else trials
    require_integer("trials", total_trials, 1, MAX_TRIALS)
    require_seed(seed)
    if sampler:
        require_known(sampler, SAMPLERS, "sampler")
        require(what == "sampling", f"--sampler requires --what sampling, got --what {what}.")

    model = remove_untrusted_sources(load(model, "cpu", encoder=encoder))
    require(
        what == "training" or model.core.sampler.sampler != "ensemble",
        f"{model.label} is an ensemble, which has no sampler to tune: use --what training.",
    )
    tuning_settings = apply_large_x_defaults(
        tuning_settings, settings, model.description, LARGE_X_DEFAULTS
    )
    registry_name = _resolve_registry_name(model, name)
    training_dataset = _open_training_dataset(model, dataset) if what == "training" else None
    case_source = _select_case_source(model, what, problem, dataset)
    output_directory = create_report_directory(out, f"tune-{registry_name}")

    study_settings = {key: getattr(tuning_settings, key) for key in STUDY_KEY_SETTINGS[what]}
    dataset_digest = training_dataset.digest if training_dataset else None
    study_key = compute_tuning_key(
        model.core, what, study_settings, int(seed), dataset_digest, case_source.digest
    )
    journal_path = get_workspace() / "studies" / study_key / "journal.log"
    with (
        hold_lease(Location.parse(journal_path.parent), f"{model.label} is already being tuned."),
        tracking.start_run("tune", model.label, study_key, resume=True) as run,
    ):
        run.log_settings(study_settings | {"what": what, "seed": seed})
        run.log_tags({"model": model.label, "study": journal_path})
        tuner = Tuner(
            model=model,
            case_source=case_source,
            registry_name=registry_name,
            settings=tuning_settings,
            total_trials=total_trials,
            max_actors=resolve_actor_count(workers),
            seed=seed,
            journal_path=journal_path,
            run=run,
        )
        if training_dataset:
            search = tuner.tune_training(training_dataset)
        else:
            search = tuner.tune_samplers([key for key in SAMPLERS if sampler in (None, key)])
        registered_label = None
        if search.tuned_model:
            storage = get_shared_storage(training_dataset.folder if training_dataset else None)
            registered_label = registry.register_model(
                run, registry_name, search.tuned_model, storage
            )
        result = Tuning(
            model=model.label,
            registered=registered_label,
            changes=search.changes,
            winners=search.winners,
            confirmations=search.confirmations,
            trials=search.trials,
            report=output_directory / "report.html",
        )
        figure = plot_trials(result, search.study_names)
        run.log_files(write_report(result, {"trials": figure}, "tuning.json"))
    return result


def compute_tuning_key(
    model: ScoreModel,
    what: str,
    study_settings: dict[str, SettingValue],
    seed: int,
    dataset_digest: str | None,
    case_source_digest: str,
) -> str:
    """Return the name of a study's directory. It hashes the arguments' `repr`, in this order."""
    weights = safetensors.torch.save(encode_weights(model.network))
    sampler_record = SAMPLER_SETTINGS.format_record(model.sampler)
    return compute_work_key(
        weights, sampler_record, what, study_settings, seed, dataset_digest, case_source_digest
    )


def _resolve_registry_name(model: Model, name: str | None) -> str:
    require(
        name or not is_model_directory(model.label),
        f"The model directory {model.label} has no name in the registry: give --name.",
    )
    registry_name = name or model.label.partition("/")[0]
    registry.require_model_name(registry_name)
    return registry_name


def _open_training_dataset(model: Model, dataset: Dataset | PathLike | None) -> Dataset:
    dataset = open_model_dataset(model, dataset)
    training_settings = decode_training_settings(model.core.training["settings"])
    require(
        dataset.description.name == model.description.name
        and training_settings.apply_to(dataset.description) == model.description,
        f"Dataset {dataset.folder} holds another problem or set-up than {model.label} was "
        "trained on: name its training dataset with --dataset.",
    )
    return dataset


def _select_case_source(
    model: Model, what: str, problem: ProblemLike | None, dataset: Dataset | PathLike | None
) -> CaseSource:
    """Prefer a simulator. Unlike in `evaluate`, a given `dataset` may be only for training."""
    simulator = model.resolve_problem(problem)
    if simulator is None:
        return DatasetCaseSource.for_model(model, dataset)
    require(
        what == "training" or not dataset,
        f"The samplers of {model.label} are tuned on new simulations: omit --dataset.",
    )
    return SimulatorCaseSource(simulator)
