"""Run commands as Ray jobs on the cluster's head, so that the submitting machine may disconnect."""

import base64
import json
import os
import re
import shlex
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from secrets import token_hex
from typing import TYPE_CHECKING, Any

from insonify.cluster import ray_compat
from insonify.core import env
from insonify.core.config import require_known
from insonify.core.logs import get_logger
from insonify.core.network import require_listening
from insonify.core.paths import is_url
from insonify.core.workspace import get_workspace
from insonify_sims.problem import InsonifyError, require, summarize_error

if TYPE_CHECKING:
    from ray.job_submission import JobSubmissionClient

logger = get_logger(__name__)

JOB_ID_PREFIX = "insonify-"
ENTRYPOINT = "exec python -m insonify.cli.job_entrypoint"
STARTED_MARKER = "Started as MLflow run"
"""In a job's log, shows that the command has validated its inputs."""
RESULT_SEPARATOR = "\nResult:\n"
"""In a job's log, separates its progress from its standard output."""
CODE_OPTIONS = ("encoder", "quantity")
"""The options besides the problem whose `FILE.py:NAME` is uploaded with a job."""
ERROR_PREFIX = "Error: "
START_TIMEOUT_SECONDS = 60
RECONNECT_TIMEOUT_SECONDS = 120


@dataclass(frozen=True)
class Job:
    """A command that runs on the cluster at `RAY_ADDRESS`, as returned by `submit`."""

    id: str
    """The job's name in `status`, in `stop` and in Ray's own tools."""

    def get_state(self) -> str:
        """Query the job's state.

        Returns:
            "pending", "running", "succeeded", "failed" or "stopped".

        Raises:
            InsonifyError: If Ray's job service cannot be reached.
        """
        with _open_client() as client:
            return client.get_job_status(self.id).value.lower()

    def read_log(self) -> str:
        """Fetch the job's log.

        Returns:
            All that the command has printed so far.

        Raises:
            InsonifyError: If Ray's job service cannot be reached.
        """
        # Ray's own lines precede the entrypoint's first.
        return self._read_raw_log().partition(f"Job {self.id}\n")[2]

    def read_error(self) -> str:
        """Fetch the reason why the job failed.

        Returns:
            The command's last error message, or else Ray's message and the log's last line.

        Raises:
            InsonifyError: If Ray's job service cannot be reached.
        """
        lines = self._read_raw_log().strip().splitlines()
        for line in reversed(lines):
            if line.startswith(ERROR_PREFIX):
                return line.removeprefix(ERROR_PREFIX)
        with _open_client() as client:
            message = client.get_job_info(self.id).message or ""
        summary = message.partition(", last available logs")[0].partition("\n")[0].rstrip(".")
        return f"{summary}. Its last output: {lines[-1]}" if lines else summary

    def wait(self) -> str:
        """Wait until the job ends, and log its progress in this process.

        Returns:
            The command's standard output.

        Raises:
            InsonifyError: If the job fails or is stopped, or if Ray's job service cannot be reached
                for two minutes.
        """
        relayed_count = 0
        last_contact_time = time.monotonic()
        while True:
            try:
                state = self.get_state()
                progress, _, result = self.read_log().partition(RESULT_SEPARATOR)
                last_contact_time = time.monotonic()
            except InsonifyError as error:
                if time.monotonic() - last_contact_time > RECONNECT_TIMEOUT_SECONDS:
                    raise InsonifyError(f"{self.id} may still be running. {error}") from error
                time.sleep(2)
                continue
            complete_lines = progress.split("\n")[:-1]
            for line in complete_lines[relayed_count:]:
                if not line.startswith(ERROR_PREFIX):
                    logger.info("%s", line)
            relayed_count = len(complete_lines)
            if state == "succeeded":
                return result
            self._raise_if_aborted(state)
            time.sleep(1)

    def stop(self) -> None:
        """Stop the job as Ctrl-C would, and wait until it has ended. Finished work is kept.

        Raises:
            InsonifyError: If Ray's job service cannot be reached.
        """
        with _open_client() as client:
            client.stop_job(self.id)
        while self.get_state() in ("pending", "running"):
            time.sleep(0.5)

    def _wait_until_started(self) -> None:
        deadline = time.monotonic() + START_TIMEOUT_SECONDS
        while time.monotonic() < deadline:
            state = self.get_state()
            self._raise_if_aborted(state)
            if state == "succeeded" or STARTED_MARKER in self.read_log():
                return
            time.sleep(0.5)

    def _read_raw_log(self) -> str:
        with _open_client() as client:
            return client.get_job_logs(self.id)

    def _raise_if_aborted(self, state: str) -> None:
        if state == "failed":
            raise InsonifyError(self.read_error())
        if state == "stopped":
            raise InsonifyError(f"{self.id} was stopped.")


@dataclass(frozen=True)
class JobSummary:
    """An entry of the cluster's job list."""

    id: str
    command: str
    state: str
    """One of the values of `Job.get_state`."""
    start_time: float
    """In seconds since the epoch."""


@dataclass(frozen=True)
class CodeUpload:
    """A user's problem and other code, packed for Ray to upload with a job."""

    directory: Path
    """Holds `OPTION.tar` for each entry of `references`."""
    references: dict[str, tuple[str, str, str]]
    """By option: its argument on the command line, the main file in the archive, and the name."""


def submit_job(
    arguments: Sequence[str],
    *,
    paths: Sequence[str],
    config_text: str | None,
    code: CodeUpload | None,
    until_started: bool,
) -> Job:
    """Submit a parsed command line to the cluster at `RAY_ADDRESS`.

    Args:
        arguments: The command line, without the program's name.
        paths: The paths and URIs in `arguments` that the job must be able to access.
        config_text: The content of the `--config` file, if any.
        code: The user's files that the command names, if any.
        until_started: Whether to wait up to a minute for the command to validate its inputs.

    Returns:
        The submitted job.
    """
    job = Job(JOB_ID_PREFIX + token_hex(4))
    # If the job finds this file, the head shares this machine's file system.
    marker_file = get_workspace() / "jobs" / job.id
    request: dict[str, Any] = {
        "words": list(arguments),
        "config": config_text,
        "folder": str(Path.cwd()),
        "marker": str(marker_file),
        "relative": [path for path in paths if "://" not in path and not Path(path).is_absolute()],
        # Only defaults for the head, since an address on this machine may be a tunnel's.
        "offered": env.get_server_variables(),
        "storage": os.environ.get(env.STORAGE_VARIABLE),
    }
    runtime_env: dict[str, Any] = {}
    if code:
        request |= code.references
        runtime_env["working_dir"] = str(code.directory)
    runtime_env["env_vars"] = {
        # Encoded, or Ray would expand any ${NAME} in it.
        env.JOB_REQUEST_VARIABLE: base64.b64encode(json.dumps(request).encode()).decode(),
        env.JOB_VARIABLE: job.id,
        **ray_compat.INTERNAL_VARIABLES["job"],
    }
    command = shlex.join(argument for argument in arguments if argument != "--detach")
    with _open_client() as client:
        marker_file.parent.mkdir(exist_ok=True)
        marker_file.touch()
        client.submit_job(
            entrypoint=ENTRYPOINT,
            submission_id=job.id,
            runtime_env=runtime_env,
            metadata={"command": command},
        )
    if until_started:
        job._wait_until_started()
    return job


def stop(job: str) -> None:
    """Stop a job as Ctrl-C would, and wait until it has ended. The same command resumes its work.

    Args:
        job: The job's ID, as `status` shows it.

    Raises:
        InputError: If `RAY_ADDRESS` is not set, or the cluster has no such job.
        InsonifyError: If Ray's job service cannot be reached.
    """
    require(env.get_ray_address(), "Set RAY_ADDRESS to the cluster that runs the job.")
    require_known(job, [summary.id for summary in list_jobs()], "job")
    Job(job).stop()


def is_job_id(text: str) -> bool:
    """Return whether `text` has the form of the IDs that `submit_job` assigns."""
    return bool(re.fullmatch(JOB_ID_PREFIX + "[0-9a-f]{6,10}", text))


def list_jobs() -> list[JobSummary]:
    """Return the cluster's jobs that `submit_job` created, newest first."""
    with _open_client() as client:
        ray_jobs = client.list_jobs()
    summaries = [
        JobSummary(
            id=job.submission_id,
            command=(job.metadata or {}).get("command", ""),
            state=job.status.value.lower(),
            start_time=job.start_time / 1000,
        )
        for job in ray_jobs
        if is_job_id(job.submission_id or "")
    ]
    return sorted(summaries, key=lambda summary: -summary.start_time)


@contextmanager
def _open_client() -> Iterator[JobSubmissionClient]:
    from insonify.cluster import connection

    from ray.job_submission import JobSubmissionClient  # isort: skip

    address = env.get_ray_address() or ""
    if is_url(address):
        require_listening(address, env.RAY_ADDRESS_VARIABLE)
    else:
        connection.connect()
    ray_compat.disable_job_client_logging()
    try:
        yield JobSubmissionClient(address)
    except connection.ray.exceptions.AuthenticationError as error:
        raise InsonifyError(connection.format_token_error(address)) from error
    except (OSError, RuntimeError, ValueError) as error:
        cause = summarize_error(error)
        raise InsonifyError(f"Ray's job service for {address} failed: {cause}.") from error
