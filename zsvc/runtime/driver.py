"""Runs a job's stages until every item is complete. Only the driver writes, so nothing is written twice."""

import logging
import math
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from zsvc.errors import ZsvcError
from zsvc.models.memory import reduce_gc_frequency
from zsvc.runtime.access import has_remote_media
from zsvc.runtime.actors import make_decode_stage, make_model_stage
from zsvc.runtime.committer import Committer
from zsvc.runtime.completion_index import CompletionIndex
from zsvc.runtime.messages import ShardEnd, Source, WorkerStatus, describe_error
from zsvc.runtime.metrics import JobMetrics
from zsvc.runtime.monitor import JobProgress
from zsvc.runtime.nodes import Node, count_cluster_nodes, count_resources
from zsvc.runtime.pipeline import Pipeline
from zsvc.runtime.progress import Progress
from zsvc.runtime.reconcile import Reconciler
from zsvc.runtime.resources import PoolPlan, plan_pools
from zsvc.runtime.scaling import ITEMS_PER_SHARD, PoolScaler, estimate_shard_items
from zsvc.runtime.session import ray_session
from zsvc.runtime.signals import defer_signals
from zsvc.runtime.stages import RayletDiedError, ResultStream, WorkersFailedError, run_stages
from zsvc.runtime.tracker import JobStatistics, JobTracker
from zsvc.settings import Settings
from zsvc.store.parts import ItemWriter, make_unique_name

logger = logging.getLogger(__name__)

MAX_PASSES_WITHOUT_PROGRESS = 2  # the first may be due to a node that died at a bad moment
MAX_BUFFERED_PARTS = 2  # beyond this the driver waits for the store, so that its memory stays bounded
POLL_INTERVAL_S = 0.2
MONITOR_INTERVAL_S = 1.0


class Driver:
    """`index` holds the input's sources.

    `record_status` is called after commits, possibly on another thread, and `record_progress` when the state changes
    while there is nothing to commit. The calls never overlap.
    """

    def __init__(
        self,
        pipeline: Pipeline,
        writer: ItemWriter,
        index: CompletionIndex,
        settings: Settings,
        record_status: Callable[[str, JobStatistics], None] = lambda status, statistics: None,
        record_progress: Callable[[JobProgress], None] = lambda progress: None,
    ) -> None:
        self._pipeline = pipeline
        self._writer = writer
        self._index = index
        self._settings = settings
        self._record_status = record_status
        self._record_progress = record_progress
        self._job_id = make_unique_name()
        self._reconciler = Reconciler(writer, index, settings, pipeline.compare_source, pipeline.reads_media)
        index.add_stored_items(writer)
        self._single_item_count, _ = index.count_sources()
        self._tracker = JobTracker(pipeline, index, settings.worker_timeout_s)
        self._nodes: Counter[Node] = Counter()
        self._min_decoder_count = 1  # raised when the decoders are measured to be the bottleneck
        self._passes_without_progress = 0
        self._recorded_state = self._tracker.job_progress.format_state()
        self._stop_reason: str | None = None

    def get_statistics(self) -> JobStatistics:
        index = self._index
        listed_count = self._single_item_count + index.count_members()
        return JobStatistics(
            job_id=self._job_id,
            found_count=max(listed_count, index.stored_count + index.failed_count),
            stored_count=index.stored_count,
            row_count=index.row_count,
            missing_count=index.missing_count,
            has_work=any(self._tracker.initial_pending),
            new_count=index.new_count,
            changed_count=self._reconciler.changed_count,
            failed_count=index.failed_count,
            worker_seconds=self._tracker.sum_worker_seconds(),
            model_info=self._tracker.model_info,
            progress=self._tracker.job_progress,
            stop_reason=self._stop_reason,
        )

    def run(self, probe_uri: str | None = None) -> None:
        """`probe_uri` is from `find_probe_uri`."""
        try:
            self._writer.recover()
            self._reconciler.run()
        except BaseException as error:
            self._stop_reason = _describe_stop(error)
            with suppress(ZsvcError):
                self._record_status("stopped", self.get_statistics())
            raise
        self._tracker.start_job(self._reconciler.changed_count)
        self._committer = Committer(self._writer, self._index, self._job_id)
        try:
            if any(self._tracker.initial_pending):
                with (
                    ray_session(),
                    reduce_gc_frequency(),
                    defer_signals() as interrupted,
                    Progress(self._pipeline.verb) as progress,
                ):
                    self._run_passes(progress, interrupted, probe_uri)
        except BaseException as error:
            self._stop_reason = _describe_stop(error)
            if not (isinstance(error, KeyboardInterrupt) and self._is_upload_pending()):  # a second signal
                with suppress(ZsvcError):  # the first error is the one to report
                    self._finish("stopped")
            raise
        self._committer.discard_segments()
        self._finish("finished")

    def _is_upload_pending(self) -> bool:
        with suppress(ZsvcError):
            return self._committer.is_uploading()
        return False

    def _finish(self, status: str) -> None:
        if status == "finished" or self._tracker.has_worker_responded:  # otherwise the earlier job's errors still stand
            self._committer.commit()
        else:
            self._committer.wait_for_upload()
            self._writer.keep_tables_readable()
        self._record_status(status, self.get_statistics())

    def _run_passes(self, progress: Progress, interrupted: threading.Event, probe_uri: str | None) -> None:
        self._metrics = JobMetrics(self._writer.directory.display_url, self._job_id, self._pipeline.working_state)
        while any(self._index.count_sources(pending=True)):
            self._run_pass(progress, interrupted, probe_uri)
        self._metrics.record(self._tracker.job_progress, self._tracker.count_outcomes())
        self._tracker.show_progress(progress, is_finished=True)

    def _make_plan(self, item_count: int, nodes: Counter[Node], min_decoder_count: int = 1) -> PoolPlan:
        min_decoder_count = max(min_decoder_count, self._min_decoder_count)
        return self._pipeline.adjust_plan(plan_pools(self._settings, item_count, nodes, min_decoder_count))

    def _plan_pass(self) -> PoolPlan:
        item_count, shard_count = self._index.count_sources(pending=True)
        # A node that has just died is waited for.
        self._nodes = max(self._nodes, count_cluster_nodes(), key=count_resources)
        plan = self._make_plan(item_count + shard_count * ITEMS_PER_SHARD, self._nodes)
        if shard_count and plan.model_count > 1:
            shards = (source for source in self._index.iterate_pending() if source.is_shard)
            plan = self._make_plan(max(1, item_count + estimate_shard_items(shards, shard_count)), self._nodes)
        return plan

    def _run_pass(self, progress: Progress, interrupted: threading.Event, probe_uri: str | None) -> None:
        """One Ray Data execution. Another follows if Ray aborted it or lost a result, or if the pools should grow."""
        pipeline = self._pipeline
        item_count, _ = self._index.count_sources(pending=True)
        plan = self._plan_pass()
        logger.info("Starting %d model and %d decode workers on %s.", plan.model_count, plan.decoder_count, plan.device)

        max_call_count = max(1024, 16 * plan.decoder_count)
        items_per_call = plan.bundle_size * max(1, math.ceil(item_count / plan.bundle_size / max_call_count))
        is_remote = has_remote_media(self._index)
        stages = [
            make_decode_stage(partial(pipeline.decode_worker, probe_uri=probe_uri), plan, is_remote),
            make_model_stage(pipeline.model_stage_name, pipeline.model_worker, plan),
        ]
        self._tracker.start_pools(stages, plan.device)
        initial_progress_count = self._committer.progress_count
        self._scaler = PoolScaler(plan, self._nodes, self._tracker.done_count, count_cluster_nodes)
        cause = "some results never arrived"
        has_outgrown_pools = False
        try:
            with run_stages(pipeline.split_sources(self._iterate_pending(), items_per_call), stages) as results:
                has_outgrown_pools = self._consume_results(results, progress, interrupted)
        except WorkersFailedError as error:
            cause = error.cause
        self._committer.commit()

        if has_outgrown_pools:
            progress.reset_rate(self._tracker.done_count)
        elif any(self._index.count_sources(pending=True)):
            has_progressed = self._committer.progress_count > initial_progress_count
            self._passes_without_progress = 0 if has_progressed else self._passes_without_progress + 1
            if self._passes_without_progress >= MAX_PASSES_WITHOUT_PROGRESS:
                raise ZsvcError(f"the workers keep failing: {cause}\nIs there 5 GB of memory for each model worker?")
            logger.warning("Restarting the workers: %s", cause)

    def _iterate_pending(self) -> Iterator[Source]:
        for source in self._index.iterate_pending():
            source.finished_segments = self._committer.get_finished_segments(source)
            yield source

    def _consume_results(self, results: ResultStream, progress: Progress, interrupted: threading.Event) -> bool:
        """Returns True if it stopped before the last result because larger pools would finish sooner."""
        commit_time = time.monotonic()
        monitor_time = -math.inf
        while not interrupted.is_set():
            try:
                messages = results.poll(POLL_INTERVAL_S)
            except WorkersFailedError:
                if interrupted.is_set():  # Ctrl-C reaches the workers too
                    break
                raise
            except RayletDiedError as error:
                if interrupted.is_set():
                    break
                self._stop_reason = _describe_stop(error)
                self._finish("stopped")  # before any further call to Ray, which may end the process
                raise
            if messages is None:
                if interrupted.is_set():
                    break
                return False
            self._accept_messages(messages, progress)
            if messages:
                self._tracker.monitor.reset_timeout()
            if time.monotonic() - monitor_time >= MONITOR_INTERVAL_S and not interrupted.is_set():
                self._update_job_progress(results)
                monitor_time = time.monotonic()
                if self._should_grow_pools():
                    self._accept_messages(results.drain(), progress)
                    return True
            self._tracker.show_progress(progress)
            if self._is_commit_due(time.monotonic() - commit_time):
                self._committer.start_commit(partial(self._record_status, "running", self.get_statistics()))
                self._recorded_state = self._tracker.job_progress.format_state()
                commit_time = time.monotonic()
        self._accept_messages(results.drain(), progress)
        self._committer.commit()  # before the workers are stopped: `ray job stop` allows three seconds
        raise KeyboardInterrupt

    def _update_job_progress(self, results: ResultStream) -> None:
        self._tracker.update_job_progress(results.count_actors())
        self._metrics.record(self._tracker.job_progress, self._tracker.count_outcomes())
        state = self._tracker.job_progress.format_state()
        if state != self._recorded_state and not self._committer.has_changes and not self._committer.is_uploading():
            self._record_progress(self._tracker.job_progress)
            self._recorded_state = state

    def _should_grow_pools(self) -> bool:
        tracker = self._tracker
        if tracker.is_working:
            self._scaler.mark_ready()
        pending_count = tracker.estimate_pending()
        nodes = self._scaler.find_larger_cluster()
        decoder_count = self._scaler.count_required_decoders(tracker.job_progress)
        if not pending_count or not (nodes or decoder_count):
            return False
        plan = self._make_plan(pending_count, nodes or self._nodes, decoder_count)
        bottleneck = "decode" if decoder_count else tracker.job_progress.bottleneck
        if not self._scaler.is_restart_faster(plan, bottleneck, tracker.done_count, pending_count):
            return False
        self._min_decoder_count = max(self._min_decoder_count, decoder_count)
        reason = "Nodes have joined the cluster" if nodes else "Decoding is the bottleneck and CPUs are free"
        logger.info("%s, so the workers are restarted.", reason)
        return True

    def _is_commit_due(self, elapsed_s: float) -> bool:
        part_count = self._committer.buffered_row_count / self._pipeline.part_rows
        if self._committer.is_uploading():
            return part_count >= MAX_BUFFERED_PARTS
        return part_count >= 1 or (self._committer.has_changes and elapsed_s >= self._settings.commit_interval_s)

    def _accept_messages(self, messages: Iterable[Any], progress: Progress) -> None:
        for message in messages:
            if isinstance(message, WorkerStatus):
                self._tracker.accept_status(message, progress)
                continue
            if isinstance(message, ShardEnd):
                self._tracker.accept_shard_end(message)
            self._committer.accept(message)


def _describe_stop(error: BaseException) -> str:
    return "interrupted" if isinstance(error, KeyboardInterrupt) else describe_error(error)
