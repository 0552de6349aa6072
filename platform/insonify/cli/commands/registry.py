"""Commands for the model registry and MLflow."""

from typing import Annotated

from typer import Argument, Option

import insonify
from insonify.cli.options import JsonOption
from insonify.cli.output import format_models, print_result


def run_alias(
    model: Annotated[str, Argument(help="name/3, name@alias, or name for its newest version.")],
    name: Annotated[str, Argument(help="The alias, such as production.")],
    as_json: JsonOption = False,
) -> None:
    """Point an alias at a version of a model."""
    label = insonify.alias(model, name)
    print_result(as_json, {"model": label, "alias": name}, f"The alias {name} now means {label}.")


def run_models(as_json: JsonOption = False) -> None:
    """List every version of every model."""
    versions = insonify.models()
    print_result(as_json, {"models": versions}, format_models(versions))


def run_ui(port: Annotated[int, Option(help="A port on 127.0.0.1.")] = 5000) -> None:
    """Open MLflow's UI on this workspace."""
    insonify.ui(port)
