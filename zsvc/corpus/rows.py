"""Converts the rows of any table to items. Manifests and reference tables share it, so their ids agree."""

import logging
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from zsvc.corpus.cells import (
    Column,
    clean_captions,
    extract_texts,
    map_list_values,
    parse_list,
    redact_array,
    to_list_array,
    to_python,
)
from zsvc.corpus.columns import LIST_ROLES, TableOptions
from zsvc.corpus.ids import MEDIA_SUFFIX_PATTERN, format_names, format_span_suffix
from zsvc.corpus.layout import Layout, infer_layout, parse_watch_page
from zsvc.corpus.metadata import MetadataEncoder
from zsvc.corpus.tables import Chunk
from zsvc.corpus.times import Span, parse_spans, to_seconds_array
from zsvc.schema import REFERENCES
from zsvc.store.files import redact

logger = logging.getLogger(__name__)

ABSOLUTE_PATH_PATTERN = r"^([A-Za-z][\w+.-]*:[/\\]|/|~/)"
_PATH_SEPARATOR = rf"(?i)({MEDIA_SUFFIX_PATTERN})\s*[;|,\n]\s*"
_SPLIT_ALIASES = {
    **dict.fromkeys(["validate", "validation", "valid", "dev"], "val"),
    **dict.fromkeys(["1ka", "1k_a", "jsfusion", "test_1k"], "1k-a"),
    "training": "train",
    "testing": "test",
}


@dataclass
class RowBatch:
    """`items` has one row for each span, or for each table row without spans. Its columns:

    row          the number of the table row, from 1
    id           from the id column, or null
    page_id      the source video's YouTube id, in a table without paths
    paths        as written, with credentials; empty without a path column
    location     `paths` without credentials, joined with `|`, with the span suffix; null without paths
    span_suffix  `#t=START,END`, or empty
    in_list      whether the row is one of a list of spans, and so shares `id` with the others
    start_s, end_s, references, split, language, error
    metadata     only where there are other columns and a `MetadataEncoder`: the argument for its `encode`
    """

    items: pa.RecordBatch
    layout: Layout
    column_names: list[str]

    def make_ids(self, qualify_spans: bool = False) -> pa.Array:
        """The id column, else the location. With `qualify_spans`, the ids of all rows with times get their suffix."""
        ids = self.items["id"]
        if ids.null_count < len(ids) and (qualify_spans or self.items["in_list"].true_count):
            qualified_ids = pc.binary_join_element_wise(ids, self.items["span_suffix"], "")
            ids = qualified_ids if qualify_spans else pc.if_else(self.items["in_list"], qualified_ids, ids)
        return pc.coalesce(ids, self.items["location"])


class RowReader:
    """Reads the parts of one table, and logs how it uses their columns."""

    def __init__(self, options: TableOptions, encoder: MetadataEncoder | None = None, quiet: bool = False) -> None:
        self._options = options
        self._encoder = encoder
        self._log_level = logging.DEBUG if quiet else logging.INFO
        self._logged_uses: set[str] = set()
        self._per_span_columns: dict[str, bool] = {}

    def read_batches(self, url: str, chunks: Iterable[Chunk]) -> Iterator[RowBatch]:
        """Raises ValueError for a table that cannot be read. An invalid row has an `error`."""
        first_row = 1
        layout = None
        for chunk in chunks:
            layout = self._update_layout(layout, chunk)
            consumed_names = {*layout.get_consumed_names(self._options), *chunk.binary_names}
            metadata_names = [name for name in chunk.columns if name and name not in consumed_names]
            if self._encoder or list(chunk.columns) != REFERENCES.names:  # a run's own references need no inference
                self._log_layout(url, layout, metadata_names)
            metadata = {name: chunk.columns[name] for name in metadata_names} if self._encoder else {}
            yield RowBatch(self._convert(chunk, layout, first_row, metadata), layout, list(chunk.columns))
            first_row += chunk.row_count

    def _update_layout(self, previous: Layout | None, chunk: Chunk) -> Layout:
        """Later rows may fill columns that were empty or absent, but do not change the use of the others."""
        if previous is None:
            return infer_layout(chunk, self._options)
        used_names = [name for role in previous.groups for name in previous.get_names(role)]
        used_names += [column.name for columns in previous.times.values() for column in columns]
        for name in used_names:
            chunk.columns.setdefault(name, [None] * chunk.row_count)
        options = self._options
        if previous.times or previous.unused_times:
            options = replace(options, use_times=bool(previous.times))
        layout = infer_layout(chunk, options)
        layout.unused_times = layout.unused_times or previous.unused_times
        for role, groups in previous.groups.items():
            new_groups = [group for group in layout.groups.get(role, []) if group not in groups]
            layout.groups[role] = groups + [group for group in new_groups if not chunk.is_text or role == "uri"]
        for kind, columns in previous.times.items():
            layout.times[kind] = list(dict.fromkeys(columns + layout.times.get(kind, [])))
        return layout

    def _log_layout(self, url: str, layout: Layout, metadata_names: list[str]) -> None:
        uses = layout.describe(self._options)
        if self._encoder and metadata_names:
            uses.append(f"{format_names(list(map(repr, metadata_names)), 30)} as metadata")
        if new_uses := [use for use in uses if use not in self._logged_uses]:
            logger.log(self._log_level, "Columns of %s: %s.", redact(url), "; ".join(new_uses))
            self._logged_uses.update(new_uses)

    def _convert(self, chunk: Chunk, layout: Layout, first_row: int, metadata: dict[str, Column]) -> pa.RecordBatch:
        errors = dict(chunk.errors)
        start_s = _read_times(chunk, layout, "start", errors)
        end_s = _read_times(chunk, layout, "end", errors)
        if "duration" in layout.times:
            duration_s = _read_times(chunk, layout, "duration", errors)
            end_s = pc.coalesce(end_s, pc.round(pc.add(start_s.fill_null(0), duration_s), 9))
        ids = _read_role(chunk, layout, layout.get_id_role(self._options) or "id", errors)
        page_ids = pa.nulls(chunk.row_count, pa.string())
        if layout.page_column and not layout.has_paths:
            page_ids = pa.array(map(parse_watch_page, to_python(chunk.columns[layout.page_column])), pa.string())
        columns = {
            "row": pa.array(np.arange(first_row, first_row + chunk.row_count)),
            "id": pc.coalesce(redact_array(ids), page_ids),
            "page_id": page_ids,
            "paths": _normalize_paths(_read_role(chunk, layout, "uri", errors)),
            "start_s": start_s,
            "end_s": end_s,
            "references": _read_role(chunk, layout, "references", errors),
            "split": _read_role(chunk, layout, "split", errors),
            "language": _read_role(chunk, layout, "language", errors),
            "in_list": pa.repeat(False, chunk.row_count),
        }
        columns["error"] = pa.nulls(chunk.row_count, pa.string())
        if errors:
            columns["error"] = pa.array(map(errors.get, range(chunk.row_count)), pa.string())
            for name in ("start_s", "end_s"):  # half a span would be the id of another span
                columns[name] = pc.if_else(columns["error"].is_valid(), None, columns[name])
        if "span" in layout.times:
            self._expand_spans(chunk, layout, columns, metadata)

        _validate_spans(columns)
        columns["references"] = clean_captions(columns["references"])
        columns["span_suffix"] = _format_span_suffixes(columns["start_s"], columns["end_s"])
        joined_paths = pc.binary_join(map_list_values(columns["paths"], redact_array), "|")
        locations = pc.binary_join_element_wise(joined_paths, columns["span_suffix"], "")
        columns["location"] = pc.if_else(pc.equal(joined_paths, ""), None, locations)
        if self._encoder and metadata:
            columns["metadata"] = self._encoder.add_columns(metadata, chunk.is_text)
        return pa.record_batch(columns)

    def _expand_spans(
        self, chunk: Chunk, layout: Layout, columns: dict[str, pa.Array], metadata: dict[str, Column]
    ) -> None:
        """Replace, in `columns` and `metadata`, each row that has spans by one row for each span."""
        span_cells = [(column, to_python(chunk.columns[column.name])) for column in layout.times["span"]]
        caption_cells = [to_python(chunk.columns[name]) for name in layout.get_names("references")]
        names = ("start_s", "end_s", "references", "in_list", "error")
        expanded_rows = []
        row_indices = []
        positions: list[tuple[int, int] | None] = []  # (index of the span, span count) for rows with a list
        for row_index, row in enumerate(pa.record_batch({name: columns[name] for name in names}).to_pylist()):
            spans: list[Span] = []
            try:
                for column, cells in span_cells:
                    if not spans:
                        spans, row["in_list"] = parse_spans(cells[row_index], column.units_per_second or 1)
                captions = _assign_captions(spans, [cells[row_index] for cells in caption_cells], row["references"])
            except ValueError as error:
                row["error"] = row["error"] or str(error)
                spans = []
            if not spans:
                expanded_rows.append(row)
                row_indices.append(row_index)
                positions.append(None)
            for index, span in enumerate(spans):
                expanded_rows.append(
                    {**row, "start_s": span.start_s, "end_s": span.end_s, "references": captions[index]}
                )
                row_indices.append(row_index)
                positions.append((index, len(spans)) if row["in_list"] else None)

        for name, array in columns.items():
            if name in names:
                columns[name] = pa.array([row[name] for row in expanded_rows], array.type)
            else:
                columns[name] = array.take(row_indices)
        for name, values in metadata.items():
            metadata[name] = self._expand_metadata(name, values, row_indices, positions)

    def _expand_metadata(
        self, name: str, column: Column, row_indices: list[int], positions: list[tuple[int, int] | None]
    ) -> Column:
        """A column that has one value for each span in every row, such as Panda-70M's scores, is split likewise."""
        if self._per_span_columns.get(name, True):
            cells = to_python(column)
            lists = [parse_list(cell) for cell in cells]
            is_aligned = [
                position is not None and len(lists[row_index] or ()) == position[1]
                for row_index, position in zip(row_indices, positions, strict=True)
            ]
            is_per_span = any(is_aligned) and sum(is_aligned) == len(positions) - positions.count(None)
            if self._per_span_columns.setdefault(name, is_per_span):
                values = []
                for row_index, position, aligned in zip(row_indices, positions, is_aligned, strict=True):
                    elements = lists[row_index]
                    value = elements[position[0]] if aligned and elements and position else cells[row_index] or None
                    values.append(str(value) if isinstance(cells[row_index], str) and value is not None else value)
                return values
        return [column[index] for index in row_indices] if isinstance(column, list) else column.take(row_indices)


def _assign_captions(spans: list[Span], cells: list[Any], row_captions: list[str]) -> list[list[str]]:
    """The references of each span: its own, its element of a list, or the row's single caption."""
    if any(span.caption for span in spans):
        return [extract_texts(span.caption) for span in spans]
    lists = [elements for cell in cells if (elements := parse_list(cell))]
    if len(spans) < 2 or not lists:
        return [row_captions] * len(spans)
    for elements in lists:
        if len(elements) != len(spans):
            raise ValueError(f"it has {len(spans)} spans but {len(elements)} captions")
    return [extract_texts(list(elements)) for elements in zip(*lists, strict=True)]


def _read_role(chunk: Chunk, layout: Layout, role: str, errors: dict[int, str]) -> pa.Array:
    """The first value that each row has for `role`. Adds invalid cells to `errors`."""
    result = pa.nulls(chunk.row_count, pa.string())
    if role in LIST_ROLES:
        result = to_list_array(result)
    for group_index, names in enumerate(layout.groups.get(role, ())):
        try:
            array = chunk.read_role(role, names)
        except ValueError:
            array = _clear_invalid_cells(chunk, role, names, errors).read_role(role, names)
        if group_index:
            has_value = pc.greater(pc.list_value_length(result), 0) if role in LIST_ROLES else result.is_valid()
            array = pc.if_else(has_value, result, array)
        result = array
    return result


def _clear_invalid_cells(chunk: Chunk, role: str, names: list[str], errors: dict[int, str]) -> Chunk:
    columns: dict[str, Column] = {}
    for name in names:
        cells = list(to_python(chunk.columns[name]))
        for index, cell in enumerate(cells):
            try:
                Chunk({name: [cell]}, 1).read_role(role, [name])
            except ValueError as error:
                errors.setdefault(index, f"column {name!r}: {error}")
                cells[index] = None
        columns[name] = cells
    return replace(chunk, columns=columns)


def _read_times(chunk: Chunk, layout: Layout, kind: str, errors: dict[int, str]) -> pa.Array:
    result = pa.nulls(chunk.row_count, pa.float64())
    for column in layout.times.get(kind, ()):
        seconds, cell_errors = to_seconds_array(chunk.columns[column.name], column.units_per_second or 1)
        if column.units_per_second is None:
            fps, _ = to_seconds_array(chunk.columns.get(layout.fps_column or "", [None] * chunk.row_count))
            has_fps = pc.greater(fps, 0).fill_null(False)
            for index in pc.indices_nonzero(pc.and_not(seconds.is_valid(), has_fps)).to_pylist():
                cell_errors[index] = "a frame number needs a positive `fps`"
            seconds = pc.divide(seconds, pc.if_else(has_fps, fps, None))
        for index, error in cell_errors.items():
            errors.setdefault(index, f"column {column.name!r}: {error}")
        result = pc.coalesce(result, seconds)
    return result


def _validate_spans(columns: dict[str, pa.Array]) -> None:
    start_s = columns["start_s"].fill_null(0)
    end_s = columns["end_s"]
    is_invalid = pc.or_(pc.or_(pc.less(start_s, 0), pc.is_inf(start_s)), pc.less_equal(end_s, start_s).fill_null(False))
    if is_invalid.true_count:
        errors = columns["error"].to_pylist()
        for index in pc.indices_nonzero(is_invalid).to_pylist():
            errors[index] = errors[index] or (
                f"it runs from {start_s[index]} to {end_s[index]} s; the start must be at least 0 and before the end"
            )
        columns["error"] = pa.array(errors, pa.string())
    columns["end_s"] = pc.if_else(pc.is_inf(end_s), None, end_s)


def _format_span_suffixes(start_s: pa.Array, end_s: pa.Array) -> pa.Array:
    """`format_span_suffix` for columns."""
    if start_s.null_count == end_s.null_count == len(start_s):
        return pa.repeat(format_span_suffix(None, None), len(start_s))
    starts = start_s.fill_null(0).cast(pa.string())
    ends = end_s.cast(pa.string()).fill_null("")
    suffixes = pc.binary_join_element_wise("#t=", starts, ",", ends, "")
    return pc.if_else(pc.or_(start_s.is_valid(), end_s.is_valid()), suffixes, "")


def _normalize_paths(cells: pa.Array) -> pa.Array:
    """Splits `a.jpg; b.jpg` into two files, but not `one, two.jpg`. Relative paths get forward slashes."""
    joined = pc.binary_join(cells, "\x1f")
    is_image_set = pc.match_substring_regex(joined, rf"(?s){_PATH_SEPARATOR}.*{MEDIA_SUFFIX_PATTERN}$")
    if is_image_set.true_count:
        separated = pc.replace_substring_regex(joined, _PATH_SEPARATOR, "\\1\x1f")
        cells = pc.if_else(is_image_set, pc.split_pattern(separated, "\x1f"), cells)

    def normalize_separators(paths: pa.Array) -> pa.Array:
        if not (pc.match_substring(paths, "\\").true_count or pc.starts_with(paths, "./").true_count):
            return paths
        relative_paths = pc.replace_substring_regex(pc.replace_substring(paths, "\\", "/"), r"^\./", "")
        return pc.if_else(pc.match_substring_regex(paths, ABSOLUTE_PATH_PATTERN), paths, relative_paths)

    return map_list_values(cells, normalize_separators)


def normalize_split_name(name: str) -> str:
    """One spelling for each split: datasets call the middle one val, validate or dev."""
    name = re.sub(r"^karpathy[-_ ]?", "karpathy_", name.strip().lower())
    prefix = "karpathy_" if name.startswith("karpathy_") else ""
    name = name.removeprefix(prefix)
    return prefix + _SPLIT_ALIASES.get(name, name)
