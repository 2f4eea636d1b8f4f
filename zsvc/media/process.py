"""Decodes in a child process, so that a crash or a hang fails only one item."""

import os
import signal
import socket
import struct
import subprocess
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from math import ceil
from multiprocessing import Pipe
from typing import Any, Self

import fsspec.config

from zsvc.errors import ItemError, ZsvcError
from zsvc.media.child import Reply
from zsvc.media.decoding import decode, frames_at
from zsvc.media.geometry import Pixels
from zsvc.media.interfaces import DecodedSegment
from zsvc.settings import Settings

START_TIMEOUT_S = 300.0  # imports from a cold network disk
FETCH_TIMEOUT_S = 600.0  # for one download, in addition to the store's retry timeout
# A new interpreter: forking is unsafe beside Ray's and CUDA's threads, and `multiprocessing` re-runs the user's script.
CHILD_COMMAND = (
    "import sys; sys.path[:] = sys.argv[2:]; "
    "from zsvc.media.child import serve_requests; serve_requests(int(sys.argv[1]))"
)


class DecoderProcess:
    """`decode` and `frames_at` with a timeout. Each call in progress has a child process, and children are reused."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._idle_children: list[ChildProcess] = []
        self._children: weakref.WeakSet[ChildProcess] = weakref.WeakSet()

    def decode(
        self,
        sources: Sequence[str | bytes],
        size: int = 224,
        start_s: float | None = None,
        end_s: float | None = None,
        *,
        crop: bool = True,
    ) -> Iterator[DecodedSegment]:
        return self._call_in_child(decode, sources=sources, size=size, start_s=start_s, end_s=end_s, crop=crop)

    def frames_at(
        self, sources: Sequence[str | bytes], times_s: Sequence[float], size: int = 224, crop: bool = True
    ) -> list[Pixels]:
        return list(self._call_in_child(frames_at, sources=sources, times_s=times_s, size=size, crop=crop))

    @property
    def pids(self) -> list[int]:
        return [child.process.pid for child in list(self._children) if child.process.poll() is None]

    def close(self) -> None:
        for child in list(self._children):
            child.kill()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _acquire_child(self) -> ChildProcess:
        with suppress(IndexError):
            while (child := self._idle_children.pop()).process.poll() is not None:
                child.kill()
            return child
        child = ChildProcess()
        self._children.add(child)
        return child

    def _call_in_child[T](self, function: Callable[..., Iterable[T]], **arguments: Any) -> Iterator[T]:
        decode_timeout_s = self.settings.decode_timeout_s
        fetch_timeout_s = FETCH_TIMEOUT_S + 2 * self.settings.store_patience_s
        child = self._acquire_child()
        reply = Reply.HEARTBEAT
        try:
            request = (function, {**arguments, "settings": self.settings}, fsspec.config.conf)
            child.send_request(request, decode_timeout_s)
            while reply not in (Reply.DONE, Reply.ERROR):
                reply, value = child.receive_reply(fetch_timeout_s if reply is Reply.FETCHING else decode_timeout_s)
                if reply is Reply.RESULT:
                    yield value
        finally:
            if reply in (Reply.DONE, Reply.ERROR):
                self._idle_children.append(child)
            else:
                child.kill()
        if reply is Reply.ERROR:
            raise value
        yield from value


class ChildProcess:
    def __init__(self) -> None:
        self._connection, child_connection = Pipe()
        with child_connection:
            self.process = subprocess.Popen(
                [sys.executable, "-c", CHILD_COMMAND, str(child_connection.fileno()), *map(str, sys.path)],
                stdin=subprocess.PIPE,  # never written: it closes when this process exits
                stdout=subprocess.DEVNULL,
                pass_fds=[child_connection.fileno()],
                env={**os.environ, "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
            )
        self.kill = weakref.finalize(self, _kill_process, self.process)
        try:
            self.receive_reply(START_TIMEOUT_S)
        except ItemError as error:
            self.kill()
            raise ZsvcError(f"could not start a decoder process: {error}") from None

    def send_request(self, request: object, timeout_s: float) -> None:
        with socket.fromfd(self._connection.fileno(), socket.AF_UNIX, socket.SOCK_STREAM) as channel:
            for option in (socket.SO_SNDTIMEO, socket.SO_RCVTIMEO):  # a child can also hang halfway through a message
                channel.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", ceil(timeout_s), 0))
        try:
            self._connection.send(request)
        except BlockingIOError:
            raise _make_timeout_error(timeout_s) from None
        except OSError:
            raise self._make_crash_error() from None

    def receive_reply(self, timeout_s: float) -> tuple[Reply, Any]:
        if not self._connection.poll(timeout_s):
            raise _make_timeout_error(timeout_s)
        try:
            return self._connection.recv()
        except BlockingIOError:
            raise _make_timeout_error(timeout_s) from None
        except EOFError, OSError:
            raise self._make_crash_error() from None

    def _make_crash_error(self) -> ItemError:
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(2)  # for its own exit status
        self.kill()
        status = self.process.returncode
        cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        return ItemError("decode", f"the decoder crashed ({cause})")


def _make_timeout_error(timeout_s: float) -> ItemError:
    return ItemError("decode", f"the decoder hung: no progress for {timeout_s:g} s (decode_timeout_s)")


def _kill_process(process: subprocess.Popen) -> None:
    with process:
        process.kill()
