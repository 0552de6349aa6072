"""An isolated test cluster of Linux namespaces on one machine.

Each host has its own network stack, PIDs, /tmp and home, on a bridge with no external route. The
hosts run the services of deploy/compose.yaml, with the commands and environment that it defines.
"""

import inspect
import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]
SERVER_BIN_DIRECTORY = ROOT / "build/servers/bin"
NODE_NAMES = [f"node{index}" for index in range(40)]
HOST_NAMES = ["laptop", "s3", "postgres", "mlflow", "head", "sampler", *NODE_NAMES]
IP_ADDRESSES = {name: f"10.77.0.{index}" for index, name in enumerate(HOST_NAMES, 2)}
NOBODY_ID = 65534
HOME = "/tmp/home"
BASE_ENV = {
    "PATH": f"{Path(sys.executable).parent}:/usr/sbin:/usr/bin:/sbin:/bin:{SERVER_BIN_DIRECTORY}",
    "HOME": HOME,
    "LANG": "C.UTF-8",
    "COLUMNS": "200",
    # The hosts share the machine's cores, so idle threads must not spin.
    "OMP_WAIT_POLICY": "PASSIVE",
}
# With the defaults, Ray takes over a minute to mark a node as dead.
FAST_HEALTH_CHECK_ENV = {
    "RAY_health_check_period_ms": "1000",
    "RAY_health_check_timeout_ms": "3000",
}
POSTGRES_SCRIPT = """
initdb --username="$POSTGRES_USER" --pwfile=<(echo "$POSTGRES_PASSWORD") --auth=scram-sha-256 data
echo "CREATE DATABASE $POSTGRES_USER" | postgres --single -D data postgres
echo "host all all all scram-sha-256" >>data/pg_hba.conf
exec postgres -D data -h 0.0.0.0
"""


def wait_until(condition, timeout=180, description=""):
    """Poll `condition` until its result is truthy, and return that result."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, (
            f"Timed out after {timeout} s waiting for {description or condition}"
        )
        time.sleep(0.5)
    return result


class LoggedProcess(subprocess.Popen):
    log_path: Path
    """The file that receives stdout and stderr."""


class Host:
    """A set of namespaces. Keyword arguments override its environment; None unsets a variable."""

    def __init__(self, lab, name, env=None):
        self.lab = lab
        self.name = name
        self.env = BASE_ENV | (env or {})
        self._is_connected = False
        self.tmp_directory = Path(tempfile.mkdtemp(prefix=f"{name}-", dir=lab.directory))
        self.tmp_directory.chmod(0o1777)
        self.home_directory = self.tmp_directory / "home"
        self.home_directory.mkdir()
        os.chown(self.home_directory, NOBODY_ID, NOBODY_ID)
        boot_script = f"""
            set -e
            hostname {name}
            mount --bind {self.tmp_directory} /tmp
            mount -t tmpfs tmpfs /dev/shm
            mount --bind {lab.directory}/hosts /etc/hosts
            mount --bind /dev/null /etc/resolv.conf
            ip link set lo up
            echo
            while :; do sleep 3600 || :; done
        """
        unshare_options = "--net --pid --uts --ipc --mount-proc --kill-child"
        args = [*f"setpriv --pdeathsig KILL unshare {unshare_options} bash -c".split(), boot_script]
        self._unshare = subprocess.Popen(args, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
        assert self._unshare.stdout.readline() == b"\n"
        (self._init,) = psutil.Process(self._unshare.pid).children()
        lab.hosts.append(self)

    def connect_to_switch(self, switch):
        veth_name = f"v{self._init.pid}"
        namespace = f"/proc/{self._init.pid}/ns/net"
        switch.run_ip_command(f"link add {veth_name} type veth peer name eth0 netns {namespace}")
        switch.run_ip_command(f"link set {veth_name} master lan up")
        self._is_connected = True
        self.run_ip_command(f"address add {IP_ADDRESSES[self.name]}/24 dev eth0")
        self.run_ip_command("link set eth0 up")

    def run_ip_command(self, arguments):
        """Run ip(8) as root in the host's network namespace."""
        args = ["nsenter", f"-t{self._init.pid}", "--net", "ip", *arguments.split()]
        subprocess.run(args, check=True)

    def start(self, command, as_root=False, **env_overrides):
        """Start a command, given as a string or a list of arguments, in the home directory."""
        args = shlex.split(command) if isinstance(command, str) else list(map(str, command))
        nsenter = ["nsenter", f"-t{self._init.pid}", "--net", "--pid", "--uts", "--ipc", "--mount"]
        if not as_root:
            nsenter += [f"--setuid={NOBODY_ID}", f"--setgid={NOBODY_ID}"]
        env = self.env | env_overrides
        with tempfile.NamedTemporaryFile(
            dir=self.lab.directory, prefix=f"{self.name}-", suffix=".log", delete=False
        ) as log_file:
            process = LoggedProcess(
                [*nsenter, "env", f"--chdir={HOME}", *args],
                env={name: value for name, value in env.items() if value is not None},
                stdin=subprocess.DEVNULL,
                stdout=log_file,
                stderr=log_file,
            )
        process.log_path = Path(log_file.name)
        return process

    def run(self, command, expect_success=True, **options):
        """Run a command and return its output. With `expect_success=None`, any status passes."""
        process = self.start(command, **options)
        succeeded = process.wait(900) == 0
        output = process.log_path.read_text()
        assert expect_success is None or succeeded == expect_success, output
        return output

    def run_json(self, command, **options):
        return parse_last_line(self.run(f"{command} --json", **options))

    def call_function(self, function, *args, **options):
        """Call a self-contained module-level function in a new Python process on the host.

        `args` must be literals, and the result JSON-serializable.
        """
        return parse_last_line(self.run(["python", "-c", build_script(function, args)], **options))

    def wait_for_port(self, host_name, port):
        script = f"until : </dev/tcp/{host_name}/{port}; do sleep 0.3; done"
        self.run(["timeout", "180", "bash", "-c", script])

    def find_processes(self, substring=""):
        """Return the host's processes whose command line contains `substring`, except init."""
        namespace = Path(f"/proc/{self._init.pid}/ns/pid").readlink()
        matches = []
        for process in psutil.process_iter():
            with suppress(psutil.Error, OSError):
                is_on_host = Path(f"/proc/{process.pid}/ns/pid").readlink() == namespace
                if not is_on_host or process == self._init:
                    continue
                if substring in " ".join(process.cmdline()):
                    matches.append(process)
        return matches

    def power_off(self):
        """Take the link down before killing the host, so that peers see no connection resets."""
        if self._unshare.poll() is not None:
            return
        if self._is_connected:
            self.run_ip_command("link set eth0 down")
        self._init.kill()
        self._unshare.wait()


class Lab:
    def __init__(self):
        assert os.geteuid() == 0 and SERVER_BIN_DIRECTORY.exists(), (
            "Run tests/cluster/setup.sh, as root."
        )
        self.hosts = []
        self.directory = Path(tempfile.mkdtemp(prefix="lab-", dir="/var/tmp"))
        self.directory.chmod(0o755)
        self.shared_directory = self.directory / "shared"
        self.shared_directory.mkdir()
        self.shared_directory.chmod(0o1777)
        entries = [f"{address} {name}" for name, address in IP_ADDRESSES.items()]
        (self.directory / "hosts").write_text("\n".join(["127.0.0.1 localhost", *entries]) + "\n")
        self._switch = Host(self, "switch")
        self._switch.run_ip_command("link add lan up type bridge")
        subprocess.run([ROOT / "deploy/secrets.sh", self.directory / "env"], check=True)
        self._services = load_compose_services(self.directory / "env")
        self._unused_node_names = iter(NODE_NAMES)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for host in reversed(self.hosts):
            host.power_off()
        if not os.environ.get("KEEP_LAB"):
            shutil.rmtree(self.directory)

    def get_service_env(self, service):
        return self._services[service]["environment"]

    def add_host(self, name=None, env=None):
        host = Host(self, name or next(self._unused_node_names), env)
        host.connect_to_switch(self._switch)
        return host

    def add_service_host(self, service):
        host = self.add_host(service, self.get_service_env(service))
        self.start_service(host, service)
        return host

    def add_worker(self, *options):
        host = self.add_host(env=self.get_service_env("worker"))
        self.start_service(host, "worker", *(options or ["--cores=1"]))
        return host

    def start_service(self, host, service, *options):
        config = self._services[service]
        args = [*(config.get("entrypoint") or []), *config["command"], *options]
        # Map the container's paths to the host's.
        args = [arg.replace("/opt/insonify", str(ROOT)) for arg in args]
        args = [arg.replace("=/data", f"={HOME}") for arg in args]
        host.service_process = host.start(args)

    def start_servers(self):
        self.s3 = self.add_service_host("s3")
        postgres = self.add_host("postgres", self.get_service_env("postgres"))
        search_path = f"{SERVER_BIN_DIRECTORY}:{BASE_ENV['PATH']}"
        postgres.start(["bash", "-c", POSTGRES_SCRIPT], PATH=search_path)
        postgres.wait_for_port("postgres", 5432)
        self.mlflow = self.add_service_host("mlflow")
        self.head = self.add_host("head", self.get_service_env("head") | FAST_HEALTH_CHECK_ENV)
        self.start_service(self.head, "head")
        self.laptop = self.add_host("laptop", self.head.env | {"RAY_ADDRESS": "http://head:8265"})
        self.head.env["RAY_ADDRESS"] = "head:6379"
        self.laptop.wait_for_port("mlflow", 5000)
        self.laptop.wait_for_port("head", 8265)

    def wait_for_cores(self, expected_count):
        def count_cores():
            return sum(node["cores"] for node in self.head.run_json("insonify nodes")["nodes"])

        wait_until(lambda: count_cores() == expected_count, description=f"{expected_count} cores")

    def get_status(self, job_or_dataset):
        return self.laptop.run_json(f"insonify status {job_or_dataset}")["work"][0]


def load_compose_services(env_file):
    """Return the services of deploy/compose.yaml, with their variables substituted."""
    args = [SERVER_BIN_DIRECTORY / "docker-compose", "-f", ROOT / "deploy/compose.yaml"]
    args += ["--env-file", env_file, "--profile=sampler", "config", "--format=json"]
    process = subprocess.run(args, env={}, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)["services"]


def build_script(function, args):
    """Return a Python program that prints `function(*args)` as JSON."""
    call = f"{function.__name__}(*{args!r})"
    return f"import json\n{inspect.getsource(function)}\nprint(json.dumps({call}))"


def parse_last_line(output):
    return json.loads(output.splitlines()[-1])


def compute_dataset_digest(host, dataset):
    """Return the row count and the SHA-256 of a dataset, read as plain Parquet."""
    uri = str(dataset).replace(" ", "%20")
    return host.call_function(hash_parquet_rows, uri, AWS_EC2_METADATA_DISABLED="true")


def hash_parquet_rows(uri):
    import hashlib

    import pyarrow.parquet as pq

    table = pq.read_table(uri)
    assert table["index"].to_pylist() == list(range(len(table)))
    digest = hashlib.sha256("".join(table["params"].to_pylist()).encode())
    for name in ("x", "y_clean"):
        digest.update(table[name].combine_chunks().flatten().to_numpy())
    return {"row_count": len(table), "sha256": digest.hexdigest()}
