"""Static checks of the deployment manifests and scripts."""

import shlex
import subprocess

import kubernetes_validate
import pytest
import yaml

from insonify.cli.submit import parse_command
from lab import ROOT, load_compose_services

SECRETS_SCRIPT = ROOT / "deploy/secrets.sh"


def load_manifest_spec(name):
    return yaml.safe_load((ROOT / "deploy" / f"{name}.yaml").read_text())["spec"]


@pytest.mark.parametrize(
    ("name", "key"), [("rayjob", "rayClusterSpec"), ("rayservice", "rayClusterConfig")]
)
def test_pods_match_schema_require_token_and_run_as_non_root(name, key):
    from insonify.cluster.connection import ray

    cluster = load_manifest_spec(name)[key]
    assert cluster["authOptions"] == {"mode": "token"}
    assert cluster["rayVersion"].split(".")[:2] == ray.__version__.split(".")[:2]
    for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"]):
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "a"}} | group["template"]
        kubernetes_validate.validate(pod, "1.34", strict=True)
        assert pod["spec"]["securityContext"]["runAsNonRoot"]


def test_rayjob_entrypoint_parses():
    _, *args = shlex.split(load_manifest_spec("rayjob")["entrypoint"])
    assert parse_command(args)["n"] == 100_000


def test_secrets_are_private_random_and_never_overwritten(tmp_path):
    first_path = tmp_path / "first"
    second_path = tmp_path / "second"
    assert subprocess.run([SECRETS_SCRIPT, first_path]).returncode == 0
    assert subprocess.run([SECRETS_SCRIPT, second_path]).returncode == 0
    assert subprocess.run([SECRETS_SCRIPT, first_path]).returncode == 1
    assert first_path.stat().st_mode & 0o077 == 0
    first_lines = set(first_path.read_text().splitlines())
    second_lines = set(second_path.read_text().splitlines())
    assert first_lines & second_lines == {"MLFLOW_TRACKING_USERNAME=admin"}


@pytest.mark.cluster
def test_compose_requires_secrets_runs_as_non_root_and_binds_loopback(tmp_path):
    (tmp_path / "empty").touch()
    with pytest.raises(AssertionError, match=r"secrets\.sh"):
        load_compose_services(tmp_path / "empty")
    subprocess.run([SECRETS_SCRIPT, tmp_path / "env"], check=True)
    for service in load_compose_services(tmp_path / "env").values():
        assert service["user"] in ("1000:1000", "postgres")
        assert all(port["host_ip"] == "127.0.0.1" for port in service.get("ports", []))


@pytest.mark.cluster
def test_scripts_pass_shellcheck():
    subprocess.run(["shellcheck", ROOT / "run", *ROOT.glob("deploy/*.sh")], check=True)
