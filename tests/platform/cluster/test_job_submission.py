"""Jobs against a fake of Ray's job service. The cluster tier tests the real one."""

import base64
import json
from contextlib import nullcontext
from types import SimpleNamespace

import pytest

import insonify
from insonify.cluster import jobs
from insonify.core.env import JOB_REQUEST_VARIABLE


class FakeJobClient:
    """Holds one job, whose state and output the test sets."""

    def __init__(self):
        self.status = SimpleNamespace(value="SUCCEEDED")
        self.output = ""

    def submit_job(self, entrypoint, submission_id, runtime_env, metadata):
        self.submission_id = submission_id
        self.metadata = metadata
        self.start_time = 2000
        self.request = json.loads(base64.b64decode(runtime_env["env_vars"][JOB_REQUEST_VARIABLE]))

    def get_job_status(self, job_id):
        return self.status

    def get_job_logs(self, job_id):
        return f"Ray's own line\nJob {job_id}\n{self.output}"

    def list_jobs(self):
        return [self]


@pytest.fixture
def job_client(monkeypatch):
    client = FakeJobClient()
    monkeypatch.setenv("RAY_ADDRESS", "http://127.0.0.1:8265")
    monkeypatch.setattr(jobs, "_open_client", lambda: nullcontext(client))
    return client


def test_wait_relays_progress_and_returns_result(job_client, capsys):
    job_client.output = f"Simulating: 50%\n{jobs.RESULT_SEPARATOR}10 rows\n"
    job = insonify.submit("generate inclusion -n 10 -o data")
    assert job_client.request["words"] == ["generate", "inclusion", "-n", "10", "-o", "data"]
    assert job_client.request["relative"] == ["data"]
    assert job.wait() == "10 rows\n"
    assert capsys.readouterr().err == "Simulating: 50%\n"


def test_failure_before_start_is_raised_and_shown_by_status(job_client):
    job_client.status.value = "FAILED"
    job_client.output = "Error: The disk is full.\n"
    with pytest.raises(insonify.InsonifyError, match=r"^The disk is full\.$"):
        insonify.submit("check")
    (entry,) = insonify.status(job_client.submission_id)
    assert (entry["what"], entry["state"], entry["began"]) == ("check", "failed", 2)
    assert entry["error"] == "The disk is full."
