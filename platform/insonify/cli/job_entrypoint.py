"""The entry point of a job on the head node, which runs the submitted command line."""

import base64
import io
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Mapping
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from insonify import cli
from insonify.cluster.jobs import CODE_OPTIONS, RESULT_SEPARATOR
from insonify.core import env

type JobRequest = Mapping[str, Any]
"""The JSON object that `cluster.jobs.submit_job` sends."""


def _configure_environment(request: JobRequest) -> None:
    """Use the submitter's servers where the head has none, and always its storage."""
    for name, value in request["offered"].items():
        os.environ[name] = os.environ.get(name) or value
    if request["storage"]:
        os.environ[env.STORAGE_VARIABLE] = request["storage"]


def _enter_submitter_workspace(request: JobRequest) -> None:
    """Use the submitter's workspace and working directory, if the head shares its file system.

    Exits if results would be written to the head's local disk, which the submitter cannot read.
    """
    marker_path = Path(request["marker"])
    working_directory = Path(request["folder"])
    is_workspace_shared = os.access(marker_path, os.F_OK)
    if is_workspace_shared:
        marker_path.unlink()
        os.environ[env.HOME_VARIABLE] = str(marker_path.parents[1])
    if is_workspace_shared and working_directory.is_dir():
        os.chdir(working_directory)
    elif request["relative"]:
        sys.exit(
            f"Error: The cluster does not see {working_directory}, so it cannot use "
            f"{request['relative'][0]}: give an s3:// URI, or an absolute path that its nodes "
            "share."
        )
    is_tracking_local = (env.get_tracking_uri() or "sqlite").startswith("sqlite")
    if is_tracking_local and not is_workspace_shared:
        sys.exit(
            "Error: The cluster does not see this workspace: set MLFLOW_TRACKING_URI to a server "
            "that both can reach."
        )


def _unpack_code(
    request: JobRequest, option: str, upload_directory: Path, temporary_directory: Path
) -> str:
    """Unpack the files that were uploaded for `option`, and return the local `FILE.py:NAME`."""
    _, file_name, object_name = request[option]
    code_directory = temporary_directory / option
    shutil.unpack_archive(upload_directory / f"{option}.tar", code_directory, filter="data")
    return f"{code_directory}/{file_name}:{object_name}"


def _build_arguments(
    request: JobRequest, upload_directory: Path, temporary_directory: Path
) -> list[str]:
    """Return the command line, rewritten to use local copies of its code and config files."""
    arguments = list(request["words"])
    needs_upload = str(Path.cwd()) != request["folder"]
    if needs_upload and "problem" in request:
        reference = request["problem"][0]
        local_reference = _unpack_code(request, "problem", upload_directory, temporary_directory)
        replacements = {
            reference: local_reference,
            f"--problem={reference}": f"--problem={local_reference}",
        }
        arguments = [replacements.get(argument, argument) for argument in arguments]
    # An option's last value applies. These arguments may equal the problem's.
    for option in CODE_OPTIONS:
        if needs_upload and option in request:
            local_reference = _unpack_code(request, option, upload_directory, temporary_directory)
            arguments += [f"--{option}", local_reference]
    if request["config"] is not None:
        config_path = temporary_directory / "config.toml"
        config_path.write_text(request["config"], encoding="utf-8")
        arguments += ["--config", str(config_path)]
    return arguments


def _run_command(arguments: list[str]) -> None:
    """Run the CLI, and print its standard output last, after the separator in the job's log."""
    sys.argv[1:] = arguments
    output = io.StringIO()
    try:
        with redirect_stdout(output):
            cli.main()
    finally:
        if output.getvalue():
            print(RESULT_SEPARATOR + output.getvalue(), end="", flush=True)


def main() -> None:
    print(f"Job {os.environ[env.JOB_VARIABLE]}", flush=True)
    request = json.loads(base64.b64decode(os.environ[env.JOB_REQUEST_VARIABLE]))
    # Ray starts the job in the uploaded directory.
    upload_directory = Path.cwd()
    _configure_environment(request)
    _enter_submitter_workspace(request)
    with tempfile.TemporaryDirectory() as temporary_directory:
        _run_command(_build_arguments(request, upload_directory, Path(temporary_directory)))


if __name__ == "__main__":
    main()
