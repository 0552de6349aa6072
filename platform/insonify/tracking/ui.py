"""`ui`: MLflow's web interface for the workspace."""

import os
import sys

from insonify.core.logs import get_logger
from insonify.core.network import find_free_port
from insonify.core.supervisor import run_supervised
from insonify.core.workspace import get_workspace
from insonify.tracking.store import open_store
from insonify_sims.problem import InsonifyError

logger = get_logger(__name__)

HOST = "127.0.0.1"


def ui(port: int = 5000) -> None:
    """Serve MLflow's UI for the workspace on loopback, until interrupted.

    If `MLFLOW_TRACKING_URI` names a server, which has its own UI, this only logs that fact.

    Args:
        port: The port to listen on; 0 selects a free one.

    Raises:
        InputError: If `port` is out of range or not free.
        InsonifyError: If the store cannot be opened, or MLflow's server exits with an error.
    """
    with open_store() as store:
        uri = store.client.tracking_uri
    if uri.startswith("http"):
        logger.info("MLflow's UI is at the address in MLFLOW_TRACKING_URI.")
        return
    port = find_free_port(HOST, port)
    logger.info("MLflow's UI is starting at http://%s:%d; Ctrl-C stops it.", HOST, port)
    options = [
        f"--host={HOST}",
        f"--port={port}",
        "--workers=1",
        "--no-serve-artifacts",
        "--uvicorn-opts=--log-level warning",
    ]
    environment = os.environ | {
        "MLFLOW_BACKEND_STORE_URI": uri,
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    }
    command = [sys.executable, "-m", "mlflow", "server", *options]
    if run_supervised(command, env=environment, cwd=get_workspace()) != 0:
        raise InsonifyError("MLflow's server stopped with the error above.")
