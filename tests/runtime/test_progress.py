import io
import logging
from types import SimpleNamespace

import pytest

from zsvc.runtime import progress as progress_module
from zsvc.runtime.progress import Progress


@pytest.fixture(autouse=True)
def info_level(caplog):
    caplog.set_level(logging.INFO, "zsvc")


@pytest.mark.parametrize("is_terminal", [False, True])
def test_the_rate_excludes_start_up_and_only_a_terminal_gets_a_bar(is_terminal, monkeypatch, caplog):
    stderr = io.StringIO()
    stderr.isatty = lambda: is_terminal
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr("sys.stderr", stderr)
    monkeypatch.setattr(progress_module, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setenv("TERM", "xterm")
    with Progress("Captioned") as progress:
        progress.ready_time = 20.0
        clock.now = 30.0
        progress.update(done=25, total=100, failed=5)
    assert caplog.messages[-1] == "Captioned 20 of 100, 5 failed, 2.50 items/s, 0:00:30 left, 0:00:30 elapsed"
    assert ("\x1b[" in stderr.getvalue()) == is_terminal


@pytest.mark.parametrize(("done", "total", "has_estimate"), [(3, 100, False), (16, 100, True), (3, 3, True)])
def test_the_remaining_time_is_not_estimated_from_part_of_the_first_batch(done, total, has_estimate, caplog):
    with Progress("Captioned") as progress:
        progress.update(done, total)
    assert ("left" in caplog.messages[-1]) == has_estimate
