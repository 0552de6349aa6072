"""Commands that train, evaluate and tune models."""

from functools import partial
from typing import Annotated

from typer import Argument, Option

import insonify
from insonify.cli.detach import try_run_as_job
from insonify.cli.options import (
    AssignmentsOption,
    ConfigOption,
    DetachOption,
    EncoderOption,
    JsonOption,
    ProblemOption,
    ReportDirectoryOption,
    SamplerOption,
    SeedOption,
    load_settings,
)
from insonify.cli.output import print_report, print_result


def run_train(
    dataset: Annotated[str, Argument(help="A directory or s3:// URI from `generate` or `import`.")],
    name: Annotated[str, Option(help="The model's name in the registry.")],
    minutes: Annotated[float | None, Option(help="Limit over all resumes. Default: 10.")] = None,
    steps: Annotated[int | None, Option(help="An exact number of steps instead.")] = None,
    workers: Annotated[int | None, Option(help="Default: one for each GPU, or one.")] = None,
    memory: Annotated[
        float | None, Option(help="GB of rows in each worker. Default: half of its memory.")
    ] = None,
    preset: Annotated[
        str | None, Option(help="thesis: its NCSNv2 recipe. paper: Ko et al.'s for bubbles.")
    ] = None,
    encoder: EncoderOption = None,
    config: ConfigOption = None,
    assignments: AssignmentsOption = None,
    detach: DetachOption = False,
    as_json: JsonOption = False,
) -> None:
    """Train a new version of a model, or resume or continue one."""
    if try_run_as_job(detach, as_json):
        return
    model = insonify.train(
        dataset,
        name,
        minutes=minutes,
        steps=steps,
        workers=workers,
        memory=memory,
        preset=preset,
        encoder=encoder,
        settings=load_settings(config, assignments),
    )
    metadata = model.core.training
    text = (
        f"Registered {model.label}: {metadata['steps']:,} steps, "
        f"validation loss {metadata['validation_loss']:.4g}."
    )
    print_result(as_json, {"model": model.label, **metadata}, text)


def run_evaluate(
    models: Annotated[list[str], Argument(help="One model, or several to compare.")],
    sampler: SamplerOption = None,
    problem: ProblemOption = None,
    dataset: Annotated[str | None, Option(help="Use its held-out rows, not simulations.")] = None,
    quantity: Annotated[
        str | None, Option(help="A function of x whose coverage to measure, as FILE.py:NAME.")
    ] = None,
    seed: SeedOption = 0,
    out: ReportDirectoryOption = None,
    encoder: EncoderOption = None,
    config: ConfigOption = None,
    assignments: AssignmentsOption = None,
    detach: DetachOption = False,
    as_json: JsonOption = False,
) -> None:
    """Measure accuracy and calibration on unseen simulations."""
    if try_run_as_job(detach, as_json):
        return
    evaluate = partial(
        insonify.evaluate,
        sampler=sampler,
        problem=problem,
        dataset=dataset,
        encoder=encoder,
        quantity=quantity,
        seed=seed,
        out=out,
        settings=load_settings(config, assignments),
    )
    print_report(as_json, evaluate(list(models)) if len(models) > 1 else evaluate(models[0]))


def run_tune(
    model: Annotated[str, Argument(help="name, name@alias, name/3 or a directory.")],
    what: Annotated[str, Option(help="sampling, or training.")] = "sampling",
    trials: Annotated[
        int | None, Option(help="Over all resumes. Default: 60 for sampling, 16 for training.")
    ] = None,
    sampler: Annotated[str | None, Option(help="Tune only ald or ode. Default: both.")] = None,
    name: Annotated[str | None, Option(help="Register under this name, not the model's.")] = None,
    problem: ProblemOption = None,
    dataset: Annotated[
        str | None, Option(help="For training or held-out rows. Default: the model's.")
    ] = None,
    workers: Annotated[int | None, Option(help="Default: one for each GPU, or core.")] = None,
    seed: SeedOption = 0,
    out: ReportDirectoryOption = None,
    encoder: EncoderOption = None,
    config: ConfigOption = None,
    assignments: AssignmentsOption = None,
    detach: DetachOption = False,
    as_json: JsonOption = False,
) -> None:
    """Search for better settings, and register a new version if they are."""
    if try_run_as_job(detach, as_json):
        return
    result = insonify.tune(
        model,
        what=what,
        trials=trials,
        sampler=sampler,
        name=name,
        problem=problem,
        dataset=dataset,
        encoder=encoder,
        workers=workers,
        seed=seed,
        out=out,
        settings=load_settings(config, assignments),
    )
    print_report(as_json, result)
