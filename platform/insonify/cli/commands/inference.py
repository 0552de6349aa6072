"""Commands that estimate x from a measurement, locally or as a service."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import insonify
from insonify.cli.options import (
    AssignmentsOption,
    ConditionOption,
    ConfigOption,
    EncoderOption,
    JsonOption,
    ProblemArgument,
    ProblemOption,
    RepeatsOption,
    SamplerOption,
    add_preprocessing_options,
    load_settings,
)
from insonify.cli.output import format_inversion, format_posterior, format_tracking, print_result

if TYPE_CHECKING:
    from insonify.inference.posterior import Posterior

MeasurementArgument = Annotated[
    str, Argument(help="npy, npz, mat, HDF5, TIFF, CSV or text; FILE:variable selects an array.")
]
OutputFileOption = Annotated[
    Path, Option("--out", "-o", help="The npz, mat, h5 or csv file to write.")
]


@add_preprocessing_options
def run_sample(
    model: Annotated[
        str, Argument(help="name, name@alias, name/3, a directory or a service's URL.")
    ],
    measurement: MeasurementArgument,
    out: OutputFileOption,
    n: Annotated[int, Option("-n", help="Samples for each measurement.")] = 100,
    sampler: SamplerOption = None,
    seed: Annotated[int | None, Option(help="Default: a random one, stored in the output.")] = None,
    allow_atypical: Annotated[
        bool, Option("--allow-atypical", help="Sample a measurement far outside the training data.")
    ] = False,
    check: Annotated[
        bool, Option("--check", help="Solve for some samples, and show the residual.")
    ] = False,
    condition: ConditionOption = None,
    repeats: RepeatsOption = False,
    problem: ProblemOption = None,
    encoder: EncoderOption = None,
    config: ConfigOption = None,
    assignments: AssignmentsOption = None,
    as_json: JsonOption = False,
    **options: Any,
) -> None:
    """Sample the posterior of a measurement, and plot it."""
    posterior = insonify.sample(
        model,
        measurement,
        n,
        sampler=sampler,
        seed=seed,
        allow_atypical=allow_atypical,
        check=check,
        condition=condition,
        repeats=repeats,
        problem=problem,
        encoder=encoder,
        out=out,
        settings=load_settings(config, assignments),
        warn=False,
        **options,
    )
    record = _build_posterior_record(posterior, n, out)
    print_result(as_json, record, format_posterior(record, posterior))


def _build_posterior_record(posterior: Posterior, sample_count: int, out: Path) -> dict[str, Any]:
    record = {
        "out": str(out),
        "picture": str(out.with_suffix(".png")),
        "n": sample_count,
        "model": posterior.model,
        "sampler": posterior.sampler,
        "seed": posterior.seed,
        "warning": posterior.warning,
        "typicality": posterior.typicality,
        "options": posterior.options,
        "note": posterior.note,
        **posterior.derived.to_json(),
    }
    if check := posterior.check:
        record["check"] = {
            "ratio": check.ratio,
            "usual": check.usual,
            "max_ratio": check.max_ratio,
            "outcome": check.outcome,
            "passed": check.passed,
            "verdict": check.verdict,
            "picture": str(check.figure_path),
        }
    return record


@add_preprocessing_options
def run_invert(
    problem: ProblemArgument,
    measurement: MeasurementArgument,
    method: Annotated[str, Option(help="A method that `problems` lists.")],
    out: OutputFileOption,
    config: ConfigOption = None,
    assignments: AssignmentsOption = None,
    as_json: JsonOption = False,
    **options: Any,
) -> None:
    """Estimate x by a classical method."""
    settings = load_settings(config, assignments)
    inversion = insonify.invert(
        problem, measurement, method=method, out=out, settings=settings, warn=False, **options
    )
    record = {
        "out": str(out),
        "picture": str(out.with_suffix(".png")),
        "method": method,
        **inversion.get_metadata(),
    }
    print_result(as_json, record, format_inversion(record, inversion))


def run_track(
    before: Annotated[str, Argument(help="The first RF or IQ frame, as FILE or FILE:variable.")],
    after: Annotated[str, Argument(help="The second frame.")],
    pixel: Annotated[
        str, Option(metavar="HEIGHT,WIDTH", help="The spacing of samples and of lines, in mm.")
    ],
    out: Annotated[Path, Option("--out", "-o", help="The npz, mat or h5 file to write.")],
    window: Annotated[
        str | None, Option(metavar="MM", help="The side of a window. Default: 12 speckles in it.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Estimate the displacement between two ultrasound frames, for `sample`."""
    field = insonify.track(before, after, pixel, window=window, out=out)
    record = {"out": str(out), "picture": str(out.with_suffix(".png")), **field.summarize()}
    print_result(as_json, record, format_tracking(record))


def run_serve(
    models: Annotated[list[str], Argument(help="Each is name, name@alias, name/3 or a directory.")],
    host: Annotated[str, Option(help="Any but loopback needs INSONIFY_TOKEN.")] = "127.0.0.1",
    port: Annotated[int, Option(help="0 selects a free port.")] = 8000,
    encoder: EncoderOption = None,
    config: ConfigOption = None,
    assignments: AssignmentsOption = None,
    as_json: JsonOption = False,
) -> None:
    """Serve posteriors over HTTP, with a web page, until Ctrl-C."""
    settings = load_settings(config, assignments)
    with insonify.serve(
        models, host=host, port=port, encoder=encoder, settings=settings
    ) as service:
        text = f"Serving {', '.join(service.models)} at {service.url}; Ctrl-C stops it."
        print_result(as_json, {"url": service.url, "models": service.models}, text)
        service.wait()
