"""The service on Ray Serve: startup, registry polling, replica failure and graceful shutdown."""

import io
import json
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import psutil
import pytest
import urllib3

import insonify
from insonify.tracking import registry
from insonify.tracking.runs import start_run
from insonify.tracking.store import open_store
from local_service import NUMPY, STORED_MODELS, TOKEN, encode_npy, get_metric
from processes import assert_all_end, wait_until

pytestmark = pytest.mark.ray

MODEL_PATH = STORED_MODELS / "grid-wiener"


@pytest.fixture(scope="module")
def y():
    return insonify.load(MODEL_PATH).ood_detector.get_example(0).numpy()


@pytest.fixture(scope="module")
def service():
    core = insonify.load(MODEL_PATH).core
    for widening in (1.0, 1.5):
        with start_run("train", "served") as run:
            sampler = replace(core.sampler, widening=widening)
            registry.register_model(run, "served", replace(core, sampler=sampler))
    insonify.alias("served/1", "live")
    settings = {"poll_seconds": 0.2, "max_replicas": 1}
    models = ["served@live", MODEL_PATH]
    with insonify.serve(models, port=0, token=TOKEN, settings=settings) as service:
        yield service


@pytest.fixture
def client(service, y):
    """A client of the alias, once it resolves to the first version."""
    insonify.alias("served/1", "live")
    client = insonify.Client(service.url, "served", token=TOKEN)
    wait_until(lambda: client.sample(y, 1).model == "served/1")
    return client


@pytest.fixture(scope="module")
def wait_for_version(service, y):
    """A function that samples until a given version is served, and checks every response."""
    labels = ("served/1", "served/2")
    expected = {label: insonify.load(label).sample(y, 4, 0).samples for label in labels}
    assert not np.array_equal(*expected.values())

    def is_served(client, label):
        posterior = client.sample(y, 4, 0)
        assert np.array_equal(posterior.samples, expected[posterior.model])
        return posterior.model == label

    return lambda client, label: wait_until(lambda: is_served(client, label), 120)


@pytest.mark.usefixtures("client")
def test_no_request_fails_when_an_alias_moves_or_is_deleted(service, wait_for_version, y):
    client = insonify.Client(service.url, "served", token=TOKEN, patience=0)
    with ThreadPoolExecutor(4) as pool:
        futures = [pool.submit(wait_for_version, client, "served/2") for _ in range(4)]
        insonify.alias("served/2", "live")
        assert all(future.result() for future in futures)
    with open_store() as store:
        store.client.delete_registered_model_alias("served", "live")
    wait_until(lambda: get_metric(service.url, "insonify_stale"))
    assert client.sample(y, 1).model == "served/2"


@pytest.mark.slow
def test_no_request_fails_when_a_replica_dies(client, wait_for_version):
    with ThreadPoolExecutor(4) as pool:
        futures = [pool.submit(wait_for_version, client, "served/2") for _ in range(4)]
        descendants = psutil.Process().children(recursive=True)
        (replica,) = [
            child for child in descendants if "insonify:Sampler" in "".join(child.cmdline())
        ]
        replica.kill()
        insonify.alias("served/2", "live")
        assert all(future.result() for future in futures)


def test_insecure_or_invalid_start_is_rejected(service, failing_command, monkeypatch):
    port = service.url.rpartition(":")[2]
    assert "needs a token" in failing_command("serve served --host 0.0.0.0")
    assert "not free" in failing_command(f"serve served --port {port}")
    assert "did you mean 'served'" in failing_command("serve servd --port 0")
    assert "already running" in failing_command("serve served --port 0")
    monkeypatch.setenv("INSONIFY_TOKEN", "short")
    assert "at least 16" in failing_command("serve served --host 0.0.0.0")


@pytest.mark.slow
def test_sigterm_waits_for_a_slow_reader_and_for_a_request_in_progress(y):
    command = [
        sys.executable,
        "-c",
        "from insonify.cli import main; main()",
        "serve",
        MODEL_PATH,
        STORED_MODELS / "ensemble",
        "--port=0",
        "--json",
        "--set=max_samples=60000",
        "--set=max_waiting_samples=60000",
        "--set=max_replicas=1",
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process, ThreadPoolExecutor() as pool:
        try:
            url = json.loads(process.stdout.readline())["url"]
            descendants = psutil.Process(process.pid).children(recursive=True)
            # The response has 11 MB, more than the kernel buffers.
            connections = urllib3.PoolManager(
                socket_options=[(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**16)], retries=False
            )
            unread_response = connections.request(
                "POST",
                f"{url}/v1/models/ensemble/posterior?n=60000&samples=true",
                body=encode_npy(np.load(STORED_MODELS / "ensemble.npz")["y"]),
                headers={"Content-Type": NUMPY},
                preload_content=False,
            )
            client = insonify.Client(url, MODEL_PATH.name, patience=0)
            pending_request = pool.submit(client.sample, y, 4000)
            wait_until(lambda: get_metric(url, "insonify_waiting_requests"))
        finally:
            process.terminate()
        assert len(pending_request.result().samples) == 4000
        # Longer than a shutdown takes with no response left to send.
        time.sleep(8)
        assert len(np.load(io.BytesIO(unread_response.read()))["samples"]) == 60_000
    assert process.returncode == 0
    assert_all_end(descendants, 20)
