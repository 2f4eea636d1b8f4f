"""Test media, and `zsvc caption` as a process that tests can observe and kill."""

import io
import json
import os
import re
import sys
from collections import Counter
from contextlib import contextmanager, suppress
from pathlib import Path

import av
import numpy as np
import psutil
from PIL import Image

from testkit.servers import ROOT, start_process, wait_until
from zsvc.store.run import Run


def make_image(seed):
    """A PNG file's bytes."""
    file = io.BytesIO()
    pixels = np.random.default_rng(seed).integers(0, 256, (8, 8, 3), np.uint8)
    Image.fromarray(pixels).resize((64, 64)).save(file, "PNG")
    return file.getvalue()


def make_video(duration_s):
    """An MP4 file's bytes, with a cut every two seconds."""
    file = io.BytesIO()
    with av.open(file, "w", "mp4") as container:
        stream = container.add_stream("mpeg4", rate=3, width=64, height=64)
        for index in range(3 * duration_s):
            container.mux(stream.encode(av.VideoFrame.from_image(Image.open(io.BytesIO(make_image(index // 6))))))
        container.mux(stream.encode())
    return file.getvalue()


def make_options(**settings):
    """Command-line arguments for `settings`, by default on the `paper` preset."""
    settings = {"preset": "paper", **settings}
    return [argument for key, value in settings.items() for argument in ("--set", f"{key}={json.dumps(value)}")]


def count_rows(url):
    """How often each (id, segment) is in the captions. It reads every part whole."""
    run = Run.find(url)
    return Counter((row["id"], row["segment"]) for row in run.captions().to_table().to_pylist()) if run else Counter()


def read_errors(url):
    return {row["id"]: row["message"] for row in Run.open(url).errors().to_table().to_pylist()}


def find_descendants(pid, substring):
    """The processes under one that a test started whose command line holds `substring`."""
    matches = []
    for process in psutil.Process(pid).children(recursive=True):
        with suppress(psutil.Error):
            if substring in " ".join(process.cmdline()):
                matches.append(process)
    return matches


class JobProcess:
    def __init__(self, process, log_path):
        self.process = process
        self.pid = process.pid
        self._log_path = log_path

    @property
    def output(self):
        return self._log_path.read_text()

    @property
    def foreign_lines(self):
        """The lines of output that are neither zsvc's own nor Ray's notices of the tasks that were cancelled."""
        own_line = re.compile(r"Found|Changed|Starting|Captioned|The (failures|run holds)|zsvc: |  \S+: ")
        cancellation = re.compile(r"\(raylet\).* Task \S+ failed\.")
        return [line for line in self.output.splitlines() if not own_line.match(line) and not cancellation.search(line)]

    def wait_until(self, condition):
        def check_condition():
            assert self.process.poll() is None, self.output
            return condition()

        return wait_until(check_condition, timeout_s=400)

    def wait(self):
        return self.process.wait(600)


@contextmanager
def start_caption_job(directory, *arguments, program=(ROOT / "jobs/caption.py",), **variables):
    """Runs as a new user would: with an empty HOME, and no RAY_* variables."""
    home = directory / "home"
    home.mkdir(exist_ok=True)
    environment = {
        name: value for name, value in os.environ.items() if not (name.startswith("RAY_") and name.isupper())
    }
    environment["HOME"] = str(home)
    environment.setdefault("HF_HOME", str(Path.home() / ".cache/huggingface"))
    with start_job(directory, [sys.executable, *program, *arguments], env=environment | variables) as job:
        yield job


@contextmanager
def start_job(directory, command, **popen_options):
    log_path = directory / f"job-{len(list(directory.glob('job-*')))}.log"
    with (
        log_path.open("w") as log,
        start_process(command, stdout=log, stderr=log, start_new_session=True, **popen_options) as process,
    ):
        yield JobProcess(process, log_path)
