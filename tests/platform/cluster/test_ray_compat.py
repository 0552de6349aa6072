"""The installed Ray still has, and honors, each private name that `ray_compat` uses.

Where running Ray's code would start a slow process, its source is checked instead. The effects of
those uses are tested in `test_privacy.py`, in the slow tier.
"""

import ast
import logging
import os
import sys
from pathlib import Path

import pytest

from insonify.cluster import ray_compat
from insonify.cluster.connection import connect, get_private_head, ray
from insonify.training.rendezvous import FileRendezvousConfig

VARIABLE_READERS = {
    "driver": "_private/worker.py",
    "private_head": "_private/ray_constants.py",
    "shared_node": "_common/usage/usage_lib.py",
    "job": "dashboard/modules/job/job_supervisor.py",
    "train": "train/v2/_internal/constants.py",
    "private_train": "train/v2/_internal/constants.py",
    "serve": "serve/_private/constants.py",
}


def read_ray_source(relative_path):
    return (Path(ray.__file__).parent / relative_path).read_text()


def create_trainer(is_embedded):
    return ray_compat.get_trainer_class(is_embedded)(
        lambda: None, torch_config=FileRendezvousConfig()
    )


def get_callback_names(trainer):
    return {type(callback).__name__ for callback in trainer._create_default_callbacks()}


def test_module_imports_ray_only_inside_functions():
    module = ast.parse(Path(ray_compat.__file__).read_text())
    packages = set()
    for statement in module.body:
        if isinstance(statement, ast.Import):
            packages.update(alias.name for alias in statement.names)
        elif isinstance(statement, ast.ImportFrom):
            packages.add(statement.module)
    third_party = {name for name in packages if name.split(".")[0] not in sys.stdlib_module_names}
    assert third_party == {"insonify.core.env"}


@pytest.mark.parametrize("scope", ray_compat.INTERNAL_VARIABLES)
def test_ray_reads_internal_variables(scope):
    source = read_ray_source(VARIABLE_READERS[scope])
    for name in ray_compat.INTERNAL_VARIABLES[scope]:
        assert f'"{name}"' in source


def test_bootstrap_config_disables_cloud_lookup(tmp_path, monkeypatch):
    from ray._common.usage import usage_lib

    lookups = []
    monkeypatch.setattr(usage_lib, "get_cloud_from_metadata_requests", lambda: lookups.append(1))
    config_path = str(tmp_path / ray_compat.BOOTSTRAP_CONFIG_NAME)
    usage_lib.get_cluster_config_to_report(config_path)
    assert len(lookups) == 1
    ray_compat.disable_cloud_lookup(tmp_path)
    usage_lib.get_cluster_config_to_report(config_path)
    assert len(lookups) == 1
    caller = read_ray_source("dashboard/modules/usage_stats/usage_stats_head.py")
    assert f'"~/{ray_compat.BOOTSTRAP_CONFIG_NAME}"' in caller


def test_private_head_applies_private_options():
    connect()
    directory = get_private_head().directory
    assert (directory / "session_latest" / "logs" / "raylet.out").exists()
    expected = ray_compat.get_private_head_options(directory)["_system_config"]
    assert expected.items() <= ray._private.state.state.get_system_config().items()


def test_driver_binds_to_loopback(monkeypatch):
    from ray._private import ray_constants, services, worker

    monkeypatch.setattr(worker, "_global_node", None)
    monkeypatch.setattr(ray_constants, "ENABLE_RAY_CLUSTER", True)
    monkeypatch.setattr(services, "node_ip_address_from_perspective", lambda address: "external")
    assert services.get_node_ip_address() == "external"
    ray_compat.bind_driver_to_loopback()
    assert services.get_node_ip_address() == "127.0.0.1"


def test_auth_token_stays_in_use_after_environment_is_restored():
    connect()
    token = get_private_head().token
    assert os.environ.get("RAY_AUTH_TOKEN") != token
    assert ray._raylet.AuthenticationTokenLoader.instance().get_raw_token() == token
    assert len(ray.nodes()) == 1


def test_worker_logs_are_not_printed(tmp_path, monkeypatch):
    from ray._private import worker

    def print_retry_notice():
        batch = {"pid": "raylet", "ip": "localhost", "localhost": "localhost", "lines": ["retry"]}
        with (tmp_path / "output").open("w+") as file:
            worker.print_worker_logs(batch, file)
            file.seek(0)
            return file.read()

    monkeypatch.setattr(worker, "_worker_logs_enabled", True)
    assert "retry" in print_retry_notice()
    ray_compat.disable_worker_log_printing()
    assert print_retry_notice() == ""


def test_local_node_is_detected_by_its_socket(monkeypatch):
    connect()
    address = ray.get_runtime_context().gcs_address
    assert ray_compat.wait_for_local_node(address, timeout=0)
    with monkeypatch.context() as patch:
        patch.setattr(os, "access", lambda path, mode: False)
        assert not ray_compat.wait_for_local_node(address, timeout=0)


def test_available_resources_are_listed_per_node():
    connect()
    (available_bytes,) = ray_compat.list_available_per_node("memory")
    assert 0 < available_bytes <= ray.cluster_resources()["memory"]
    assert ray_compat.list_available_per_node("undefined") == [0]


def test_job_client_loggers_are_disabled():
    from ray._private.runtime_env import packaging
    from ray.dashboard.modules import dashboard_sdk

    ray_compat.disable_job_client_logging()
    assert not dashboard_sdk.logger.isEnabledFor(logging.INFO)
    assert not packaging.default_logger.isEnabledFor(logging.INFO)


def test_lean_trainer_omits_unused_callbacks(monkeypatch):
    from ray.train.torch import TorchTrainer

    connect()
    shared = get_callback_names(create_trainer(is_embedded=False))
    embedded = get_callback_names(create_trainer(is_embedded=True))
    monkeypatch.setattr(ray_compat, "get_trainer_class", lambda is_embedded: TorchTrainer)
    stock = get_callback_names(create_trainer(is_embedded=True))
    assert stock - shared == {"DatasetsCallback"}
    assert stock - embedded == {"DatasetsCallback", "PlacementGroupCleanerCallback"}


def test_lean_trainer_starts_no_autoscaling_actor(monkeypatch):
    from ray.train.torch import TorchTrainer
    from ray.train.v2._internal.execution.scaling_policy import FixedScalingPolicy

    class ControllerStartError(Exception):
        pass

    def capture_options(trainer, **options):
        raise ControllerStartError(options)

    connect()
    monkeypatch.setattr(TorchTrainer, "_initialize_and_run_controller", capture_options)
    with pytest.raises(ControllerStartError) as error_info:
        create_trainer(is_embedded=True).fit()
    (options,) = error_info.value.args
    policy = options["scaling_policy"]
    assert type(policy) is not FixedScalingPolicy
    assert hasattr(FixedScalingPolicy, "after_controller_start")
    policy.after_controller_start(options["train_run_context"])
    # The stock policy fails here unless it has a client of the autoscaling actor.
    assert policy.make_decision_for_non_running_worker_group().num_workers == 1
    assert policy._coordinator_client is None
    assert "DatasetsCallback" not in {type(callback).__name__ for callback in options["callbacks"]}


def test_replica_binds_grpc_to_loopback(monkeypatch):
    from ray.serve._private import replica

    monkeypatch.setattr(replica, "add_port_to_grpc_server", lambda server, address: address)
    ray_compat.bind_replica_grpc_to_loopback()
    assert replica.add_port_to_grpc_server(None, "[::]:0") == "127.0.0.1:0"
    assert "= add_port_to_grpc_server(self._server," in read_ray_source("serve/_private/replica.py")


def test_serve_is_not_running_without_controller():
    connect()
    assert not ray_compat.is_serve_running()


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("client.py", "self._controller"),
        ("controller.py", "def get_proxies(self)"),
        ("proxy.py", "self._running_http_server_task, _ = await self._start_http_server_task"),
        ("http_util.py", "uvicorn.Server("),
    ],
)
def test_serve_has_attributes_that_drain_proxies_uses(path, expected):
    assert expected in read_ray_source(f"serve/_private/{path}")
