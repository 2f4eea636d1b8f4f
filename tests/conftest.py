import os
from pathlib import Path

import pytest

from testkit.tiny_models import write_tiny_models

os.environ.setdefault("OMP_NUM_THREADS", "1")  # two test processes share the cores
pytest_plugins = ["testkit.servers"]


def pytest_collection_modifyitems(items):
    """Start with the files that run jobs, which take longest, so that the test processes finish together."""
    paths_with_jobs = {item.path for item in items if {"ray_session", "tiny"} & set(item.fixturenames)}
    items.sort(key=lambda item: item.path not in paths_with_jobs)


@pytest.fixture(scope="session")
def shared():
    """The directory of third-party media, annotations and golden values."""
    if "ZSVC_SHARED" not in os.environ:
        pytest.skip("needs third-party data: set ZSVC_SHARED to the directory that holds it")
    return Path(os.environ["ZSVC_SHARED"]).resolve()


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Overrides that make a search quick: tiny random models and a few short sentences."""
    return {**write_tiny_models(tmp_path_factory.mktemp("tiny-models")), "sentences": 2, "candidates": 8}
