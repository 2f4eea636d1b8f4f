"""Finds the header, the delimiter and the rows of CSV and TSV text."""

import csv
import logging
import re
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

from zsvc.corpus.columns import normalize_name
from zsvc.corpus.ids import MEDIA_SUFFIX_PATTERN
from zsvc.store.files import redact

logger = logging.getLogger(__name__)

MAX_TITLE_LINES = 200
MAX_CELL_CHARACTERS = 2**24
_SUFFIX = rf"(?:{MEDIA_SUFFIX_PATTERN}|\.tgz|\.tar(?:\.\w+)?)"
_NAMES_MEDIA = re.compile(rf"\S{_SUFFIX}\b|://", re.IGNORECASE)
_MEDIA_PATH = re.compile(rf"\"?(\w+://[^\s,;]+|[^\t]*{_SUFFIX})\"?", re.IGNORECASE)
_OTHER_PATH = re.compile(r"[^\s,;|]*[/\\][^\t,;|]*|[^\t,;|]+\.[A-Za-z]\w{1,4}")
_SECOND_CELL = re.compile(rf"{_SUFFIX}\"?\s*[,;\t]|\t", re.IGNORECASE)
_NO_DELIMITER = "\x1f"  # for one column
_COMMENT_PREFIXES = ("# ", "```")


@dataclass
class _Header:
    body_start: int  # the index of the first line of rows
    delimiter: str
    names: list[str]
    title_line_count: int


class InvalidRow(list[str]):
    """Empty cells in the position of a row that could not be parsed."""

    def __init__(self, width: int, error: str) -> None:
        super().__init__([""] * width)
        self.error = error


def read_delimited(lines: Iterator[str], known_names: frozenset[str]) -> tuple[list[str], Iterator[list[str]]]:
    """The column names, and the non-empty rows, each with a cell for every name."""
    head = list(islice(lines, MAX_TITLE_LINES))
    if head and "\0" in head[0]:
        raise ValueError("it is not text, or is UTF-16 without a byte order mark; save it as UTF-8")
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL_CHARACTERS))
    header = _find_header(head, known_names)
    if title := "".join(head[: header.title_line_count]).strip():
        logger.info("Skipping %d title lines: %.100r", header.title_line_count, redact(title))
    names = [name.strip() for name in header.names]
    unique_names = [name + "_" * names[:index].count(name) for index, name in enumerate(names)]
    return unique_names, _read_rows(chain(head[header.body_start :], lines), header)


def _read_rows(lines: Iterator[str], header: _Header) -> Iterator[list[str]]:
    names = header.names
    width = len(names)
    reader = _TabReader(lines, width) if header.delimiter == "\t" else _create_reader(lines, header.delimiter)
    try:
        for row in reader:
            if len(row) != width or width == 1 or not row[-1]:
                if not "".join(row).strip() or (row[0].startswith(_COMMENT_PREFIXES) and not "".join(row[1:])):
                    continue
                if "".join(row[width:]).strip():
                    yield InvalidRow(
                        width,
                        f"line {header.body_start + reader.line_num} has {len(row)} cells under {width} column names; "
                        f"put quotes around a cell that holds {header.delimiter!r}",
                    )
                    continue
                row = row[:width] + [""] * (width - len(row))
            if row != names:  # concatenated files repeat the header
                yield row
    except csv.Error as error:
        line_number = header.body_start + reader.line_num
        raise ValueError(f"a quote is left open at or before line {line_number} ({error})") from None


def _create_reader(lines: Iterator[str], delimiter: str) -> Any:
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)


class _TabReader:
    """Spreadsheets quote tab-separated cells; most scripts do not, and their captions may begin with a quotation."""

    def __init__(self, lines: Iterator[str], width: int) -> None:
        self.line_num = 0  # as in csv.reader
        self._lines = lines
        self._width = width
        self._lookahead: deque[str] = deque()

    def __iter__(self) -> Iterator[list[str]]:
        while line := (self._lookahead.popleft() if self._lookahead else next(self._lines, "")):
            self.line_num += 1
            quoted_row = self._read_quoted_row(line) if '"' in line else None
            yield quoted_row or line.rstrip("\r\n").split("\t")

    def _read_quoted_row(self, line: str) -> list[str] | None:
        """The row that starts at `line`, unless its quotes are unbalanced or would enclose complete rows."""
        self._lookahead.extend(islice(self._lines, MAX_TITLE_LINES - len(self._lookahead)))
        reader = _create_reader(chain([line], self._lookahead), "\t")
        try:
            row = next(reader)
        except csv.Error:
            return None
        continuation_lines = list(islice(self._lookahead, reader.line_num - 1))
        if continuation_lines and all(text.count("\t") == self._width - 1 for text in (line, *continuation_lines)):
            return None
        for _ in continuation_lines:
            self._lookahead.popleft()
        self.line_num += len(continuation_lines)
        return row


def _find_header(lines: list[str], known_names: frozenset[str]) -> _Header:
    """The first line with a known column name. Lines above it are a title."""
    one_column_header = None
    for index, line in enumerate(lines):
        if _NAMES_MEDIA.search(line):
            if one_column_header:
                return one_column_header
            if _is_path_list(lines[index:], _MEDIA_PATH):
                return _make_path_list_header(lines[:index])
            continue
        delimiter, cells = _split_line(line, known_names)
        names = [normalize_name(cell) for cell in cells if cell.strip() and not cell.strip().endswith(":")]
        if len([cell for cell in cells if cell.strip()]) > 1:
            if any(name.rstrip("0123456789") in known_names or name in known_names for name in names):
                return _Header(index + 1, delimiter, cells, index)
        elif known_names.intersection(names):
            one_column_header = _Header(index + 1, delimiter, cells, index)
    if one_column_header:
        return one_column_header
    if _is_path_list(lines, _OTHER_PATH):
        return _make_path_list_header([])
    first_line = next((line.strip() for line in lines if line.strip()), None)
    if first_line is None:
        raise ValueError("it is empty")
    raise ValueError(
        f"it has no header with a column name that zsvc knows (it begins {redact(first_line)!r:.100}); "
        "name the columns `id`, `path` and `caption`, or set uri_column"
    )


def _split_line(line: str, known_names: frozenset[str]) -> tuple[str, list[str]]:
    """The delimiter that yields the most known names, and the resulting cells."""
    candidates = [
        (delimiter, next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)))
        for delimiter in f"{_NO_DELIMITER},\t;|"
    ]
    return max(
        candidates, key=lambda pair: (sum(normalize_name(cell) in known_names for cell in pair[1]), len(pair[1]))
    )


def _is_path_list(lines: list[str], first_path: re.Pattern[str]) -> bool:
    paths = [line.strip() for line in lines if line.strip() and not line.startswith(_COMMENT_PREFIXES)]
    return bool(paths and first_path.fullmatch(paths[0])) and not any(map(_SECOND_CELL.search, paths))


def _make_path_list_header(leading_lines: list[str]) -> _Header:
    """Lines above the first media file are paths too (`c.h264`, a directory), from the first that is not prose."""
    body_start = 0
    for line in map(str.strip, leading_lines):
        if _OTHER_PATH.fullmatch(line) or re.fullmatch(r"[\w.-]+", line):
            break
        body_start += 1
    return _Header(body_start, _NO_DELIMITER, ["path"], body_start)
