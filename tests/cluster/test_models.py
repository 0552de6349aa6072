"""Training, evaluation and serving on a cluster."""

import pytest
import yaml

from insonify.cluster.tasks import _map_chunk
from lab import ROOT, parse_last_line, wait_until

pytestmark = pytest.mark.cluster

DATASET = "s3://insonify/models/rows"
SAMPLE_COMMAND = "insonify sample {model} case.npz -n 20 --seed 1 -o out.npz"


# The next two functions run on a host, through `Host.call_function`.


def read_job_log(job_id):
    from insonify.cluster.jobs import Job

    return Job(job_id).read_log()


def read_training_metadata(model_name, key):
    import insonify

    return insonify.load(model_name).core.training[key]


@pytest.fixture(scope="module")
def training_log(session_lab):
    """Train the model "inclusion" on streamed data with two nodes, one of which fails midway."""
    lab = session_lab
    workers = [lab.add_worker(), lab.add_worker()]
    lab.wait_for_cores(2)
    lab.laptop.run(f"insonify generate inclusion -n 3000 --set pixels=24 -o {DATASET}")
    command = f"insonify train {DATASET} --name inclusion --steps 600 --workers 2 --memory 0.003"
    job = lab.laptop.run_json(f"{command} --detach")["job"]
    wait_until(lambda: (lab.get_status(job)["progress"] or 0) > 0.3, timeout=300)
    assert lab.get_status(job)["workers"] == 2
    active_workers = [worker for worker in workers if worker.find_processes("RayTrainWorker")]
    active_workers[0].power_off()
    wait_until(lambda: lab.get_status(job)["state"] != "running", timeout=500)
    log = lab.laptop.call_function(read_job_log, job)
    assert lab.get_status(job)["state"] == "finished", log
    for worker in workers:
        worker.power_off()
    lab.laptop.run("insonify simulate inclusion --set pixels=24 -o case.npz")
    return log


def assert_sampling_requires_token(lab, url):
    command = SAMPLE_COMMAND.format(model=url)
    token = lab.get_service_env("sampler")["INSONIFY_TOKEN"]
    wait_until(
        lambda: "Wrote" in lab.laptop.run(command, expect_success=None, INSONIFY_TOKEN=token)
    )
    assert "token" in lab.laptop.run(command, expect_success=False)


def test_training_survives_node_failure_and_stores_model_in_s3(training_log, lab):
    assert "Lost a worker" in training_log
    assert "from step 0 " not in training_log
    versions = lab.laptop.run_json("insonify models")["models"]
    (version,) = [version for version in versions if version["name"] == "inclusion"]
    assert version["steps"] == "600"
    assert version["folder"].startswith("s3://insonify/models/inclusion/")
    assert lab.laptop.call_function(read_training_metadata, "inclusion", "rows_held") == "streamed"
    result_by_name = lab.laptop.run_json(SAMPLE_COMMAND.format(model="inclusion"))
    result_by_uri = lab.laptop.run_json(
        SAMPLE_COMMAND.format(model=version["folder"]), MLFLOW_TRACKING_URI=None
    )
    assert result_by_name["typicality"] == result_by_uri["typicality"]


def test_distributed_evaluation_matches_single_process(training_log, lab):
    workers = [lab.add_worker(), lab.add_worker()]
    lab.wait_for_cores(2)
    command = "insonify evaluate inclusion --set cases=200 --set reference_cases=2 --json"
    process = lab.laptop.start(command)
    task_title = f"ray::{_map_chunk.__name__}"
    for worker in workers:
        wait_until(lambda worker=worker: worker.find_processes(task_title))
    assert process.wait(400) == 0, process.log_path.read_text()
    actual = parse_last_line(process.log_path.read_text())["metrics"]
    expected = parse_last_line(lab.laptop.run(command, RAY_ADDRESS=None))["metrics"]
    assert actual == pytest.approx(expected, abs=0.01)
    assert actual["crps"] == pytest.approx(expected["crps"], rel=1e-3)


def test_check_compares_gradients_across_nodes(lab):
    host_names = {lab.add_worker().name, lab.add_worker().name}
    lab.wait_for_cores(2)
    workers = lab.laptop.run_json("insonify check")["workers"]
    assert {worker["host"] for worker in workers} == host_names
    assert max(worker["gradient_difference"] for worker in workers) < 1e-5


def test_node_with_unusable_gpu_is_rejected(training_log, lab):
    lab.add_worker("--cores=1", "--", "--num-gpus=1")
    lab.wait_for_cores(1)
    for command in (f"train {DATASET} --name unused --steps 1", "check"):
        assert "was given GPUs" in lab.laptop.run(f"insonify {command}", expect_success=False)


def test_compose_sampler_serves_only_with_token(training_log, lab):
    lab.add_service_host("sampler")
    assert_sampling_requires_token(lab, "http://sampler:8000")


def test_rayservice_config_serves_only_with_token(training_log, lab):
    """Deploy to a separate cluster, whose environment stands in for the Kubernetes secret."""
    env = lab.head.env | lab.get_service_env("sampler") | {"RAY_ADDRESS": None}
    head = lab.add_host(env=env)
    head.start("insonify head --cores 2")
    head.run("insonify nodes --wait 1", RAY_ADDRESS=f"{head.name}:6379")
    manifest = yaml.safe_load((ROOT / "deploy/rayservice.yaml").read_text())
    (head.home_directory / "serve.yaml").write_text(manifest["spec"]["serveConfigV2"])
    head.run(f"serve deploy serve.yaml --address http://{head.name}:8265")
    assert_sampling_requires_token(lab, f"http://{head.name}:8000")
