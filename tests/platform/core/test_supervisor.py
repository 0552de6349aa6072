"""No process outlives its owner, and a solver's crash or hang is reported with its output."""

import os
import signal
import subprocess
import sys
import time
from dataclasses import replace

import psutil
import pytest

from insonify.core.supervisor import kill_supervised, run_supervised, start_supervised
from insonify.simulation.solver_process import SolveRequest, SolverLostError, SolverProcess
from insonify_sims.problem import SolveError
from processes import has_ended, wait_until
from toys import Waves

# With job control, the child gets a process group of its own, as Ray's workers do.
SPAWN_CHILD = 'set -m; sleep 60 & echo $! > "$0.part"; mv "$0.part" "$0"; wait'
PARAMETERS = {"amplitudes": [1, 2, 3, 4]}


def wait_for_pid(file):
    wait_until(file.exists)
    return int(file.read_text())


def test_supervisor_returns_program_status():
    assert run_supervised(["sh", "-c", "exit 3"]) == 3
    assert run_supervised(["sh", "-c", "kill -9 $$"]) == 128 + signal.SIGKILL


@pytest.mark.parametrize("stop_supervisor", [kill_supervised, subprocess.Popen.terminate])
def test_stopped_supervisor_leaves_no_descendant(tmp_path, stop_supervisor):
    supervisor = start_supervised(["bash", "-c", SPAWN_CHILD, tmp_path / "pid"])
    child_pid = wait_for_pid(tmp_path / "pid")
    stop_supervisor(supervisor)
    wait_until(lambda: has_ended(child_pid), 10)


@pytest.mark.parametrize(
    "stop_signal", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL]
)
def test_signaled_owner_leaves_no_descendant(tmp_path, stop_signal):
    program = "import sys, insonify.core.supervisor as s; s.run_supervised(sys.argv[1:])"
    command = [sys.executable, "-c", program, "bash", "-c", SPAWN_CHILD, tmp_path / "pid"]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL, process_group=0) as owner:
        child_pid = wait_for_pid(tmp_path / "pid")
        (supervisor,) = psutil.Process(owner.pid).children()
        # As when every process is signaled. The supervisor cannot handle its own SIGKILL.
        if stop_signal != signal.SIGKILL:
            supervisor.send_signal(stop_signal)
        os.killpg(owner.pid, stop_signal)
    wait_until(lambda: has_ended(child_pid), 10)


def test_solver_process_recovers_from_errors_crashes_and_hangs(tmp_path):
    problem = Waves.create_problem()

    def forward(parameters):
        match parameters.get("fault"):
            case "error":
                raise ValueError("no mesh")
            case "crash":
                os.write(2, b"negative Jacobian")
                os.kill(os.getpid(), signal.SIGSEGV)
            case "hang":
                (tmp_path / "pid").write_text(str(subprocess.Popen(["sleep", "60"]).pid))
                time.sleep(60)
        return problem.forward(parameters)

    solver = SolverProcess(replace(problem, forward=forward), 1, 60)
    with pytest.raises(SolveError, match="no mesh") as error_info:
        solver.solve(SolveRequest(PARAMETERS | {"fault": "error"}))
    assert "in forward" in error_info.value.details
    with pytest.raises(SolverLostError, match=r"Segmentation.*negative Jacobian"):
        solver.solve(SolveRequest(PARAMETERS | {"fault": "crash"}))
    assert (solver.solve(SolveRequest(PARAMETERS)).x == problem.solve(PARAMETERS).x).all()
    solver.timeout = 0.4
    with pytest.raises(SolverLostError, match=r"stopped after 0\.4 s"):
        solver.solve(SolveRequest(PARAMETERS | {"fault": "hang"}))
    wait_until(lambda: has_ended(wait_for_pid(tmp_path / "pid")), 10)
