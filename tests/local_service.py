"""The service's application on uvicorn in this process, for tests that are not about Ray."""

import io
import json
import socket
import threading
from contextlib import contextmanager
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
import urllib3
import uvicorn
from prometheus_client.parser import text_string_to_metric_families

from insonify.serving.app import build_app
from insonify.serving.handler import RequestHandler
from insonify.serving.metrics import MetricsAggregator
from insonify.serving.model_cache import resolve_model_sources
from insonify.serving.settings import ServiceSettings
from insonify.serving.tokens import compute_token_digest
from stored_files import STORED

STORED_MODELS = STORED / "models"
TOKEN = "a-token-only-for-these-tests"
JSON = "application/json"
NUMPY = "application/octet-stream"


class LocalService(NamedTuple):
    url: str
    handler: RequestHandler


@contextmanager
def run_local_service(references, token=TOKEN, encoder=None, **settings):
    sources = resolve_model_sources(references, encoder)
    handler = RequestHandler(sources, ServiceSettings(**settings))
    aggregator = MetricsAggregator(source.name for source in sources)
    token_digest = compute_token_digest(token) if token else None

    def render_metrics():
        return aggregator.render_metrics(handler.collect_report("local"))

    app = build_app(handler, token_digest, render_metrics)
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, lifespan="off", loop="asyncio"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        # As in a replica. A PyTorch thread pool for each thread would oversubscribe the cores.
        thread_count = torch.get_num_threads()
        torch.set_num_threads(1)
        thread.start()
        try:
            yield LocalService(f"http://127.0.0.1:{listener.getsockname()[1]}", handler)
        finally:
            server.should_exit = True
            thread.join()
            torch.set_num_threads(thread_count)


def send_request(url, body=None, token=TOKEN, **headers):
    """GET, or POST a body: a dict as JSON, and anything else as a file."""
    is_json = isinstance(body, dict)
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    headers.setdefault("content-type", JSON if is_json else NUMPY)
    if token:
        headers["Authorization"] = f"Bearer {token}"
    return urllib3.request(
        "GET" if body is None else "POST",
        url,
        body=json.dumps(body) if is_json else body,
        headers=headers,
        retries=False,
        timeout=60,
    )


def encode_npy(array, save=np.save):
    buffer = io.BytesIO()
    save(buffer, array)
    return buffer.getvalue()


def get_metric(url, name, **labels):
    """Sum a metric over the series that have these labels."""
    families = text_string_to_metric_families(send_request(f"{url}/metrics").data.decode())
    samples = chain.from_iterable(family.samples for family in families)
    return sum(
        sample.value
        for sample in samples
        if sample.name == name and labels.items() <= sample.labels.items()
    )
