"""The child process of `DecoderProcess`."""

import fcntl
import os
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from enum import Enum, auto
from multiprocessing.connection import Connection
from typing import Any

import fsspec.config

from zsvc.errors import ZsvcError
from zsvc.media.source import DecodeProgress
from zsvc.store.retry import RetryPolicy, use_retry_policy


class Reply(Enum):
    """The child sends (Reply, value) pairs."""

    HEARTBEAT = auto()
    FETCHING = auto()  # the child waits for a store until its next reply
    RESULT = auto()
    DONE = auto()  # with the last result, so that a caller that stops iterating there leaves the child reusable
    ERROR = auto()


class Heartbeat(DecodeProgress):
    def __init__(self, connection: Connection, interval_s: float) -> None:
        self._connection = connection
        self._interval_s = interval_s
        self._last_sent = time.monotonic()

    def report_progress(self) -> None:
        now = time.monotonic()
        if now - self._last_sent > self._interval_s:
            self._connection.send((Reply.HEARTBEAT, None))
            self._last_sent = now

    @contextmanager
    def report_fetch(self) -> Iterator[None]:
        self._connection.send((Reply.FETCHING, None))
        try:
            yield
        finally:
            self._connection.send((Reply.HEARTBEAT, None))


def serve_requests(descriptor: int) -> None:
    _exit_with_parent()
    connection = Connection(descriptor)
    try:
        connection.send((Reply.HEARTBEAT, None))
        while True:
            _handle_request(connection, *connection.recv())
    except EOFError, ConnectionError:
        os._exit(0)


def _handle_request(
    connection: Connection,
    function: Callable[..., Iterable[Any]],
    arguments: dict[str, Any],
    fsspec_config: dict[str, Any],
) -> None:
    fsspec.config.conf.update(fsspec_config)
    settings = arguments["settings"]
    progress = Heartbeat(connection, settings.decode_timeout_s / 10)
    unsent_results: list[Any] = []
    with use_retry_policy(RetryPolicy(settings.store_patience_s, is_worker=True)):
        try:
            for result in function(**arguments, progress=progress):
                if unsent_results:
                    connection.send((Reply.RESULT, unsent_results.pop()))
                unsent_results.append(result)
        except ZsvcError as error:
            connection.send((Reply.ERROR, error))
        else:
            connection.send((Reply.DONE, unsent_results))


def _exit_with_parent() -> None:
    """Standard input closes when the parent exits.

    On Linux the kernel then ends this process with SIGIO, even while a hung decoder holds the GIL. Elsewhere the
    thread does. PR_SET_PDEATHSIG would fire when the thread that started the child ends.
    """

    def exit_on_eof() -> None:
        os.read(0, 1)
        os._exit(0)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C
    signal.signal(signal.SIGIO, signal.SIG_DFL)
    fcntl.fcntl(0, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(0, fcntl.F_SETFL, os.O_ASYNC)
    threading.Thread(target=exit_on_eof, daemon=True).start()
