"""Decides from a table's column names and first values which columns hold paths, ids, times and references."""

import re
from dataclasses import dataclass, field
from typing import Any

import pyarrow.compute as pc

from zsvc.corpus.cells import extract_texts, parse_list, to_python, to_text_array
from zsvc.corpus.columns import TableOptions, find_column_groups, find_columns, normalize_name
from zsvc.corpus.ids import get_extension, get_stem
from zsvc.corpus.tables import Chunk
from zsvc.corpus.times import (
    TimeColumn,
    is_span_cell,
    is_time_cell,
    parse_seconds,
    parse_time_name,
    parse_unit,
    resembles_time,
)

_SAMPLE_SIZE = 20
_WATCH_PAGE = re.compile(r"https?://(?:[\w.]*youtube\.com/(?:watch\?(?:.*&)?v=|shorts/|embed/)|youtu\.be/)([\w-]+)")
_AMBIGUOUS_CAPTION_NAMES = ("description", "comment", "name")  # kept as metadata too
_FPS_NAMES = ("fps", "framerate", "videofps")
_IGNORE_TIMES = "use_times=false to caption whole files"


class _UnclearTimesError(ValueError):
    """The table may have times that cannot be read without a setting."""


@dataclass
class Layout:
    # For each role, alternative groups of columns. A row takes the first group in which it has a value.
    groups: dict[str, list[list[str]]] = field(default_factory=dict)
    times: dict[str, list[TimeColumn]] = field(default_factory=dict)  # likewise, by TimeColumn.kind
    fps_column: str | None = None
    page_column: str | None = None  # URLs of YouTube pages, which identify a video but are not files
    unused_times: list[str] = field(default_factory=list)  # positions in a source video, not in the file
    is_published_dataset: bool = False  # a table of MSR-VTT or MSVD, whose files are located by id

    @property
    def has_paths(self) -> bool:
        return "uri" in self.groups

    def get_names(self, role: str) -> list[str]:
        return [name for group in self.groups.get(role, ()) for name in group]

    def get_id_role(self, options: TableOptions) -> str | None:
        """In a table without paths, `id` often numbers the captions, and `video_id` names the item."""
        prefers_id = self.has_paths or options.overrides.get("id")
        roles = ("id", "item") if prefers_id else ("item", "id", "name")
        return next((role for role in roles if role in self.groups), None)

    def get_consumed_names(self, options: TableOptions) -> set[str]:
        """The columns that are not metadata."""
        names = {*self.get_names("uri"), *self.get_names(self.get_id_role(options) or "id")}
        names.update(
            name for name in self.get_names("references") if normalize_name(name) not in _AMBIGUOUS_CAPTION_NAMES
        )
        names.update(column.name for kind in ("start", "end", "span") for column in self.times.get(kind, ()))
        return names

    def describe(self, options: TableOptions) -> list[str]:
        """How each column is used, for the log."""
        uses = {
            "paths (uri_column)": self.get_names("uri"),
            "ids (id_column)": self.get_names(self.get_id_role(options) or "id"),
            "references (caption_column)": self.get_names("references"),
            "times that do not select a span (use_times)": self.unused_times,
        }
        for kind, columns in self.times.items():
            label = {"start": "start (start_column)", "end": "end (end_column)", "span": "spans"}.get(kind, kind)
            uses[label] = [column.name for column in columns]
        return [f"{', '.join(map(repr, names))} as {use}" for use, names in uses.items() if names]


def infer_layout(chunk: Chunk, options: TableOptions) -> Layout:
    """Raises ValueError for a table that would be misread without a setting."""
    overrides = options.overrides
    chunk.check_overrides(overrides)
    samples = {name: _sample_values(chunk, name) for name in chunk.columns}
    first_values = {normalize_name(name): str(values[0]) for name, values in samples.items() if values}
    layout = Layout()
    layout.page_column = next((name for name, values in samples.items() if _are_watch_pages(values)), None)
    is_msrvtt = re.fullmatch(r"video\d+", first_values.get("videoid", "")) and (
        {"start time", "end time"} <= samples.keys() or "senid" in first_values
    )
    is_published = is_msrvtt or ("videoid" in first_values and first_values.get("source") in ("MSR-VTT", "MSVD"))
    layout.is_published_dataset = bool(is_published) and not overrides.get("uri")

    for role in ("id", "item", "uri", "references", "split", "language", "name"):
        groups = find_column_groups(chunk.columns, role, overrides.get(role))
        if role == "uri" and not overrides.get("uri"):
            groups = [] if layout.is_published_dataset else _rank_path_groups(groups, samples)
        if groups:
            layout.groups[role] = _keep_exclusive_groups(chunk, groups)
    is_webvid = "videoid" in first_values and first_values.keys() & {"pagedir", "contenturl"}
    if is_webvid and "references" not in layout.groups and "name" in layout.groups:
        layout.groups["references"] = layout.groups.pop("name")

    if options.use_times is False:
        return layout
    is_explicit = options.use_times or overrides.get("start_s") or overrides.get("end_s")
    try:
        _find_times(layout, chunk, samples, options)
        has_source_times = not is_explicit and (is_published or _names_cut_clips(layout, chunk, samples))
    except _UnclearTimesError:
        if options.refuse_unclear_times:
            raise
        has_source_times = True
    if has_source_times:
        layout.unused_times = [column.name for columns in layout.times.values() for column in columns]
        layout.times = {}
    return layout


def parse_watch_page(url: Any) -> str | None:
    """The video id in the URL of a YouTube page."""
    match = _WATCH_PAGE.match(url) if isinstance(url, str) else None
    return match[1] if match else None


def _are_watch_pages(values: list[Any]) -> bool:
    return bool(values) and all(map(parse_watch_page, values))


def _sample_values(chunk: Chunk, name: str) -> list[Any]:
    """The first values of a column that are not empty."""
    for row_count in (_SAMPLE_SIZE, chunk.row_count):
        values = [value for value in to_python(chunk.columns[name][:row_count]) if value not in (None, "", [], "[]")]
        if values:
            return values[:_SAMPLE_SIZE]
    return []


def _rank_path_groups(groups: list[list[str]], samples: dict[str, list[Any]]) -> list[list[str]]:
    """Columns of paths first, then those of bare names, then empty ones. Counts, spans and web pages are excluded."""
    ranked_groups = []
    for group in groups:
        values = [value for name in group for value in samples[name]]
        is_count = all(re.fullmatch(r"\d+(\.\d+)?", str(value).strip()) for value in values)
        if not values:
            ranked_groups.append((2, group))
        elif is_count:
            if normalize_name(group[0]) in ("path", "uri", "framedir", "framesdir"):  # numbered directories
                ranked_groups.append((1, group))
        elif not _are_watch_pages(values) and not is_span_cell(values[0]):
            is_path = any(get_extension(text) or "/" in text or "\\" in text for text in map(str, values))
            ranked_groups.append((0 if is_path else 1, group))
    return [group for _, group in sorted(ranked_groups, key=lambda pair: pair[0])]


def _keep_exclusive_groups(chunk: Chunk, groups: list[list[str]]) -> list[list[str]]:
    """The first group, and those that only fill its gaps, as when the rows of JSON Lines name their keys differently.

    A column that has a value in the same row as a better one means something else, such as the source's URL.
    """
    if len(groups) == 1:
        return groups
    kept_groups = [groups[0]]
    is_filled = _find_filled_cells(chunk, groups[0][0])
    for group in groups[1:]:
        if is_filled.false_count:
            has_value = _find_filled_cells(chunk, group[0])
            if has_value.true_count and not pc.and_(is_filled, has_value).true_count:
                kept_groups.append(group)
                is_filled = pc.or_(is_filled, has_value)
    return kept_groups


def _find_filled_cells(chunk: Chunk, name: str) -> Any:
    column = chunk.columns[name]
    if isinstance(column, list):
        column = [None if value in (None, "") else "filled" for value in column]
    elif not chunk.is_text:
        return column.is_valid()
    return to_text_array(column).is_valid()


def _find_times(layout: Layout, chunk: Chunk, samples: dict[str, list[Any]], options: TableOptions) -> None:
    role_names = {name for role in layout.groups for name in layout.get_names(role)}
    candidates: dict[str, list[TimeColumn]] = {}
    for name, values in samples.items():
        column = parse_time_name(name)
        if column and name not in role_names and _holds_times(column, values):
            candidates.setdefault(column.kind, []).append(column)
    if offsets := candidates.pop("offset", None):
        if "start" not in candidates:
            candidates["start"] = offsets
        elif normalize_name(candidates["start"][0].name).startswith("onset"):
            candidates.setdefault("end", offsets)

    for kind in ("start", "end"):
        if override := options.overrides.get(f"{kind}_s"):
            name = find_columns(samples, f"{kind}_s", override)[0]
            is_span = any(map(is_span_cell, samples[name]))
            candidates.pop("span", None)
            candidates.pop(kind, None)
            candidates["span" if is_span else kind] = [TimeColumn(name, kind, parse_unit(name))]
    if "end" in candidates or "start" not in candidates:
        candidates.pop("duration", None)  # the length of the whole video

    for kind, columns in candidates.items():
        columns.sort(key=lambda column: column.units_per_second is None)  # frame numbers last
        groups = _keep_exclusive_groups(chunk, [[column.name] for column in columns])
        layout.times[kind] = [column for column in columns if [column.name] in groups]
    layout.fps_column = next((name for name in samples if normalize_name(name) in _FPS_NAMES), None)
    for kind, columns in layout.times.items():
        for column in columns:
            if column.units_per_second is None and (kind == "span" or not layout.fps_column):
                raise _UnclearTimesError(
                    f"the column {column.name!r} holds frame numbers; give it as start and end columns with an "
                    f"`fps` column, convert it to seconds, or set {_IGNORE_TIMES}"
                )
    _check_units(layout)
    _check_unrecognized_times(layout, samples, role_names)


def _check_units(layout: Layout) -> None:
    """Beside `start_ms`, a column named `duration` may be in seconds or in milliseconds."""
    columns = [layout.times[kind][0] for kind in ("start", "end", "duration") if kind in layout.times]
    if len({column.units_per_second for column in columns}) > 1:
        for column in columns:
            if normalize_name(column.name) in ("start", "end", "stop", "duration", "length"):
                raise _UnclearTimesError(
                    f"the unit of the column {column.name!r} is unclear; add `_s` or `_ms` to its name, "
                    f"or set {_IGNORE_TIMES}"
                )


def _holds_times(column: TimeColumn, values: list[Any]) -> bool:
    if column.kind == "span":
        return any(map(is_span_cell, values))
    is_ambiguous_name = normalize_name(column.name) in ("from", "to", "until", "finish", "length", "offset")
    return bool(values) and (not is_ambiguous_name or any(map(is_time_cell, values)))


def _check_unrecognized_times(layout: Layout, samples: dict[str, list[Any]], role_names: set[str]) -> None:
    kinds = layout.times.keys()
    if "span" in kinds or ("start" in kinds and kinds & {"end", "duration"}):
        return
    used_names = role_names | {column.name for columns in layout.times.values() for column in columns}
    for name, values in samples.items():
        if values and name not in used_names and resembles_time(name, values[0]):
            raise _UnclearTimesError(
                f"the column {name!r} looks like a time in the video; set start_column or end_column to its name "
                f"to use it, or {_IGNORE_TIMES}"
            )


def _names_cut_clips(layout: Layout, chunk: Chunk, samples: dict[str, list[Any]]) -> bool:
    """Whether each row's file is already cut, so that the times are positions in the video that it came from."""
    name_columns = layout.get_names("uri") or layout.get_names("item")
    if not name_columns or "start" not in layout.times or "language" in layout.groups:
        return False
    if not layout.has_paths and normalize_name(name_columns[0]) == "clipid":
        return True
    bounds = [layout.times[kind][0].name for kind in ("start", "end") if kind in layout.times]
    rows = zip(*(to_python(chunk.columns[name][:_SAMPLE_SIZE]) for name in [name_columns[0], *bounds]), strict=True)
    if all(_ends_with_times(name, times) for name, *times in rows):
        return True
    paths = samples[name_columns[0]]
    has_source_page = layout.page_column and normalize_name(layout.page_column) in ("url", "videourl")
    is_local = not any("://" in str(path) or parse_list(path) for path in paths)
    if layout.has_paths and has_source_page and is_local and len(set(map(str, paths))) == len(paths):
        raise _UnclearTimesError(
            f"its times may be positions in the files of {name_columns[0]!r} or in the source videos of "
            f"{layout.page_column!r}; set use_times=true to cut the files at them, or {_IGNORE_TIMES}"
        )
    return False


def _ends_with_times(name: Any, times: list[Any]) -> bool:
    """Whether a clip is named after its span, as in MSVD (`VIDEO_5_15`), VATEX and Kinetics (`VIDEO_000005_000015`)."""
    stem = get_stem("".join(extract_texts(name)[:1]))
    match = re.search(r"[_-](\d+(?:\.\d+)?)[_-](\d+(?:\.\d+)?)$", stem)
    if not match or not all(map(is_time_cell, times)):
        return False
    return [float(number) for number in match.groups()] == [parse_seconds(value) for value in times]
