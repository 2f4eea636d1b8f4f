"""The export formats, and the choice of one from the user's option and the output's name."""

from collections.abc import Callable
from pathlib import PurePosixPath

from zsvc.errors import ZsvcError
from zsvc.export import tables
from zsvc.export.selection import Selection
from zsvc.export.shards import WebDatasetWriter
from zsvc.export.subtitles import VttWriter
from zsvc.export.video_folder import VideoFolderWriter
from zsvc.export.writer import FormatWriter
from zsvc.text import suggest_name

DIRECTORY_WRITERS: dict[str, type[FormatWriter]] = {
    "parquet": tables.ParquetWriter,
    "jsonl": tables.JsonlWriter,
    "csv": tables.CsvWriter,
    "coco": tables.CocoWriter,
    "videofolder": VideoFolderWriter,
    "webdataset": WebDatasetWriter,
    "vtt": VttWriter,
}
FILE_WRITERS: dict[str, Callable[[Selection, str], None]] = {
    "parquet": tables.write_parquet,
    "jsonl": tables.write_jsonl,
    "csv": tables.write_csv,
    "coco": tables.write_coco,
}
_FORMATS_BY_SUFFIX = {".parquet": "parquet", ".jsonl": "jsonl", ".csv": "csv", ".json": "coco"}
_UNSUPPORTED_SUFFIXES = (".tar", ".vtt", ".gz", ".zip", ".tsv", ".xlsx", ".srt", ".mp4")
_OTHER_SPELLINGS = {"webvtt": "vtt", "wds": "webdataset"}


def is_single_file(url: str) -> bool:
    return _get_suffix(url) in _FORMATS_BY_SUFFIX


def resolve_format(requested: str | None, url: str) -> str:
    suffix = _get_suffix(url)
    implied = _FORMATS_BY_SUFFIX.get(suffix)
    name = (requested or implied or "parquet").lower()
    name = _OTHER_SPELLINGS.get(name, name)
    if name not in DIRECTORY_WRITERS:
        hint = suggest_name(name, DIRECTORY_WRITERS)
        raise ZsvcError(f"there is no format {requested!r}.{hint} The formats are {', '.join(DIRECTORY_WRITERS)}.")
    if implied not in (None, name) or suffix in _UNSUPPORTED_SUFFIXES:
        raise ZsvcError(
            f"{name} cannot be written as one {suffix} file. Name a directory and a format, "
            "or a file that ends in .parquet, .jsonl, .csv or .json (COCO)."
        )
    return name


def _get_suffix(url: str) -> str:
    return PurePosixPath(url).suffix.lower()
