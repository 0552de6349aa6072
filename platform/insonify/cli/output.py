"""Formatting of what commands print on standard output."""

import json
import math
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Console
from rich.table import Table

from insonify.core.numbers import format_to_resolution
from insonify.io.option_records import format_options

if TYPE_CHECKING:
    from insonify.inference.classical import Inversion
    from insonify.inference.posterior import Posterior
    from insonify.inference.regions import RegionSummary
    from insonify.plotting.report import Result
    from insonify_sims.problem import Quantity

type Record = Mapping[str, Any]
"""A JSON object, as `--json` prints it."""

MAX_PARAMS_WIDTH = 300
MODEL_COLUMNS = ("problem", "network", "view", "noise", "missing", "steps")

_console = Console(markup=False, highlight=False, emoji=False)


def print_result(as_json: bool, record: Record, text: str) -> None:
    """Print `record` as one line of JSON if `as_json`, and `text` otherwise."""
    print(json.dumps(record, default=lambda array: array.tolist()) if as_json else text, flush=True)


def print_report(as_json: bool, result: Result) -> None:
    """Print the tables, verdict and report path of `demo`, `evaluate`, `tune` or `design`."""
    tables = [
        f"{table.title}\n{format_table(table.header, table.rows)}" for table in result.tables()
    ]
    text = "\n".join(["", *tables, result.verdict, f"Report: {result.report}"])
    print_result(as_json, result.to_json(), text)


def format_imported_quantity(quantity: Quantity) -> str:
    """Describe x or y, with what `import` has recognized in its values."""
    text = str(quantity) if quantity.grid else f"scalars {quantity}"
    if quantity.phases:
        text += f"; takes only {', '.join(f'{phase:g}' for phase in quantity.phases)}"
    if quantity.background is not None:
        text += f"; continuous bodies in an exact background of {quantity.background:g}"
    return f"{text}; in double precision" if quantity.offsets else text


def format_table(header: Sequence[str], rows: Iterable[Iterable[object]]) -> str:
    table = Table(*header, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for column in table.columns:
        column.overflow = "fold"
    for row in rows:
        table.add_row(*map(str, row))
    with _console.capture() as capture:
        _console.print(table)
    return capture.get()


def format_problem(problem: Record) -> str:
    from insonify_sims.problem import Quantity

    lines = [
        f"{problem['name']}: {problem['summary']}",
        f"  x: {Quantity(**problem['x'])}",
        f"  y: {Quantity(**problem['y'])}",
    ]
    if len(problem["views"]) > 1:
        lines.append(f"  views: {', '.join(problem['views'])}")
    lines.append(f"  classical methods: {', '.join(problem['methods'])}\n")
    rows = [
        [name, setting["default"], setting["meaning"]]
        for name, setting in problem["settings"].items()
    ]
    lines.append(format_table(["setting", "default", "meaning"], rows))
    return "\n".join(lines)


def format_simulation(record: Record) -> str:
    from insonify_training.storage.json_files import to_json_value

    details = []
    if record["params"]:
        params = str(json.loads(json.dumps(record["params"], default=to_json_value)))
        details.append(textwrap.shorten(params, MAX_PARAMS_WIDTH, placeholder=" ..."))
    if record["noise"]:
        details.append(f"noise level {record['noise']:.3g}")
    suffix = f": {', '.join(details)}" if details else ""
    return f"Wrote {record['out']}{suffix}."


def format_posterior(record: Record, posterior: Posterior) -> str:
    scores = posterior.typicality
    typicality = f"{scores:.2g}" if isinstance(scores, float) else f"{min(scores):.2g} at least"
    lines = [
        f"Wrote {record['out']} and {record['picture']}: "
        f"{record['n']:,} samples from {posterior.model}.",
        *_format_preprocessing(posterior),
        f"Typicality: {typicality}. {posterior.warning}".rstrip(),
    ]
    if posterior.derived.summary:
        lines.append(posterior.derived.summary)
    if not posterior.description.x.grid and posterior.mean.ndim == 1:
        lines.append(_format_scalar_statistics(posterior))
    if check := record.get("check"):
        lines.append(f"{check['verdict']} See {check['picture']}.")
    return "\n".join(lines)


def format_inversion(record: Record, inversion: Inversion) -> str:
    lines = [f"Wrote {record['out']} and {record['picture']}.", *_format_preprocessing(inversion)]
    if inversion.derived.summary:
        lines.append(inversion.derived.summary)
    if inversion.warning:
        lines.append(inversion.warning)
    return "\n".join(lines)


def format_tracking(record: Record) -> str:
    rows, columns = record["shape"]
    height, width = record["pixel"]
    lines = [
        f"Wrote {record['out']} and {record['picture']}: {rows} x {columns} windows, "
        f"{height:.3g} x {width:.3g} mm apart, of which {record['valid_fraction']:.0%} are valid.",
        f"Medians: compression {record['strain']:.2%}, correlation {record['correlation']:.3f}, "
        f"axial error {1000 * record['std']:.2g} um.",
        record["note"],
    ]
    return "\n".join(lines).rstrip()


def format_region(summary: RegionSummary) -> str:
    """Return a table for each measurement."""
    import numpy as np

    units = {
        "mean": summary.unit,
        "difference": summary.unit,
        "contrast": "",
        "area": summary.area_unit,
    }
    header = ["", "median", *(f"{50 * (1 + sign * summary.level):g}%" for sign in (-1, 1)), "unit"]
    count = np.size(summary.mean.median)
    lines = []
    for index in range(count):
        rows = []
        for name, unit in units.items():
            if interval := getattr(summary, name):
                median, low, high = np.reshape(interval, (3, -1))[:, index]
                cells = (format_to_resolution(value, high - low) for value in (median, low, high))
                rows.append([name, *cells, unit])
        lines += [f"Measurement {index + 1}"] * (count > 1)
        lines.append(format_table(header, rows).rstrip())
        if summary.threshold is not None:
            threshold, below, probability = (
                np.broadcast_to(value, count)[index]
                for value in (summary.threshold, summary.below, summary.probability)
            )
            limit = f"{'below' if below else 'above'} {threshold:.4g} {summary.unit}".rstrip()
            lines += [f"The area is that of the region's values {limit}."] * bool(summary.area)
            lines.append(f"The mean is {limit} in {probability:.1%} of the samples.")
    return "\n".join(lines)


def _format_preprocessing(result: Posterior | Inversion) -> list[str]:
    """Return a line with the applied options, and one with the reader's note if there is one."""
    options = f"Options: {format_options(result.options) or 'none'}"
    return [options, result.note] if result.note else [options]


def _format_scalar_statistics(posterior: Posterior) -> str:
    x = posterior.description.x
    lower, upper = posterior.quantile([0.05, 0.95])
    columns = zip(x.channels, x.units, posterior.mean, posterior.std, lower, upper, strict=True)
    rows = [
        [
            channel,
            format_to_resolution(mean, std),
            f"{std:.4g}",
            *(format_to_resolution(end, std) for end in interval),
            unit,
        ]
        for channel, unit, mean, std, *interval in columns
    ]
    return format_table(["", "mean", "std", "5%", "95%", "unit"], rows).rstrip()


def format_models(versions: Sequence[Record]) -> str:
    if not versions:
        return "No models yet: train makes one."
    table = format_table(["model", *MODEL_COLUMNS], map(_format_model_row, versions))
    shapes = {
        f"{version.get('problem')}: {version.get('x')}, from {version.get('y')}"
        for version in versions
    }
    return "\n".join([table, *sorted(shapes)])


def _format_model_row(version: Record) -> list[object]:
    label = " @".join([f"{version['name']}/{version['version']}", *version["aliases"]])
    return [label, *(version.get(column, "") for column in MODEL_COLUMNS)]


def format_status(entries: Sequence[Record]) -> str:
    if not entries:
        return "Nothing has run yet."
    header = ["what", "state", "done", "per second", "failures", "workers", "left"]
    lines = [format_table(header, map(_format_status_row, entries))]
    for entry in entries:
        if entry["error"]:
            lines.append(f"{entry['job'] or entry['what']}: {entry['error']}")
    return "\n".join(lines).rstrip()


def _format_status_row(entry: Record) -> list[object]:
    from insonify.core.progress import format_duration

    return [
        entry["what"] if entry["job"] is None else f"{entry['what']}\n{entry['job']}",
        entry["state"],
        "" if entry["progress"] is None else f"{math.floor(100 * entry['progress'])}%",
        "" if entry["rate"] is None else _format_rate(entry["rate"], entry["unit"] or ""),
        "" if entry["failures"] is None else entry["failures"],
        "" if entry["workers"] is None else entry["workers"],
        "" if entry["seconds_left"] is None else format_duration(entry["seconds_left"]),
    ]


def _format_rate(rate: float, unit: str) -> str:
    decimals = 2 if rate < 10 else 0
    return f"{rate:,.{decimals}f} {unit}"


def format_nodes(nodes: Sequence[Record]) -> str:
    rows = [
        [node["host"], node["cores"], node["gpus"], f"{node['memory'] / 1e9:.1f}"] for node in nodes
    ]
    return format_table(["node", "cores", "GPUs", "GB"], rows)


def format_health_check(report: Record) -> str:
    rows = [
        [rank, worker["host"], worker["device"], f"{worker['gradient_difference']:.1e}"]
        for rank, worker in enumerate(report["workers"])
    ]
    return "\n".join(
        [
            format_nodes(report["nodes"]),
            format_table(["worker", "node", "device", "gradient against one worker's"], rows),
            f"Passed: every node has the same libraries and writes to {report['storage']}, "
            "MLflow answers, and the workers agree.",
        ]
    )
