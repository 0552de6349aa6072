"""Run a problem's solver in a subprocess, or in several MPI ranks.

A solve that crashes or hangs then ends only that process, and the caller can report its draw.
"""

import ctypes
import os
import pickle
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import NamedTuple, cast

import cloudpickle

from insonify.cluster.private_head import STOP_SIGNALS
from insonify.core.env import get_thread_limit_variables
from insonify_sims.finite_elements import SHARED_SOLVES_ENV_VAR, SINGLE_NODE_MPI_ENV
from insonify_sims.problem import (
    Draw,
    InputError,
    InsonifyError,
    Problem,
    Simulation,
    SolveError,
    Stream,
    require,
    require_integer,
)
from insonify_sims.processes import start_process_group

MAX_RANKS = 1024
MPI_LAUNCHER = "mpiexec.gforker"
"""MPICH's single-machine launcher. Its default launcher listens on every network interface."""
PR_SET_PDEATHSIG = 1
POLL_SECONDS = 0.5
EXIT_TIMEOUT_SECONDS = 2
LOG_TAIL_BYTES = 2**14
QUOTED_OUTPUT_LENGTH = 400
MAX_TRACEBACKS = 8
"""For one message. Formatting a traceback takes longer than a fast solve."""


class SolverLostError(SolveError):
    """The solver's process died or timed out. Unlike a failed solve, this may be transient."""


class SolveRequest(NamedTuple):
    """A draw and its position in a stream, which seeds the solver's own randomness."""

    draw: Draw
    stream: Stream = Stream.SIMULATE
    seed: int = 0
    draw_index: int = 0


class TimedSolve(NamedTuple):
    result: Simulation | InsonifyError
    seconds: float
    """The duration of the solve, or of the whole batch of a vectorized problem."""


def validate_ranks(problem: Problem, ranks: int) -> None:
    require_integer("ranks", ranks, 1, MAX_RANKS)
    if ranks == 1:
        return
    require(
        problem.parallel,
        f"ranks must be 1, as {problem.description.name} solves on one core; got {ranks}.",
    )
    require(
        shutil.which(MPI_LAUNCHER),
        f"ranks={ranks} requires {MPI_LAUNCHER}: install mpich from conda-forge.",
    )


class SolverProcess:
    """A solver subprocess that starts on first use, and restarts after a crash or a timeout.

    The kernel kills it when the thread that started it exits.
    """

    def __init__(self, problem: Problem, ranks: int, timeout: float) -> None:
        self.problem = problem
        self.ranks = ranks
        self.timeout = timeout
        """Seconds for one batch. A change also applies to the batch in progress."""
        self._connections: list[Connection] = []
        self._process: subprocess.Popen[bytes] | None = None

    def solve_all(self, requests: Sequence[SolveRequest]) -> list[TimedSolve]:
        """Solve the requests as `solve_batch` does.

        If the process is lost, the only result is a `SolverLostError`, whichever draw caused it.
        """
        start_time = time.perf_counter()
        try:
            if self._process is None:
                self._start_process(start_time)
            for connection in self._connections:
                connection.send(requests)
            solves = self._receive_results(start_time)
        except (EOFError, ConnectionError, TimeoutError) as error:
            return [TimedSolve(self._handle_lost_process(error), time.perf_counter() - start_time)]
        if len(requests) > 1:
            return solves
        # Timeouts are derived from these durations, so they must include the process's startup.
        return [TimedSolve(solves[0].result, time.perf_counter() - start_time)]

    def solve(self, request: SolveRequest) -> Simulation:
        """Solve one draw, and raise its error if it fails."""
        [(result, _)] = self.solve_all([request])
        if isinstance(result, Exception):
            raise result
        return result

    def stop(self) -> None:
        if self._process is not None:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.communicate()
            self._log_file.close()
        for connection in self._connections:
            connection.close()
        self._process = None
        self._connections = []

    def _start_process(self, start_time: float) -> None:
        self._log_file = tempfile.TemporaryFile("a+b")  # noqa: SIM115
        with (
            # TMPDIR may exceed the length limit of a socket's path.
            tempfile.TemporaryDirectory(dir="/tmp") as socket_directory,
            socket.socket(socket.AF_UNIX) as listener,
        ):
            socket_path = f"{socket_directory}/socket"
            listener.bind(socket_path)
            listener.listen(self.ranks)
            self._process = start_process_group(
                [sys.executable, "-m", __name__, socket_path, str(self.ranks)],
                stdout=self._log_file,
                stderr=self._log_file,
                env=_build_environment(),
            )
            for _ in range(self.ranks):
                self._wait_until_readable([listener], start_time)
                rank_socket, _ = listener.accept()
                self._connections.append(Connection(rank_socket.detach()))
        pickled_problem = cloudpickle.dumps(self.problem)
        for connection in self._connections:
            connection.send_bytes(pickled_problem)

    def _receive_results(self, start_time: float) -> list[TimedSolve]:
        """Wait for all ranks, which each send the full results, or for the first error."""
        pending = list(self._connections)
        while pending:
            connection = self._wait_until_readable(pending, start_time)
            pending.remove(connection)
            solves = [TimedSolve(*fields) for fields in connection.recv()]
            if errors := [result for result, _ in solves if isinstance(result, Exception)]:
                if self.ranks > 1:
                    # The other ranks may be blocked in a collective call.
                    self.stop()
                for error in errors:
                    if not isinstance(error, SolveError | InputError):
                        raise error
                break
        return solves

    def _wait_until_readable[T: (Connection, socket.socket)](
        self, sources: list[T], start_time: float
    ) -> T:
        assert self._process
        while not (readable := wait(sources, timeout=POLL_SECONDS)):
            if self._process.poll() is not None:
                raise EOFError
            if time.perf_counter() - start_time > self.timeout:
                raise TimeoutError
        return cast(T, readable[0])

    def _handle_lost_process(self, cause: Exception) -> SolverLostError:
        """Stop the process, and return an error with its exit reason and last output."""
        exit_reason = self._describe_exit(cause)
        log_size = self._log_file.seek(0, os.SEEK_END)
        self._log_file.seek(max(0, log_size - LOG_TAIL_BYTES))
        output = self._log_file.read().decode(errors="replace")
        self.stop()
        message = f"The solver {exit_reason} on {socket.gethostname()}."
        if quoted_output := " ".join(output.split())[-QUOTED_OUTPUT_LENGTH:]:
            message += f" Its last output: {quoted_output}"
        error = SolverLostError(message)
        error.details = output
        return error

    def _describe_exit(self, cause: Exception) -> str:
        assert self._process
        if isinstance(cause, TimeoutError):
            return f"was stopped after {self.timeout:.3g} s (--solve-minutes sets the timeout)"
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(EXIT_TIMEOUT_SECONDS)
        return_code = self._process.returncode or 0
        if return_code < 0:
            return f"died ({signal.strsignal(-return_code)})"
        return f"died (exit status {return_code})"


def _build_environment() -> dict[str, str]:
    environment = (
        os.environ | get_thread_limit_variables(1) | {"PYTHONPATH": os.pathsep.join(sys.path)}
    )
    # Under Slurm, the PMI variables would make MPI wait for the rest of the job step.
    return {
        name: value for name, value in environment.items() if not name.startswith(("PMI_", "PMIX_"))
    }


def solve_batch(
    problem: Problem, requests: Sequence[SolveRequest]
) -> Iterator[tuple[Simulation | InsonifyError, float]]:
    """Yield each result with its seconds. An MPI rank stops at the first call that fails.

    A vectorized problem solves all requests in one call, with the first one's seed. The results are
    plain tuples: the subprocess would pickle a `TimedSolve` as a class of `__main__`.
    """
    error_count = 0
    for batch in [requests] if problem.batch_size else [[request] for request in requests]:
        start_time = time.perf_counter()
        _, stream, seed, draw_index = batch[0]
        results: Sequence[Simulation | InsonifyError]
        try:
            draws = [request.draw for request in batch]
            results = problem.solve_batch(draws, stream.create_solve_seed(seed, draw_index))
        except InsonifyError as error:
            results = [error] * len(batch)
        seconds = time.perf_counter() - start_time
        for result in results:
            if isinstance(result, InsonifyError) and error_count < MAX_TRACEBACKS:
                error_count += 1
                # Pickling drops the traceback and the cause.
                result.details = "".join(traceback.format_exception(result))
            yield result, seconds
        if error_count and SHARED_SOLVES_ENV_VAR in os.environ:
            return


def _run_subprocess(socket_path: str, ranks: int) -> None:
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    # A private cluster blocks these signals, and a user's programs must not inherit that mask.
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    if ranks > 1:
        rank_command = [sys.executable, "-m", __spec__.name, socket_path, "1"]
        environment = os.environ | SINGLE_NODE_MPI_ENV | {SHARED_SOLVES_ENV_VAR: "1"}
        os.execvpe(MPI_LAUNCHER, [MPI_LAUNCHER, "-n", str(ranks), *rank_command], environment)
    with socket.socket(socket.AF_UNIX) as client:
        client.connect(socket_path)
        connection = Connection(client.detach())
    problem: Problem = pickle.loads(connection.recv_bytes())
    with suppress(EOFError):
        while True:
            requests = connection.recv()
            # Truncate the log, so that a crash report has only this batch's output.
            with suppress(OSError):
                os.ftruncate(sys.stderr.fileno(), 0)
            connection.send(list(solve_batch(problem, requests)))


if __name__ == "__main__":
    _run_subprocess(sys.argv[1], int(sys.argv[2]))
