"""Revisions, caching, timeouts and retries, against a mock Hugging Face hub on loopback."""

import hashlib
import json
import os
import re
import subprocess
import sys
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from zsvc import load_settings
from zsvc.models.catalog import PINNED_COMMITS, fetch_clip_files, pin_revisions
from zsvc.settings.presets import PRESETS

OLD_COMMIT = "a" * 40
NEW_COMMIT = "b" * 40
FILE_NAMES = ("config.json", "model.safetensors", "tokenizer.json", "README.md")
REQUEST_PATH = re.compile(r"(?:/api/models)?/[^/]+/[^/]+/(revision|tree|resolve)/([^/?]+)/?([^?]*)")
FETCH_SCRIPT = """
import sys, time
from zsvc.errors import ZsvcError
from zsvc.models import catalog, hub
hub.RESPONSE_TIMEOUT_S = 1
time.sleep = lambda _: None  # the waits between retries
try:
    files = catalog.fetch_language_files(sys.argv[1])
except ZsvcError as error:
    print(error)
else:
    print(files.name, files.revision, (files.directory / "tokenizer.json").read_text())
"""


class HubHandler(BaseHTTPRequestHandler):
    """Serves any repository name. Each file's content is the commit that it belongs to."""

    def do_GET(self):
        hub = self.server
        if not (request := REQUEST_PATH.match(self.path)):
            return self.respond(404)
        route, revision, _ = request.groups()
        hub.routes.append(route)
        commit = hub.branches.get(revision, revision)
        fault = hub.faults[route].pop() if hub.faults.get(route) else None
        if fault == "stall":
            return hub.closing.wait()
        if fault:
            return self.respond(fault)
        if len(commit) != 40:
            return self.respond(404, headers={"X-Error-Code": "RevisionNotFound"})
        etag = hashlib.sha1(self.path.encode()).hexdigest()
        bodies = {
            "revision": json.dumps({"id": "any/name", "sha": commit}),
            "tree": json.dumps([{"type": "file", "path": name, "size": 40, "oid": etag} for name in FILE_NAMES]),
            "resolve": commit,
        }
        return self.respond(200, bodies[route].encode(), {"X-Repo-Commit": commit, "ETag": f'"{etag}"'})

    do_HEAD = do_GET

    def respond(self, status, body=b"", headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": str(len(body)), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


class MockHub(ThreadingHTTPServer):
    def __init__(self, home_directory):
        super().__init__(("127.0.0.1", 0), HubHandler)
        self.home_directory = home_directory
        self.branches = {"main": OLD_COMMIT}
        self.faults = {}  # by route: a status code or "stall" for each of the next requests
        self.routes = []  # of the requests received
        self.closing = threading.Event()

    def fetch(self, name):
        """Fetch a language model in a new process, since the hub's client reads its settings on import."""
        environment = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
        environment |= {
            "HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}",
            "HF_HOME": str(self.home_directory),
            "HF_HUB_ETAG_TIMEOUT": "1000000",
            "HF_HUB_DOWNLOAD_TIMEOUT": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
        }
        command = [sys.executable, "-c", FETCH_SCRIPT, name]
        return subprocess.check_output(command, env=environment, text=True, timeout=120).strip()


@pytest.fixture
def hub(tmp_path):
    with MockHub(tmp_path) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.closing.set()
        server.shutdown()


def test_cached_weights_need_no_request(hub):
    assert hub.fetch("org/model") == f"org/model {OLD_COMMIT} {OLD_COMMIT}"
    hub.routes.clear()
    assert hub.fetch("org/model") == hub.fetch(f"org/model@{OLD_COMMIT}") == f"org/model {OLD_COMMIT} {OLD_COMMIT}"
    assert hub.routes == []


def test_an_interrupted_download_is_completed(hub, tmp_path):
    expected = hub.fetch("org/model")
    (tokenizer_path,) = tmp_path.rglob("tokenizer.json")
    tokenizer_path.unlink()
    assert hub.fetch("org/model") == expected


def test_a_new_node_loads_the_recorded_commit_after_main_has_moved(hub):
    hub.branches = {"main": NEW_COMMIT}
    recorded_models = {"language": {"name": "org/model", "revision": OLD_COMMIT}}
    settings = pin_revisions(load_settings("paper", language_model="org/model"), recorded_models)
    assert hub.fetch(settings.language_model) == f"org/model {OLD_COMMIT} {OLD_COMMIT}"


def test_a_presets_model_loads_its_pinned_commit_unless_a_revision_is_named(hub):
    name = load_settings("paper").language_model
    assert hub.fetch(name).split() == [name, PINNED_COMMITS[name], PINNED_COMMITS[name]]
    assert hub.fetch(f"{name}@main").split() == [name, OLD_COMMIT, OLD_COMMIT]


def test_rate_limits_and_stalled_requests_are_retried(hub):
    hub.faults = {"revision": [429, None, 429], "tree": [429, "stall"], "resolve": [429, "stall"]}
    assert hub.fetch("org/model") == f"org/model {OLD_COMMIT} {OLD_COMMIT}"
    assert not any(hub.faults.values())


def test_a_hub_that_never_answers_is_an_error(hub):
    hub.faults = {"revision": ["stall"]}
    assert re.search(r"'org/model' .* could not be fetched .*Timeout", hub.fetch("org/model"))


def test_an_unknown_revision_is_named(hub):
    assert "revision 'v9' could not be fetched" in hub.fetch("org/model@v9")


@pytest.mark.parametrize("preset", PRESETS)
def test_every_preset_is_pinned(preset):
    settings = load_settings(preset)
    assert {settings.language_model, settings.clip_model} <= PINNED_COMMITS.keys()


@pytest.mark.parametrize(
    ("name", "recorded_revision", "expected"),
    [
        ("org/model@main", OLD_COMMIT, f"org/model@{OLD_COMMIT}"),
        (f"org/model@{NEW_COMMIT}", OLD_COMMIT, f"org/model@{NEW_COMMIT}"),
        ("org/other", OLD_COMMIT, "org/other"),
        ("org/model", f"sha256:{OLD_COMMIT}", "org/model"),
    ],
)
def test_pinning_never_overrides_another_model_or_commit(name, recorded_revision, expected):
    settings = load_settings("paper", clip_model=name)
    pinned_settings = pin_revisions(settings, {"clip": {"name": "org/model", "revision": recorded_revision}})
    assert pinned_settings == replace(settings, clip_model=expected)


def test_a_directory_name_may_contain_an_at_sign(tmp_path):
    directory = tmp_path / "clip@v1"
    directory.mkdir()
    for name in ("open_clip_config.json", "open_clip_model.safetensors"):
        (directory / name).write_text("{}")
    files = fetch_clip_files(str(directory))
    assert (files.name, files.directory) == (str(directory), directory)
