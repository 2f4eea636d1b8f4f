"""Workers and resumes load the recorded revision after the hub's `main` has moved."""

import json
import os
import subprocess
import sys

from testkit.servers import ROOT
from tests.models.test_catalog import NEW_COMMIT, OLD_COMMIT, hub  # noqa: F401 (a fixture)
from zsvc import Run

# A simulated job, whose driver and workers fetch the language model from the hub. Each starts with an empty cache.
JOB_SCRIPT = """
import json, os, shutil, sys
import pytest
from tests.runtime.simulation import Simulation, actors, caption
from zsvc.models import catalog

def fetch_models(settings):
    shutil.rmtree(os.environ["HF_HOME"], ignore_errors=True)
    catalog.fetch_model_files.cache_clear()
    files = catalog.fetch_language_files(settings.language_model)
    names.append(settings.language_model)
    return {"language": {"name": files.name, "revision": files.revision}}

names = []
simulation = Simulation(sys.argv[2], pytest.MonkeyPatch())
actors.fetch_models = caption.fetch_models = fetch_models
caption.crops_frames = lambda _: True
simulation.run_job(sys.argv[1], language_model="org/model")
print(json.dumps(names))
"""


def test_workers_and_resumes_load_the_recorded_commit(hub, tmp_path):  # noqa: F811
    def run_job(new_file_name):
        (media / new_file_name).write_text("text 1")
        command = [sys.executable, "-c", JOB_SCRIPT, media, tmp_path / "run"]
        return json.loads(subprocess.check_output(command, env=environment, cwd=ROOT, timeout=300))

    media = tmp_path / "media"
    media.mkdir()
    environment = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
    environment |= {
        "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
        "HF_HOME": str(tmp_path / "cache"),
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }
    pinned_name = f"org/model@{OLD_COMMIT}"
    assert run_job("first.mp4") == ["org/model", pinned_name]
    hub.branches = {"main": NEW_COMMIT}
    assert run_job("second.mp4") == [pinned_name, pinned_name]
    run = Run.open(tmp_path / "run")
    assert run.settings.language_model == "org/model"
    assert run.info["models"] == {"language": {"name": "org/model", "revision": OLD_COMMIT}}
    assert run.info["counts"]["captioned"] == 2
