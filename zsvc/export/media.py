"""Reads the media of an export's rows, in the driver or in workers, and tells a bad item from a bad store."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, Protocol

import numpy as np
import pyarrow as pa

from zsvc.corpus.run_media import MEDIA_COLUMNS, RunMedia
from zsvc.errors import ItemError, ZsvcError
from zsvc.export.run_tables import CaptionReader
from zsvc.store import files
from zsvc.store.threads import map_concurrently

type MediaRow = dict[str, Any]  # MEDIA_COLUMNS, `segment`, `start_s`, `end_s` and `row_index`


class RowMapper(Protocol):
    """Yields the result of a function, or its `ItemError`, for each row in order. Workers call `create_function`."""

    def __call__[R, T](
        self, create_function: Callable[[], Callable[[R], T]], rows: Iterable[R], /
    ) -> Iterator[T | ItemError]: ...


def map_in_threads[R, T](
    create_function: Callable[[], Callable[[R], T]], rows: Iterable[R], thread_count: int = 4
) -> Iterator[T | ItemError]:
    """A `RowMapper` for work that is too little to be worth starting a cluster."""
    function = create_function()

    def call_function(row: R) -> T | ItemError:
        try:
            return function(row)
        except ItemError as error:
            return error

    return map_concurrently(call_function, rows, thread_count)


def read_media_rows(captions: CaptionReader, row_indices: np.ndarray) -> pa.Table:
    """A table of `MediaRow`s, sorted so that the rows of one file are consecutive. `row_indices` is not empty."""
    table = pa.concat_tables(captions.iter_rows(row_indices, [*MEDIA_COLUMNS, "segment", "start_s", "end_s"]))
    table = table.append_column("row_index", pa.array(row_indices))
    return table.sort_by([("uri", "ascending"), ("start_s", "ascending")])


def iter_records(table: pa.Table) -> Iterator[MediaRow]:
    return (row for batch in table.to_batches(4096) for row in batch.to_pylist())


class MediaOpener:
    """Keeps the last files that it resolved, so a video is downloaded and verified once for all its segments."""

    def __init__(self, run_media: RunMedia) -> None:
        self._resolve = lru_cache(2)(lambda *values: run_media.resolve(dict(zip(MEDIA_COLUMNS, values, strict=True))))

    @contextmanager
    def open_sources(self, row: MediaRow) -> Iterator[list[str | bytes]]:
        """An `ItemError` leaves the block only if the item is at fault. An outage or a denial ends the export."""
        try:
            yield self._resolve(*(row[name] for name in MEDIA_COLUMNS))
        except ItemError as error:
            if error.stage == "read" and _is_store_failure(error):
                raise ZsvcError(f"{error.message.rstrip('.')}. The same command resumes the export.") from None
            raise


def _is_store_failure(error: BaseException | None) -> bool:
    while error is not None:
        is_missing = isinstance(error, FileNotFoundError | NotADirectoryError)
        if files.is_permission_error(error) or (isinstance(error, OSError) and not is_missing):
            return True
        error = error.__cause__ or error.__context__
    return False
