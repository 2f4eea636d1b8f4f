"""Tracks how far a job is, from its index and its workers' messages, and reports it."""

import logging
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

from zsvc.corpus.ids import format_names
from zsvc.runtime.completion_index import CompletionIndex
from zsvc.runtime.messages import ShardEnd, WorkerStatus
from zsvc.runtime.monitor import ActorCounts, JobProgress, Pool, WorkerMonitor
from zsvc.runtime.pipeline import Pipeline
from zsvc.runtime.progress import Progress
from zsvc.runtime.scaling import ITEMS_PER_SHARD
from zsvc.runtime.stages import Stage
from zsvc.text import format_count

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class JobStatistics:
    job_id: str
    # Of the whole output directory.
    found_count: int
    stored_count: int
    row_count: int
    missing_count: int
    # Of this job.
    has_work: bool
    new_count: int
    changed_count: int
    failed_count: int
    worker_seconds: Counter[str]  # by stage
    model_info: dict[str, Any]  # empty until a model worker has responded
    progress: JobProgress
    stop_reason: str | None


class JobTracker:
    def __init__(self, pipeline: Pipeline, index: CompletionIndex, worker_timeout_s: float) -> None:
        self.initial_pending = (0, 0)  # single items and shards
        self.model_info: dict[str, Any] = {}
        self.job_progress = JobProgress()
        self.monitor = WorkerMonitor(pipeline.working_state, worker_timeout_s)
        self._pipeline = pipeline
        self._index = index
        self._seconds_by_worker: dict[str, Counter[str]] = {}
        self._read_shard_ids: set[str] = set()
        self._shard_item_count = 0  # the pending items in those shards
        self._is_first_batch_slow = False

    @property
    def done_count(self) -> int:
        return self._index.new_count + self._index.failed_count

    @property
    def has_worker_responded(self) -> bool:
        return bool(self._seconds_by_worker)

    @property
    def is_working(self) -> bool:
        return self.job_progress.state == self._pipeline.working_state

    def start_job(self, changed_count: int) -> None:
        """Record and log what is left to do. `changed_count` stored items are among it."""
        index = self._index
        self.initial_pending = index.count_sources(pending=True)
        listed = index.count_sources()
        remainder = "" if self.initial_pending == listed else f"; {_format_sources(*self.initial_pending)} left to do"
        logger.info("Found %s%s.", _format_sources(*listed), remainder)
        if changed_count:
            logger.info("Changed since an earlier job, and to be done again: %s.", format_count(changed_count))
        if index.missing_count:
            names = format_names([repr(item.id) for item in islice(index.iterate_missing(), 5)], 5)
            count = format_count(index.missing_count)
            logger.warning("No longer in the input or not readable, but kept: %s, such as %s.", count, names)
        if legacy_count := index.count_legacy_items():
            logger.info("Stored without a digest, so not checked for changed content: %s.", format_count(legacy_count))

    def start_pools(self, stages: Sequence[Stage], device: str) -> None:
        self._is_first_batch_slow = self._pipeline.is_slow_on_cpu and device == "cpu"
        self.monitor.start_pools(_describe_pools(stages, device), self.done_count, self._sum_busy_seconds())

    def accept_status(self, status: WorkerStatus, progress: Progress) -> None:
        seconds = self._seconds_by_worker.setdefault(status.worker_id, Counter())
        seconds |= Counter(status.seconds)  # the maximum: totals only grow, but may arrive out of order
        if status.model_info and not self.model_info:
            progress.ready_time = time.monotonic() - status.uptime_s
            self.model_info = status.model_info

    def accept_shard_end(self, shard_end: ShardEnd) -> None:
        if shard_end.id not in self._read_shard_ids:
            self._read_shard_ids.add(shard_end.id)
            self._shard_item_count += len(shard_end.item_ids)

    def update_job_progress(self, actor_counts: Mapping[str, ActorCounts]) -> None:
        self.monitor.update(actor_counts)
        self.job_progress = self.monitor.get_progress(self.done_count, self._sum_busy_seconds())

    def sum_worker_seconds(self) -> Counter[str]:
        """By stage."""
        return sum(self._seconds_by_worker.values(), Counter())

    def estimate_total(self) -> int | None:
        """The items of this job. None until a shard has been read, since only then is its size known."""
        item_count, shard_count = self.initial_pending
        if not shard_count:
            return item_count
        read_count = len(self._read_shard_ids)
        return item_count + round(shard_count * self._shard_item_count / read_count) if read_count else None

    def estimate_pending(self) -> int:
        item_count, shard_count = self.initial_pending
        total = self.estimate_total()
        if total is None:
            total = item_count + shard_count * ITEMS_PER_SHARD
        return max(0, total - self.done_count)

    def count_outcomes(self) -> dict[str, int]:
        index = self._index
        return {"captioned": index.stored_count, "failed": index.failed_count, "pending": self.estimate_pending()}

    def show_progress(self, progress: Progress, is_finished: bool = False) -> None:
        _, shard_count = self.initial_pending
        notes = [self.job_progress.format_state()]
        if self.is_working and self._is_first_batch_slow and not self._index.new_count:
            notes.append("the first batch takes minutes on a CPU")
        if shard_count:
            notes.append(f"{len(self._read_shard_ids):,} of {format_count(shard_count, 'shard')} read")
        note = "" if is_finished else ", ".join(notes)
        stages = self.job_progress.format_stages()
        progress.update(self.done_count, self.estimate_total(), self._index.failed_count, note, stages)

    def _sum_busy_seconds(self) -> Counter[str]:
        """By role."""
        busy_s: Any = Counter()
        for seconds in self._seconds_by_worker.values():
            busy_s["decode" if "read_and_decode" in seconds else "model"] += seconds.total()
        return busy_s


def _describe_pools(stages: Sequence[Stage], device: str) -> dict[str, Pool]:
    decode_stage, model_stage = stages
    decode_pool = Pool(
        role="decode",
        resources=decode_stage.resources,
        remedy="add CPUs and raise decode_workers",
        timer_count=decode_stage.concurrent_calls,
    )
    hardware = "GPUs" if device == "cuda" else "CPUs or a GPU"
    model_pool = Pool(role="model", resources=model_stage.resources, remedy=f"add {hardware} and raise model_workers")
    return {decode_stage.name: decode_pool, model_stage.name: model_pool}


def _format_sources(item_count: int, shard_count: int) -> str:
    if not shard_count:
        return format_count(item_count)
    shards = format_count(shard_count, "shard")
    return f"{format_count(item_count)} and {shards}" if item_count else shards
