"""Tables that are directories of Parquet parts, and the interface through which a job stores its items in them."""

import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from zsvc import schema
from zsvc.errors import ZsvcError
from zsvc.store import files
from zsvc.store.artifact import OutputDirectory

EMPTY_PART = "empty.parquet"  # gives readers the columns of a table that has no rows
MEMBERS = "_resume/members"
SHARDS = "_resume/shards"
SEGMENTS = "_resume/segments"

# What a resume needs to know of each stored row.
STORED_ROWS = pa.schema(
    [
        *map(schema.CAPTIONS.field, ("id", "uri", "start_s", "metadata", "job_id")),
        *schema.CONTENT,
        ("shard", pa.string()),  # only where the rows record it; `_resume/members` does too
        ("is_foreign", pa.bool_()),  # made from another input, which this job must leave alone
    ]
)

type Row = dict[str, Any]
type Edits = Mapping[str, Row | None]  # by item id: new values for columns of its rows, or None to remove them


def make_unique_name() -> str:
    """Names sort by the time of their creation."""
    return f"{datetime.now(UTC):%Y%m%dT%H%M%S%f}-{uuid.uuid4().hex[:8]}"


def make_part_name() -> str:
    return f"part-{make_unique_name()}.parquet"


def list_parts(table_url: str) -> list[str]:
    with files.translate_errors("list", table_url):
        names = files.list_names(table_url)
    return [name for name in names if name.endswith(".parquet") and not name.startswith((".", "_"))]


def read_part(url: str, columns: Sequence[str] | None = None) -> pa.Table:
    """Those of `columns` that the part has. No read outlives the call, so the process may exit right after it."""
    with files.translate_errors("read", url), files.open_read(url, block_size=2**16) as stream:
        try:
            part = pq.ParquetFile(stream, pre_buffer=False)
            present = columns and [name for name in columns if name in part.schema_arrow.names]
            return part.read(present, use_threads=False)
        except pa.ArrowInvalid as error:
            raise ZsvcError(f"{files.redact(url)} is damaged ({error}). Restore it or remove it.") from None


def conform_table(table: pa.Table, columns: pa.Schema) -> pa.Table:
    """`table` with exactly `columns`. Those that it lacks are null."""
    present = set(table.column_names)
    arrays = [table[field.name] if field.name in present else pa.nulls(len(table), field.type) for field in columns]
    return pa.table(arrays, schema=columns)


def apply_edits(table: pa.Table, edits: Edits) -> pa.Table:
    """Values for columns that `table` lacks are ignored."""
    removed_ids = pa.array([id for id, changes in edits.items() if changes is None], pa.string())
    table = table.filter(pc.invert(pc.is_in(table["id"], removed_ids)))
    row_changes = [edits.get(id) or {} for id in table["id"].to_pylist()]
    for index, field in enumerate(table.schema):
        if any(field.name in changes for changes in row_changes):
            pairs = zip(row_changes, table[index].to_pylist(), strict=True)
            values = [changes.get(field.name, value) for changes, value in pairs]
            table = table.set_column(index, field, pa.array(values, field.type))
    return table


class ItemWriter(ABC):
    """Stores a job's items in a locked directory. All rows of an item are in one part, which is replaced atomically."""

    errors_table = "errors"

    def __init__(self, directory: OutputDirectory) -> None:
        self.directory = directory

    @abstractmethod
    def read_stored_rows(self) -> Iterator[tuple[str, pa.Table]]:
        """Each part's name and its rows, as STORED_ROWS."""

    @abstractmethod
    def write_items(self, name: str, rows: list[Row]) -> None:
        """Add a part."""

    @abstractmethod
    def edit_items(self, name: str, edits: Edits) -> None:
        """Replace a part by its edited rows."""

    def write_segments(self, name: str, rows: list[Row]) -> None:  # noqa: B027 (optional for subclasses)
        """Add a part to `_resume/segments`. Without it, an unfinished video is processed again from its start."""

    def upgrade_parts(self) -> None:  # noqa: B027 (optional for subclasses)
        """Called after `read_stored_rows`, before the first call of `write_items` or `edit_items`."""

    def keep_tables_readable(self) -> None:  # noqa: B027 (optional for subclasses)
        """Called after each commit."""

    def recover(self) -> None:
        """Remove or complete what a killed job left half written."""
        if files.is_local(self.directory.url):
            for pattern in ("", "captions/", "embeddings/", "errors/", "_resume/*/"):
                for partial in Path(self.directory.url).glob(f"{pattern}.*{files.PARTIAL_SUFFIX}"):
                    partial.unlink(missing_ok=True)

    def list_parts(self, table: str) -> list[str]:
        return list_parts(files.join(self.directory.url, table))

    def read_part(self, table: str, name: str, columns: pa.Schema) -> pa.Table:
        return conform_table(read_part(files.join(self.directory.url, table, name), columns.names), columns)

    def read_rows(self, table: str, columns: pa.Schema) -> Iterator[Row]:
        """In the order of writing."""
        for name in self.list_parts(table):
            yield from self.read_part(table, name, columns).to_pylist()

    def write_part(self, table: str, name: str, rows: pa.Table) -> None:
        sink = pa.BufferOutputStream()
        pq.write_table(rows, sink, compression="zstd")
        self.directory.write_bytes(f"{table}/{name}", sink.getvalue().to_pybytes())

    def write_rows(self, table: str, rows: list[Row], columns: pa.Schema) -> None:
        """Add a part, unless there are no rows."""
        if rows:
            self.write_part(table, make_part_name(), pa.Table.from_pylist(rows, columns))

    def remove_part(self, table: str, name: str) -> None:
        self.directory.remove_file(f"{table}/{name}")
