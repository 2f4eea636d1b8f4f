"""Identifies the content of media: cheaply from its listing entry, and exactly by a digest."""

import hashlib
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from typing import IO, Any

from zsvc.errors import ItemError, ZsvcError
from zsvc.store import files

# fsspec's names for a value that changes whenever the file is written: S3 and HTTP, GCS and Azure, then local files.
_VERSION_KEYS = ("ETag", "etag", "LastModified", "last_modified", "Last-Modified", "mtime")
MAX_BUFFERED_BYTES = 32 * 2**20  # smaller remote media is downloaded once, for both the digest and the decoder
_DIGEST_LENGTH = 32
_COPY_CHUNK_BYTES = 2**20


def make_fingerprint(info: Mapping[str, Any]) -> str | None:
    """ "SIZE:VERSION" for an fsspec info or listing entry, or None when the store reports no version.

    Equal fingerprints imply equal content. Different ones do not imply different content: compare digests for that.
    """
    for key in _VERSION_KEYS:
        if info.get(key) is not None:
            return f"{info.get('size')}:{str(info[key]).strip('"')}"
    return None


def compute_digest(source: str | bytes) -> str:
    """The digest of the file at a URL, or of bytes. It is unchanged when a file is touched or copied."""
    if isinstance(source, bytes):
        return hashlib.sha256(source).hexdigest()[:_DIGEST_LENGTH]
    with files.open_read(source) as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()[:_DIGEST_LENGTH]  # type: ignore[call-overload]


def copy_with_digest(source: IO[bytes], target: IO[bytes]) -> str:
    """Copy `source` to `target`, and return what `compute_digest` gives for the copied bytes."""
    hasher = hashlib.sha256()
    while chunk := source.read(_COPY_CHUNK_BYTES):
        hasher.update(chunk)
        target.write(chunk)
    return hasher.hexdigest()[:_DIGEST_LENGTH]


def compute_json_digest(value: object) -> str:
    """The digest of a JSON value. Scores and checkpoints store it, so it must not change."""
    return compute_digest(json.dumps(value).encode())[:16]


def _combine(values: Sequence[str | None]) -> str | None:
    """One fingerprint or digest for several files, or None if any file has none."""
    if None in values:
        return None
    return values[0] if len(values) == 1 else compute_digest(repr(list(values)).encode())


@lru_cache(64)
def _compute_cached_digest(url: str, fingerprint: str) -> str:
    """For a large file, of which many items may be spans. `fingerprint` is part of the cache key."""
    return compute_digest(url)


@dataclass(frozen=True)
class _Entry:
    """One file of an item."""

    source: str | bytes
    size: int | None  # a web server may not say
    fingerprint: str | None
    is_regular: bool = True  # false for a pipe or a device, which can be read only once
    frame_name: str | None = None  # for a file in a directory of frames

    @property
    def is_remote(self) -> bool:
        return isinstance(self.source, str) and not files.is_local(self.source)

    def download(self) -> bytes | None:
        """None for a stream of unknown size that exceeds MAX_BUFFERED_BYTES."""
        url = str(self.source)
        return files.read_limited(url, MAX_BUFFERED_BYTES) if self.size is None else files.read_bytes(url)

    def compute_digest(self) -> str:
        if isinstance(self.source, str) and self.fingerprint and (self.size or 0) > MAX_BUFFERED_BYTES:
            return _compute_cached_digest(self.source, self.fingerprint)
        return compute_digest(self.source)


class MediaContent:
    """The files of one item: URLs of files or of frame directories, or bytes. Store errors raise `ItemError`.

    Creating it requests only their listing entries. `compute_digest` reads them.
    """

    def __init__(self, sources: Sequence[str | bytes]) -> None:
        self.sources = list(sources)  # for the decoder
        self._entries: list[_Entry] = []
        for source in sources:
            self._entries += [_Entry(source, len(source), None)] if isinstance(source, bytes) else _list_entries(source)
        self.size = sum(entry.size or 0 for entry in self._entries)
        self.fingerprint = _combine([entry.fingerprint for entry in self._entries])

    def compute_digest(self, max_file_bytes: float = math.inf) -> str | None:
        """Small remote files are replaced by their bytes in `sources`, so that they are downloaded only once.

        None where the digest would need a second download and the fingerprint can identify the content instead,
        and for a file over `max_file_bytes`, which the decoder refuses.
        """
        has_frames = any(entry.frame_name for entry in self._entries)
        can_buffer = self.size <= MAX_BUFFERED_BYTES and not has_frames
        if not all(entry.is_regular and (entry.size or 0) <= max_file_bytes for entry in self._entries):
            return None
        if self.fingerprint and not can_buffer and any(entry.is_remote for entry in self._entries):
            return None
        digests = []
        for index, entry in enumerate(self._entries):
            with _translate_to_item_error(entry.source):
                data = entry.download() if entry.is_remote and can_buffer else None
                if data is not None:
                    self.sources[index] = data
                elif entry.size is None:
                    return None
                digest = entry.compute_digest() if data is None else compute_digest(data)
            digests.append(f"{entry.frame_name}:{digest}" if entry.frame_name else digest)
        return _combine(digests)

    def has_content(self, fingerprint: str | None, digest: str | None) -> bool:
        """Whether this is the content that was recorded. The digest decides where there is one."""
        current_digest = self.compute_digest() if digest else None
        if current_digest:
            return current_digest == digest
        return fingerprint is not None and fingerprint == self.fingerprint


def _list_entries(url: str) -> list[_Entry]:
    with _translate_to_item_error(url):
        info = files.get_info(url)
        if info["type"] != "directory":
            return [_Entry(url, info.get("size"), make_fingerprint(info), is_regular=info["type"] == "file")]
        entries = []
        for name, child in files.list_entries(url).items():
            if child["type"] != "directory" and not name.startswith("."):
                version = make_fingerprint(child)
                fingerprint = version and f"{name}:{version}"
                entries.append(_Entry(files.join(url, name), child["size"], fingerprint, frame_name=name))
        return entries


@contextmanager
def _translate_to_item_error(source: str | bytes) -> Iterator[None]:
    try:
        with files.translate_errors("read", source if isinstance(source, str) else ""):
            yield
    except ZsvcError as error:
        raise ItemError("read", str(error)) from error
