"""The workers of the caption job's two stages: sources to frames, and frames to captions."""

import platform
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from functools import partial
from typing import Any

import numpy as np

from zsvc.corpus import ShardItem, get_shard_url, join_uris, read_shard
from zsvc.corpus.run_media import open_content
from zsvc.errors import ItemError, ZsvcError
from zsvc.runtime.captioners import check_revision, fetch_models, load_captioner
from zsvc.runtime.messages import (
    CompressedSources,
    Failure,
    Item,
    ItemEnd,
    SegmentFrames,
    SegmentResult,
    ShardEnd,
    Source,
    WorkerStatus,
    describe_error,
    encode_metadata,
    format_span,
)
from zsvc.runtime.resources import PoolPlan
from zsvc.runtime.rows import get_result_columns, get_segment_columns, is_blank, make_blank_columns
from zsvc.runtime.stages import Stage
from zsvc.settings import Settings
from zsvc.store import files
from zsvc.store.fingerprint import MediaContent, compute_digest

MAX_BUNDLE_BYTES = 112 * 2**20  # 128 clips of six frames
MAX_BUNDLE_MESSAGES = 512
MAX_CONSECUTIVE_FAILURES = 200  # beyond this the model is broken, not the items
CONCURRENT_REMOTE_READS = 3  # in a decode actor, to hide a store's latency


def get_shard_fingerprint(source: Source) -> str | None:
    """It covers the options in the shard's URI too, since they decide which items the shard has, and their ids."""
    url = get_shard_url(source.uris[0])
    fingerprint = MediaContent([url]).fingerprint
    options = source.uris[0].removeprefix(url)
    return f"{fingerprint}:{compute_digest(options.encode())}" if fingerprint and options else fingerprint


def describe_shard_item(shard_item: ShardItem, shard_fingerprint: str | None) -> Item:
    digest = MediaContent(shard_item.media).compute_digest() if shard_item.media else None
    span = format_span(shard_item.start_s, shard_item.end_s)
    return Item(shard_item.id, shard_item.uri, span, shard_fingerprint, digest, encode_metadata(shard_item.metadata))


def make_decode_stage(worker: partial[Any], plan: PoolPlan, is_remote: bool = False) -> Stage:
    return Stage(
        name="Decode",
        create_worker=partial(worker, bundle_size=plan.bundle_size),
        actor_count=plan.decoder_count,
        resources={"num_cpus": plan.decoder_cpus},
        concurrent_calls=CONCURRENT_REMOTE_READS if is_remote else 1,
    )


def make_model_stage(name: str, worker: partial[Any], plan: PoolPlan) -> Stage:
    return Stage(
        name=name,
        create_worker=partial(worker, plan=plan),
        actor_count=plan.model_count,
        resources=plan.model_resources,
        concurrent_calls=plan.concurrent_calls,
        queued_calls=0,
    )


class SourceWorker(ABC):
    """The first stage's worker: it turns sources into bundles of segments.

    `probe_uri` is an input file that the driver could read. It distinguishes a bad item from a node without access.
    """

    def __init__(self, bundle_size: int, probe_uri: str | None) -> None:
        self._bundle_size = bundle_size
        self._probe_uri = probe_uri
        self._id = uuid.uuid4().hex
        self._seconds = 0.0

    def __call__(self, inputs: list[CompressedSources]) -> Iterator[list[Any]]:
        sources = (source for compressed in inputs for source in compressed.decompress())
        start_time = time.monotonic()
        for bundle in _split_into_bundles(self._read_sources(sources), self._bundle_size):
            self._seconds += time.monotonic() - start_time
            yield [*bundle, WorkerStatus(self._id, {"read_and_decode": self._seconds})]
            start_time = time.monotonic()

    @abstractmethod
    def _read_source(self, source: Source) -> Iterator[SegmentFrames | ItemEnd | ShardEnd]:
        """The unfinished segments of each item, followed by its end."""

    def _read_sources(self, sources: Iterable[Source]) -> Iterator[Any]:
        for source in sources:
            for message in self._read_source(source):
                if isinstance(message, ItemEnd | ShardEnd) and message.failure and message.failure.stage == "read":
                    self._check_input_access()
                yield message

    def _check_input_access(self) -> None:
        if self._probe_uri is None:
            return
        try:
            with files.translate_errors("read", self._probe_uri):
                files.get_info(self._probe_uri)
        except ZsvcError as error:
            raise ZsvcError(
                f"a worker on {platform.node()} cannot reach the input that the driver did: {error}. "
                "Every node needs the same paths and credentials. The same command resumes."
            ) from None


class DecodeWorker(SourceWorker):
    def __init__(
        self, settings: Settings, frame_size: int, *, bundle_size: int, crop: bool = True, probe_uri: str | None = None
    ) -> None:
        from zsvc.media import DecoderProcess

        super().__init__(bundle_size, probe_uri)
        self._settings = settings
        self._frame_size = frame_size
        self._crop = crop
        self._decoder = DecoderProcess(settings)

    def _read_source(self, source: Source) -> Iterator[SegmentFrames | ItemEnd | ShardEnd]:
        return self._read_shard(source) if source.is_shard else self._read_item(source)

    def _read_item(self, source: Source) -> Iterator[SegmentFrames | ItemEnd]:
        span = format_span(source.start_s, source.end_s)
        item = Item(source.id, join_uris(source.uris), span, metadata=source.metadata)
        try:
            if source.error:
                raise ItemError("read", source.error)
            content = open_content(source.uris)
            item.fingerprint = content.fingerprint or source.fingerprint
            item.digest = content.compute_digest(self._settings.max_bytes)
        except Exception as error:
            yield ItemEnd(item, failure=Failure.from_error(item, "read", error))
        else:
            yield from self._decode_item(ItemEnd(item), content.sources, source.start_s, source.end_s, source)

    def _read_shard(self, source: Source) -> Iterator[SegmentFrames | ItemEnd | ShardEnd]:
        shard_end = ShardEnd(source.id)
        shard = Item(source.id, files.redact(get_shard_url(source.uris[0])))
        seen_ids = set()
        duplicate_id = None
        try:
            if source.error:
                raise ItemError("read", source.error)
            shard_end.fingerprint = get_shard_fingerprint(source)
            for shard_item in read_shard(source.uris[0], self._settings.max_bytes):
                if shard_item.id in seen_ids:
                    duplicate_id = shard_item.id
                    break
                seen_ids.add(shard_item.id)
                if shard_item.id in source.complete_ids:
                    continue
                shard_end.item_ids.append(shard_item.id)
                item = describe_shard_item(shard_item, shard_end.fingerprint)
                end = ItemEnd(item, shard_id=source.id, references=list(map(files.redact, shard_item.references)))
                if shard_item.error:
                    end.failure = Failure(item, "read", files.redact(shard_item.error))
                    yield end
                else:
                    yield from self._decode_item(end, shard_item.media, shard_item.start_s, shard_item.end_s, source)
        except Exception as error:
            shard_end.failure = Failure.from_error(shard, "read", error)
        if duplicate_id is not None:
            raise ZsvcError(f"duplicate id {duplicate_id!r}: it is twice in {shard.uri}")
        yield shard_end

    def _decode_item(
        self, end: ItemEnd, media: list[Any], start_s: float | None, end_s: float | None, source: Source
    ) -> Iterator[SegmentFrames | ItemEnd]:
        item = end.item
        finished_segments = source.finished_segments.get(item.id, ())
        try:
            for segment in self._decoder.decode(media, self._frame_size, start_s, end_s, crop=self._crop):
                end.segment_count += 1
                if (item.content_key, segment.segment) not in finished_segments:
                    pixels = np.ascontiguousarray(segment.frames)
                    yield SegmentFrames(item, get_segment_columns(segment), segment.times_s, segment.is_video, pixels)
            if not end.segment_count:
                raise ItemError("decode", "it has no frames")
        except Exception as error:
            end.failure = Failure.from_error(item, "decode", error)
        yield end


def _split_into_bundles(messages: Iterable[Any], max_segments: int) -> Iterator[list[Any]]:
    """An item's end stays in the bundle of its last segment, unless that has MAX_BUNDLE_MESSAGES."""
    bundle: list[Any] = []
    segment_count = 0
    byte_count = 0
    for message in messages:
        is_segment = isinstance(message, SegmentFrames)
        has_max_frames = segment_count >= max_segments or byte_count >= MAX_BUNDLE_BYTES
        if (is_segment and has_max_frames) or len(bundle) >= MAX_BUNDLE_MESSAGES:
            yield bundle
            bundle = []
            segment_count = 0
            byte_count = 0
        bundle.append(message)
        if is_segment:
            segment_count += 1
            byte_count += message.values.nbytes
    if bundle:
        yield bundle


class SearchWorker:
    """Many calls overlap in one actor. Each submits its segments to the shared engine and waits for them."""

    def __init__(self, settings: Settings, expected_models: dict[str, Any], *, plan: PoolPlan) -> None:
        try:
            for role, model in fetch_models(settings).items():
                check_revision(model["name"], model["revision"], expected_models[role]["revision"])
            if plan.device == "cuda":
                _limit_gpu_memory(plan.model_resources["num_gpus"])
            self._captioner = load_captioner(settings, device=plan.device, threads=plan.thread_count)
        except Exception as error:
            raise ZsvcError(f"cannot load the models: {describe_error(error)}") from error
        self._model_info = {"engine": self._captioner.description, "hardware": _describe_hardware(plan)}
        self._id = uuid.uuid4().hex
        self._consecutive_failures = 0
        self._ready_time = time.monotonic()

    def __call__(self, messages: list[Any]) -> Iterator[list[Any]]:
        futures = [self._submit(message) if isinstance(message, SegmentFrames) else None for message in messages]
        results = [
            self._get_result(message, future) if isinstance(message, SegmentFrames) else message
            for message, future in zip(messages, futures, strict=True)
        ]
        uptime_s = time.monotonic() - self._ready_time
        yield [WorkerStatus(self._id, dict(self._captioner.seconds), self._model_info, uptime_s), *results]

    def _submit(self, frames: SegmentFrames) -> Future[Any] | None:
        """None for a blank segment, which no model sees."""
        return None if is_blank(frames.row) else self._submit_segment(frames)

    def _submit_segment(self, frames: SegmentFrames) -> Future[Any]:
        segment = frames.row["segment"]
        item = frames.item
        return self._captioner.submit(
            item.id, frames.values, frames.times_s, frames.is_video, segment, item.metadata, item.uri
        )

    def _get_result(self, frames: SegmentFrames, future: Future[Any] | None) -> SegmentResult | Failure:
        if future is None:
            return SegmentResult(frames.item, frames.row | make_blank_columns())
        try:
            result = future.result()
        except Exception as error:
            self._consecutive_failures += 1
            if self._consecutive_failures > MAX_CONSECUTIVE_FAILURES:
                raise RuntimeError(describe_error(error)) from None  # the driver starts new actors
            return Failure.from_error(frames.item, "search", error)
        self._consecutive_failures = 0
        return SegmentResult(frames.item, frames.row | get_result_columns(result))


def _limit_gpu_memory(gpu_fraction: float) -> None:
    """Ray only counts fractions of a GPU. Without a limit, the first actor's batch would take the others' memory."""
    import torch

    if gpu_fraction < 1:
        torch.cuda.set_per_process_memory_fraction(0.9 * gpu_fraction)  # the rest is for each process's CUDA context


def _describe_hardware(plan: PoolPlan) -> dict[str, Any]:
    import torch

    return {
        "cpu": torch.cpu.get_capabilities().get("cpu_name") or platform.machine(),
        "gpu": torch.cuda.get_device_name() if plan.device == "cuda" else None,
        "threads": torch.get_num_threads(),
        "device": plan.device,
        "model_workers": plan.model_count,
    }
