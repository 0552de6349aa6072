"""Commands that turn posteriors and scans of known phantoms into numbers."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import insonify
from insonify.cli.options import (
    AssignmentsOption,
    ConfigOption,
    JsonOption,
    ProblemArgument,
    add_preprocessing_options,
    load_settings,
)
from insonify.cli.output import format_region, print_result


def run_measure(
    posterior: Annotated[Path, Argument(help="The npz, mat or h5 file that sample wrote.")],
    disc: Annotated[
        str | None, Option(metavar="X,Y,RADIUS", help="A region, in the picture's coordinates.")
    ] = None,
    box: Annotated[
        str | None, Option(metavar="EDGES", help="Or LEFT,RIGHT,BOTTOM,TOP; START,END on a line.")
    ] = None,
    mask: Annotated[
        str | None, Option(metavar="FILE", help="Or an array that is not zero in the region.")
    ] = None,
    channel: Annotated[str | None, Option(help="The channel or scalar, if x has several.")] = None,
    threshold: Annotated[
        str | None, Option(metavar="NUMBER", help="In x's unit. Default: the half maximum.")
    ] = None,
    below: Annotated[bool, Option("--below", help="Count values below the threshold.")] = False,
    level: Annotated[float, Option(help="The probability that an interval holds.")] = 0.9,
    as_json: JsonOption = False,
) -> None:
    """Give a region's mean, contrast and area, with intervals."""
    summary = insonify.measure(
        posterior,
        disc=disc,
        box=box,
        mask=mask,
        channel=channel,
        threshold=threshold,
        below=below,
        level=level,
    )
    print_result(as_json, summary.to_json(), format_region(summary))


@add_preprocessing_options
def run_fit_errors(
    problem: ProblemArgument,
    scans: Annotated[list[str], Argument(help="Measurements of known phantoms.")],
    x: Annotated[
        list[str] | None,
        Option("--x", metavar="FILE", help="Each scan's specimen, or one for all."),
    ] = None,
    y_clean: Annotated[
        list[str] | None, Option(metavar="FILE", help="Or its simulated, noise-free measurement.")
    ] = None,
    config: ConfigOption = None,
    assignments: AssignmentsOption = None,
    as_json: JsonOption = False,
    **options: Any,
) -> None:
    """Fit the sizes of model errors to scans, and print them as a setting."""
    settings = load_settings(config, assignments)
    fit = insonify.fit_errors(
        problem, scans, x=x or (), y_clean=y_clean or (), settings=settings, **options
    )
    comment = f"# Beside white noise with a standard deviation of {fit.noise_std:.3g}."
    print_result(as_json, asdict(fit), f"{comment}\n{fit.to_toml()}")
