"""Redirection of the current command to a job, for `--detach` and for remote clusters."""

import os
import sys

import insonify
from insonify.cli.output import print_result
from insonify.core.env import JOB_VARIABLE, get_ray_address
from insonify.core.paths import is_url


def try_run_as_job(detach: bool, as_json: bool) -> bool:
    """Submit this process's command line as a job if needed, and return whether it was submitted.

    That is needed with `--detach`, or if `RAY_ADDRESS` is the URL of the cluster's job service.
    """
    is_remote = is_url(get_ray_address())
    if JOB_VARIABLE in os.environ or not (detach or is_remote):
        return False
    job = insonify.submit(sys.argv[1:], until_started=detach)
    if detach:
        print_result(as_json, {"job": job.id}, f"Submitted {job.id}; `insonify status` follows it.")
        return True
    print(f"Running as {job.id}.", file=sys.stderr)
    try:
        print(job.wait(), end="")
    except KeyboardInterrupt:
        print(f"Stopping {job.id}; the same command resumes.", file=sys.stderr)
        job.stop()
        raise
    return True
