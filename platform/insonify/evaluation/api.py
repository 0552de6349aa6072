"""`evaluate`: a model's accuracy and calibration on unseen cases."""

from pathlib import Path
from typing import overload

from insonify.core.config import Settings, validate_settings
from insonify.core.env import get_ray_address
from insonify.core.paths import PathLike
from insonify.core.workspace import create_report_directory
from insonify.evaluation.cases import select_case_source
from insonify.evaluation.evaluator import ModelEvaluator
from insonify.evaluation.quantities import QuantityLike, UserQuantity
from insonify.evaluation.result import Evaluation, ModelComparison
from insonify.evaluation.settings import (
    LARGE_X_DEFAULTS,
    EvaluationSettings,
    apply_large_x_defaults,
)
from insonify.inference.encoders import EncoderLike
from insonify.inference.model import Model, load_models
from insonify.modalities.figures import plot_model_comparison
from insonify.plotting.report import write_report
from insonify.simulation.api import Case
from insonify.simulation.catalog import ProblemLike
from insonify_sims.problem import Stream, require, require_seed
from insonify_training.data.dataset import Dataset

MAX_MODELS = 8


@overload
def evaluate(
    model: Model | PathLike,
    *,
    sampler: str | None = None,
    problem: ProblemLike | None = None,
    dataset: Dataset | PathLike | None = None,
    encoder: EncoderLike | None = None,
    quantity: QuantityLike | None = None,
    seed: int = 0,
    out: PathLike | None = None,
    settings: Settings = None,
) -> Evaluation: ...
@overload
def evaluate(
    model: list[Model | PathLike],
    *,
    sampler: str | None = None,
    problem: ProblemLike | None = None,
    dataset: Dataset | PathLike | None = None,
    encoder: EncoderLike | None = None,
    quantity: QuantityLike | None = None,
    seed: int = 0,
    out: PathLike | None = None,
    settings: Settings = None,
) -> ModelComparison: ...
def evaluate(
    model: Model | PathLike | list[Model | PathLike],
    *,
    sampler: str | None = None,
    problem: ProblemLike | None = None,
    dataset: Dataset | PathLike | None = None,
    encoder: EncoderLike | None = None,
    quantity: QuantityLike | None = None,
    seed: int = 0,
    out: PathLike | None = None,
    settings: Settings = None,
) -> Evaluation | ModelComparison:
    """Measure a model's accuracy and calibration, write a report, and log it to MLflow.

    The cases are new simulations of the model's problem or, without a simulator, held-out rows
    of its dataset. With `RAY_ADDRESS` set, the cluster simulates and samples them.

    Args:
        model: A `Model`, `name`, `name@alias`, `name/version` or a model directory. A list of 1
            to 8 models of one set-up is compared on the same cases, with the first one's noise
            and model errors.
        sampler: "ald", "ode" or "importance". Defaults to each model's own.
        problem: The simulator of the cases, with the model's shapes: a built-in problem's name,
            `FILE.py:NAME` or a `Problem`. Defaults to the model's own. Excludes `dataset`.
        dataset: A dataset, or its directory, whose held-out rows are the cases. Of imported
            pairs other than the model's own, all rows are cases.
        encoder: The encoder that any of the models was trained with, as in `load`.
        quantity: A function of one x, or its `FILE.py:NAME`, whose coverage is measured too. It
            returns a number, or a dictionary of numbers by name.
        seed: The seed of the cases, their noise and the posterior samples.
        out: The directory of the report. Defaults to a new one under `reports/` in the workspace.
        settings: Values for the fields of `EvaluationSettings`: `cases`, `samples`,
            `reference_cases`, `reference_samples`, `noise`, `missing`, `repeats` and `condition`.

    Returns:
        An `Evaluation` for one model, or a `ModelComparison` for a list. A model that fails a
        criterion raises no error: its result has `passed=False`.

    Raises:
        InputError: An argument or a setting is invalid, the models' set-ups differ, or neither
            a simulator nor ten held-out rows are available.
        SolveError: The simulation of a case failed.
        StorageError: A model or the dataset cannot be read.
    """
    # Loading a model is slow, so the arguments are validated first.
    evaluation_settings = validate_settings(EvaluationSettings, settings)
    model_references = model if isinstance(model, list | tuple) else [model]
    require(
        1 <= len(model_references) <= MAX_MODELS,
        f"model must list 1 to {MAX_MODELS} models, got {len(model_references)}.",
    )
    require_seed(seed)
    user_quantity = None if quantity is None else UserQuantity.load(quantity)

    device = "cpu" if get_ray_address() else None
    models = load_models(model_references, device, encoder)
    description = models[0].description
    evaluation_settings = apply_large_x_defaults(
        evaluation_settings, settings, description, LARGE_X_DEFAULTS
    )
    case_source = select_case_source(models[0], problem, dataset)
    noise = description.with_noise(evaluation_settings.noise).noise
    evaluators = [
        ModelEvaluator(
            model=loaded_model,
            shared_description=description,
            case_source=case_source,
            quantity=user_quantity,
            sampler=loaded_model.resolve_sampler_settings(sampler).sampler,
            seed=seed,
            settings=evaluation_settings,
            noise=noise,
        )
        for loaded_model in models
    ]
    output_directory = create_report_directory(out, description.name)
    cases = case_source.draw_cases(noise, Stream.EVALUATE, seed, evaluation_settings.cases)
    if isinstance(model, list | tuple):
        return _compare_models(evaluators, cases, output_directory)
    evaluation, _ = evaluators[0].evaluate(cases, output_directory)
    return evaluation


def _compare_models(
    evaluators: list[ModelEvaluator], cases: list[Case], output_directory: Path
) -> ModelComparison:
    evaluations = []
    figure_rows_by_model = {}
    for number, evaluator in enumerate(evaluators, 1):
        evaluation, figure_rows = evaluator.evaluate(cases, output_directory / str(number))
        evaluations.append(evaluation)
        figure_rows_by_model[f"{number}: {evaluation.model[-12:]}, {evaluation.view}"] = figure_rows
    comparison = ModelComparison(evaluations, output_directory / "report.html")
    figure = plot_model_comparison(evaluators[0].shared_description, figure_rows_by_model)
    write_report(comparison, {"comparison": figure})
    return comparison
