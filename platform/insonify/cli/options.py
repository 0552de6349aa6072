"""Arguments and options that several commands share."""

import inspect
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from insonify.modalities.options import COVARIATE_OPTIONS, PreprocessingOptions

ProblemArgument = Annotated[str, Argument(help="A name that `problems` lists, or FILE.py:NAME.")]
ProblemOption = Annotated[
    str | None, Option("--problem", help="The simulator, as FILE.py:NAME. Default: the model's.")
]
EncoderOption = Annotated[
    str | None, Option("--encoder", help="Your own encoder of y, as FILE.py:NAME.")
]
SeedOption = Annotated[int, Option(help="The random seed.")]
SamplerOption = Annotated[
    str | None, Option(help="ald, ode or importance. Default: the model's own.")
]
ReportDirectoryOption = Annotated[
    Path | None, Option("--out", "-o", help="A directory for the report.")
]
ConfigOption = Annotated[Path | None, Option(help="A TOML file of settings.")]
AssignmentsOption = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="A setting; may be repeated.")
]
JsonOption = Annotated[bool, Option("--json", help="Print one JSON object.")]
_METADATA = {option.name: option.metadata for option in fields(PreprocessingOptions)}
ConditionOption = Annotated[list[str] | None, Option("--condition", **_METADATA["condition"])]
RepeatsOption = Annotated[bool, Option("--repeats", help=_METADATA["repeats"]["help"])]
DetachOption = Annotated[bool, Option("--detach", help="Run on the cluster as a job, and return.")]


def add_preprocessing_options[F: Callable[..., None]](command: F) -> F:
    """Replace the command's `**options` with one flag for each preprocessing option.

    Values stay strings, so that the parser for Python and HTTP handles them too.
    """
    signature = inspect.signature(command)
    *parameters, _ = signature.parameters.values()
    flags = [
        inspect.Parameter(
            option.name,
            inspect.Parameter.POSITIONAL_OR_KEYWORD,
            default=None,
            annotation=Annotated[
                str | None, Option(f"--{option.name.replace('_', '-')}", **option.metadata)
            ],
        )
        for option in fields(PreprocessingOptions)
        if option.name not in COVARIATE_OPTIONS
    ]
    index = list(signature.parameters).index("config")
    parameters[index:index] = flags
    command.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    return command


def load_settings(config: Path | None, assignments: list[str] | None) -> dict[str, Any]:
    """Return the settings of `--config`, overridden by those of `--set`."""
    # Imported here, so that --help loads neither pydantic nor NumPy.
    from insonify.core.config import read_settings

    return read_settings(config, assignments)
