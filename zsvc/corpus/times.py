"""Recognizes time columns by their names, and parses times and spans."""

import math
import re
from dataclasses import dataclass
from datetime import time, timedelta
from decimal import Decimal
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from zsvc.corpus.cells import Column, parse_list, to_python
from zsvc.corpus.columns import find_columns, normalize_name
from zsvc.store.files import redact

_UNITS_PER_SECOND = {
    **dict.fromkeys(["s", "sec", "secs", "second", "seconds"], 1.0),
    **dict.fromkeys(["ms", "msec", "msecs", "milli", "millis", "millisecond", "milliseconds"], 1e3),
    **dict.fromkeys(["us", "usec", "micros", "microseconds"], 1e6),
    **dict.fromkeys(["ns", "nanos", "nanoseconds"], 1e9),
    **dict.fromkeys(["min", "mins", "minute", "minutes"], 1 / 60),
}
_SCOPE = r"(?:clip|segment|seg|span|scene|shot|event|action|moment|trim|cut|video)?"
_CLOCK = r"(?:timestamp|timecode|time|ts|t)?"
_UNIT = "|".join([*_UNITS_PER_SECOND, "frames?(?:idx|index|id|num|number)?"])
_KIND_WORDS = {
    "start": "start|starting|begin|beginning|onset|from|inpoint",
    "end": "end|ending|stop|finish|until|to|outpoint",
    "duration": "duration|dur|length",
    "offset": "offset",  # a start beside a duration, and an end beside an onset
    "span": "timestamps?|times?|ts|clips?|spans?|segments?|ranges?|intervals?|windows?|relevantwindows|annotations",
}
_TIME_NAMES = {
    kind: re.compile(
        rf"{_SCOPE}{_CLOCK}(?P<prefix>{_UNIT})??(?:{words})(?:at|offset)?{_CLOCK}(?:in)?(?P<unit>{_UNIT})?"
    )
    for kind, words in _KIND_WORDS.items()
}
_BOUNDARY_WORDS = frozenset(["start", "begin", "onset", "end", "stop"])
# With one of these in its name, a column is not a position in the row's own file.
_OTHER_WORDS = frozenset(
    "source src orig original date year month day page line char token word lat lon lng x y price id".split()  # noqa: SIM905
)
_MISSING_VALUES = frozenset(["", "na", "n/a", "#n/a", "nan", "null", "none", "-"])
_MAX_POSITION = 1e8  # a larger number is a Unix time


@dataclass(frozen=True)
class TimeColumn:
    name: str
    kind: str  # a key of _KIND_WORDS
    units_per_second: float | None = 1.0  # None for frame numbers


@dataclass(frozen=True)
class Span:
    start_s: float | None = None
    end_s: float | None = None
    caption: Any = None  # where the span is an object with its own caption


def split_name_words(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)]


def parse_time_name(name: str) -> TimeColumn | None:
    """What a column with this name holds, if its values are times."""
    for kind, pattern in _TIME_NAMES.items():
        if match := pattern.fullmatch(normalize_name(name)):
            unit = match["unit"] or match["prefix"] or "s"
            return TimeColumn(name, kind, _UNITS_PER_SECOND.get(unit))
    return None


def parse_unit(name: str) -> float | None:
    """`TimeColumn.units_per_second` for a column of any name."""
    if time_column := parse_time_name(name):
        return time_column.units_per_second
    words = split_name_words(name)
    if "frame" in words or "frames" in words:
        return None
    return next((_UNITS_PER_SECOND[word] for word in reversed(words) if word in _UNITS_PER_SECOND), 1.0)


def resembles_time(name: str, value: Any) -> bool:
    """Whether an unrecognized column, whose first value is `value`, may be a position in the row's video."""
    words = set(split_name_words(name))
    if words & _OTHER_WORDS:
        return False
    if is_span_cell(value):
        return "time" in normalize_name(name) or re.search(r"\d:\d\d", str(value)) is not None
    is_time_name = words & _BOUNDARY_WORDS or normalize_name(name) in ("timestamp", "time", "timecode", "offset")
    return bool(is_time_name) and is_time_cell(value)


def is_time_cell(value: Any) -> bool:
    try:
        seconds = parse_seconds(value)
    except ValueError:
        return False
    return seconds is not None and seconds < _MAX_POSITION


def is_span_cell(value: Any) -> bool:
    try:
        return bool(parse_spans(value)[0])
    except ValueError:
        return False


def parse_seconds(value: Any, units_per_second: float = 1.0) -> float | None:
    """A number in the given unit (`12.5`, `12,5`), or a time with its own (`1:02.5`, `1m2s`, `PT1M2S`, `500ms`)."""
    if isinstance(value, timedelta):
        return value.total_seconds()
    if isinstance(value, time):
        return parse_seconds(value.isoformat())
    if isinstance(value, int | float | Decimal) and not isinstance(value, bool):
        return None if math.isnan(value) else float(value) / units_per_second
    if value is None or str(value).strip().lower() in _MISSING_VALUES:
        return None
    text = re.sub(r"\s", "", str(value).lower()).removeprefix("0days")  # as pandas prints a timedelta
    if re.fullmatch(r"[1-9]\d{0,2},\d{3}", text):
        raise ValueError(f"the time {value!r} is ambiguous; write {text.replace(',', '.')} or {text.replace(',', '')}")
    if "," in text:  # the last separator is the decimal one
        text = re.sub(r"[.,](?=\d{3}[.,])", "", text).replace(",", ".")
    number = r"(?:\d+\.?\d*|\.\d+)"
    if re.fullmatch(rf"[-+]?(?:{number}(?:e[-+]?\d+)?|inf|infinity)", text):
        return float(text) / units_per_second
    if re.fullmatch(rf"(?:\d+:){{1,2}}{number}", text):
        return round(sum(float(part) * 60**power for power, part in enumerate(reversed(text.split(":")))), 9)
    if match := re.fullmatch(
        rf"(?:pt)?(?=\d)(?:(\d+)h)?(?:({number})m(?:in)?)?(?:({number})s)?(?:({number})ms)?", text
    ):
        return round(
            sum(float(part or 0) * scale for part, scale in zip(match.groups(), (3600, 60, 1, 1e-3), strict=True)), 9
        )
    raise ValueError(
        f"{redact(repr(value)):.60} is not a time; write seconds (62.5) or hours:minutes:seconds (0:01:02.5)"
    )


def to_seconds_array(column: Column, units_per_second: float = 1.0) -> tuple[pa.Array, dict[int, str]]:
    """The times of a column, and the error for each index whose cell is not a time."""
    try:
        array = pa.array(column) if isinstance(column, list) else column
        if pa.types.is_string(array.type):
            array = pc.if_else(pc.equal(array, ""), None, array)
        if not pa.types.is_boolean(array.type):
            seconds = pc.divide(array.cast(pa.float64()), units_per_second)
            return pc.if_else(pc.is_nan(seconds), None, seconds), {}
    except pa.ArrowException, OverflowError:
        pass
    times: list[float | None] = []
    errors = {}
    for index, value in enumerate(to_python(column)):
        try:
            times.append(parse_seconds(value, units_per_second))
        except (ValueError, OverflowError) as error:
            times.append(None)
            errors[index] = str(error)
    return pa.array(times, pa.float64()), errors


def parse_spans(value: Any, units_per_second: float = 1.0) -> tuple[list[Span], bool]:
    """The spans in a cell, and whether it is a list of spans instead of a single one."""
    if value is None or (isinstance(value, str) and value.strip().lower() in _MISSING_VALUES):
        return [], False
    elements = parse_list(value)
    if elements is None:
        return [_parse_span(value, units_per_second)], False
    if len(elements) == 2 and not any(isinstance(element, list | tuple | dict) for element in elements):
        is_pair = not isinstance(elements[0], str) or not is_span_cell(elements[0])
        if is_pair:
            return [_parse_span(elements, units_per_second)], False
    return [_parse_span(element, units_per_second) for element in elements], True


def _parse_span(value: Any, units_per_second: float) -> Span:
    """`[1, 3]`, `0:01-0:03`, `{"start": 1, "end": 3}` or `{"segment": [1, 3], "sentence": "..."}`."""
    if isinstance(value, dict):
        return _parse_span_object(value)
    bounds = re.split(r"(?<=[\ds])\s*(?:-->|-|–|\bto\b)\s*", value) if isinstance(value, str) else value
    if not isinstance(bounds, list | tuple) or len(bounds) != 2:
        raise ValueError(f"{redact(repr(value)):.60} is not a span; write [start, end]")
    start, end = bounds
    return Span(parse_seconds(start, units_per_second), parse_seconds(end, units_per_second))


def _parse_span_object(fields: dict[str, Any]) -> Span:
    caption = [fields[key] for key in find_columns(fields, "references")] or None
    times: dict[str, float | None] = {}
    for key, value in fields.items():
        column = parse_time_name(key)
        if column is None or column.units_per_second is None or isinstance(value, dict):
            continue
        if column.kind != "span":
            times.setdefault(column.kind, parse_seconds(value, column.units_per_second))
        elif isinstance(value, list):
            span = _parse_span(value, column.units_per_second)
            return Span(span.start_s, span.end_s, caption)
    start_s = times.get("start")
    if start_s is None:
        raise ValueError(f"{redact(repr(fields)):.60} is not a span; it needs a start time")
    duration_s = times.get("duration")
    return Span(start_s, times.get("end", None if duration_s is None else start_s + duration_s), caption)
