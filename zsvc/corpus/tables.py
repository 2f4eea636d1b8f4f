"""Streams CSV, TSV, JSONL, JSON and Parquet tables in chunks of columns."""

import json
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import batched, chain
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from zsvc.corpus.cells import Column, clean_captions, to_list_array, to_text_array
from zsvc.corpus.columns import KNOWN_NAMES, LIST_ROLES, ROLE_NAMES, ColumnOverrides, find_columns, normalize_name
from zsvc.corpus.delimited import InvalidRow, read_delimited
from zsvc.corpus.ids import format_names
from zsvc.corpus.json_text import parse_json, read_json
from zsvc.corpus.opening import get_file_type, open_file, open_text, translate_read_errors
from zsvc.corpus.times import is_span_cell, parse_time_name
from zsvc.store.files import redact

PARQUET_TYPES = ("parquet", "pq")
JSON_LINES_TYPES = ("jsonl", "ndjson")
TABLE_TYPES = ("csv", "tsv", "txt", "lst", "list", "json", *JSON_LINES_TYPES, *PARQUET_TYPES)
UNSUPPORTED_TABLE_TYPES = ("xlsx", "xls", "ods", "pkl", "pickle")
BATCH_ROWS = 8192
MAX_COLUMNS = 2000
MAX_LINE_CHARACTERS = 2**26  # of JSON Lines


@dataclass
class Chunk:
    """Consecutive rows of a table."""

    columns: dict[str, Column]
    row_count: int
    is_text: bool = False  # whether the format has no types
    errors: dict[int, str] = field(default_factory=dict)  # by index: rows that could not be parsed, and are empty
    binary_names: list[str] = field(default_factory=list)  # Parquet columns whose bytes were not read

    def check_overrides(self, overrides: ColumnOverrides) -> None:
        for role, name in overrides.items():
            if name and not find_columns([*self.columns, *self.binary_names], role, name):
                raise ValueError(f"it has no column {name!r}, only {format_names(list(self.columns), 30)}")

    def read_role(self, role: str, names: list[str]) -> pa.Array:
        """Text, so that `007` stays `007`; lists of text for `LIST_ROLES`."""
        if role not in LIST_ROLES:
            if len(names) > 1:
                raise ValueError(f"several columns have the name of its {role} column; keep one")
            return to_text_array(self.columns[names[0]])
        lists = [to_list_array(self.columns[name]) for name in names]
        if len(lists) == 1:
            return lists[0]
        return to_list_array([list(cells) for cells in zip(*(array.to_pylist() for array in lists), strict=True)])


def read_table(
    url: str, roles: Sequence[str], overrides: ColumnOverrides | None = None, document: Any = None
) -> Generator[pa.RecordBatch]:
    """Batches with a column for each of `roles` (see `ROLE_NAMES`) that the table has. An invalid row is an error."""
    overrides = overrides or {}
    role_columns: dict[str, list[str]] = {}
    with translate_read_errors(url):
        for chunk in read_chunks(url, overrides, document):
            if chunk.errors:
                raise ValueError(next(iter(chunk.errors.values())))
            chunk.check_overrides(overrides)
            arrays = {}
            for role in roles:
                role_columns[role] = role_columns.get(role) or find_columns(chunk.columns, role, overrides.get(role))
                if names := [name for name in role_columns[role] if name in chunk.columns]:
                    array = chunk.read_role(role, names)
                    arrays[role] = clean_captions(array) if role in ("references", "caption") else array
            metadata = {"columns": json.dumps(list(chunk.columns)), "roles": json.dumps(role_columns)}
            yield pa.record_batch(arrays, metadata=metadata)


def read_column_names(batch: pa.RecordBatch) -> list[str]:
    """All column names of the file that `read_table` read `batch` from."""
    return json.loads(batch.schema.metadata[b"columns"])


def describe_roles(batch: pa.RecordBatch) -> str:
    """Which column `read_table` used for each role of `batch`, for the log."""
    role_columns = json.loads(batch.schema.metadata[b"roles"])
    return "; ".join(f"{', '.join(map(repr, names))} as {role}" for role, names in role_columns.items() if names)


def read_chunks(url: str, overrides: ColumnOverrides, document: Any = None) -> Generator[Chunk]:
    """`document` is the file's JSON, if the caller has parsed it. Raises ValueError for invalid contents."""
    file_type = get_file_type(url)
    if file_type in UNSUPPORTED_TABLE_TYPES:
        raise ValueError(f"zsvc does not read .{file_type} files; save it as CSV, JSONL or Parquet")
    if document is None:
        document = read_document(url)
    if document is not None:
        records = extract_records(document)
        if records is None:
            raise ValueError("it is not a list of rows")
        yield from map(_transpose_records, batched(records, BATCH_ROWS, strict=False))
    elif file_type in PARQUET_TYPES:
        with open_file(url) as file:
            yield from read_parquet_chunks(open_parquet(file))
    elif file_type in ("json", *JSON_LINES_TYPES):
        with open_text(url) as text:
            yield from _read_json_lines(iter(partial(text.readline, MAX_LINE_CHARACTERS), ""))
    else:
        with open_text(url, newline="") as text:
            yield from _read_delimited_chunks(iter(text), overrides)


def read_document(url: str) -> Any:
    """The file's JSON if it is a single document, whichever JSON extension it has; otherwise None."""
    file_type = get_file_type(url)
    if file_type in JSON_LINES_TYPES:
        with translate_read_errors(url), open_text(url) as text:
            is_array = text.read(64).lstrip().startswith("[")
        return read_json(url) if is_array else None
    return read_json(url) if file_type == "json" else None


def extract_records(document: Any) -> list[Any] | None:
    """The rows of a JSON document, or None if it is not a table."""
    if isinstance(document, list):
        return [{"path": row} if isinstance(row, str) else row for row in document]
    if not isinstance(document, dict):
        return None
    roles = {role for role in ROLE_NAMES if find_columns(document, role)}
    is_one_record = roles & {"id", "item"} and roles & {"uri", "references", "caption"}
    if is_one_record:  # JSON Lines with one line
        return [document]
    entries = document.get("database", document)  # YouCook2 and ActivityNet wrap their entries
    if isinstance(entries, dict) and any(map(_describes_video, entries.values())):
        return [{"video_id": id, **entry} if isinstance(entry, dict) else entry for id, entry in entries.items()]
    lists = [value for value in document.values() if isinstance(value, list) and value]
    if len(lists) == 1 and isinstance(lists[0][0], dict):
        has_ids = any(find_columns(lists[0][0], role) for role in ("id", "item", "uri"))
        return lists[0] if has_ids else None
    return None


def _describes_video(entry: Any) -> bool:
    """Whether a value of an object keyed by id has times, and so is more than that id's captions."""
    if not isinstance(entry, dict):
        return False
    time_columns = filter(None, map(parse_time_name, entry))
    return any(column.kind == "start" or is_span_cell(entry[column.name]) for column in time_columns)


def open_parquet(file: IO[bytes]) -> pq.ParquetFile:
    """With these options, memory holds a page instead of a row group."""
    return pq.ParquetFile(file, pre_buffer=False, buffer_size=2**22)


def contains_binary(data_type: pa.DataType) -> bool:
    if data_type in (pa.binary(), pa.large_binary(), pa.binary_view()) or pa.types.is_fixed_size_binary(data_type):
        return True
    return any(contains_binary(data_type.field(index).type) for index in range(data_type.num_fields))


def read_parquet_chunks(parquet: pq.ParquetFile) -> Iterator[Chunk]:
    """Reads no binary values. Of a `datasets` media column (`bytes` and `path`), it reads the path."""
    selection = []
    binary_names = []
    for column in parquet.schema_arrow:
        if not contains_binary(column.type):
            selection.append(column.name)
            continue
        binary_names.append(column.name)
        if pa.types.is_struct(column.type) and "path" in column.type.names:
            selection.append(f"{column.name}.path")
    for batch in parquet.iter_batches(BATCH_ROWS, columns=selection, use_threads=False):
        columns = {
            name: array.flatten()[0] if name in binary_names else array
            for name, array in zip(batch.schema.names, batch.columns, strict=True)
        }
        yield Chunk(columns, batch.num_rows, binary_names=binary_names)


@dataclass
class _InvalidRecord:
    error: str


def _read_json_lines(lines: Iterable[str]) -> Iterator[Chunk]:
    for batch_index, batch in enumerate(batched(lines, BATCH_ROWS, strict=False)):
        if max(map(len, batch)) >= MAX_LINE_CHARACTERS:
            raise ValueError(f"a line is above the limit of {MAX_LINE_CHARACTERS:,} characters")
        json_lines = [line for line in batch if not line.isspace()]
        try:
            records = parse_json(f"[{','.join(json_lines)}]")
        except ValueError:
            records = []
        if len(records) != len(json_lines):
            numbered_lines = enumerate(batch, batch_index * BATCH_ROWS + 1)
            records = [_parse_json_line(number, line) for number, line in numbered_lines if not line.isspace()]
        if records:
            yield _transpose_records(records)


def _parse_json_line(line_number: int, line: str) -> Any:
    try:
        return parse_json(line)
    except json.JSONDecodeError as error:
        return _InvalidRecord(f"line {line_number} is not one JSON object ({error.msg}): {redact(line)!r:.60}")


def _transpose_records(records: Sequence[Any]) -> Chunk:
    errors = {}
    if set(map(type, records)) != {dict}:
        for index, record in enumerate(records):
            if isinstance(record, _InvalidRecord):
                errors[index] = record.error
            elif not isinstance(record, dict):
                errors[index] = f"a row must be an object, not {redact(repr(record)):.80}"
        records = [{} if index in errors else record for index, record in enumerate(records)]
    names = dict.fromkeys(chain.from_iterable(records))
    if len(names) > MAX_COLUMNS:
        raise ValueError(f"its rows have {len(names):,} different keys, above the limit of {MAX_COLUMNS:,} columns")
    return Chunk({name: [record.get(name) for record in records] for name in names}, len(records), errors=errors)


def _read_delimited_chunks(lines: Iterator[str], overrides: ColumnOverrides) -> Iterator[Chunk]:
    known_names = KNOWN_NAMES | {normalize_name(name) for name in overrides.values() if name}
    names, rows = read_delimited(lines, known_names)
    for batch in batched(rows, BATCH_ROWS, strict=False):
        errors = {}
        if InvalidRow in set(map(type, batch)):
            errors = {index: row.error for index, row in enumerate(batch) if isinstance(row, InvalidRow)}
        columns: dict[str, Column] = {
            name: pa.array([row[index] for row in batch], pa.string()) for index, name in enumerate(names)
        }
        yield Chunk(columns, len(batch), is_text=True, errors=errors)
