"""Continuous batching: advances a batch of items through a decoding method, and refills each finished slot."""

import gc
import logging
import os
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass

import torch

from zsvc.errors import ZsvcError
from zsvc.models.transfer import HostTransfer
from zsvc.search.method import Method
from zsvc.search.state import SearchRequest, SearchResult, SearchState
from zsvc.settings import Settings

logger = logging.getLogger(__name__)

_MAX_CAPACITY = {"cpu": 16, "cuda": 512}  # a larger batch is no faster, and only holds more work in flight
_GPU_MEMORY_FRACTION = 0.6  # of the memory available to this process
_CPU_MEMORY_BYTES = 2 << 30  # the pipeline plans 5 GB for each model actor, including the weights


def choose_capacity(row_bytes: int, device: torch.device) -> int:
    """The largest useful batch that fits in memory. Actors that share a GPU each have a memory fraction set."""
    if device.type == "cuda":
        torch.cuda.empty_cache()  # loading leaves the float32 weights' blocks in the allocator's cache
        free_bytes, total_bytes = torch.cuda.mem_get_info(device)
        allowed_bytes = total_bytes * torch.cuda.get_per_process_memory_fraction() - torch.cuda.memory_reserved(device)
        available_bytes = _GPU_MEMORY_FRACTION * min(free_bytes, allowed_bytes)
    else:
        available_bytes = _CPU_MEMORY_BYTES
        if hasattr(os, "sysconf"):
            available_bytes = min(available_bytes, os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 8)
    return max(1, min(_MAX_CAPACITY[device.type], int(available_bytes // row_bytes)))


@dataclass(frozen=True)
class _ScoringBatch:
    """Finished rows whose CLIP scores are being computed and copied to the host."""

    rows: list[SearchState]
    texts: list[list[str]]
    scores: HostTransfer


class Engine:
    def __init__(self, method: Method, settings: Settings, device: torch.device) -> None:
        self.method = method
        self.capacity = settings.batch_size or choose_capacity(method.row_bytes, device)
        self.waiting: deque[SearchRequest] = deque()
        self.rows: list[SearchState] = []
        self._scoring: deque[_ScoringBatch] = deque()
        self._seed = settings.seed
        self._is_allocated = False

    def __len__(self) -> int:
        """The number of requests without a result."""
        return len(self.waiting) + len(self.rows) + sum(len(batch.rows) for batch in self._scoring)

    def step(self) -> list[tuple[SearchRequest, SearchResult]]:
        """Admit waiting requests, advance every row by one token, and return the results that are ready.

        If the device runs out of memory, the capacity is halved and the rows restart. After any other exception, the
        engine is empty.
        """
        try:
            self._advance()
            return self._collect_results()
        except torch.OutOfMemoryError as error:
            if self.capacity == 1:
                self.clear()
                raise ZsvcError(
                    "The device has too little memory for one item. Free memory on it, lower model_workers, or use "
                    "smaller models."
                ) from error
        except BaseException:
            self.clear()
            raise
        self._restart_with_half_capacity()  # outside the handler, whose traceback references the step's tensors
        return []

    def run(self, requests: Iterable[SearchRequest]) -> list[SearchResult]:
        """The results, in the order of `requests`."""
        requests = list(requests)
        self.waiting.extend(requests)
        results: dict[SearchRequest, SearchResult] = {}
        while len(self):
            results.update(self.step())
        return [results[request] for request in requests]

    def clear(self) -> None:
        """Discard every request."""
        self.waiting.clear()
        self.rows.clear()
        self._scoring.clear()
        self._is_allocated = False

    def _advance(self) -> None:
        if not self._is_allocated:
            self.method.allocate(self.capacity)
            self._is_allocated = True
        while self.waiting and len(self.rows) < self.capacity:
            self.rows.append(SearchState.from_request(self.waiting.popleft(), self._seed))
            self.method.admit(len(self.rows) - 1, self.rows[-1])
        if self.rows:
            self.method.step(self.rows)
        finished_slots = [slot for slot, row in enumerate(self.rows) if row.finished]
        if finished_slots:
            self._start_scoring([self.rows[slot] for slot in finished_slots])
        for slot in reversed(finished_slots):  # the active rows stay contiguous
            self.method.move(len(self.rows) - 1, slot)
            self.rows[slot] = self.rows[-1]
            self.rows.pop()

    def _start_scoring(self, rows: list[SearchState]) -> None:
        texts = [list(dict.fromkeys(self.method.list_scored_texts(row))) for row in rows]
        scores = self.method.scorer.compute_clip_scores(texts, [row.request.keyframes for row in rows])
        self._scoring.append(_ScoringBatch(rows, texts, HostTransfer(scores)))

    def _collect_results(self) -> list[tuple[SearchRequest, SearchResult]]:
        """Waits for scores only if there is no row to advance."""
        results = []
        while self._scoring and (not self.rows or self._scoring[0].scores.is_complete()):
            batch = self._scoring.popleft()
            scores = iter(batch.scores.wait().tolist())
            for row, texts in zip(batch.rows, batch.texts, strict=True):
                results.append((row.request, self._build_result(row, {text: next(scores) for text in texts})))
        return results

    def _build_result(self, row: SearchState, clip_scores: dict[str, float]) -> SearchResult:
        caption = self.method.choose_caption(row, clip_scores)
        records: list[dict[str, str | int | float]] = [
            {
                "text": sentence.text,
                "tokens": sentence.token_count,
                "clip_score": clip_scores[sentence.text],
                "log_prob": sentence.log_prob,
            }
            for sentence in row.sentences
        ]
        return SearchResult(caption, "generated", clip_scores[caption], records)

    def _restart_with_half_capacity(self) -> None:
        """A row's random numbers depend only on its id, so a restart changes no result."""
        self.capacity //= 2
        logger.warning("The device ran out of memory. Restarting the batch with %d items at a time.", self.capacity)
        scored_rows = {row for batch in self._scoring for row in batch.rows}
        self.waiting.extendleft(row.request for row in reversed(self.rows) if row not in scored_rows)
        self.rows.clear()
        self._is_allocated = False
        self.method.allocate(0)
        gc.collect()
        torch.cuda.empty_cache()
