"""`submit`: parse a command line, and run it as a job on the cluster."""

import shlex
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import typer

from insonify.cli import app
from insonify.cluster.jobs import CODE_OPTIONS, CodeUpload, Job, submit_job
from insonify.core.config import read_config_text, read_settings, require_known
from insonify.core.env import get_ray_address
from insonify.simulation.problem_loader import get_bundle, load_problem
from insonify.simulation.user_code import (
    create_bundle,
    import_object,
    is_file_reference,
    parse_reference,
)
from insonify_sims.external_solver import get_process_temp_directory
from insonify_sims.problem import InputError, require

JOB_COMMANDS = ("generate", "train", "evaluate", "tune", "check")
PATH_PARAMETERS = ("out", "dataset", "storage")


def submit(command: str | Sequence[str | Path], *, until_started: bool = True) -> Job:
    """Run a command as a job on the cluster at `RAY_ADDRESS`. It continues if this process ends.

    Args:
        command: A `generate`, `train`, `evaluate`, `tune` or `check` command line without the
            program's name, as one string or as a list of arguments.
        until_started: Whether to wait up to a minute for the work to start, so that an invalid
            input raises an error here.

    Returns:
        The job. Its `id` is accepted by `status` and `stop`, and its `wait` blocks until it ends.

    Raises:
        InputError: If `RAY_ADDRESS` is not set, or `command` is invalid.
        InsonifyError: If the cluster cannot be reached, or the job fails before its work starts.
    """
    if isinstance(command, str):
        arguments = shlex.split(command)
    else:
        arguments = [str(argument) for argument in command]
    require(get_ray_address(), "A job needs a cluster that outlives this command: set RAY_ADDRESS.")
    require_known(arguments[0] if arguments else "", JOB_COMMANDS, "command for a job")
    parameters = parse_command(arguments)
    config = Path(parameters["config"]) if parameters.get("config") else None
    return submit_job(
        arguments,
        paths=[str(parameters[name]) for name in PATH_PARAMETERS if parameters.get(name)],
        config_text=read_config_text(config) if config else None,
        code=_pack_code(arguments[0], parameters, config),
        until_started=until_started,
    )


def parse_command(arguments: Sequence[str]) -> dict[str, Any]:
    """Return the parameters of a command line by name, without running the command."""
    name, *options = arguments
    command = typer.main.get_command(app).commands[name]  # type: ignore[attr-defined]
    try:
        return command.make_context(name, options).params
    except typer.TyperException as error:
        raise InputError(error.format_message()) from error


def _pack_code(
    command_name: str, parameters: Mapping[str, Any], config: Path | None
) -> CodeUpload | None:
    """Archive the files of the user's code. Return None if the command names none."""
    bundles = {}
    if is_file_reference(parameters.get("problem")):
        settings = None
        # The settings of the other commands are not the problem's.
        if command_name == "generate":
            settings = read_settings(config, parameters["assignments"])
        bundle = get_bundle(load_problem(parameters["problem"], settings))
        assert bundle
        bundles["problem"] = bundle
    for option in CODE_OPTIONS:
        if reference := parameters.get(option):
            bundles[option] = create_bundle(import_object(parse_reference(reference, option)))
    if not bundles:
        return None
    directory = Path(tempfile.mkdtemp(dir=get_process_temp_directory()))
    references = {}
    for option, bundle in bundles.items():
        bundle.unpack(directory / option)
        # A tar file keeps the permissions, and Ray's ignore rules cannot exclude its members.
        shutil.make_archive(str(directory / "upload" / option), "tar", directory / option)
        references[option] = (parameters[option], bundle.main_file, bundle.object_name)
    return CodeUpload(directory / "upload", references)
