"""Item ids: which names are media, which names denote the same item, and duplicate detection."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from zsvc.corpus.spool import Spool
from zsvc.errors import ZsvcError

VIDEO_TYPES = "3g2 3gp asf avi divx dv f4v flv gif m2ts m2v m4v mkv mov mp4 mpeg mpg mts mxf ogv qt ts vob webm wmv y4m"
IMAGE_TYPES = "apng avif bmp heic heif jfif jp2 jpe jpeg jpg pgm png ppm tif tiff webp"
VIDEO_EXTENSIONS = frozenset(VIDEO_TYPES.split())
MEDIA_EXTENSIONS = VIDEO_EXTENSIONS | frozenset(IMAGE_TYPES.split())
AUDIO_EXTENSIONS = frozenset(["aac", "flac", "m4a", "mp3", "ogg", "opus", "wav"])
MEDIA_SUFFIX_PATTERN = rf"\.(?:{'|'.join(sorted(MEDIA_EXTENSIONS))})"

_COCO_STEM = re.compile(r"(?:COCO_(?:train|val|test)20\d\d_)?(000000\d{6})")
_YOUTUBE_CLIP_STEM = re.compile(r"([\w-]{11})_\d+_\d+", re.ASCII)


def strip_query(name: str) -> str:
    """In a local path, `?` is part of the name."""
    return name.partition("?")[0] if "://" in name else name


def get_extension(name: str) -> str:
    _, dot, extension = strip_query(name).rpartition("/")[2].rpartition(".")
    return extension.lower() if dot else ""


def is_media(name: str) -> bool:
    return get_extension(name) in MEDIA_EXTENSIONS


def is_hidden(path: str) -> bool:
    """Dot files (including `._` forks), and the metadata directories of archivers and file servers."""
    return any(part.startswith(".") or part in ("__MACOSX", "@eaDir") for part in path.split("/"))


def strip_extension(name: str) -> str:
    """Removes only a media extension: the dot in the key `clip.v2` is part of the key."""
    root, dot, extension = name.rpartition(".")
    return root if dot and extension.lower() in MEDIA_EXTENSIONS else name


def get_stem(name: str) -> str:
    return strip_extension(name.replace("\\", "/").rpartition("/")[2])


def format_span_suffix(start_s: float | None, end_s: float | None) -> str:
    """The media fragment (`#t=1,3.5`) that distinguishes the spans of one file; empty for a whole file."""
    if start_s is None and end_s is None:
        return ""
    start = repr(float(start_s or 0)).removesuffix(".0")
    end = "" if end_s is None else repr(float(end_s)).removesuffix(".0")
    return f"#t={start},{end}"


def split_span_suffix(name: str) -> tuple[str, str]:
    """The file's name and the suffix that `format_span_suffix` added to it."""
    file_name, marker, times = name.partition("#t=")
    return file_name, marker + times


def parse_coco_id(name: str) -> int | None:
    """The image id in a COCO file name, which is the same in the 2014 and 2017 releases."""
    match = _COCO_STEM.fullmatch(get_stem(name))
    return int(match[1]) if match else None


def make_match_key(name: str) -> str:
    """Equal for all names of one item: its path, its file name, its stem and, in COCO, its number."""
    file_name, span_suffix = split_span_suffix(name)
    stem = get_stem(file_name)
    if stem.endswith(".0") and stem[:-2].isdigit():  # an integer that a spreadsheet converted to a float
        stem = stem[:-2]
    elif match := _COCO_STEM.fullmatch(stem):
        stem = str(int(match[1]))
    return unicodedata.normalize("NFC", stem) + span_suffix


def parse_youtube_id(name: str) -> str | None:
    """The video that an MSVD or VATEX clip (`VIDEO_START_END`) was cut from."""
    match = _YOUTUBE_CLIP_STEM.fullmatch(get_stem(name))
    return match[1] if match else None


class UniqueIds:
    """Finds duplicate ids in a stream. Memory holds an 8-byte hash per id; the ids are in a temporary file."""

    def __init__(self) -> None:
        self._hashes: list[np.ndarray] = []
        self._spool = Spool()

    def add(self, ids: pa.Array | pa.ChunkedArray | Sequence[str]) -> None:
        texts = ids.to_pylist() if isinstance(ids, pa.Array | pa.ChunkedArray) else ids
        self._hashes.append(np.fromiter(map(hash, texts), np.int64, len(texts)))
        self._spool.add(pa.record_batch([pa.array(texts, pa.string())], ["id"]))

    def count_duplicates(self) -> dict[str, int]:
        """The number of occurrences of every id that has more than one."""
        hashes = np.concatenate([np.empty(0, np.int64), *self._hashes])
        hashes.sort()
        collisions = np.unique(hashes[1:][hashes[1:] == hashes[:-1]])
        if not len(collisions):
            return {}
        counts: Counter[str] = Counter()
        for batch, batch_hashes in zip(self._spool, self._hashes, strict=True):
            nearest = collisions[np.searchsorted(collisions, batch_hashes).clip(max=len(collisions) - 1)]
            counts.update(batch["id"].filter(pa.array(nearest == batch_hashes)).to_pylist())
        return {id: count for id, count in counts.items() if count > 1}

    def check(self, input_name: str = "the input", remedy: str = "Give each item its own id.") -> None:
        if duplicates := self.count_duplicates():
            names = format_names([f"{id!r} ({count} times)" for id, count in duplicates.items()])
            raise ZsvcError(f"Duplicate ids in {input_name}: {names}. {remedy}")


def format_names(names: Sequence[str], limit: int = 10) -> str:
    """The first `limit` names, for a message."""
    return ", ".join(names[:limit]) + (f" and {len(names) - limit:,} more" if len(names) > limit else "")
