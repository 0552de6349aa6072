"""Commands that list problems, simulate them and build datasets, and the demo."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import insonify
from insonify.cli.detach import try_run_as_job
from insonify.cli.options import (
    AssignmentsOption,
    ConfigOption,
    DetachOption,
    JsonOption,
    ProblemArgument,
    ReportDirectoryOption,
    SeedOption,
    load_settings,
)
from insonify.cli.output import (
    format_imported_quantity,
    format_problem,
    format_simulation,
    print_report,
    print_result,
)

DatasetOutputOption = Annotated[
    str, Option("--out", "-o", help="The dataset's directory or s3:// URI.")
]
RanksOption = Annotated[int, Option(help="MPI ranks, and so cores, for each solve.")]


def run_demo(
    n: Annotated[int | None, Option("-n", help="Simulations. Default: 8000.")] = None,
    minutes: Annotated[float | None, Option(help="Training time. Default: 2.25.")] = None,
    out: ReportDirectoryOption = None,
    as_json: JsonOption = False,
) -> None:
    """Run the whole pipeline on `inclusion`, ending in a report."""
    arguments: dict[str, Any] = {"n": n, "minutes": minutes}
    overrides = {name: value for name, value in arguments.items() if value is not None}
    print_report(as_json, insonify.demo(out=out, **overrides))


def run_problems(as_json: JsonOption = False) -> None:
    """List the problems, with shapes, units and settings."""
    problems = insonify.problems()
    print_result(as_json, {"problems": problems}, "\n".join(map(format_problem, problems)))


def run_simulate(
    problem: ProblemArgument,
    out: Annotated[Path, Option("--out", "-o", help="The npz, mat or h5 file to write.")],
    params: Annotated[
        Path | None, Option(help="A JSON file. Default: a draw from the prior.")
    ] = None,
    x: Annotated[str | None, Option("--x", help="A file with the x to solve for.")] = None,
    seed: SeedOption = 0,
    ranks: RanksOption = 1,
    config: ConfigOption = None,
    assignments: AssignmentsOption = None,
    as_json: JsonOption = False,
) -> None:
    """Solve once, and write x, y_clean and the noisy y."""
    settings = load_settings(config, assignments)
    simulation = insonify.simulate(
        problem, params=params, x=x, seed=seed, ranks=ranks, out=out, settings=settings
    )
    record = {"out": str(out), "params": simulation.params, "noise": simulation.noise}
    print_result(as_json, record, format_simulation(record))


def run_generate(
    problem: ProblemArgument,
    n: Annotated[int, Option("-n", help="Simulations that the dataset should hold.")],
    out: DatasetOutputOption,
    seed: SeedOption = 0,
    workers: Annotated[
        int | None, Option(help="Maximum concurrent solves. Default: every core.")
    ] = None,
    ranks: RanksOption = 1,
    solve_minutes: Annotated[
        float | None, Option(help="The timeout of one solve. Default: 20 times the slowest.")
    ] = None,
    config: ConfigOption = None,
    assignments: AssignmentsOption = None,
    detach: DetachOption = False,
    as_json: JsonOption = False,
) -> None:
    """Simulate a dataset; run again, resume, extend or repair it."""
    if try_run_as_job(detach, as_json):
        return
    settings = load_settings(config, assignments)
    dataset = insonify.generate(
        problem,
        n,
        out,
        seed=seed,
        workers=workers,
        ranks=ranks,
        solve_minutes=solve_minutes,
        settings=settings,
    )
    record = {"out": out, "rows": dataset.row_count, "digest": dataset.digest}
    if dataset.lost_prior:
        record["lost_prior"] = dataset.lost_prior.to_record()
    print_result(as_json, record, f"{out} holds {dataset.row_count:,} simulations.")


def run_import(
    files: Annotated[list[Path], Argument(help="npz, HDF5, MATLAB or Parquet files with x and y.")],
    out: DatasetOutputOption,
    config: ConfigOption = None,
    assignments: AssignmentsOption = None,
    as_json: JsonOption = False,
) -> None:
    """Make a dataset from pairs that were simulated or measured elsewhere."""
    dataset = insonify.import_pairs(files, out, settings=load_settings(config, assignments))
    description = dataset.description
    noise_text = "noise is added in training" if description.noise else "taken as already noisy"
    lines = [
        f"{out} holds {dataset.size:,} pairs.",
        f"  x: {format_imported_quantity(description.x)}",
        f"  y: {format_imported_quantity(description.y)} ({noise_text})",
    ]
    record = {"out": out, "rows": dataset.size, "digest": dataset.digest}
    print_result(as_json, record, "\n".join(lines))
