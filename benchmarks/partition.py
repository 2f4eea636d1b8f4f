"""A static cluster in network namespaces: one worker node joins after the pools have started, and one is disconnected.

A head and two workers are started with `ray start`, each in its own namespace and with its own temporary directory.
They reach each other and MinIO through a bridge that has no route to any other network. The job is submitted as the
manual says, and must use the node that joined, export its metrics, and store every item exactly once.
No node has room for the lost model worker. It needs root and iproute2.

python -m benchmarks.partition [--items 600]
"""

import argparse
import os
import re
import secrets
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

from benchmarks.fault_setup import BUCKET, Store, check_finished_run, write_config, write_input
from testkit.servers import BIN, ROOT, start_process
from zsvc import Run
from zsvc.runtime.resources import MODEL_MEMORY_BYTES

ADDRESSES = {"store": "10.77.0.1", "head": "10.77.0.2", "worker1": "10.77.0.3", "worker2": "10.77.0.4"}
GCS_ADDRESS = f"{ADDRESSES['head']}:6379"
METRICS_PORT = 8080
INPUT_URL = f"{BUCKET}/input"
RUN_URL = f"{BUCKET}/run"
TIMEOUT_S = 600.0


def run_ip(*arguments: str) -> None:
    subprocess.run(["ip", *arguments], check=True)


class Network:
    """The bridge is in the store's namespace, which this process enters."""

    def __init__(self, stack: ExitStack) -> None:
        self.namespaces = {host: f"zsvc-{os.getpid()}-{host}" for host in ADDRESSES}
        for namespace in self.namespaces.values():
            run_ip("netns", "add", namespace)
            stack.callback(run_ip, "netns", "delete", namespace)
            run_ip("-n", namespace, "link", "set", "lo", "up")
        with Path("/run/netns", self.namespaces["store"]).open() as file:
            os.setns(file, os.CLONE_NEWNET)
        run_ip("link", "add", "bridge0", "up", "type", "bridge")
        run_ip("address", "add", f"{ADDRESSES['store']}/24", "dev", "bridge0")
        for host in ADDRESSES.keys() - {"store"}:
            namespace = self.namespaces[host]
            run_ip("link", "add", "name", host, "type", "veth", "peer", "name", "eth0", "netns", namespace)
            run_ip("link", "set", "dev", host, "master", "bridge0", "up")
            run_ip("-n", namespace, "address", "add", f"{ADDRESSES[host]}/24", "dev", "eth0")
            run_ip("-n", namespace, "link", "set", "eth0", "up")

    def disconnect(self, host: str) -> None:
        """Its link stays up, so its packets are dropped without an error."""
        run_ip("link", "set", "dev", host, "nomaster")


class Cluster:
    def __init__(self, stack: ExitStack, network: Network, directory: Path) -> None:
        self._stack = stack
        self._network = network
        self._directory = directory
        self.nodes: dict[str, psutil.Process] = {}
        (directory / "ray").mkdir()
        (directory / "ray_bootstrap_config.yaml").write_text("{}")  # or Ray requests cloud metadata addresses
        self._environment = {
            **{name: value for name, value in os.environ.items() if not name.startswith(("RAY_", "PYTHONPATH"))},
            "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
            "HOME": str(directory),
            "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME", str(Path.home() / ".cache")),
            "RAY_TMPDIR": str(directory),
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
            "RAY_worker_niceness": "0",  # or any other busy process starves the workers
            "RAY_health_check_period_ms": "500",  # detect a dead node sooner
            "RAY_health_check_timeout_ms": "4000",
            "RAY_API_SERVER_ADDRESS": "http://127.0.0.1:8265",
        }

    def start_node(self, host: str, *options: str) -> None:
        private_directory = self._directory / host
        private_directory.mkdir()
        # `ip netns exec` gives its command a private mount table.
        mount = ["sh", "-c", 'mount --bind "$0" "$RAY_TMPDIR/ray" && exec "$@"', private_directory]
        common_options = [
            f"--node-ip-address={ADDRESSES[host]}",
            f"--metrics-export-port={METRICS_PORT}",
            "--object-store-memory=300000000",
            '--resources={"TPU": 0}',  # detecting one requests the metadata server too
        ]
        process = self.start_command(host, host, [*mount, "ray", "start", "--block", *common_options, *options])
        self.nodes[host] = psutil.Process(process.pid)
        self._stack.callback(self._kill_processes, host)
        wait_until(process, f"{host} has started", lambda: "Ray runtime started" in self.read_log(host))

    def start_command(self, host: str, log_name: str, command: list[object]) -> subprocess.Popen:
        log = self._stack.enter_context((self._directory / f"{log_name}.log").open("w"))
        command = ["ip", "netns", "exec", self._network.namespaces[host], *command]
        environment = {**self._environment, "PYTHONUNBUFFERED": "1"}
        options = {"env": environment, "cwd": ROOT, "stdout": log, "stderr": log, "start_new_session": True}
        return self._stack.enter_context(start_process(command, **options))

    def read_log(self, log_name: str) -> str:
        return (self._directory / f"{log_name}.log").read_text()

    def has_actor(self, host: str, stage_name: str) -> bool:
        titles = []
        for process in self.nodes[host].children(recursive=True):
            with suppress(psutil.Error):
                titles += process.cmdline()[:1]
        return any(f"({stage_name})" in title for title in titles)

    def read_metric(self, name: str, tag_value: str) -> float:
        """From the head's Prometheus endpoint; 0 until it is there."""
        headers = {"Authorization": f"Bearer {self._environment['RAY_AUTH_TOKEN']}"}
        request = urllib.request.Request(f"http://{ADDRESSES['head']}:{METRICS_PORT}/metrics", headers=headers)
        with urllib.request.urlopen(request, timeout=60) as response:
            match = re.search(rf'^ray_{name}{{.*"{tag_value}".*}} (\S+)$', response.read().decode(), re.MULTILINE)
        return float(match[1]) if match else 0

    def _kill_processes(self, host: str) -> None:
        """All in the host's namespace, since a job's driver may no longer descend from the node's process."""
        for pid in subprocess.check_output(["ip", "netns", "pids", self._network.namespaces[host]]).split():
            with suppress(psutil.NoSuchProcess):
                psutil.Process(int(pid)).kill()


def wait_until(process: subprocess.Popen, event: str, condition: Callable[[], object]) -> None:
    start_time = time.monotonic()
    while not condition():
        assert process.poll() is None, f"the process exited before {event}"
        assert time.monotonic() - start_time < TIMEOUT_S, f"timed out before {event}"
        time.sleep(1)
    print(f"after {time.monotonic() - start_time:3.0f} s: {event}", flush=True)


def count_captioned_items() -> int:
    run = Run.find(RUN_URL)
    return run.info["counts"]["captioned"] if run else 0


def count_model_workers() -> int:
    return Run.open(RUN_URL).info["job"]["progress"]["stages"].get("model", {}).get("workers", 0)


def run_job(cluster: Cluster, network: Network, config: Path, item_count: int) -> None:
    worker_options = (f"--address={GCS_ADDRESS}", "--num-cpus=2", f"--memory={MODEL_MEMORY_BYTES}")  # one model each
    cluster.start_node("head", "--head", "--port=6379", "--num-cpus=0")
    cluster.start_node("worker1", *worker_options)
    submit = ["ray", "job", "submit", "--working-dir", ".", "--", "python", "jobs/caption.py"]
    job = cluster.start_command("head", "job", [*submit, INPUT_URL, RUN_URL, "--config", config])
    try:
        wait_until(job, "the pools have started", lambda: "Starting 1 model" in cluster.read_log("job"))
        cluster.start_node("worker2", *worker_options)
        wait_until(job, "worker2 has a model worker", lambda: cluster.has_actor("worker2", "Search"))
        wait_until(job, "two model workers are ready", lambda: count_model_workers() == 2)

        host = "worker2" if cluster.has_actor("worker2", "Decode") else "worker1"
        assert cluster.has_actor(host, "Decode") and cluster.has_actor(host, "Search")
        network.disconnect(host)
        stored_count = count_captioned_items()
        assert stored_count < 0.9 * item_count, "the job is nearly finished: raise --items"
        print(f"disconnected {host}, with both its actors, after {stored_count:,} items", flush=True)
        wait_until(job, f"Ray has declared {host} dead", lambda: "marked dead" in cluster.read_log("job"))
        assert cluster.read_metric("zsvc_items", "captioned") >= stored_count > 0
        assert cluster.read_metric("zsvc_stage_workers", "model") > 0
        assert job.wait(TIMEOUT_S) == 0
    finally:
        print(cluster.read_log("job"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--items", type=int, default=600)
    arguments = parser.parse_args()
    if os.geteuid():
        sys.exit("This benchmark creates network namespaces, so it needs root.")
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True)))
        config = write_config(directory, preset="fast", commit_interval_s=1)  # it may download a tokenizer
        network = Network(stack)
        stack.enter_context(Store(directory, ADDRESSES["store"], 9000))
        expected = write_input(INPUT_URL, arguments.items, seed=0)
        run_job(Cluster(stack, network, directory), network, config, arguments.items)
        check_finished_run(RUN_URL, expected)
    print(f"Each of the {arguments.items:,} items is stored exactly once.")


if __name__ == "__main__":
    main()
