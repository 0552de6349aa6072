"""`sample`: a posterior from a model or a service, with its result file and figures."""

from __future__ import annotations  # Otherwise inspect.signature fails on the lazy imports.

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

import numpy as np

from insonify.core.config import Settings
from insonify.core.paths import PathLike, is_url
from insonify.core.result_warnings import emit_warning
from insonify.inference.client import Client
from insonify.inference.posterior import DEFAULT_SAMPLES, Posterior
from insonify.io.measurement_sources import Measurement
from insonify.io.result_files import prepare_output_path
from insonify.modalities.conditions import expand_condition
from insonify.modalities.option_parsing import parse_options, require_known_options
from insonify.modalities.options import OptionArguments
from insonify.modalities.registry import get_handler
from insonify_sims.problem import Array, InputError, Params, Problem, require

if TYPE_CHECKING:
    from insonify.inference.encoders import EncoderLike
    from insonify.inference.model import Model
    from insonify.inference.predictive_check import PredictiveCheck
    from insonify.simulation.catalog import ProblemLike


def sample(
    model: Model | Client | PathLike,
    measurement: Measurement,
    n: int = DEFAULT_SAMPLES,
    *,
    sampler: str | None = None,
    seed: int | None = None,
    allow_atypical: bool = False,
    check: bool = False,
    problem: ProblemLike | None = None,
    encoder: EncoderLike | None = None,
    out: PathLike | None = None,
    settings: Settings = None,
    warn: bool = True,
    **options: Unpack[OptionArguments],
) -> Posterior:
    """Sample the posterior of a measurement, and optionally check and save it.

    Args:
        model: A `Model`, a `Client`, a service's URL, or a reference that `load` takes.
        measurement: An array, or a file as `PATH` or `PATH:VARIABLE`. It has y's shape and unit
            unless `options` say otherwise, with a leading axis for a batch and NaN where missing.
        n: The number of samples per measurement.
        sampler: "ald", "ode" or "importance". By default, the model's own.
        seed: The random seed. By default a new one, which the result records.
        allow_atypical: Whether to sample a measurement that is far outside the training data.
        check: Whether to run the posterior predictive check, which solves for up to 16 x per
            measurement. Its result is `Posterior.check`.
        problem: The simulator for `check`. By default, the one that the model was trained on.
        encoder: The encoder that the model was trained with, as in `load`.
        out: A .npz, .mat, .h5, .hdf5 or .csv file to write. The figure is saved beside it as
            `STEM.png`, and that of the check as `STEM-check.png`.
        settings: Sampler settings that replace the model's. A service takes none.
        warn: Whether to issue the result's `warning` as a `PosteriorWarning`.
        **options: Preprocessing options, such as `scale`, `pixel`, `mask` or `reference`.
            `condition={name: value}` sets known nuisance parameters. With `repeats=True`, the
            leading axis holds repeats of one specimen, which give one posterior.

    Returns:
        The posterior, with `samples` of shape [n, *x.shape], or [batch, n, *x.shape].

    Raises:
        AtypicalError: If a measurement is far outside the training data.
        InputError: If an argument or the measurement is invalid.
        StorageError: If the model is damaged or unfinished.
        SolveError: If a solve of the check fails.
    """
    require_known_options(
        options,
        (
            "n",
            "sampler",
            "seed",
            "allow_atypical",
            "check",
            "problem",
            "encoder",
            "out",
            "settings",
        ),
    )
    path = None
    if out is not None:
        path = prepare_output_path(out, measurement, options.get("mask"), options.get("before"))
    require(check or problem is None, "problem applies only with check.")
    source = _resolve_source(model, settings, encoder)
    draw_samples: Callable[..., Posterior] = partial(source.sample, sampler=sampler, warn=False)
    draw_with_progress = draw_samples
    if not isinstance(source, Client):
        draw_samples = partial(draw_samples, settings=settings)
        draw_with_progress = partial(draw_samples, progress=True)
    # The check solves for x as the model defines it, so the reference is applied after the check.
    parsed_options = parse_options(options, source.description)
    reference = parsed_options.reference
    options["reference"] = None
    check_problem = None
    if check:
        check_problem = _resolve_check_problem(source, problem, parsed_options.condition or {})

    posterior = draw_with_progress(measurement, n, seed, allow_atypical=allow_atypical, **options)
    if check_problem:
        figure_path = get_check_figure_path(path) if path else None
        result = _check_posterior(posterior, check_problem, draw_samples, figure_path)
        posterior = replace(posterior, check=result)
    if reference is not None:
        posterior = posterior.absolute(reference)
    if path:
        posterior.save(path)
        posterior.plot(path.with_suffix(".png"))
    if warn:
        emit_warning(posterior.warning)
    return posterior


def get_check_figure_path(out: Path) -> Path:
    """Return the path of the check's figure that belongs to the result file `out`."""
    return out.with_name(f"{out.stem}-check.png")


def _resolve_source(
    model: Model | Client | PathLike, settings: Settings, encoder: EncoderLike | None
) -> Model | Client:
    if is_url(model):
        model = Client(str(model))
    if isinstance(model, Client):
        require(
            not settings, "A service samples with its model's own settings; it takes no others."
        )
        require(encoder is None, "A service has loaded its own encoder: omit encoder.")
        return model
    # PyTorch takes seconds to import, and a client does not need it.
    from insonify.inference.model import load

    return load(model, encoder=encoder)


def _resolve_check_problem(
    source: Model | Client, problem: ProblemLike | None, condition: Params
) -> Problem:
    from insonify.inference.predictive_check import get_predictor
    from insonify.simulation.catalog import find_model_problem

    if isinstance(source, Client):
        resolved_problem = find_model_problem(source.description, "", problem)
    else:
        resolved_problem = source.resolve_problem(problem)
    if resolved_problem is None:
        raise InputError("The check needs the model's simulator: name it with --problem.")
    # Fail before sampling if the problem cannot solve for a sampled x.
    get_predictor(resolved_problem, condition)
    return resolved_problem


def _check_posterior(
    posterior: Posterior,
    problem: Problem,
    draw_samples: Callable[..., Posterior],
    figure_path: Path | None,
) -> PredictiveCheck:
    from insonify.inference.predictive_check import run_predictive_check

    description = posterior.description
    repeats = posterior.repeats
    deviations: Array | float = 0.0
    if repeats is not None and description.noise:
        # The deviations from the mean are independent of it, so a replica may reuse them.
        deviations = repeats - posterior.measurement
        low, high = (level / len(repeats) ** 0.5 for level in description.noise.levels)
        description = description.with_noise((low, high))

    def sample_replicas(replicas: Array, condition: Params) -> Array:
        draw = partial(draw_samples, condition=condition, repeats=repeats is not None)
        # Not as a batch: a batch of some views has the shape of one larger view.
        posteriors = [
            draw(y + deviations, n=1, seed=index, allow_atypical=True)
            for index, y in enumerate(replicas)
        ]
        return np.concatenate([replica_posterior.samples for replica_posterior in posteriors])

    batch = posterior.measurement.reshape(-1, *description.y.shape)
    samples = posterior.samples.reshape(len(batch), -1, *description.x.shape)
    conditions = expand_condition(posterior.options, len(batch))
    result = run_predictive_check(problem, description, batch, samples, conditions, sample_replicas)
    if figure_path:
        from insonify.plotting.residuals import plot_residuals

        plotter = get_handler(description).create_plotter()
        plot_residuals(plotter, batch, result.predicted, result.noise).savefig(figure_path)
    return replace(result, figure_path=figure_path)
