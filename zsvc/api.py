"""Captions a few files in this process, without Ray or a run directory."""

from collections import deque
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from datetime import UTC, datetime
from os import PathLike, fspath
from pathlib import PurePath
from typing import Any, Self

from zsvc.corpus.run_media import open_content
from zsvc.errors import ItemError
from zsvc.media import DecoderProcess
from zsvc.runtime.captioners import crops_frames, fetch_models, get_image_size, load_captioner
from zsvc.runtime.rows import get_result_columns, get_segment_columns, is_blank, make_blank_columns
from zsvc.settings import Settings
from zsvc.settings.load import load_settings
from zsvc.store.files import StoreUnavailableError, redact
from zsvc.store.parts import Row, make_unique_name
from zsvc.store.retry import RetryPolicy, use_retry_policy

type File = str | PathLike[str]
type Item = File | Sequence[File]  # several images are one set


@dataclass(frozen=True)
class CaptionRow:
    """An image, a set, a video or a segment. A file that failed is one row with an `error` and no caption."""

    id: str
    uri: str
    caption: str | None = None
    error: str | None = None
    segment: int = 0
    start_s: float | None = None
    end_s: float | None = None
    origin: str | None = None
    clip_score: float | None = None
    keyframe_times_s: list[float] = field(default_factory=list)
    sentences: list[dict[str, Any]] = field(default_factory=list, repr=False)
    confidence: float | None = None
    flags: list[str] = field(default_factory=list)
    width: int | None = None
    height: int | None = None
    fps: float | None = None
    motion: float | None = None
    brightness: float | None = None
    sharpness: float | None = None
    metadata: str | None = field(default=None, repr=False)  # a list of files has no other columns
    job_id: str | None = field(default=None, repr=False, compare=False)  # one for each call
    captioned_at: datetime | None = field(default=None, repr=False, compare=False)
    span: str | None = field(default=None, repr=False)
    fingerprint: str | None = field(default=None, repr=False)
    digest: str | None = field(default=None, repr=False)


@dataclass
class _SubmittedItem:
    columns: Row  # those that are the same for all its segments
    segments: list[tuple[Row, Future[Any] | None]] = field(default_factory=list)  # a blank one has no future
    error: str | None = None


class FileCaptioner:
    """Holds the models between calls. Use it in a `with` block, or call `close`."""

    def __init__(self, settings: Settings | None = None) -> None:
        self._settings = settings or load_settings()
        self._retry_policy = RetryPolicy(self._settings.store_patience_s)
        with use_retry_policy(self._retry_policy):
            fetch_models(self._settings)
            self._frame_size = get_image_size(self._settings)
            self._crop = crops_frames(self._settings)
            self._decoder = DecoderProcess(self._settings)
            self._captioner = load_captioner(self._settings)

    def __call__(self, items: File | Iterable[Item]) -> list[CaptionRow]:
        """The rows of each item, in order. An item's id is its (first) file's name."""
        items = [items] if isinstance(items, str | PathLike) else items
        in_flight: deque[Future[Any]] = deque()
        with use_retry_policy(self._retry_policy):
            submitted_items = [self._submit_item(item, in_flight) for item in items]
        job_id = make_unique_name()
        return [row for submitted in submitted_items for row in _wait_for_rows(submitted, job_id)]

    def close(self) -> None:
        self._decoder.close()
        self._captioner.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _submit_item(self, item: Item, in_flight: deque[Future[Any]]) -> _SubmittedItem:
        urls = [fspath(file) for file in ([item] if isinstance(item, str | PathLike) else item)]
        if not urls:
            return _SubmittedItem({"id": "", "uri": ""}, error="the set of images is empty")
        id = PurePath(redact(urls[0])).name
        submitted = _SubmittedItem({"id": id, "uri": "|".join(map(redact, urls))})
        try:
            content = open_content(urls)
            submitted.columns["fingerprint"] = content.fingerprint
            submitted.columns["digest"] = content.compute_digest(self._settings.max_bytes)
            for segment in self._decoder.decode(content.sources, self._frame_size, crop=self._crop):
                columns = get_segment_columns(segment)
                future = None
                if not is_blank(columns):
                    while len(in_flight) >= 2 * self._captioner.capacity:
                        in_flight.popleft().exception()  # waits, so that frames do not accumulate
                    future = self._captioner.submit(
                        id,
                        segment.frames,
                        segment.times_s,
                        segment.is_video,
                        segment.segment,
                        uri=submitted.columns["uri"],
                    )
                    in_flight.append(future)
                submitted.segments.append((columns, future))
            if not submitted.segments:
                raise ItemError("decode", "it has no frames")
        except (ItemError, StoreUnavailableError) as error:
            submitted.error = redact(str(error))
        return submitted


def _wait_for_rows(item: _SubmittedItem, job_id: str) -> list[CaptionRow]:
    if item.error is not None:
        return [CaptionRow(**item.columns, error=item.error)]
    rows = []
    for segment_columns, future in item.segments:
        columns = get_result_columns(future.result()) if future else make_blank_columns()
        del columns["keyframe_embeddings"]
        rows.append(
            CaptionRow(**item.columns, **segment_columns, **columns, job_id=job_id, captioned_at=datetime.now(UTC))
        )
    return rows


def caption_files(items: File | Iterable[Item], settings: Settings | None = None) -> list[CaptionRow]:
    """Load the models, caption the files (paths or URLs), and release the models."""
    with FileCaptioner(settings) as captioner:
        return captioner(items)
