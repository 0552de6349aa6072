"""The service as a Ray Serve application: autoscaled samplers and one metrics aggregator."""

from __future__ import annotations  # Ray inspects signatures, which name lazy imports

import asyncio
import atexit
import logging
from collections.abc import Awaitable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from insonify.cluster import connection, ray_compat
from insonify.cluster.resources import get_device_resource, get_resource_count
from insonify.core import env
from insonify.core.failure_log import log_failures
from insonify.core.workspace import get_workspace
from insonify.serving.metrics import REPORT_INTERVAL_SECONDS, MetricsAggregator
from insonify.serving.settings import ServiceSettings
from insonify_sims.problem import InsonifyError, require, summarize_error

from ray import serve  # isort: skip

if TYPE_CHECKING:
    from fastapi import FastAPI
    from ray.serve.handle import DeploymentHandle

    from insonify.serving.model_cache import ModelSource

APPLICATION_NAME = "insonify"
TARGET_REQUESTS_PER_REPLICA = 4
"""The autoscaler adds a replica when more are in progress for several seconds."""
SHUTDOWN_TIMEOUT_SECONDS = 120
LOGGING_CONFIG = {"log_level": "WARNING", "enable_access_log": False}


class SamplerDeployment:
    """One replica: the HTTP application, and the tasks that poll the registry and send metrics."""

    def __init__(
        self,
        sources: Sequence[ModelSource],
        settings: ServiceSettings,
        token_digest: bytes | None,
        aggregator: DeploymentHandle,
        loopback_only: bool,
    ) -> None:
        # Imported here, so that the aggregator's process does not load PyTorch.
        from insonify.serving.handler import RequestHandler

        if loopback_only:
            ray_compat.bind_replica_grpc_to_loopback()
        self._handler = RequestHandler(sources, settings)
        self._token_digest = token_digest
        self._aggregator = aggregator
        self._replica_id = serve.get_replica_context().replica_id.unique_id

    async def __serve_build_asgi_app__(self) -> FastAPI:
        from insonify.serving.app import build_app

        # The event loop holds only weak references to tasks.
        self._background_tasks = asyncio.gather(self._poll_registry(), self._send_reports())
        return build_app(self._handler, self._token_digest, self._render_metrics)

    def _render_metrics(self) -> Awaitable[bytes]:
        report = self._handler.collect_report(self._replica_id)
        return self._aggregator.render_metrics.remote(report)

    async def _poll_registry(self) -> None:
        while True:
            await asyncio.sleep(self._handler.settings.poll_seconds)
            await asyncio.to_thread(self._handler.model_cache.refresh_models)

    async def _send_reports(self) -> None:
        while True:
            # While the aggregator restarts, reports are lost but no request fails.
            with suppress(Exception):
                report = self._handler.collect_report(self._replica_id)
                await self._aggregator.add_report.remote(report)
            await asyncio.sleep(REPORT_INTERVAL_SECONDS)


class AggregatorDeployment(MetricsAggregator):
    """The metrics aggregator as a Serve replica."""

    def __init__(self, model_names: Sequence[str], loopback_only: bool) -> None:
        super().__init__(model_names)
        if loopback_only:
            ray_compat.bind_replica_grpc_to_loopback()


def build_application(
    sources: Sequence[ModelSource],
    settings: ServiceSettings,
    token_digest: bytes | None,
    *,
    use_gpu: bool,
    max_replicas: int,
) -> serve.Application:
    environment = {
        **env.get_server_variables(),
        **ray_compat.INTERNAL_VARIABLES["serve"],
        **env.get_thread_limit_variables(1),
        env.HOME_VARIABLE: str(get_workspace()),
    }
    aggregator_deployment = serve.deployment(
        AggregatorDeployment,
        name="MetricsAggregator",
        ray_actor_options={"num_cpus": 0},
        max_ongoing_requests=100,
        logging_config=LOGGING_CONFIG,
    )
    sampler_deployment = serve.deployment(
        serve.ingress()(SamplerDeployment),
        name="Sampler",
        ray_actor_options={"num_gpus": int(use_gpu), "runtime_env": {"env_vars": environment}},
        max_ongoing_requests=settings.max_requests,
        max_queued_requests=settings.max_requests,
        autoscaling_config={
            "min_replicas": settings.min_replicas,
            "max_replicas": max_replicas,
            "target_ongoing_requests": TARGET_REQUESTS_PER_REPLICA,
            "look_back_period_s": 11,
            "upscale_delay_s": 3,
            "downscale_delay_s": 60,
        },
        health_check_period_s=1,
        graceful_shutdown_wait_loop_s=0.2,
        graceful_shutdown_timeout_s=SHUTDOWN_TIMEOUT_SECONDS,
        logging_config=LOGGING_CONFIG,
    )
    loopback_only = connection.is_embedded()
    aggregator = aggregator_deployment.bind([source.name for source in sources], loopback_only)
    return sampler_deployment.bind(sources, settings, token_digest, aggregator, loopback_only)


def start_service(
    sources: Sequence[ModelSource],
    settings: ServiceSettings,
    host: str,
    port: int,
    token_digest: bytes | None,
) -> None:
    """Connect to the cluster, deploy the application, and wait until its replicas are ready."""
    connection.connect()
    # Serve has one address for the whole cluster: a running instance would ignore host and port.
    require(
        not ray_compat.is_serve_running(),
        "Ray Serve is already running on this cluster: stop it, and name all models in one serve.",
    )
    resource_name = get_device_resource()
    resource_count = get_resource_count(resource_name)
    require(
        settings.min_replicas <= resource_count,
        f"min_replicas must be at most {resource_count}, the number of {resource_name}s, "
        f"got {settings.min_replicas}.",
    )
    application = build_application(
        sources,
        settings,
        token_digest,
        use_gpu=resource_name == "GPU",
        max_replicas=settings.max_replicas or resource_count,
    )
    atexit.register(stop_service)
    try:
        logging.getLogger("ray.serve").disabled = True
        serve.start(
            "HeadOnly",
            {"host": host, "port": port},
            logging_config=LOGGING_CONFIG,
            controller_options={
                "runtime_env": {"env_vars": ray_compat.INTERNAL_VARIABLES["serve"]}
            },
        )
        serve.run(application, name=APPLICATION_NAME)
    except BaseException as error:
        stop_service()
        if isinstance(error, RuntimeError):
            with log_failures():
                raise InsonifyError(
                    f"The service did not start: {summarize_error(error)}."
                ) from error
        raise


def stop_service() -> None:
    """Send the responses in progress, then shut Ray Serve down."""
    atexit.unregister(stop_service)
    try:
        if ray_compat.is_serve_running():
            ray_compat.drain_proxies(SHUTDOWN_TIMEOUT_SECONDS)
    finally:
        serve.shutdown()
