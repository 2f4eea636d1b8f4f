"""Kills a job's driver, raylet, actors or store at random moments, and checks that every item is stored exactly once.

The default preset runs with tiny random models, from MinIO to MinIO. A job must survive the death of its actors and
of the store. After that of its driver or raylet, the run is checked and the same command resumes it. Each run that
finishes is checked, and a new one is started. The seed fixes the input, the targets and the delays.

python -m benchmarks.soak [--kills 100] [--seed 0]
"""

import argparse
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.fault_setup import (
    BUCKET,
    ExpectedItem,
    Store,
    check_finished_run,
    check_stored_items,
    write_config,
    write_input,
)
from benchmarks.usage import CAPTION
from testkit.servers import find_free_port, kill_process_tree, wait_until
from zsvc import get_status
from zsvc.store import files
from zsvc.store.parts import list_parts

TARGETS = ("driver", "raylet", "actors", "store")
INPUT_URL = f"{BUCKET}/input"
EARLY_KILL_PROBABILITY = 0.4  # of not waiting for a commit first, and so of hitting a start-up or a recovery
MAX_EARLY_DELAY_S = 8.0
MAX_DELAY_S = 1.0  # after a commit
MAX_OUTAGE_S = 3.0
PROGRESS_TIMEOUT_S = 400.0
ORPHAN_TIMEOUT_S = 180.0  # one of Ray's agents first tries for a minute to report its raylet's death
POLL_INTERVAL_S = 0.25


class Soak:
    def __init__(self, directory: Path, store: Store, expected: dict[str, ExpectedItem], seed: int) -> None:
        self._directory = directory
        self._store = store
        self._expected = expected
        self._random = random.Random(seed)
        self._config = write_config(directory, commit_interval_s=0.2)
        self._job: psutil.Popen | None = None
        self._stored_ids: set[str] = set()
        self._orphans: list[psutil.Process] = []  # the descendants of killed jobs
        self.raylet_statuses: Counter[str] = Counter()  # of the run, after a raylet was killed
        self.job_count = 0
        self.finished_run_count = 0

    @property
    def _run_url(self) -> str:
        return f"{BUCKET}/run-{self.finished_run_count}"

    def kill_random_target(self) -> str:
        """Returns the target."""
        target = self._random.choice(TARGETS)
        is_early = self._random.random() < EARLY_KILL_PROBABILITY
        delay_s = self._random.uniform(0, MAX_EARLY_DELAY_S if is_early else MAX_DELAY_S)
        actor_names = self._random.choice([["(Decode)"], ["(Search)"], ["(Decode)", "(Search)"]])
        outage_s = self._random.uniform(0, MAX_OUTAGE_S)

        job = self._ensure_job()
        if not is_early:
            self._wait_for_commit(job)
        time.sleep(delay_s)
        if target == "store":
            self._ensure_job()
            self._store.kill()
            time.sleep(outage_s)
            self._store.start()
        elif target == "actors":
            _kill_processes(self._wait_for_processes(actor_names))
        else:
            victims = self._wait_for_processes(["/raylet/raylet"]) if target == "raylet" else [self._ensure_job()]
            self._end_job(victims)
        return target

    def finish_run(self) -> None:
        job = self._ensure_job()
        while job.poll() is None:
            self._wait_for_commit(job)
        self._check_job_finished(job)

    def wait_for_orphans(self) -> None:
        deadline = time.monotonic() + ORPHAN_TIMEOUT_S
        while survivors := [process for process in self._orphans if _is_alive(process)]:
            assert time.monotonic() < deadline, f"processes outlived their job: {survivors}"
            time.sleep(POLL_INTERVAL_S)

    def close(self) -> None:
        _kill_processes(self._orphans)
        if self._job and self._job.poll() is None:
            kill_process_tree(self._job.pid)

    def read_log(self) -> str:
        return (self._directory / "job.log").read_text()

    def _ensure_job(self) -> psutil.Popen:
        if self._job and self._job.poll() is not None:
            self._check_job_finished(self._job)
        if self._job is None:
            command = [*CAPTION, INPUT_URL, self._run_url, "--config", self._config]
            with (self._directory / "job.log").open("w") as log:
                self._job = psutil.Popen(command, stdout=log, stderr=subprocess.STDOUT, start_new_session=True)
            self.job_count += 1
        return self._job

    def _check_job_finished(self, job: psutil.Popen) -> None:
        assert job.returncode == 0, f"a job that should have survived exited with {job.returncode}"
        assert "Traceback" not in self.read_log()
        check_finished_run(self._run_url, self._expected)
        self.finished_run_count += 1
        self._stored_ids = set()
        self._job = None

    def _wait_for_commit(self, job: psutil.Popen) -> None:
        """Or for the job's exit."""
        captions_url = files.join(self._run_url, "captions")
        initial_parts = {*list_parts(captions_url), "empty.parquet"}
        deadline = time.monotonic() + PROGRESS_TIMEOUT_S
        while job.poll() is None and initial_parts.issuperset(list_parts(captions_url)):
            assert time.monotonic() < deadline, f"no commit in {PROGRESS_TIMEOUT_S} s"
            time.sleep(POLL_INTERVAL_S)

    def _wait_for_processes(self, names: list[str]) -> list[psutil.Process]:
        """The job's descendants whose program or title holds one of `names`."""
        deadline = time.monotonic() + PROGRESS_TIMEOUT_S
        while True:
            matches = []
            with suppress(psutil.Error):
                for process in self._ensure_job().children(recursive=True):
                    if any(name in "".join(process.cmdline()[:1]) for name in names):
                        matches.append(process)
            if matches:
                return matches
            assert time.monotonic() < deadline, f"no process named {names} in {PROGRESS_TIMEOUT_S} s"
            time.sleep(POLL_INTERVAL_S)

    def _end_job(self, victims: list[psutil.Process]) -> None:
        """Kill the driver or the raylet. The job must then exit, and leave a consistent run."""
        job = self._job
        assert job
        self._orphans += job.children(recursive=True)
        _kill_processes(victims)
        exit_status = job.wait(PROGRESS_TIMEOUT_S)
        self._job = None

        stored_ids = check_stored_items(self._run_url, self._expected)
        assert stored_ids >= self._stored_ids, f"captions were lost: {self._stored_ids - stored_ids}"
        self._stored_ids = stored_ids
        if job not in victims and exit_status:
            wait_until(lambda: "raylet on this machine" in self.read_log() or "cannot start Ray" in self.read_log(), 30)
            self.raylet_statuses[get_status(self._run_url)["status"]] += 1
            assert self.raylet_statuses.keys() <= {"stopped", "dead"}


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _kill_processes(processes: list[psutil.Process]) -> None:
    """psutil refuses to signal a process whose id has been reused."""
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--items", type=int, default=100, help="in each run")
    arguments = parser.parse_args()
    start_time = time.monotonic()
    kill_counts: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as name, Store(Path(name), "127.0.0.1", find_free_port()) as store:
        soak = Soak(Path(name), store, write_input(INPUT_URL, arguments.items, arguments.seed), arguments.seed)
        try:
            for index in range(arguments.kills):
                target = soak.kill_random_target()
                kill_counts[target] += 1
                print(f"{time.monotonic() - start_time:5.0f} s: kill {index + 1}, {target}", flush=True)
            soak.finish_run()
            soak.wait_for_orphans()
        except Exception:
            print(soak.read_log(), file=sys.stderr)
            raise
        finally:
            soak.close()
    print(
        f"{kill_counts.total()} kills {dict(kill_counts)} in {soak.job_count} jobs and {soak.finished_run_count} runs "
        f"of {arguments.items} items: every item is stored exactly once. "
        f"Statuses after a raylet's death: {dict(soak.raylet_statuses)}."
    )


if __name__ == "__main__":
    main()
