"""Commands that run a cluster's nodes and monitor its jobs."""

from typing import Annotated

from typer import Argument, Option

import insonify
from insonify.cli.detach import try_run_as_job
from insonify.cli.options import JsonOption
from insonify.cli.output import format_health_check, format_nodes, format_status, print_result

CoresOption = Annotated[int | None, Option(help="Cores to offer to the cluster. Default: all.")]
RayOptionsArgument = Annotated[list[str] | None, Argument(help="After --, options of `ray start`.")]


def run_status(
    what: Annotated[str | None, Argument(help="A dataset or a job. Default: recent work.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Show progress, rate, failures and time left."""
    entries = insonify.status(what)
    print_result(as_json, {"work": entries}, format_status(entries))


def run_stop(
    job: Annotated[str, Argument(help="A job ID that `status` lists.")],
    as_json: JsonOption = False,
) -> None:
    """Stop a job, and keep what it has finished."""
    insonify.stop(job)
    text = f"{job} has ended; the same command resumes unfinished work."
    print_result(as_json, {"job": job}, text)


def run_check(
    storage: Annotated[
        str | None, Argument(help="A directory or s3:// URI. Default: the checkpoint storage.")
    ] = None,
    workers: Annotated[int | None, Option(help="Default: one for each GPU, or two.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Test the cluster's nodes, storage, MLflow and GPUs."""
    if try_run_as_job(detach=False, as_json=as_json):
        return
    report = insonify.check(storage, workers)
    print_result(as_json, report, format_health_check(report))


def run_head(
    ray_options: RayOptionsArgument = None,
    port: Annotated[int, Option(help="The port that nodes connect to.")] = 6379,
    cores: CoresOption = None,
) -> None:
    """Run the head of a new cluster, until stopped. Needs RAY_AUTH_TOKEN."""
    insonify.head(port, cores, ray_options or ())


def run_join(
    address: Annotated[str, Argument(help="The head, as HOST:PORT.")],
    ray_options: RayOptionsArgument = None,
    cores: CoresOption = None,
) -> None:
    """Run a node of a cluster, until stopped. Needs RAY_AUTH_TOKEN."""
    insonify.join(address, cores, ray_options or ())


def run_nodes(
    wait: Annotated[int, Option(help="First wait until this many nodes have joined.")] = 0,
    as_json: JsonOption = False,
) -> None:
    """List the cluster's nodes, from one of them."""
    nodes = insonify.nodes(wait)
    print_result(as_json, {"nodes": nodes}, format_nodes(nodes))
