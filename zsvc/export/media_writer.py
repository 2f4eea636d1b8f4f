"""What the formats that hold media have in common: deciding which rows to cut, and cutting them resumably."""

import io
import json
import logging
from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import IO, ClassVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from PIL import Image, UnidentifiedImageError

from zsvc.corpus import split_uris
from zsvc.corpus.ids import MEDIA_EXTENSIONS, get_extension
from zsvc.corpus.opening import split_zip_url
from zsvc.corpus.run_media import MediaChangedError, RunMedia
from zsvc.errors import ItemError, ZsvcError
from zsvc.export.clips import encode_clip, is_whole_video
from zsvc.export.directory import ExportDirectory
from zsvc.export.media import MediaOpener, MediaRow, RowMapper, iter_records, map_in_threads, read_media_rows
from zsvc.export.selection import Selection
from zsvc.export.writer import FormatWriter
from zsvc.media.decoding import open_media
from zsvc.media.interfaces import TIME_TOLERANCE_S
from zsvc.settings import Settings
from zsvc.store import files
from zsvc.store.fingerprint import compute_digest
from zsvc.store.urls import strip_queries

logger = logging.getLogger(__name__)

SOURCE_TIME_NAMES = {"start_s": "source_start_s", "end_s": "source_end_s"}  # a reader must not apply them to a clip
MAX_LOGGED_FAILURES = 5  # for each reason
PROGRESS_INTERVAL_CLIPS = 1000
COPY_THREAD_COUNT = 16  # for whole videos, whose time is mostly the store's latency


class ClipCutter:
    """Runs in a worker, writes each row's clip into the cache, and returns its URL and digest."""

    def __init__(self, run_media: RunMedia, settings: Settings, cache_url: str) -> None:
        self._opener = MediaOpener(run_media)
        self._settings = settings
        self._cache_url = cache_url

    def __call__(self, row: MediaRow) -> tuple[str, str]:
        with self._opener.open_sources(row) as sources, open_media(sources[0], self._settings) as reader:
            if isinstance(reader, Image.Image):
                raise ItemError("decode", "it is now an image, and was a video when it was captioned")
            clip = encode_clip(reader, row["start_s"], row["end_s"])
        url = files.join(self._cache_url, make_cached_name(row))
        with files.translate_errors("write", url):
            files.write_bytes(url, clip)
        return url, compute_digest(clip)


def make_cached_name(row: MediaRow) -> str:
    """It depends on all that determines the clip, so a resumed export never reuses one of other content or times."""
    identity = [row[name] for name in ("id", "segment", "uri", "fingerprint", "digest", "start_s", "end_s")]
    digest = compute_digest(json.dumps(identity).encode())
    return f"{digest[:2]}/{digest}.mp4"


def detect_extension(uri: str, source: str | bytes) -> str | None:
    """That of the file's name or, failing that, of its content. None for a directory or an unknown container."""
    name = zip_parts[0] if (zip_parts := split_zip_url(uri)) else strip_queries(uri)
    with files.translate_errors("read", uri):
        if isinstance(source, str) and files.get_info(source)["type"] == "directory":
            return None
        if (extension := get_extension(name)) in MEDIA_EXTENSIONS:
            return extension
        with _open_source(source) as stream:
            try:
                return str(Image.open(stream).format).lower().replace("jpeg", "jpg")
            except UnidentifiedImageError:
                stream.seek(4)
                return "mp4" if stream.read(4) == b"ftyp" else None


class MediaWriter(FormatWriter):
    copied_extensions: ClassVar[Collection[str]]  # a whole video of another type is encoded as MP4

    def __init__(self, selection: Selection, directory: ExportDirectory) -> None:
        super().__init__(selection, directory)
        self._opener = MediaOpener(selection.rows.media)
        self._is_cut = np.zeros(len(selection.rows), dtype=bool)

    def prepare_media(self, map_on_workers: RowMapper) -> None:
        """Cut the clips that the cache lacks. `map_on_workers` is called only if there are any."""
        rows = self.selection.rows
        table = read_media_rows(rows.captions, self.selection.get_row_indices())
        if unverifiable_count := len(table.filter(pc.field("digest").is_null() & pc.field("fingerprint").is_null())):
            logger.warning(
                "%s rows have no fingerprint, so zsvc cannot tell whether their media has changed since captioning.",
                f"{unverifiable_count:,}",
            )
        videos = table.filter(pc.field("start_s").is_valid())
        self._is_cut[videos["row_index"].to_numpy()] = True
        cached_names = self.directory.list_cached_clips()
        is_pending = [make_cached_name(row) not in cached_names for row in iter_records(videos)]
        pending = videos.filter(pa.array(is_pending, pa.bool_()))
        if reused_count := len(videos) - len(pending):
            logger.info("Reusing %s clips that an interrupted export cut.", f"{reused_count:,}")

        candidates = pending.filter(pc.field("start_s") <= TIME_TOLERANCE_S)
        map_candidates = partial(map_in_threads, thread_count=COPY_THREAD_COUNT)
        for row, can_copy in self._map_rows(map_candidates, lambda: self._can_copy, candidates):
            self._is_cut[row["row_index"]] = not can_copy
        pending = pending.filter((self._is_cut & self.selection.is_kept)[pending["row_index"].to_numpy()])
        if len(pending):
            self._cut_clips(pending, map_on_workers)

    def iter_batches(self, split: str | None) -> Iterator[tuple[pa.Table, list[MediaRow]]]:
        """The split's columns as they are written beside media, with the `MediaRow` of each row."""
        rows = self.selection.rows
        row_indices = self.selection.get_row_indices(split)
        offset = 0
        for batch in rows.iter_batches(row_indices):
            media_rows = read_media_rows(rows.captions, row_indices[offset : offset + len(batch)])
            offset += len(batch)
            yield make_clip_relative(batch), media_rows.sort_by("row_index").to_pylist()

    def get_cached_name(self, row: MediaRow) -> str | None:
        """The row's clip in the cache; None if its media is copied whole."""
        return make_cached_name(row) if self._is_cut[row["row_index"]] else None

    def open_whole_media(self, row: MediaRow) -> list[tuple[str, IO[bytes]]]:
        """The extension and the content of each file of a row that is not cut. The caller closes them."""
        with self._opener.open_sources(row) as sources:
            extensions = map(detect_extension, split_uris(row["uri"]), sources, strict=True)
            with files.translate_errors("read", row["uri"]):
                return [
                    (extension or "bin", _open_source(source))
                    for extension, source in zip(extensions, sources, strict=True)
                ]

    def remove_row(self, row: MediaRow, error: ItemError) -> None:
        if isinstance(error, MediaChangedError):
            reason = "its media has changed since it was captioned"
        else:
            reason = "its media is gone or does not decode"
        self.selection.remove(reason, [row["row_index"]])
        if self.selection.removed[reason] <= MAX_LOGGED_FAILURES:
            logger.warning("Left out %r: %s", row["id"], error)

    def _can_copy(self, row: MediaRow) -> bool:
        with self._opener.open_sources(row) as sources:
            if detect_extension(row["uri"], sources[0]) not in self.copied_extensions:
                return False
            with open_media(sources[0], self.selection.rows.run.settings) as reader:
                return not isinstance(reader, Image.Image) and is_whole_video(reader, row["start_s"], row["end_s"])

    def _cut_clips(self, table: pa.Table, map_on_workers: RowMapper) -> None:
        rows = self.selection.rows
        logger.info("Cutting %s clips.", f"{len(table):,}")
        create_cutter = partial(ClipCutter, rows.media, rows.run.settings, self.directory.clip_cache_url)
        expected_names = []
        for row, (url, digest) in self._map_rows(map_on_workers, create_cutter, table):
            self.directory.record_digest(url, digest)
            expected_names.append(make_cached_name(row))
            if len(expected_names) % PROGRESS_INTERVAL_CLIPS == 0:
                logger.info("Cut %s of %s clips.", f"{len(expected_names):,}", f"{len(table):,}")
        if missing_count := len(set(expected_names) - self.directory.list_cached_clips()):
            raise ZsvcError(
                f"{missing_count:,} clips that workers wrote are not in {files.redact(self.directory.clip_cache_url)}. "
                "On a cluster, export to a bucket or to a path that every node shares."
            )

    def _map_rows[T](
        self, map_rows: RowMapper, create_function: Callable[[], Callable[[MediaRow], T]], table: pa.Table
    ) -> Iterator[tuple[MediaRow, T]]:
        """Each row with its result. A row that fails is removed from the selection instead."""
        for result, row in zip(map_rows(create_function, iter_records(table)), iter_records(table), strict=True):
            if isinstance(result, ItemError):
                self.remove_row(row, result)
            else:
                yield row, result


def _open_source(source: str | bytes) -> IO[bytes]:
    return io.BytesIO(source) if isinstance(source, bytes) else files.open_read(source)


def make_clip_relative(batch: pa.Table) -> pa.Table:
    """Rename the times that refer to the source, and count the keyframe times from the clip's start."""
    times_s = batch["keyframe_times_s"].combine_chunks().fill_null([])
    starts_s = batch["start_s"].fill_null(0.0).take(times_s.value_parent_indices()).combine_chunks()
    offsets = pc.subtract(times_s.offsets, times_s.offsets[0])
    relative_s = pa.ListArray.from_arrays(offsets, pc.round(pc.subtract(times_s.flatten(), starts_s), 6))
    batch = batch.set_column(batch.schema.get_field_index("keyframe_times_s"), "keyframe_times_s", relative_s)
    return batch.rename_columns(SOURCE_TIME_NAMES)
