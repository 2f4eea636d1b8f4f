"""What flows between the stages.

Messages travel in bundles, each a single row, so that Ray Data neither splits nor merges them.
"""

import json
import pickle
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from zsvc.corpus.corpus import SourceRow
from zsvc.corpus.metadata import to_json_value
from zsvc.errors import ZsvcError
from zsvc.store.files import redact

type SegmentKey = tuple[str, int]  # the item's `content_key`, and the segment's index


@dataclass
class Source(SourceRow):
    """A file, an image set or a shard, and what earlier jobs have done of it."""

    complete_ids: set[str] = field(default_factory=set)  # a shard's items that need no more work
    finished_segments: dict[str, set[SegmentKey]] = field(default_factory=dict)  # by item id


class CompressedSources:
    """Sources that wait in the object store, at a few bytes each."""

    def __init__(self, sources: list[Source]) -> None:
        self._data = zlib.compress(pickle.dumps(sources), 1)

    def decompress(self) -> list[Source]:
        return pickle.loads(zlib.decompress(self._data))


@dataclass
class Item:
    """An item as it was read. The fields are columns of `captions/`."""

    id: str
    uri: str
    span: str | None = None
    fingerprint: str | None = None
    digest: str | None = None
    metadata: str | None = None

    @property
    def content_key(self) -> str:
        """Segments belong to the same version of an item only if this is equal."""
        return f"{self.digest or self.fingerprint} {self.span}"


@dataclass
class SegmentFrames:
    """A segment on its way to a model."""

    item: Item
    row: dict[str, Any]  # the columns that the decoder gives: segment, start_s, end_s and the signals
    times_s: list[float]
    is_video: bool
    values: np.ndarray  # uint8 pixels [frames, size, size, 3], or stored float32 embeddings [frames, width]


@dataclass
class SegmentResult:
    item: Item
    row: dict[str, Any]  # the decoder's columns and the model's


@dataclass
class Failure:
    item: Item
    stage: str
    message: str

    @classmethod
    def from_error(cls, item: Item, default_stage: str, error: Exception) -> Failure:
        return cls(item, getattr(error, "stage", default_stage), describe_error(error))


@dataclass
class ItemEnd:
    """An item was read to its end, or to its failure. Its results may arrive earlier or later."""

    item: Item
    segment_count: int = 0
    shard_id: str | None = None
    references: list[str] | None = None
    failure: Failure | None = None


@dataclass
class ShardEnd:
    id: str
    fingerprint: str | None = None
    item_ids: list[str] = field(default_factory=list)  # except those that were complete already
    failure: Failure | None = None


@dataclass
class WorkerStatus:
    """A worker's totals so far."""

    worker_id: str
    seconds: dict[str, float]
    model_info: dict[str, Any] | None = None  # `engine` and `hardware`, for run.json
    uptime_s: float = 0.0  # since the model was loaded


@dataclass
class Fatal:
    """Carries a `ZsvcError` that ends the job."""

    message: str


def describe_error(error: BaseException) -> str:
    return redact(str(error) if isinstance(error, ZsvcError) else f"{type(error).__name__}: {error}")


def format_span(start_s: float | None, end_s: float | None) -> str | None:
    """The `span` column."""
    if not start_s and end_s is None:
        return None
    return f"{float(start_s or 0)},{'' if end_s is None else float(end_s)}"


def encode_metadata(metadata: dict[str, Any] | None) -> str | None:
    """The `metadata` column."""
    return json.dumps(to_json_value(metadata), ensure_ascii=False) if metadata else None


def encode_bundle(messages: list[Any]) -> pa.Table:
    buffers: list[pickle.PickleBuffer] = []
    header = pickle.dumps(messages, protocol=5, buffer_callback=buffers.append)
    chunks = [memoryview(header), *(buffer.raw() for buffer in buffers)]
    # Not `pa.array(chunks)`: it never releases a memoryview, so every array in every bundle would stay in memory.
    offsets = np.cumulative_sum([chunk.nbytes for chunk in chunks], dtype=np.int64, include_initial=True)
    arrow_buffers = [None, pa.py_buffer(offsets), pa.py_buffer(b"".join(chunks))]
    values = pa.Array.from_buffers(pa.large_binary(), len(chunks), arrow_buffers)
    return pa.table({"bundle": pa.ListArray.from_arrays([0, len(chunks)], values)})


def decode_bundles(table: pa.Table) -> Iterator[Any]:
    """The messages in a table of bundles. Their arrays are read-only views of it."""
    for chunks in table["bundle"] if table.num_rows else []:
        header, *buffers = (chunk.as_buffer() for chunk in chunks.values)
        yield from pickle.loads(header, buffers=buffers)
