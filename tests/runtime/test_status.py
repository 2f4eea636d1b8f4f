"""`zsvc status` on running, dead, stopped and finished jobs."""

import json
import subprocess
import sys

import pytest

from tests.runtime.simulation import Killed
from tests.stored.relocation import STORED_DIRECTORY
from zsvc import ZsvcError, get_status
from zsvc.runtime.monitor import ActorCounts
from zsvc.runtime.stages import ResultStream
from zsvc.store import lock
from zsvc.workflows.status import format_status


@pytest.fixture
def simulation(simulation, media):
    for name, text in {"a": "good", "b": "undecodable", "c\x1b": "unsearchable", "d": "undecodable"}.items():
        (media / f"{name}.mp4").write_text(f"{text} 1")
    return simulation


def test_a_finished_run_has_counts_and_errors_by_cause(simulation, tmp_path):
    simulation.run_job(tmp_path / "media")
    status = get_status(simulation.run_url)
    assert (status["status"], status["state"], status["process"]) == ("finished", None, None)
    assert [(error["stage"], error["count"]) for error in status["errors"]] == [("decode", 2), ("search", 1)]
    text = format_status(status)
    assert "Captioned 1 of 4 items, 3 failed" in text and "2 decode: truncated (such as b.mp4)" in text
    assert "\x1b" not in text


def test_a_running_job_shows_what_it_waits_for(simulation, tmp_path, monkeypatch):
    def poll(results, timeout_s):
        results.count_actors = lambda: {"Search": ActorCounts(unscheduled=1)}
        statuses.append(get_status(simulation.run_url))
        if len(statuses) == 2:
            raise KeyboardInterrupt
        return []

    statuses = []
    monkeypatch.setattr(ResultStream, "poll", poll)
    with pytest.raises(KeyboardInterrupt):
        simulation.run_job(tmp_path / "media")
    assert [(status["status"], status["state"]) for status in statuses] == [
        ("running", "starting"),
        ("running", "waiting for nodes"),
    ]
    assert "State: waiting for nodes with 0.75 CPU for a model worker" in format_status(statuses[1])
    status = get_status(simulation.run_url)
    assert (status["status"], status["stop_reason"]) == ("stopped", "interrupted")


def test_the_heartbeat_of_another_machine_distinguishes_running_from_dead(simulation, tmp_path, monkeypatch):
    simulation.remaining_writes = 2
    with pytest.raises(Killed):
        simulation.run_job(tmp_path / "media")
    monkeypatch.setattr(lock, "HEARTBEAT_INTERVAL_S", 0.05)
    with monkeypatch.context() as patch:
        patch.setattr(lock, "_get_pid_namespace", lambda: "another machine")
        remote_lock = lock.Lock(simulation.run_url)
    lock_path = tmp_path / "run" / lock.LOCK_NAME
    with remote_lock:
        assert get_status(simulation.run_url)["status"] == "running"
        last_heartbeat = lock_path.read_bytes()
    lock_path.write_bytes(last_heartbeat)
    monkeypatch.setattr(lock, "HEARTBEAT_TIMEOUT_S", 0.2)
    assert get_status(simulation.run_url)["status"] == "dead"
    assert lock_path.read_bytes() == last_heartbeat


def test_a_directory_is_a_run_only_once_a_job_has_locked_it(tmp_path):
    with pytest.raises(ZsvcError, match="not a run directory"):
        get_status(tmp_path)
    with lock.Lock(str(tmp_path)):
        assert "State: starting" in format_status(get_status(tmp_path))


@pytest.mark.parametrize("name", ["finished", "interrupted-default", "interrupted-paper"])
def test_runs_of_the_first_release_have_a_status(name):
    info = json.loads((STORED_DIRECTORY / "runs" / name / "run.json").read_bytes())
    status = get_status(STORED_DIRECTORY / "runs" / name)
    assert status["status"] == {"running": "dead"}.get(info["status"], info["status"])
    assert sum(error["count"] for error in status["errors"]) == info["counts"]["failed"]
    assert f"Captioned {info['counts']['captioned']} of " in format_status(status)


def test_the_command_prints_json_without_ray_or_torch():
    run = STORED_DIRECTORY / "runs/finished"
    code = "import sys; sys.modules.update(ray=None, torch=None); from zsvc.cli.main import main; main()"
    output = subprocess.check_output([sys.executable, "-c", code, "status", run, "--json"])
    assert json.loads(output) == get_status(run)
