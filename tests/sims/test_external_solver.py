import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from insonify_sims.external_solver import Scratch
from insonify_sims.problem import SolveError, translate_user_errors
from processes import has_ended, wait_until
from toys import Waves


def test_run_uses_copied_files_and_does_not_expand_arguments(tmp_path):
    program = tmp_path / "print"
    program.write_text('#!/bin/sh\nprintf %s "$1" | tee out.txt\n')
    program.chmod(0o755)
    with Scratch(program) as scratch:
        stdout = scratch.run("./print", "$HOME; *")
        assert stdout == (scratch / "out.txt").read_text() == "$HOME; *"
    assert not scratch.directory.exists()


def test_errors_include_program_output():
    with Scratch() as scratch, pytest.raises(SolveError, match=r"exited with 3.*: no license"):
        scratch.run("sh", "-c", "echo working; echo no license >&2; exit 3")
    expected_message = r"test_external_solver.py, line \d+.*out.txt.*output: diverged"
    with (
        pytest.raises(SolveError, match=expected_message),
        translate_user_errors("The solve", SolveError),
        Scratch() as scratch,
    ):
        scratch.run("echo", "diverged")
        (scratch / "out.txt").read_text()


def test_timeout_kills_child_processes():
    with Scratch() as scratch:
        with pytest.raises(SolveError, match=r"stopped after 0.5 s"):
            scratch.run("sh", "-c", "sleep 60 & echo $! > pid; wait", seconds=0.5)
        wait_until(lambda: has_ended(int((scratch / "pid").read_text())), 10)


def test_killing_parent_removes_program_and_directory(tmp_path):
    status_file = tmp_path / "status"
    script = f"""
from insonify_sims.external_solver import Scratch
with Scratch() as scratch:
    scratch.run("sh", "-c", "echo $$ $PWD > $0.part; mv $0.part $0; sleep 60", "{status_file}")
"""
    with subprocess.Popen([sys.executable, "-c", script]) as parent:
        wait_until(status_file.exists)
        parent.kill()
    pid, directory = status_file.read_text().split()
    wait_until(lambda: has_ended(int(pid)) and not Path(directory).parent.exists(), 10)


@pytest.mark.parametrize("failing_script", ["sleep 60", "kill -9 $$"])
@pytest.mark.parametrize(("failure_count", "last_call"), [(2, "forward"), (3, "safer_forward")])
def test_timeout_or_crash_is_retried_before_safer_forward(failing_script, failure_count, last_call):
    problem = Waves.create_problem()
    calls = []

    def forward(params):
        calls.append("forward")
        result = problem.forward(params)
        params.clear()
        with Scratch() as scratch:
            if len(calls) <= failure_count:
                scratch.run("sh", "-c", failing_script, seconds=0.2)
            else:
                scratch.run("sh", "-c", "true", seconds=30)
        return result

    def safer_forward(params):
        calls.append("safer_forward")
        return problem.forward(params)

    params = {"amplitudes": [1, 2, 3, 4]}
    actual = replace(problem, forward=forward, safer_forward=safer_forward).solve(params)
    assert calls == ["forward"] * failure_count + [last_call]
    assert (actual.y_clean == problem.solve(params).y_clean).all()
