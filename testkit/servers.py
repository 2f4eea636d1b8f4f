"""Real servers on loopback, as fixtures: `bucket` (S3), `ray_session` (embedded Ray) and `cluster` (two nodes)."""

import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
import uuid
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from http import HTTPStatus
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import fsspec
import psutil
import pytest

from testkit.flaky_store import FlakyStore

ROOT = Path(__file__).parents[1]
BIN = Path(sys.executable).parent
MINIO = shutil.which("minio") or shutil.which("minio", path=ROOT / ".tools/minio/bin")
ACCESS_KEY, SECRET_KEY = "zsvc-test-key", "zsvc-test-secret"


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def wait_until(condition, timeout_s=240):
    """Polls an expensive `condition` less often, since it competes with the processes that it waits for."""
    deadline = time.monotonic() + timeout_s
    while True:
        start_cpu_s = time.thread_time()
        if result := condition():
            return result
        assert time.monotonic() < deadline, "timed out"
        time.sleep(min(max(0.05, 9 * (time.thread_time() - start_cpu_s)), 0.5))


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def kill_process_tree(pid):
    """SIGKILL a process that a test started, and its descendants."""
    with suppress(psutil.NoSuchProcess):
        parent = psutil.Process(pid)
        for process in [parent, *parent.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                process.kill()


@contextmanager
def start_process(command, **options):
    process = subprocess.Popen(list(map(str, command)), **options)
    try:
        yield process
    finally:
        if process.poll() is None:
            kill_process_tree(process.pid)
        process.wait()


class _SignedFileHandler(SimpleHTTPRequestHandler):
    def send_head(self):
        url = urlsplit(self.path)
        if self.server.signature and self.server.signature not in url.query:
            return self.send_error(HTTPStatus.FORBIDDEN)
        if url.path == "/get":
            self.path = "/" + parse_qs(url.query)["id"][0]
        return super().send_head()

    def log_message(self, *_):
        pass


@contextmanager
def serve_files(directory):
    """Serves `directory` at `server.url`, also as /get?id=NAME. A query must hold `server.signature`, if set."""
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(_SignedFileHandler, directory=directory)) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.signature = None
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


@dataclass
class S3Server:
    port: int
    checks_secrets: bool  # MinIO does; moto accepts any

    def create_client(self, port=None):
        """`port` is that of a proxy in front of the server."""
        import boto3

        return boto3.client("s3", endpoint_url=f"http://127.0.0.1:{port or self.port}")


@contextmanager
def serve_s3(directory):
    """MinIO when it is installed, else moto. Meanwhile this process and its children use it for s3:// URLs."""
    port = find_free_port()
    if MINIO:
        addresses = ["--address", f"127.0.0.1:{port}", "--console-address", f"127.0.0.1:{find_free_port()}"]
        command = [MINIO, "server", directory / "data", "-S", directory / "certs", *addresses]
    else:
        command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", port]
    disabled_features = dict.fromkeys(["MINIO_UPDATE", "MINIO_BROWSER", "MINIO_CALLHOME_ENABLE"], "off")
    environment = {**os.environ, **disabled_features, "MINIO_ROOT_USER": ACCESS_KEY, "MINIO_ROOT_PASSWORD": SECRET_KEY}
    no_output = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with start_process(command, env=environment, **no_output), pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_S3"))]:
            patch.delenv(name)
        patch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{port}")
        patch.setenv("AWS_ACCESS_KEY_ID", ACCESS_KEY)
        patch.setenv("AWS_SECRET_ACCESS_KEY", SECRET_KEY)
        patch.setenv("AWS_DEFAULT_REGION", "us-east-1")
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        wait_until(lambda: is_listening(port))
        yield S3Server(port, checks_secrets=bool(MINIO))


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    with serve_s3(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture
def bucket(s3_server):
    """The URL of a new, empty bucket."""
    name = f"bucket-{uuid.uuid4().hex[:12]}"
    s3_server.create_client().create_bucket(Bucket=name)
    return f"s3://{name}"


@pytest.fixture
def flaky_store(s3_server, monkeypatch):
    """A proxy through which this process reaches `s3_server`."""
    with FlakyStore(s3_server.port) as store:
        options = {"endpoint_url": store.url, "config_kwargs": {"read_timeout": 1}}
        monkeypatch.setitem(fsspec.config.conf, "s3", options)
        yield store


@pytest.fixture(scope="module")
def ray_session(s3_server):
    """One embedded Ray for a module's tests. Jobs called in this process use it, and its workers can reach `bucket`."""
    from zsvc.runtime.session import ray_session

    with ray_session():
        yield


class Cluster:
    def __init__(self, stack):
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True)))
        # Ray's API server requests cloud metadata addresses, unless HOME holds this file.
        (directory / "ray_bootstrap_config.yaml").write_text("{}")
        dashboard_port = find_free_port()
        self.environment = {
            **os.environ,
            "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
            "HOME": str(directory),
            "HF_HOME": os.environ.get("HF_HOME", str(Path.home() / ".cache/huggingface")),
            "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME", str(Path.home() / ".cache")),
            "RAY_TMPDIR": str(directory),
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
            "RAY_worker_niceness": "0",  # or the other test process starves the workers
            "RAY_health_check_period_ms": "500",  # detect a dead node sooner
            "RAY_API_SERVER_ADDRESS": f"http://127.0.0.1:{dashboard_port}",
        }
        self.environment.pop("RAY_ADDRESS", None)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self._nodes = stack.enter_context(
            start_process([sys.executable, ROOT / "testkit/ray_nodes.py"], env=self.environment, **pipes)
        )
        self.add_node(num_cpus=0, include_dashboard=True, dashboard_host="127.0.0.1", dashboard_port=dashboard_port)

    def add_node(self, **options):
        """Returns its raylet, whose descendants are its workers."""
        print(
            json.dumps({**options, "dashboard_agent_listen_port": find_free_port()}), file=self._nodes.stdin, flush=True
        )
        return psutil.Process(next(int(line[7:]) for line in self._nodes.stdout if line.startswith("raylet ")))


@pytest.fixture(scope="module")
def cluster(s3_server):
    """A head with no CPUs, as on Kubernetes. Tests add nodes, and run `ray job submit` in its `environment`."""
    with ExitStack() as stack:
        yield Cluster(stack)
