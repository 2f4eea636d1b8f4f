"""Keeps record batches on disk, so that memory does not grow with the input."""

import os
import tempfile
import threading
import weakref
from collections.abc import Iterator

import pyarrow as pa

from zsvc.store.files import translate_errors


class Spool:
    """Batches in a temporary file that is deleted with this object. They can be read repeatedly."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._parts: list[tuple[int, int, pa.Schema]] = []
        self._lock = threading.Lock()
        weakref.finalize(self, self._file.close)

    def add(self, batch: pa.RecordBatch) -> None:
        with self._lock, translate_errors("write to the temporary directory (TMPDIR)", tempfile.gettempdir()):
            offset = self._file.seek(0, os.SEEK_END)
            size = self._file.write(batch.serialize())
            self._file.flush()
            self._parts.append((offset, size, batch.schema))

    def __iter__(self) -> Iterator[pa.RecordBatch]:
        for offset, size, schema in self._parts:
            with self._lock:
                self._file.seek(offset)
                data = self._file.read(size)
            yield pa.ipc.read_record_batch(pa.py_buffer(data), schema)
