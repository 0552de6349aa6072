"""Dataset generation on a cluster, under authentication errors, outages and crashes."""

import time
from contextlib import suppress

import psutil
import pytest

from lab import HOME, ROOT, compute_dataset_digest, wait_until

pytestmark = pytest.mark.cluster

ROW_COUNT = 20_000
GENERATE_COMMAND = f"insonify generate inclusion -n {ROW_COUNT} --set pixels=16 -o"


@pytest.fixture(scope="module")
def expected_digest(session_lab):
    """The digest of the dataset when one host generates it without faults."""
    host = session_lab.add_host()
    host.run(f"{GENERATE_COMMAND} rows")
    return compute_dataset_digest(host, "rows")


def wait_for_new_rows(lab, dataset):
    initial_count = lab.get_status(dataset)["rows"]
    wait_until(lambda: lab.get_status(dataset)["rows"] > initial_count, description="new rows")


# The next three functions run on a host, through `Host.call_function`.


def truncate_last_shard(uri):
    import insonify

    dataset = insonify.Dataset.open(uri)
    file = dataset.get_shard_file(dataset.list_shards()[-1])
    file.write(file.read()[:-50])


def count_available_cpus():
    import ray

    ray.init(log_to_driver=False)
    return ray.available_resources()["CPU"]


def compute_max_difference(first_path, second_path):
    import insonify

    first = insonify.Dataset.open(first_path).read()
    second = insonify.Dataset.open(second_path).read()
    return float(abs(first.y - second.y).max())


def test_every_server_requires_credentials(lab):
    for command, env_overrides, message in [
        ("status", {"RAY_AUTH_TOKEN": None}, "set RAY_AUTH_TOKEN"),
        ("status", {"RAY_AUTH_TOKEN": "x" * 40}, "set RAY_AUTH_TOKEN"),
        ("models", {"MLFLOW_TRACKING_PASSWORD": "password1234"}, "requires a login"),
        ("models", {"MLFLOW_TRACKING_USERNAME": None}, "requires a login"),
        ("status s3://insonify/d", {"AWS_SECRET_ACCESS_KEY": "x"}, "ACCESS_DENIED"),
        ("status s3://insonify/d", {"AWS_ACCESS_KEY_ID": None}, "ACCESS_DENIED"),
        ("head", {"RAY_AUTH_TOKEN": None}, "needs a secret"),
    ]:
        output = lab.laptop.run(f"insonify {command}", expect_success=False, **env_overrides)
        assert message in output


def test_output_on_unshared_storage_is_rejected(lab):
    lab.add_worker()
    output = lab.laptop.run(f"{GENERATE_COMMAND} relative --detach", expect_success=False)
    assert "cluster does not see" in output
    output = lab.laptop.run(f"{GENERATE_COMMAND} /tmp/local", expect_success=False)
    assert "does not see /tmp/local" in output
    output = lab.laptop.run(
        f"{GENERATE_COMMAND} s3://insonify/d", expect_success=False, RAY_ADDRESS="head:6379"
    )
    assert "http://head:8265" in output


def test_detached_campaign_scales_with_cluster_and_survives_outages(lab, expected_digest):
    dataset = "s3://insonify/campaigns/with a space"
    client = lab.add_host(env=lab.laptop.env)
    (client.home_directory / "c.toml").write_text("pixels = 16\n")
    command = f"insonify generate inclusion -n {ROW_COUNT} --config c.toml -o '{dataset}' --detach"
    job = client.run_json(command)["job"]
    client.power_off()

    first_worker = lab.add_worker()
    second_worker = lab.add_host(env=lab.head.env)
    wait_until(lambda: lab.get_status(job)["workers"] == 1)
    # This worker has no S3 credentials in its environment.
    second_worker.start("insonify join head:6379 --cores 1", AWS_ACCESS_KEY_ID=None)

    def get_two_worker_status():
        status = lab.get_status(job)
        return status if status["workers"] == 2 and status["rate"] else None

    status = wait_until(get_two_worker_status)
    assert status["state"] == "running"
    assert status["failures"] == 0
    assert status["rate"] > 0
    assert status["seconds_left"] > 0

    first_worker.power_off()
    for process in lab.s3.find_processes() + lab.mlflow.find_processes():
        with suppress(psutil.NoSuchProcess):
            process.kill()
    time.sleep(15)
    lab.start_service(lab.s3, "s3")
    lab.start_service(lab.mlflow, "mlflow")
    lab.laptop.wait_for_port("mlflow", 5000)
    wait_until(lambda: lab.get_status(job)["workers"] == 1)
    wait_until(lambda: lab.get_status(job)["state"] != "running", timeout=400)
    assert lab.get_status(job)["state"] == "finished"
    assert compute_dataset_digest(lab.laptop, dataset) == expected_digest


def test_campaign_resumes_after_stop_kill_and_shard_corruption(lab, expected_digest):
    dataset = "s3://insonify/campaigns/killed"
    command = f"{GENERATE_COMMAND} {dataset}"
    workers = [lab.add_worker(), lab.add_worker()]
    job = lab.laptop.run_json(f"{command} --detach")["job"]
    wait_until(lambda: lab.get_status(job)["rate"])
    assert "Another campaign" in lab.laptop.run(command, expect_success=False)
    lab.laptop.run(f"insonify stop {job}")
    assert lab.get_status(job)["state"] == "stopped"
    assert lab.get_status(dataset)["state"] == "stopped"

    job = lab.laptop.run_json(f"{command} --detach")["job"]
    wait_for_new_rows(lab, dataset)
    for driver in lab.head.find_processes("job_entrypoint"):
        driver.kill()
    wait_until(lambda: lab.get_status(job)["state"] == "failed")
    lab.laptop.call_function(truncate_last_shard, dataset)
    assert "1 damaged shard" in workers[0].run(command, RAY_ADDRESS="head:6379")
    assert compute_dataset_digest(lab.laptop, dataset) == expected_digest


def test_full_disk_is_retried_and_then_reported(lab, expected_digest):
    host = lab.add_host()
    host.run("mkdir disk")
    host.run("mount -t tmpfs -o size=3m,mode=1777 tmpfs disk", as_root=True)
    # The workspace, with MLflow's database, is on the same disk.
    env = {"INSONIFY_HOME": f"{HOME}/disk/work"}
    output = host.run(f"{GENERATE_COMMAND} disk/rows", expect_success=False, **env)
    assert "No space left on device" in output.splitlines()[-1]
    assert "Traceback" not in output

    host.run("mount -o remount,size=6m disk", as_root=True)
    process = host.start(f"{GENERATE_COMMAND} disk/rows", **env)
    wait_until(lambda: int(host.run("df --output=avail disk").split()[-1]) < 700)
    host.run("sleep 10")
    host.run("mount -o remount,size=200m disk", as_root=True)
    assert process.wait(400) == 0, process.log_path.read_text()
    assert compute_dataset_digest(host, "disk/rows") == expected_digest


def test_rows_from_failing_node_are_retried_on_other_nodes(lab):
    lab.add_worker()
    failing_node = lab.add_host(env=lab.get_service_env("worker"))
    failing_node.start("insonify join head:6379 --cores 2", XDG_CACHE_HOME="/proc/unwritable")
    lab.wait_for_cores(3)
    dataset = "s3://insonify/campaigns/broken"
    output = lab.laptop.run(f"insonify generate inclusion -n 3000 -o {dataset}")
    assert f"rows that fail on {failing_node.name}" in output
    assert compute_dataset_digest(lab.laptop, dataset)["row_count"] == 3000


def test_mpi_ranks_reserve_cores_and_match_serial_solve(lab):
    worker = lab.add_worker("--cores=3")
    lab.wait_for_cores(3)
    command = "insonify generate inclusion -n 40 --set refinement=4 -o"
    parallel_path = str(lab.shared_directory / "ranks")
    serial_path = str(lab.shared_directory / "serial")
    job = lab.laptop.run_json(f"{command} {parallel_path} --ranks 2 --detach")["job"]
    wait_until(lambda: worker.find_processes("mpiexec"))
    assert lab.head.call_function(count_available_cpus) == 1
    wait_until(lambda: lab.get_status(job)["state"] == "finished")
    lab.laptop.run(f"{command} {serial_path}")
    assert lab.laptop.call_function(compute_max_difference, parallel_path, serial_path) < 1e-9


def test_problem_files_are_uploaded_to_workers(lab):
    lab.add_worker()
    laptop = lab.laptop
    laptop.run(["cp", "-r", ROOT / "examples", "examples"])
    problem = "examples/ringing.py"
    dataset = "s3://insonify/ringing"
    assert laptop.run_json(f"insonify generate {problem} -n 400 -o {dataset}")["rows"] == 400
    laptop.run(f"insonify train {dataset} --name ringing --steps 50")
    command = "insonify evaluate ringing --set samples=10"
    assert laptop.run_json(f"{command} --problem {problem}")["settings"]["cases"] == 200
    assert laptop.run_json(command)["settings"]["cases"] < 20
    laptop.run(["sed", "-i", "s/out.txt/no.txt/", problem])
    output = laptop.run(f"insonify generate {problem} -n 9 -o {dataset}-2", expect_success=False)
    assert "ringing.py, line 20" in output
