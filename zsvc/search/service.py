"""Frames in, captions out: models behind one queue that any thread may feed."""

import queue
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from contextvars import copy_context
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch

from zsvc.errors import ItemError
from zsvc.models.encoder import get_frame_batch_size
from zsvc.models.linear import choose_precision
from zsvc.models.transfer import choose_device
from zsvc.search.keyframes import is_embedded
from zsvc.search.state import SearchResult
from zsvc.settings import Settings


@dataclass(frozen=True)
class CaptionResult(SearchResult):
    keyframe_times_s: list[float]
    keyframe_embeddings: np.ndarray
    confidence: float | None = None  # the probability that the caption invents nothing, where the method gives one


@dataclass(frozen=True, eq=False)
class CaptionRequest:
    id: str
    frames: np.ndarray
    times_s: Sequence[float]
    is_video: bool
    segment: int
    metadata: str | None = None  # the item's other columns, as a JSON object
    uri: str | None = None
    future: "Future[CaptionResult]" = field(default_factory=Future)


class CaptionService(ABC):
    """One thread loads the models and runs them. A second one that used torch would bring its own OpenMP workers,
    and with more of those than cores they sleep between operations, which makes a small one ten times slower.
    """

    capacity: int  # how many items are worked on at once. Keep about twice as many submitted

    def __init__(self, settings: Settings, device: str | None = None, threads: int | None = None) -> None:
        self._settings = settings
        self._device = choose_device(device or settings.device)
        self._precision = choose_precision(settings.precision, self._device)
        threads = threads or torch.get_num_threads()
        if self._precision == "float32":
            # Other counts split a tensor in mid-row, and torch rounds the ragged edge differently.
            threads = 1 << threads.bit_length() - 1
        torch.set_num_threads(threads)
        # In float32 an item is a pass of its own, so that its result does not depend on its neighbours.
        self.admission_frames = 1 if self._precision == "float32" else get_frame_batch_size(self._device)
        name = torch.cuda.get_device_name(self._device) if self._device.type == "cuda" else "cpu"
        self.description = {"precision": self._precision, "device": name}
        self.seconds = {"embed": 0.0, "search": 0.0}
        self._requests: queue.SimpleQueue[CaptionRequest | None] = queue.SimpleQueue()
        self._futures: set[Future[CaptionResult]] = set()
        self._closed = False
        loaded: Future[None] = Future()
        run = partial(copy_context().run, self._run, threads, loaded)  # with the caller's retry policy
        self._thread = threading.Thread(target=run, name="zsvc-engine", daemon=True)
        self._thread.start()
        try:
            loaded.result()
        except BaseException:
            self.close()
            raise

    def submit(
        self,
        id: str,
        frames: np.ndarray,
        times_s: Sequence[float],
        is_video: bool,
        segment: int = 0,
        metadata: str | None = None,
        uri: str | None = None,
    ) -> "Future[CaptionResult]":
        """`frames` is uint8 [frames, size, size, 3]. A video is reduced to its keyframes; images are all kept."""
        if self._closed:
            raise RuntimeError("This captioner is closed.")
        request = CaptionRequest(id, frames, times_s, is_video, segment, metadata, uri)
        request.future.set_running_or_notify_cancel()
        self._requests.put(request)
        return request.future

    def submit_embeddings(
        self,
        id: str,
        embeddings: np.ndarray,
        times_s: Sequence[float],
        is_video: bool,
        segment: int = 0,
        uri: str | None = None,
    ) -> "Future[CaptionResult]":
        """As `submit`, from the `keyframe_embeddings` [keyframes, width] of an earlier result. All are kept."""
        return self.submit(id, np.asarray(embeddings, np.float32), times_s, is_video, segment, uri=uri)

    def close(self) -> None:
        """Stop after the current step. Items still in flight fail."""
        self._closed = True
        self._requests.put(None)
        self._thread.join()

    @abstractmethod
    def _load(self) -> None:
        """Load the models, and set `capacity`."""

    @abstractmethod
    def _admit(self, requests: Sequence[CaptionRequest]) -> None:
        """Embed these requests and start on them, all or none."""

    @abstractmethod
    def _step(self) -> Sequence[tuple["Future[CaptionResult]", CaptionResult | ItemError]]:
        """Advance the items that were admitted, and return those that are finished or have failed."""

    @abstractmethod
    def _discard_items(self) -> None:
        """Drop the items that were admitted."""

    def _run(self, threads: int, loaded: "Future[None]") -> None:
        torch.set_num_threads(threads)
        try:
            self._load()
        except BaseException as error:
            return loaded.set_exception(error)
        loaded.set_result(None)
        while not self._closed:
            while not self._closed and (requests := self._dequeue_requests()):
                self._try_admit(requests)
            if self._futures and not self._closed:
                self._try_step()
        stopped = ItemError("search", "The captioner was closed before this item was finished.")
        self._fail_all(stopped)
        while not self._requests.empty():
            if request := self._requests.get():
                request.future.set_exception(stopped)

    def _dequeue_requests(self) -> list[CaptionRequest]:
        """The queued requests that fit, up to one batch of frames. It blocks only when idle."""
        frame_budget = self.admission_frames
        requests: list[CaptionRequest] = []
        while frame_budget > 0 and len(self._futures) + len(requests) < self.capacity:
            if ((self._futures or requests) and self._requests.empty()) or not (request := self._requests.get()):
                break
            requests.append(request)
            frame_budget -= 1 if is_embedded(request.frames) else len(request.frames)
        return requests

    def _try_admit(self, requests: list[CaptionRequest]) -> None:
        try:
            with self._measure_time("embed"):
                self._admit(requests)
        except Exception as error:
            for request in requests:
                request.future.set_exception(error)
        else:
            self._futures.update(request.future for request in requests)

    def _try_step(self) -> None:
        try:
            with self._measure_time("search"):
                finished = self._step()
        except Exception as error:
            return self._fail_all(error)
        for future, result in finished:
            self._futures.remove(future)
            if isinstance(result, ItemError):
                future.set_exception(result)
            else:
                future.set_result(result)

    def _fail_all(self, error: Exception) -> None:
        self._discard_items()
        while self._futures:
            self._futures.pop().set_exception(error)

    @contextmanager
    def _measure_time(self, stage: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.seconds[stage] += time.perf_counter() - started
