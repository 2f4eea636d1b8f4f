"""WebVTT: one file for each video, and one cue for each segment."""

import hashlib
import html
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator
from itertools import groupby
from operator import itemgetter
from pathlib import PurePosixPath
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from zsvc.corpus.ids import strip_extension
from zsvc.export.writer import FormatWriter
from zsvc.store import files
from zsvc.store.threads import map_concurrently

_MAX_PATH_PARTS = 16
_MAX_NAME_BYTES = 200


class VttWriter(FormatWriter):
    usage = '# <track kind="descriptions" src="subtitles/NAME.vtt">'
    accepts_images = False
    has_columns = False

    def write_split(self, split: str | None) -> list[str]:
        for _ in map_concurrently(lambda file: files.write_bytes(*file), self._iter_files(split), 16):
            pass
        return []

    def _iter_files(self, split: str | None) -> Iterator[tuple[str, bytes]]:
        # A video's segments may be in several parts, so the cues are sorted in memory.
        batches = self.selection.iter_batches(split)
        table = pa.concat_tables(batch.select(["id", "start_s", "end_s", "caption"]) for batch in batches)
        table = table.sort_by([("id", "ascending"), ("start_s", "ascending")])
        names = make_file_names(pc.unique(table["id"]).to_pylist())
        rows = (row for batch in table.to_batches(4096) for row in batch.to_pylist())
        directory = f"subtitles/{split}" if split else "subtitles"
        for name, (_, video_rows) in zip(names, groupby(rows, key=itemgetter("id")), strict=True):
            text = "WEBVTT\n" + "".join(map(_format_cue, video_rows))
            yield self.directory.stage_file(f"{directory}/{name}"), text.encode()


def _format_cue(row: dict[str, Any]) -> str:
    start_ms = round(row["start_s"] * 1000)
    end_ms = max(round(row["end_s"] * 1000), start_ms + 1)
    line = " ".join((row["caption"] or "").replace("\0", " ").split())  # a blank line would end the cue
    return f"\n{_format_time(start_ms)} --> {_format_time(end_ms)}\n{html.escape(line, quote=False)}\n"


def _format_time(ms: int) -> str:
    return f"{ms // 3_600_000:02d}:{ms // 60_000 % 60:02d}:{ms // 1000 % 60:02d}.{ms % 1000:03d}"


def make_file_names(item_ids: list[str]) -> list[str]:
    """`talks/a.mp4` gives `talks/a.vtt`, which players look for. Names are relative paths and never collide."""
    stems = [_make_stem(item_id) for item_id in item_ids]
    stem_counts = Counter(map(_fold_case, stems))
    names = []
    for item_id, stem in zip(item_ids, stems, strict=True):
        if stem_counts[_fold_case(stem)] > 1:
            stem += "." + hashlib.sha256(item_id.encode()).hexdigest()[:12]
        names.append(f"{stem}.vtt")
    return names


def _fold_case(name: str) -> str:
    """As macOS and Windows compare file names."""
    return unicodedata.normalize("NFC", name).casefold()


def _make_stem(item_id: str) -> str:
    path = PurePosixPath(re.sub(r'[\x00-\x1f<>:"\\|?*]', "_", strip_extension(item_id)).lstrip("/"))
    parts = [re.sub(r"^\.", "_", part) for part in path.parts[-_MAX_PATH_PARTS:]]
    parts = [part.encode()[:_MAX_NAME_BYTES].decode(errors="ignore") for part in parts]
    directories = [re.sub(r"(?i)\.vtt$", "_vtt", part) for part in parts[:-1]]
    return "/".join([*directories, *parts[-1:]]) or "_"
