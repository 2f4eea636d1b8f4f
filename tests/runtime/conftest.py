import pytest

from tests.runtime.simulation import Simulation


@pytest.fixture
def simulation(tmp_path, monkeypatch):
    return Simulation(tmp_path / "run", monkeypatch)


@pytest.fixture
def media(tmp_path):
    (tmp_path / "media").mkdir()
    return tmp_path / "media"
