"""The workers of a job that captions a run again: stored rows to embeddings, and embeddings to captions."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from functools import lru_cache
from itertools import groupby
from typing import Any

import numpy as np
import pyarrow as pa

from zsvc import schema
from zsvc.corpus import join_uris
from zsvc.corpus.stored_run import StoredVersion
from zsvc.errors import ItemError, ZsvcError
from zsvc.runtime.actors import SearchWorker, SourceWorker
from zsvc.runtime.completion_index import StoredItem
from zsvc.runtime.messages import CompressedSources, Failure, Item, ItemEnd, SegmentFrames, Source, format_span
from zsvc.runtime.reconcile import Difference, get_updates
from zsvc.runtime.resources import PoolPlan
from zsvc.runtime.rows import SEGMENT_COLUMNS
from zsvc.settings import Settings
from zsvc.store import files
from zsvc.store.parts import Row, conform_table, read_part

_ROW_COLUMNS = pa.schema(map(schema.CAPTIONS.field, ("id", *SEGMENT_COLUMNS, "keyframe_times_s")))


def describe_stored_source(source: Source) -> Item:
    """The item that a source from `open_stored_run` stands for."""
    version = StoredVersion.from_source(source)
    span = format_span(source.start_s, source.end_s)
    return Item(source.id, join_uris(source.uris), span, version.fingerprint, version.digest, source.metadata)


def compare_with_source_run(source: Source, stored: StoredItem) -> Difference | Row:
    """As `compare_with_media`, from what the old run recorded of the media."""
    current = describe_stored_source(source)
    return get_updates(stored, current) if current.content_key == stored.content_key else Difference.CHANGED


def split_by_part(sources: Iterable[Source], _max_count: int) -> Iterator[list[CompressedSources]]:
    """A call for each part, so that each is read once."""
    for _, part_sources in groupby(sources, lambda source: StoredVersion.from_source(source).part):
        yield [CompressedSources(list(part_sources))]


class _StoredPart:
    """A part of `captions/` with the part of `embeddings/` that has its name."""

    def __init__(self, run_url: str, name: str) -> None:
        self._display_url = files.redact(files.join(run_url, "embeddings", name))
        captions = read_part(files.join(run_url, "captions", name), _ROW_COLUMNS.names)
        self._rows_by_id: dict[str, list[Row]] = defaultdict(list)
        for row in conform_table(captions, _ROW_COLUMNS).to_pylist():
            self._rows_by_id[row["id"]].append(row)
        embeddings = read_part(files.join(run_url, "embeddings", name))
        keys = zip(embeddings["id"].to_pylist(), embeddings["segment"].to_pylist(), strict=True)
        self._embeddings = dict(zip(keys, embeddings["keyframe_embeddings"], strict=True))

    def get_segments(self, item: Item) -> list[SegmentFrames]:
        rows = self._rows_by_id.get(item.id)
        if not rows or any((item.id, row["segment"]) not in self._embeddings for row in rows):
            raise ItemError("read", f"its embeddings are not in {self._display_url}")
        segments = []
        for row in sorted(rows, key=lambda row: row["segment"]):
            vectors = self._embeddings[item.id, row["segment"]].values
            embeddings = vectors.flatten().to_numpy().reshape(len(vectors), -1) if len(vectors) else np.empty((0, 0))
            columns = {name: row[name] for name in SEGMENT_COLUMNS}
            is_video = row["start_s"] is not None
            segments.append(SegmentFrames(item, columns, row["keyframe_times_s"], is_video, embeddings))
        return segments


class EmbeddingReader(SourceWorker):
    """Replaces the decoder. Its segments hold keyframe embeddings instead of pixels."""

    def __init__(self, run_url: str, *, bundle_size: int, probe_uri: str | None = None) -> None:
        super().__init__(bundle_size, probe_uri)
        self._run_url = run_url
        self._load_part = lru_cache(1)(self._try_load_part)

    def _try_load_part(self, name: str) -> _StoredPart | ZsvcError:
        """The error is returned, so that it is cached for the part's other items."""
        try:
            return _StoredPart(self._run_url, name)
        except ZsvcError as error:
            return error

    def _read_source(self, source: Source) -> Iterator[SegmentFrames | ItemEnd]:
        item = describe_stored_source(source)
        part = self._load_part(StoredVersion.from_source(source).part)
        try:
            if isinstance(part, ZsvcError):
                raise ItemError("read", str(part))
            segments = part.get_segments(item)
        except ItemError as error:
            yield ItemEnd(item, failure=Failure.from_error(item, "read", error))
            return
        finished_keys = source.finished_segments.get(item.id, ())
        yield from (segment for segment in segments if (item.content_key, segment.row["segment"]) not in finished_keys)
        yield ItemEnd(item, segment_count=len(segments))


class EmbeddingSearchWorker(SearchWorker):
    """The new run stores the same embeddings, so `engine.precision`, by which scoring labels them, stays theirs."""

    def __init__(self, settings: Settings, expected_models: dict[str, Any], precision: str, *, plan: PoolPlan) -> None:
        super().__init__(settings, expected_models, plan=plan)
        engine = self._captioner.description
        self._model_info["engine"] = {**engine, "precision": precision, "search_precision": engine["precision"]}

    def _submit_segment(self, frames: SegmentFrames) -> Future[Any]:
        item = frames.item
        segment = frames.row["segment"]
        return self._captioner.submit_embeddings(
            item.id, frames.values, frames.times_s, frames.is_video, segment, item.uri
        )
