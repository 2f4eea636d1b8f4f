"""Reads and writes files at any fsspec URL. Every request is retried on transient errors."""

import errno
import io
import math
import os
import tempfile
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import fsspec
from fsspec import AbstractFileSystem
from fsspec.core import split_protocol, url_to_fs

from zsvc.errors import ZsvcError
from zsvc.store.retry import StoreUnavailableError, call_with_retry, get_http_status, get_retry_policy, use_retry_policy
from zsvc.store.urls import is_local, join, make_absolute, redact

__all__ = ["StoreUnavailableError", "call_with_retry", "is_local", "join", "make_absolute", "redact"]

PARTIAL_SUFFIX = ".partial"  # ends the hidden name of a local file that is still being written
SOCKET_TIMEOUT_S = 15
S3_PART_BYTES = 8 * 2**20
S3_MAX_PART_COUNT = 10_000
RAY_WORKING_DIRECTORY = "/runtime_resources/working_dir_files/"  # where `ray job submit` runs its command
_CLIENT_PACKAGES = ("botocore", "aiohttp", "gcsfs", "google.", "azure.")


def resolve_filesystem(url: str) -> tuple[AbstractFileSystem, str]:
    """The file system and the path in it. Listings are never cached, and a stalled request times out."""
    protocol, path = split_protocol(url)
    if is_local(url):
        return fsspec.filesystem("file"), Path(path).expanduser().absolute().as_posix()
    options: dict[str, Any] = {"use_listings_cache": False}
    configured = fsspec.config.conf.get(protocol, {})
    if protocol in ("s3", "s3a"):
        # botocore's retries would multiply with s3fs's and ours.
        options["config_kwargs"] = {"retries": {"total_max_attempts": 1}, **configured.get("config_kwargs", {})}
    elif protocol in ("http", "https"):
        from aiohttp import ClientTimeout

        timeout = ClientTimeout(sock_connect=SOCKET_TIMEOUT_S, sock_read=SOCKET_TIMEOUT_S)
        options["client_kwargs"] = {"timeout": timeout, **configured.get("client_kwargs", {})}
        options["encoded"] = "%" in url and " " not in url and url.isascii()  # re-quoting would break a signature
    try:
        fs, path = url_to_fs(url, **options)
    except (ImportError, ValueError) as error:
        raise ZsvcError(redact(f"cannot open {url}: {error}")) from None
    if protocol in ("s3", "s3a"):
        fs.retries = 2
    return fs, path


def read_bytes(url: str, start: int | None = None, end: int | None = None) -> bytes:
    fs, path = resolve_filesystem(url)
    options = {"max_concurrency": 1} if "s3" in fs.protocol else {}  # otherwise s3fs first requests the file's size
    return call_with_retry(url, lambda: fs.cat_file(path, start=start, end=end, **options))


def read_limited(url: str, max_bytes: int) -> bytes | None:
    """For a web URL of unknown size, which may be an endless stream. None if it has more than `max_bytes`."""
    fs, path = resolve_filesystem(url)

    def read_stream() -> bytes | None:
        data = bytearray()
        with fs.open(path, "rb", block_size=0) as stream:
            while len(data) <= max_bytes and (chunk := stream.read(2**20)):
                data += chunk
        return bytes(data) if len(data) <= max_bytes else None

    return call_with_retry(url, read_stream)


def get_info(url: str) -> dict[str, Any]:
    """fsspec's `type` and `size`. Unlike `fs.exists`, it distinguishes a missing file from other errors."""
    fs, path = resolve_filesystem(url)
    return call_with_retry(url, lambda: fs.info(path))


def exists(url: str) -> bool:
    try:
        get_info(url)
    except FileNotFoundError, NotADirectoryError:
        return False
    return True


def list_names(url: str) -> list[str]:
    """The sorted names directly inside a directory; none if it is missing."""
    return list(list_entries(url))


def list_entries(url: str) -> dict[str, dict[str, Any]]:
    """fsspec's listing entries for a directory, sorted by name; none if it is missing."""
    fs, path = resolve_filesystem(url)
    try:
        entries = call_with_retry(url, lambda: fs.ls(path, detail=True))
    except FileNotFoundError:
        return {}
    by_path = {entry["name"].rstrip("/"): entry for entry in entries}
    by_path.pop(path.rstrip("/"), None)
    return {child_path.rpartition("/")[2]: by_path[child_path] for child_path in sorted(by_path)}


def remove(url: str) -> None:
    fs, path = resolve_filesystem(url)
    with suppress(FileNotFoundError):
        call_with_retry(url, lambda: fs.rm_file(path))


class _RangeReader(io.RawIOBase):
    """A remote file in which each read is a request that can be retried."""

    def __init__(self, url: str, size: int) -> None:
        self.url = url
        self.size = size
        self.position = 0
        self._retry_policy = get_retry_policy()  # libraries such as Arrow read on threads of their own

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self.position = offset + (0, self.position, self.size)[whence]
        return self.position

    def readall(self) -> bytes:
        return self.read(max(0, self.size - self.position)) or b""

    def readinto(self, buffer: Any) -> int:
        start = self.position
        end = min(self.size, start + len(buffer))
        if start >= end:
            return 0
        with use_retry_policy(self._retry_policy):
            data = read_bytes(self.url, start, end)
        if len(data) == self.size:  # a web server may ignore the range
            data = data[start:end]
        buffer[: len(data)] = data
        self.position += len(data)
        return len(data)


def open_read(url: str, block_size: int = 8 * 2**20) -> IO[bytes]:
    """A seekable stream that resumes at its position after an outage."""
    if is_local(url):
        return Path(resolve_filesystem(url)[1]).open("rb")
    size = get_info(url).get("size")
    if size is None:
        return io.BytesIO(read_bytes(url))
    return io.BufferedReader(_RangeReader(url, size), max(1, min(block_size, size)))


def _publish(url: str, guard: Callable[[], None], upload: Callable[[], None]) -> None:
    def try_upload() -> None:
        guard()
        upload()

    call_with_retry(url, try_upload)


def _choose_s3_part_size(file_size: int) -> int:
    """s3fs holds two copies each of ten parts, which is 1 GB at its default size."""
    return max(S3_PART_BYTES, math.ceil(file_size / S3_MAX_PART_COUNT))


@contextmanager
def open_write(url: str, guard: Callable[[], None] = lambda: None) -> Iterator[IO[bytes]]:
    """A stream whose file appears whole when the block ends, or not at all.

    `guard` runs just before each attempt to publish the file, and may raise to prevent it.
    """
    fs, path = resolve_filesystem(url)
    if not is_local(url):
        with tempfile.TemporaryDirectory(prefix="zsvc-") as directory:
            spool = Path(directory, "upload")
            with spool.open("wb") as stream:
                yield stream
            options = {"chunksize": _choose_s3_part_size(spool.stat().st_size)} if "s3" in fs.protocol else {}
            _publish(url, guard, lambda: fs.put_file(str(spool), path, **options))
        return
    if RAY_WORKING_DIRECTORY in path:
        raise ZsvcError(
            f"cannot write {path}: it is in the copy of --working-dir, which Ray deletes after the job. "
            "Give an absolute path or a URL."
        )
    target = Path(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{uuid.uuid4().hex}{PARTIAL_SUFFIX}")
    try:
        with partial.open("wb") as stream:
            yield stream
        with partial.open("rb+") as written:  # opened again because writers such as tarfile may close theirs
            os.fsync(written.fileno())
        guard()
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def write_bytes(url: str, data: bytes, guard: Callable[[], None] = lambda: None) -> None:
    """Write a whole file or nothing."""
    if is_local(url):
        with open_write(url, guard) as stream:
            stream.write(data)
    else:
        fs, path = resolve_filesystem(url)
        _publish(url, guard, lambda: fs.pipe_file(path, data))


def is_permission_error(error: BaseException | None) -> bool:
    """Whether the credentials are missing, wrong or insufficient."""
    while error is not None:
        is_missing = type(error).__name__ in ("NoCredentialsError", "PartialCredentialsError", "ProfileNotFound")
        if is_missing or isinstance(error, PermissionError) or get_http_status(error) in (401, 403):
            return True
        error = error.__cause__
    return False


@contextmanager
def translate_errors(action: str, url: str) -> Iterator[None]:
    """Turn a storage failure into "cannot ACTION URL: reason", without credentials."""
    try:
        yield
    except ZsvcError:
        raise
    except Exception as error:
        is_denied = is_permission_error(error)
        if not (is_denied or isinstance(error, OSError) or type(error).__module__.startswith(_CLIENT_PACKAGES)):
            raise
        reason = getattr(error, "strerror", None) or str(error)
        if is_denied and not is_local(url):
            reason = f"access denied; check the credentials and their permissions ({error.__cause__ or error})"
        elif isinstance(error, FileNotFoundError):
            reason = "not found; check the path"
        elif getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
            reason += ". Free some space and run the same command again."
        raise ZsvcError(redact(f"cannot {action} {url}: {reason}")) from None
