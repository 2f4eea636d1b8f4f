"""Writes a run directory."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from zsvc import schema
from zsvc.store import files
from zsvc.store.artifact import OutputDirectory, to_stored_json
from zsvc.store.parts import (
    EMPTY_PART,
    SEGMENTS,
    STORED_ROWS,
    Edits,
    ItemWriter,
    Row,
    apply_edits,
    conform_table,
    read_part,
)
from zsvc.store.run import RUN_FORMAT, Run
from zsvc.store.threads import map_concurrently

STAGED_EMBEDDINGS = "_resume/embeddings"
_TABLES = {"captions": schema.CAPTIONS, "embeddings": schema.EMBEDDINGS, "errors": schema.ERRORS}
EMBEDDING_GROUP_ROWS = 256  # a few MB, so that each row group reuses the previous one's memory
# zstd would save 7% of the bytes and double the CPU time.
_EMBEDDING_OPTIONS = {
    "compression": "none",
    "use_dictionary": False,
    "write_statistics": ["id"],
    "write_batch_size": 2**16,
}


class RunWriter(ItemWriter):
    """A part of `captions/` and the part of `embeddings/` with the same name hold the same items.

    No store writes two files atomically, so `captions/` is authoritative and `recover` brings `embeddings/` in line.
    """

    def __init__(self, directory: OutputDirectory, info: dict[str, Any]) -> None:
        super().__init__(directory)
        self.run = Run(directory.url, info)
        self._outdated_parts: set[str] = set()  # those that lack columns
        self._filled_tables: set[str] = set()  # those known to have rows and no EMPTY_PART

    def write_info(self, **changes: Any) -> None:
        self.run.info.update(to_stored_json(changes))
        self.directory.write_manifest(self.run.info)

    @contextmanager
    def write_table(self, name: str, columns: pa.Schema) -> Iterator[pq.ParquetWriter]:
        with self.directory.open_write(name) as stream, pq.ParquetWriter(stream, columns, compression="zstd") as writer:
            yield writer

    def read_stored_rows(self) -> Iterator[tuple[str, pa.Table]]:
        def read_rows(name: str) -> tuple[str, pa.Table]:
            table = read_part(files.join(self.run.url, "captions", name), STORED_ROWS.names)
            if "digest" not in table.column_names:
                self._outdated_parts.add(name)
            return name, conform_table(table, STORED_ROWS)

        return map_concurrently(read_rows, self.list_parts("captions"))

    def write_items(self, name: str, rows: list[Row]) -> None:
        captions = pa.Table.from_pylist(rows, schema.CAPTIONS)
        keys = captions.select(["id", "segment"])
        with (
            self.directory.open_write(f"embeddings/{name}") as stream,
            pa.output_stream(stream, buffer_size=2**23) as buffered,  # each write to `stream` waits for the GIL
            pq.ParquetWriter(buffered, schema.EMBEDDINGS, **_EMBEDDING_OPTIONS) as writer,
        ):
            for start in range(0, len(rows), EMBEDDING_GROUP_ROWS):
                group = slice(start, start + EMBEDDING_GROUP_ROWS)
                writer.write_table(_append_embeddings(keys[group], rows[group]))
        self.write_part("captions", name, captions)

    def write_segments(self, name: str, rows: list[Row]) -> None:
        self.write_part(SEGMENTS, name, _append_embeddings(pa.Table.from_pylist(rows, schema.CAPTIONS), rows))

    def edit_items(self, name: str, edits: Edits) -> None:
        captions = apply_edits(self.read_part("captions", name, schema.CAPTIONS), edits)
        changes_ids = any(changes is None or "id" in changes for changes in edits.values())
        if not changes_ids or not files.exists(files.join(self.run.url, "embeddings", name)):
            self.write_part("captions", name, captions)
            return
        embeddings = apply_edits(self.read_part("embeddings", name, schema.EMBEDDINGS), edits)
        self.write_part(STAGED_EMBEDDINGS, name, embeddings)
        self.write_part("captions", name, captions)
        self.write_part("embeddings", name, embeddings)
        self.remove_part(STAGED_EMBEDDINGS, name)

    def upgrade_parts(self) -> None:
        """Parquet readers take the columns from the first part and may refuse a later one that lacks any."""
        for name in sorted(self._outdated_parts, reverse=True):
            self.write_part("captions", name, self.read_part("captions", name, schema.CAPTIONS))
            self._outdated_parts.remove(name)

    def recover(self) -> None:
        super().recover()
        for name in set(self.list_parts("embeddings")) - set(self.list_parts("captions")):
            self.remove_part("embeddings", name)
        for name in self.list_parts(STAGED_EMBEDDINGS):
            staged = self.read_part(STAGED_EMBEDDINGS, name, schema.EMBEDDINGS)
            captions = self.read_part("captions", name, STORED_ROWS)
            if set(staged["id"].to_pylist()) == set(captions["id"].to_pylist()):  # the captions were replaced
                self.write_part("embeddings", name, staged)
            self.remove_part(STAGED_EMBEDDINGS, name)

    def keep_tables_readable(self) -> None:
        for table, columns in _TABLES.items():
            if table not in self._filled_tables:
                self.keep_readable(table, columns)

    def keep_readable(self, table: str, columns: pa.Schema) -> None:
        """Leave an empty part in a table that has no other, and only there."""
        names = self.list_parts(table)
        if not names:
            self.write_part(table, EMPTY_PART, columns.empty_table())
        elif names != [EMPTY_PART]:
            if EMPTY_PART in names:
                self.remove_part(table, EMPTY_PART)
            if table != self.errors_table:  # the only table whose parts are removed
                self._filled_tables.add(table)


def _append_embeddings(table: pa.Table, rows: list[Row]) -> pa.Table:
    """A row's `keyframe_embeddings` is an array [keyframes, width]."""
    matrices = [np.ascontiguousarray(row["keyframe_embeddings"], np.float32) for row in rows]
    keyframe_counts = [len(matrix) for matrix in matrices]
    widths = np.repeat([matrix.shape[-1] for matrix in matrices], keyframe_counts)
    # np.concatenate would release the GIL for each matrix, and then wait for the driver's other threads.
    values = np.frombuffer(b"".join(matrix.data for matrix in matrices), np.float32)
    vectors = pa.ListArray.from_arrays(np.cumulative_sum(widths, include_initial=True), values)
    embeddings = pa.ListArray.from_arrays(np.cumulative_sum(keyframe_counts, include_initial=True), vectors)
    return table.append_column(schema.EMBEDDINGS.field("keyframe_embeddings"), embeddings)


@contextmanager
def open_writer(url: str) -> Iterator[RunWriter]:
    """The only writer of the run at `url`. A new run has no `settings` in its info, and no run.json yet."""
    directory = OutputDirectory(url, RUN_FORMAT)
    with directory.lock() as info:
        yield RunWriter(directory, info or {"format_version": RUN_FORMAT.version})
