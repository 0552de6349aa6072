"""Run an external program as a forward solver."""

import os
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import TracebackType
from typing import IO, Self

from insonify_sims.problem import SolveError, TransientSolveError, require
from insonify_sims.processes import remove_at_exit, start_process_group

DEFAULT_TIMEOUT_SECONDS = 3600.0
OUTPUT_TAIL_BYTES = 2000


class Scratch:
    """A context manager that provides a temporary working directory for one solve.

    `scratch / name` is a path in the directory, which is removed when the block exits or the
    process is killed. An exception that leaves the block gets `last_output` as a note.

    Args:
        *files: Files and directories to copy into the directory, each under its base name.

    Attributes:
        directory: The working directory. It exists only inside the `with` block.
        last_output: The end of the last program's standard error as one line, or the end of its
            standard output if the standard error was empty.

    Example:
        with Scratch("solver") as scratch:
            np.savetxt(scratch / "in.txt", x)
            scratch.run("./solver", "in.txt", seconds=60)
            return np.loadtxt(scratch / "out.txt")
    """

    def __init__(self, *files: str | Path) -> None:
        self.files = [Path(file) for file in files]
        self.last_output = ""

    def __enter__(self) -> Self:
        self.directory = Path(tempfile.mkdtemp(dir=get_process_temp_directory()))
        for file in self.files:
            if file.is_dir():
                shutil.copytree(file, self / file.name)
            else:
                shutil.copy(file, self / file.name)
        return self

    def __exit__(
        self,
        error_type: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        # A program can fail with exit code 0; the error then comes from reading its result.
        if error and self.last_output:
            error.add_note(f"The program's last output: {self.last_output}")
        shutil.rmtree(self.directory, ignore_errors=True)

    def __truediv__(self, name: str | Path) -> Path:
        return self.directory / name

    def run(
        self,
        *command: object,
        seconds: float = DEFAULT_TIMEOUT_SECONDS,
        env: Mapping[str, str] | None = None,
    ) -> str:
        """Run a program in the working directory, without a shell.

        Args:
            *command: The program and its arguments. Each is converted with `str`.
            seconds: Timeout in seconds, after which the program and its children are killed.
            env: Variables to add to this process's environment. `TMPDIR` defaults to the working
                directory.

        Returns:
            The program's standard output.

        Raises:
            InputError: If `command` is empty or `seconds` is not positive.
            TransientSolveError: If the program times out or is killed by a signal.
                `Problem.solve` retries such a solve.
            SolveError: If the program exits with a nonzero code.
        """
        require(command, "Scratch.run needs a program to run, got an empty command.")
        require(seconds > 0, f"seconds must be positive, got {seconds}.")
        arguments = [str(argument) for argument in command]
        with tempfile.TemporaryFile() as stdout, tempfile.TemporaryFile() as stderr:
            with start_process_group(
                arguments,
                cwd=self.directory,
                env=os.environ | {"TMPDIR": str(self.directory), **(env or {})},
                stdout=stdout,
                stderr=stderr,
            ) as process:
                exit_code = _wait_for_exit(process, seconds)
            has_stderr = stderr.seek(0, os.SEEK_END) > 0
            self.last_output = _read_tail(stderr if has_stderr else stdout)
            if exit_code == 0:
                stdout.seek(0)
                return stdout.read().decode(errors="replace")

        program = arguments[0]
        details = f" Its last output: {self.last_output}" if self.last_output else ""
        if exit_code is None:
            raise TransientSolveError(f"{program} was stopped after {seconds:g} s.{details}")
        if exit_code < 0:
            raise TransientSolveError(f"{program} died ({signal.strsignal(-exit_code)}).{details}")
        raise SolveError(f"{program} exited with {exit_code}.{details}")


@cache
def get_process_temp_directory() -> Path:
    """Return a temporary directory that is removed when this process ends, even if it is killed."""
    directory = tempfile.mkdtemp(prefix="insonify-scratch-")
    remove_at_exit(directory)
    return Path(directory)


def _wait_for_exit(process: subprocess.Popen[bytes], timeout: float) -> int | None:
    """Return the exit code, or None after `timeout` seconds."""
    with suppress(subprocess.TimeoutExpired):
        return process.wait(timeout)
    return None


def _read_tail(file: IO[bytes]) -> str:
    """Return the last `OUTPUT_TAIL_BYTES` of the file as one line."""
    size = file.seek(0, os.SEEK_END)
    file.seek(max(0, size - OUTPUT_TAIL_BYTES))
    return " ".join(file.read().decode(errors="replace").split())
