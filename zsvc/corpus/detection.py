"""Detects the format of a file of paths, annotations or captions. Every reader starts from its result."""

import csv
import re
from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass
from enum import Enum, auto
from itertools import islice
from typing import Any

from zsvc.corpus.columns import KNOWN_NAMES, normalize_name
from zsvc.corpus.delimited import MAX_TITLE_LINES
from zsvc.corpus.ids import MEDIA_SUFFIX_PATTERN, is_media
from zsvc.corpus.opening import get_file_name, get_file_type, open_text, translate_read_errors
from zsvc.corpus.tables import TABLE_TYPES, UNSUPPORTED_TABLE_TYPES, extract_records, read_document
from zsvc.store.files import redact

TEXT_FILE_TYPES = (*TABLE_TYPES, *UNSUPPORTED_TABLE_TYPES, "token")  # never media
_KAGGLE_HEADER = "image,caption"
_TABBED_LINE = re.compile(r'"?([^\t]+?)(?:#(?:enc#)?\d+)?"?\s*\t(.*)')
# Any other separator requires a name that cannot be the start of a sentence.
_NAMED_LINE = re.compile(rf'"?([\w-]{{11}}_\d+_\d+|vid(?:eo)?\d+|[^\s,;]+{MEDIA_SUFFIX_PATTERN})(?:#\d+)?"?[ ,;](.*)')


class FileFormat(Enum):
    TABLE = auto()  # rows with named columns, in CSV, JSON, JSONL or Parquet
    LINES = auto()  # one string per line or list element: paths for an input, captions for a bank
    KAGGLE_FLICKR = auto()  # Flickr8k's captions.txt on Kaggle: a table with a row per caption
    CAPTION_LINES = auto()  # a name and a caption per line, without a header: S2VT's, Flickr's and MSVD's
    CAPTION_MAP = auto()  # a JSON object from id to captions
    COCO = auto()  # the official files, and Karpathy's for COCO and Flickr
    MSRVTT = auto()


@dataclass(frozen=True)
class DetectedFile:
    url: str
    format: FileFormat
    document: Any = None  # the parsed JSON, if the file is one JSON document

    @property
    def is_tabular(self) -> bool:
        """Whether `tables.read_chunks` reads it."""
        return self.format in (FileFormat.TABLE, FileFormat.LINES, FileFormat.KAGGLE_FLICKR)


def detect_format(url: str, has_header: bool = False) -> DetectedFile:
    """`has_header` says that the user named a column."""
    with translate_read_errors(url):
        if (document := read_document(url)) is not None:
            return DetectedFile(url, _detect_json_format(document), document)
        if has_header or get_file_type(url) not in ("txt", "token", "tsv", "csv"):
            return DetectedFile(url, FileFormat.TABLE)
        return DetectedFile(url, _detect_text_format(url))


def is_archive(url: str) -> bool:
    """A zip of several files, as opposed to one compressed table or shard (`clips.csv.zip`)."""
    return get_file_name(url).lower().endswith(".zip") and get_file_type(url) not in (*TEXT_FILE_TYPES, "tar")


def _detect_json_format(document: Any) -> FileFormat:
    if isinstance(document, list) and all(isinstance(element, str) for element in document):
        return FileFormat.LINES
    if not isinstance(document, dict):
        return FileFormat.TABLE

    def get_first_keys(name: str) -> Any:
        rows = document.get(name)
        return rows[0] if isinstance(rows, list) and rows and isinstance(rows[0], dict) else ()

    if "video_id" in get_first_keys("videos") and ("sentences" in document or "info" in document):
        return FileFormat.MSRVTT
    image_keys = get_first_keys("images")
    is_coco_image_list = "file_name" in image_keys and "info" in document
    if "image_id" in get_first_keys("annotations") or "sentences" in image_keys or is_coco_image_list:
        return FileFormat.COCO
    return FileFormat.CAPTION_MAP if extract_records(document) is None else FileFormat.TABLE


def _detect_text_format(url: str) -> FileFormat:
    file_type = get_file_type(url)
    with closing(read_text_lines(url)) as lines:
        head = list(islice(lines, MAX_TITLE_LINES))
    if file_type == "txt" and head[:1] == [_KAGGLE_HEADER]:
        return FileFormat.KAGGLE_FLICKR
    known_counts = [sum(normalize_name(cell) in KNOWN_NAMES for cell in re.split(r"[\t,;|]", line)) for line in head]
    if _is_caption_lines(head, known_counts, file_type):
        return FileFormat.CAPTION_LINES
    has_header = any(count > 1 for count in known_counts[:5])
    return FileFormat.LINES if file_type == "txt" and not has_header else FileFormat.TABLE


def _is_caption_lines(head: list[str], known_counts: list[int], file_type: str) -> bool:
    """`known_counts` has the number of known column names in each line of `head`."""
    start = next((index for index, line in enumerate(head) if split_caption_line(line)), None)
    if start is None or any(map(is_media, head[: start + 1])):
        return False
    name, caption = split_caption_line(head[start]) or ("", "")
    is_header = any(normalize_name(cell) in KNOWN_NAMES for cell in (name, *caption.split("\t")))
    if is_header or any(known_counts[:start]) or any(count > 1 for count in known_counts[: start + 5]):
        return False
    if file_type == "csv" and (start or any(len(row) != 2 for row in csv.reader(head))):
        return False
    line = f"{redact(head[start])!r:.100}"
    if re.fullmatch(r"[\d.:]+[\s,;-]+[\d.:]+", caption):
        raise ValueError(f"the line {line} may hold times; add a header such as `path,start,end`")
    if "\t" in caption or (" " in name and not is_media(name)):
        raise ValueError(f"without a header a line is a name, a tab and a caption, unlike {line}")
    return True


def split_caption_line(line: str) -> tuple[str, str] | None:
    match = _TABBED_LINE.fullmatch(line) or _NAMED_LINE.fullmatch(line)
    if match is None:
        return None
    caption = match[2].strip()
    is_quoted = caption.startswith('"') and re.fullmatch(r'"([^"]|"")*"', caption)
    return match[1], caption[1:-1].replace('""', '"') if is_quoted else caption


def read_text_lines(url: str) -> Generator[str]:
    """Trimmed lines, without empty lines and comments."""
    with translate_read_errors(url), open_text(url) as text:
        for line in map(str.strip, text):
            if line and line != "#" and not line.startswith(("# ", "##", "```")):
                yield line
