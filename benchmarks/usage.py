"""Runs a command, and measures it together with every process that it starts."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

CAPTION = (sys.executable, Path(__file__).parents[1] / "jobs/caption.py")
SAMPLE_INTERVAL_S = 0.25


@dataclass
class Usage:
    output: str
    wall_s: float
    cpu_s: float  # of all its processes
    own_cpu_s: float
    own_peak_mb: float


def peak_mb(pid: int) -> float:
    return int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0]) / 1000


def sample_descendant_cpu_s() -> dict[int, float]:
    """By pid, for this process's descendants."""
    cpu_s_by_pid = {}
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):  # a process may exit at any moment
            cpu_s_by_pid[process.pid] = sum(process.cpu_times()[:2])
    return cpu_s_by_pid


def measure(*command: object, environment: Mapping[str, str] | None = None) -> Usage:
    """By sampling: the system's totals exclude Ray's workers, which no process waits for.

    Servers that this process started earlier count too, for the CPU time that they use meanwhile.
    """
    initial_cpu_s = sample_descendant_cpu_s()
    start_time = time.perf_counter()
    cpu_s_by_pid = dict(initial_cpu_s)
    own_peak_mb = 0.0
    with tempfile.TemporaryFile("w+") as log:
        root = subprocess.Popen(list(map(str, command)), stdout=log, stderr=subprocess.STDOUT, env=environment)
        while root.returncode is None:
            cpu_s_by_pid |= sample_descendant_cpu_s()
            with suppress(OSError, IndexError):
                own_peak_mb = peak_mb(root.pid)
            with suppress(subprocess.TimeoutExpired):
                root.wait(SAMPLE_INTERVAL_S)
        wall_s = time.perf_counter() - start_time
        log.seek(0)
        cpu_s = sum(cpu_s_by_pid.values()) - sum(initial_cpu_s.values())
        usage = Usage(log.read(), wall_s, cpu_s, cpu_s_by_pid.get(root.pid, 0), own_peak_mb)
    if root.returncode:
        sys.exit(usage.output)
    return usage
