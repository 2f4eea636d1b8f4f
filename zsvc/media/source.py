"""One media file as a seekable stream, wherever it is stored."""

import io
import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import IO

from zsvc.errors import ItemError
from zsvc.store import files

MAX_IN_MEMORY_BYTES = 32 << 20  # a remote file up to this size is fetched whole
MAX_CACHED_BYTES = 2 << 30  # up to this size its blocks are cached on disk, since a video is read more than once
CACHE_BLOCK_BYTES = 8 << 20


class DecodeProgress:
    """Receives the decoder's progress. `DecoderProcess` forwards it to the process that enforces the timeout."""

    def report_progress(self) -> None:
        pass

    @contextmanager
    def report_fetch(self) -> Iterator[None]:
        """The block waits for a store, so `decode_timeout_s` does not apply to it."""
        yield


@contextmanager
def translate_read_errors(url: str) -> Iterator[None]:
    try:
        with files.translate_errors("read", url):
            yield
    except Exception as error:
        raise ItemError("read", files.redact(str(error))) from None


class MediaSource:
    """Has `read`, `seek` and `tell`, but no name: FFmpeg would guess formats and find other files by it."""

    def __init__(self, origin: str | bytes, max_bytes: int, progress: DecodeProgress) -> None:
        self.progress = progress
        self.read_error: ItemError | None = None  # libraries replace a failed read's error with their own, or none
        self.local_path: str | None = None
        self.is_streamed = False
        self.is_directory = False
        self._url = origin if isinstance(origin, str) else ""
        self._cache: IO[bytes] | None = None
        self._cached_blocks: set[int] = set()
        self._position = 0
        with ExitStack() as stack:
            self._file = stack.enter_context(io.BytesIO(origin) if isinstance(origin, bytes) else self._open_url())
            self.size = self._file.seek(0, io.SEEK_END)
            if self.size == 0 and not self.is_directory:
                raise ItemError("decode", "the file is empty")
            if self.size > max_bytes:
                raise ItemError("decode", f"the file has {self.size:,} bytes, over the limit max_bytes={max_bytes}")
            if self.is_streamed and self.size <= MAX_IN_MEMORY_BYTES:
                self._file = io.BytesIO(self._read_file(0, self.size))
                self.is_streamed = False
            elif self.is_streamed and self.size <= MAX_CACHED_BYTES:
                self._cache = stack.enter_context(tempfile.TemporaryFile(prefix="zsvc-"))
            self._open_files = stack.pop_all()

    def _open_url(self) -> IO[bytes]:
        self.is_streamed = not files.is_local(self._url)
        with self._record_read_error():
            if self.is_streamed:
                file = files.open_read(self._url)
                is_empty = file.seek(0, io.SEEK_END) == 0
                self.is_directory = is_empty and files.get_info(self._url)["type"] == "directory"
                return file
            self.local_path = files.resolve_filesystem(self._url)[1]
            self.is_directory = Path(self.local_path).is_dir()
            return io.BytesIO() if self.is_directory else files.open_read(self._url)

    @contextmanager
    def _record_read_error(self) -> Iterator[None]:
        try:
            with self.progress.report_fetch() if self.is_streamed else nullcontext(), translate_read_errors(self._url):
                yield
        except ItemError as error:
            self.read_error = error
            raise

    def _read_file(self, offset: int, count: int) -> bytes:
        with self._record_read_error():
            self._file.seek(offset)
            return self._file.read(count)

    def read_at(self, offset: int, count: int) -> bytes:
        """Read without changing the position."""
        if self.read_error:  # FFmpeg would retry, and wait for the retry timeout each time
            raise self.read_error
        count = min(count, self.size - offset)
        if count <= 0:
            return b""
        if self._cache is None:
            return self._read_file(offset, count)
        for block in range(offset // CACHE_BLOCK_BYTES, (offset + count - 1) // CACHE_BLOCK_BYTES + 1):
            if block not in self._cached_blocks:
                with self._record_read_error():  # the disk may be full
                    self._file.seek(block * CACHE_BLOCK_BYTES)
                    self._cache.seek(block * CACHE_BLOCK_BYTES)
                    self._cache.write(self._file.read(CACHE_BLOCK_BYTES))
                    self._cache.flush()
                self._cached_blocks.add(block)
        return os.pread(self._cache.fileno(), count, offset)

    def read(self, count: int = -1) -> bytes:
        data = self.read_at(self._position, self.size if count < 0 else count)
        self._position += len(data)
        return data

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max((0, self._position, self.size)[whence] + offset, 0)
        return self._position

    def tell(self) -> int:
        return self._position

    def fileno(self) -> int:
        raise io.UnsupportedOperation("fileno")  # as `io` streams without a descriptor do

    def release(self) -> None:
        """Not named `close`, which Pillow and PyAV would call."""
        self._open_files.close()
