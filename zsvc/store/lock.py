"""Keeps a second job out of an output directory, without keeping out the rerun of a job that was killed."""

import json
import os
import socket
import threading
import time
import uuid
from collections.abc import Callable
from concurrent.futures import wait
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import psutil

from zsvc.errors import ZsvcError
from zsvc.store import files
from zsvc.store.threads import call_in_background

LOCK_NAME = ".lock"
HEARTBEAT_INTERVAL_S = 5.0
HEARTBEAT_TIMEOUT_S = 25.0
RACE_WINDOW_S = 0.1  # of two jobs that start within it, the later writer wins


def _get_pid_namespace() -> str:
    """Identifies the scope in which a process id is valid. Containers may share a host name."""
    link = Path("/proc/self/ns/pid")
    return f"{socket.gethostname()} {link.readlink() if link.exists() else ''} {psutil.boot_time():.0f}"


def _is_process_alive(holder: dict[str, Any]) -> bool:
    try:
        process = psutil.Process(holder["pid"])
        return abs(process.create_time() - holder["started"]) < 2 and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Lock:
    """A file that its holder rewrites at intervals.

    A holder on this machine is looked up by process id; one elsewhere is polled for a heartbeat, so clocks need not
    agree. A holder that was only disconnected may be replaced, so it must call `verify` before each write.
    """

    def __init__(self, directory: str) -> None:
        self._display_url = files.redact(directory)
        self._url = files.join(directory, LOCK_NAME)
        self._identity = {
            "token": uuid.uuid4().hex,
            "host": socket.gethostname(),
            "table": _get_pid_namespace(),
            "pid": os.getpid(),
            "started": psutil.Process().create_time(),
        }
        self._released = threading.Event()

    def __enter__(self) -> Self:
        holder = self._read_holder()
        if holder and self._is_active(holder):
            raise ZsvcError(
                f"another job is writing {self._display_url} (process {holder['pid']} on {holder['host']}). "
                "Wait for it, stop it, or choose another directory."
            )
        self._write_heartbeat()
        time.sleep(RACE_WINDOW_S)
        self.verify()
        self._heartbeats = call_in_background(self._send_heartbeats)
        return self

    def __exit__(self, *_: object) -> None:
        self._released.set()
        wait([self._heartbeats], HEARTBEAT_INTERVAL_S)
        with suppress(OSError, ZsvcError):
            self.verify()
            files.remove(self._url)

    def verify(self) -> None:
        holder = self._read_holder()
        if not holder or holder["token"] != self._identity["token"]:
            raise ZsvcError(f"another job has taken over {self._display_url}, or the directory was removed")

    def _read_holder(self) -> dict[str, Any] | None:
        try:
            holder = json.loads(files.read_bytes(self._url))
        except FileNotFoundError, ValueError:
            return None
        return holder if isinstance(holder, dict) and holder.keys() >= self._identity.keys() else None

    def _is_active(self, holder: dict[str, Any]) -> bool:
        if holder["table"] == self._identity["table"]:
            return _is_process_alive(holder)
        return self._wait_for_heartbeat(holder)

    def _wait_for_heartbeat(self, holder: dict[str, Any]) -> bool:
        deadline = time.monotonic() + HEARTBEAT_TIMEOUT_S
        while time.monotonic() < deadline:
            time.sleep(HEARTBEAT_INTERVAL_S / 10)
            current_holder = self._read_holder()
            if current_holder != holder:
                return current_holder is not None
        return False

    def _write_heartbeat(self, guard: Callable[[], None] = lambda: None) -> None:
        files.write_bytes(self._url, json.dumps({**self._identity, "beat": time.time()}).encode(), guard)

    def _send_heartbeats(self) -> None:
        while not self._released.wait(HEARTBEAT_INTERVAL_S):
            with suppress(OSError, ZsvcError):  # the job's next write reports the failure
                self._write_heartbeat(self.verify)
