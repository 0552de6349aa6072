"""A result's tables, and its report: an HTML page with figures, and a JSON file."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from insonify_training.storage.paths import Location

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Table(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]


class Result(Protocol):
    """What the CLI prints and `write_report` writes."""

    @property
    def report(self) -> Path: ...
    @property
    def title(self) -> str: ...
    @property
    def verdict(self) -> str: ...
    def tables(self) -> list[Table]: ...
    def to_json(self) -> dict[str, Any]: ...


def write_report(
    result: Result, figures: Mapping[str, Figure], json_name: str = "evaluation.json"
) -> list[Path]:
    """Write `result.report`, with the JSON file and `NAME.png` beside it; return their paths."""
    directory = result.report.parent
    figure_paths = [directory / f"{name}.png" for name in figures]
    for figure, path in zip(figures.values(), figure_paths, strict=True):
        figure.savefig(path)
    result.report.write_text(_render_page(result, list(figures)), encoding="utf-8")
    json_path = directory / json_name
    Location.parse(json_path).write_json(result.to_json())
    return [result.report, json_path, *figure_paths]


def _render_page(result: Result, figure_names: list[str]) -> str:
    from jinja2 import Environment, PackageLoader, StrictUndefined

    environment = Environment(
        loader=PackageLoader("insonify.plotting"),
        autoescape=True,
        trim_blocks=True,
        undefined=StrictUndefined,
    )
    return environment.get_template("report.html.jinja").render(
        title=result.title,
        verdict=result.verdict,
        figure_names=figure_names,
        tables=result.tables(),
    )
