"""The command for structural design."""

from typing import Annotated

from typer import Argument, Option

import insonify
from insonify.cli.options import (
    AssignmentsOption,
    ConfigOption,
    JsonOption,
    ReportDirectoryOption,
    SeedOption,
    load_settings,
)
from insonify.cli.output import print_report


def run_design(
    kind: Annotated[str, Argument(help="material or shape.")],
    case: Annotated[str, Argument(help="sound, vibration, plate, or a TOML file of your own.")],
    out: ReportDirectoryOption = None,
    workers: Annotated[
        int | None, Option(help="Concurrent trials. Default: one for each core.")
    ] = None,
    seed: SeedOption = 0,
    config: ConfigOption = None,
    assignments: AssignmentsOption = None,
    as_json: JsonOption = False,
) -> None:
    """Find the material layout or shape that makes a structure quietest."""
    settings = load_settings(config, assignments)
    result = insonify.design(kind, case, out, workers=workers, seed=seed, settings=settings)
    print_report(as_json, result)
