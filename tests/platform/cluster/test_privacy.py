"""With default settings, no request leaves the machine and every socket is on loopback."""

import json
import os
import signal
import subprocess
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil
import pytest
import urllib3

import insonify
from insonify.cluster.connection import connect, get_private_head, ray
from insonify.core.network import find_free_port
from processes import assert_all_end

LOOPBACK_ADDRESSES = {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
AUDIT_HOOK_DIRECTORY = Path(__file__).parents[1] / "watch"


class Endpoint(NamedTuple):
    ip: str
    process_name: str


class NetworkMonitor:
    """Run a command under an audit hook, and record the sockets of its process tree."""

    def __init__(self, directory):
        self.endpoints = set()
        self.audit_directory = directory / "audit"
        self.audit_directory.mkdir()
        self.home = directory / "home"
        self.home.mkdir()
        # MLflow disables its telemetry under CI and pytest, which would hide a request.
        self.environment = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("MLFLOW_", "RAY_", "PYTEST_", "XDG_")) and name != "CI"
        }
        python_path = [str(AUDIT_HOOK_DIRECTORY), os.environ.get("PYTHONPATH")]
        self.environment |= {
            "PYTHONPATH": os.pathsep.join(filter(None, python_path)),
            "AUDIT_LOG_DIRECTORY": str(self.audit_directory),
            "HOME": str(self.home),
            "INSONIFY_HOME": str(directory / "work"),
        }

    def start_command(self, *command):
        self.process = psutil.Popen(
            command, env=self.environment, stdout=subprocess.PIPE, process_group=0
        )

    def record_endpoints(self):
        with suppress(psutil.Error):
            for process in [self.process, *self.process.children(recursive=True)]:
                with suppress(psutil.Error):
                    for connection in process.net_connections():
                        for address in filter(None, (connection.laddr, connection.raddr)):
                            self.endpoints.add(Endpoint(address.ip, process.name()))

    def wait_for_exit(self):
        while self.process.poll() is None:
            self.record_endpoints()
            time.sleep(0.3)
        self.process.communicate()

    def get_process_names(self):
        return {endpoint.process_name for endpoint in self.endpoints}

    def assert_private(self):
        audit_logs = list(self.audit_directory.iterdir())
        assert len(audit_logs) > 1
        assert self.endpoints
        assert "".join(log.read_text() for log in audit_logs) == ""
        exposed = [endpoint for endpoint in self.endpoints if endpoint.ip not in LOOPBACK_ADDRESSES]
        assert exposed == []


@pytest.fixture
def monitor(tmp_path):
    return NetworkMonitor(tmp_path)


@pytest.mark.slow
def test_pipeline_on_two_workers_stays_on_loopback(monitor, tmp_path):
    # Ray is imported first, as a user's own program may do.
    program = f"""
import os, ray, insonify
os.environ["RAY_AUTH_TOKEN"] = "of another cluster"
data = insonify.generate("inclusion", 100, r"{tmp_path / "data"}", settings={{"pixels": 16}})
model = insonify.train(data, "private", steps=100, workers=2)
insonify.evaluate("private", settings={{"cases": 10, "samples": 10, "reference_cases": 1}})
assert os.environ["RAY_AUTH_TOKEN"] == "of another cluster" and "RAY_AUTH_MODE" not in os.environ
"""
    monitor.start_command(sys.executable, "-c", program)
    monitor.wait_for_exit()
    assert monitor.process.returncode == 0
    monitor.assert_private()
    assert {"raylet", "gcs_server"} <= monitor.get_process_names()
    assert not [file for file in monitor.home.iterdir() if "ray" in file.name]


def test_private_cluster_rejects_wrong_token():
    connect()
    address = ray.get_runtime_context().gcs_address
    program = f"import ray; print(len(ray._raylet.GcsClient('{address}').get_all_node_info()))"

    def count_nodes(token):
        command = [sys.executable, "-c", program]
        environment = os.environ | {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": token}
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    assert count_nodes(get_private_head().token).stdout.strip() == "1"
    assert "token" in count_nodes("wrong").stderr.lower()


@pytest.mark.slow
@pytest.mark.parametrize("stop_signal", [signal.SIGINT, signal.SIGKILL])
def test_ui_serves_workspace_on_loopback_and_leaves_no_process(monitor, stop_signal):
    port = find_free_port("127.0.0.1", 0)
    monitor.start_command("insonify", "ui", "--port", str(port))
    url = f"http://127.0.0.1:{port}/api/2.0/mlflow/experiments/get-by-name?experiment_name=insonify"
    try:
        for _ in range(240):
            with suppress(OSError), urllib.request.urlopen(url, timeout=30) as response:
                body = json.load(response)
                break
            time.sleep(0.5)
        monitor.record_endpoints()
    finally:
        descendants = monitor.process.children(recursive=True)
        os.kill(monitor.process.pid, stop_signal)
        monitor.wait_for_exit()
    assert_all_end(descendants)
    assert body["experiment"]["artifact_location"].endswith("work/artifacts")
    monitor.assert_private()


@pytest.mark.slow
def test_service_stays_on_loopback_and_finishes_requests_on_sigterm(monitor, model, tmp_path):
    model.save(tmp_path / "saved")
    monitor.start_command("insonify", "serve", tmp_path / "saved", "--port", "0", "--json")
    try:
        url = json.loads(monitor.process.stdout.readline())["url"]
        y = insonify.simulate("inclusion", settings={"pixels": 24}).y
        assert insonify.Client(url).sample(y, 2).model == "saved"
        # The Host header of a DNS rebinding attack.
        response = urllib3.request("GET", f"{url}/v1/models", headers={"Host": "example.org"})
        assert response.status == 403
        monitor.record_endpoints()
        descendants = monitor.process.children(recursive=True)
        in_flight = ThreadPoolExecutor(1).submit(insonify.Client(url, patience=0).sample, y, 10_000)
        while b"waiting_requests 1" not in urllib3.request("GET", f"{url}/metrics").data:
            assert not in_flight.done()
    finally:
        monitor.process.terminate()
        monitor.wait_for_exit()
    assert len(in_flight.result().samples) == 10_000
    assert monitor.process.returncode == 0
    monitor.assert_private()
    assert any("ServeReplica" in name for name in monitor.get_process_names())
    _, survivors = psutil.wait_procs(descendants, 20)
    assert survivors == []
