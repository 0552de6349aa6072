"""deploy/slurm.sh under Slurm, on nodes whose GPUs exist only in its configuration."""

import secrets

import pytest

from lab import ROOT, Lab, compute_dataset_digest, wait_until

pytestmark = pytest.mark.cluster

SLURM_CONFIG = """
ClusterName=lab
SlurmctldHost=head
SlurmUser=root
AuthInfo=socket=/tmp/munge/socket,cred_expire=5
StateSaveLocation=/tmp/state
SlurmdSpoolDir=/tmp/spool
SlurmctldPidFile=/tmp/slurmctld.pid
SlurmdPidFile=/tmp/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=2,batch_sched_delay=0
ReturnToService=2
GresTypes=gpu
NodeName=node[0-1] CPUs=1 RealMemory=8000 Gres=gpu:1
NodeName=node[2-3] CPUs=1 RealMemory=8000
PartitionName=gpu Nodes=node0,node1 Default=YES
PartitionName=cpu Nodes=node2,node3
"""
MUNGE_SCRIPT = """
mkdir -m 755 /tmp/munge
install -m 600 {key_path} /tmp/munge/key
cd /tmp/munge
munged --force --socket=$PWD/socket --key-file=$PWD/key --pid-file=$PWD/pid --log-file=$PWD/log \\
  --seed-file=$PWD/seed
"""
GENERATE_COMMAND = "generate inclusion -n 40000 --set pixels=16 -o"


@pytest.fixture(scope="module")
def login_node():
    """The Slurm controller, with four idle compute nodes."""
    with Lab() as lab:
        directory = lab.directory
        (directory / "slurm.conf").write_text(SLURM_CONFIG)
        (directory / "gres.conf").write_text("NodeName=node[0-1] Name=gpu File=/dev/zero\n")
        (directory / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        (directory / "key").write_bytes(secrets.token_bytes(128))
        env = {"SLURM_CONF": str(directory / "slurm.conf"), "INSONIFY_CHECKOUT": str(ROOT)}
        controller = lab.add_host("head", env)
        compute_nodes = [lab.add_host(f"node{index}", env) for index in range(4)]
        for host in (controller, *compute_nodes):
            host.run(["bash", "-ec", MUNGE_SCRIPT.format(key_path=directory / "key")], as_root=True)
            host.start(["slurmctld" if host is controller else "slurmd", "-D"], as_root=True)
        sinfo = "sinfo --noheader --format=%D,%T"
        wait_until(lambda: controller.run(sinfo, expect_success=None).strip() == "4,idle")
        yield controller


def run_batch_job(login_node, sbatch_options, command, timeout=600):
    """Submit an insonify command through deploy/slurm.sh. Return the final state and the log."""
    directory = login_node.lab.shared_directory
    sbatch = f"sbatch --parsable {sbatch_options} {ROOT / 'deploy/slurm.sh'} {command}"
    job = login_node.run(f"env --chdir={directory} {sbatch}").strip()

    def get_final_state():
        state = login_node.run(f"squeue --noheader --states=all --format=%T --job={job}").strip()
        return state if state in ("COMPLETED", "FAILED", "TIMEOUT") else None

    return wait_until(get_final_state, timeout), (directory / f"slurm-{job}.out").read_text()


def test_two_node_campaign_is_requeued_and_completes(login_node):
    lab = login_node.lab
    options = "--nodes=2 --gres=none --time=3 --signal=B:USR1@110"
    state, log = run_batch_job(login_node, options, f"{GENERATE_COMMAND} requeued")
    assert state == "COMPLETED", log
    assert "goes back in the queue" in log
    assert "2 workers" in log
    login_node.run(f"insonify {GENERATE_COMMAND} reference")
    actual = compute_dataset_digest(login_node, lab.shared_directory / "requeued")
    assert actual == compute_dataset_digest(login_node, "reference")
    compute_nodes = [host for host in lab.hosts if host.name.startswith("node")]
    assert not any(node.find_processes("raylet") for node in compute_nodes)


def test_training_uses_cpu_only_on_nodes_without_gpus(login_node):
    dataset = login_node.lab.shared_directory / "small"
    login_node.run(f"insonify generate inclusion -n 200 --set pixels=16 -o {dataset}")
    command = "train small --name m --steps 20"
    state, log = run_batch_job(login_node, "", command)
    assert state == "FAILED", log
    assert "was given GPUs" in log
    options = "--nodes=2 --partition=cpu --gres=none"
    state, log = run_batch_job(login_node, options, f"{command} --workers 2")
    assert state == "COMPLETED", log
    assert "Registered m/1" in log
