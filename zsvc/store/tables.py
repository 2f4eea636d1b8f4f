"""Parquet files with a format version, at any URL."""

import pyarrow as pa
import pyarrow.parquet as pq

from zsvc.errors import ZsvcError
from zsvc.store import files

FORMAT_VERSION = 1
_VERSION_KEY = b"zsvc_format_version"


def write_table(url: str, table: pa.Table) -> None:
    metadata = {**(table.schema.metadata or {}), _VERSION_KEY: str(FORMAT_VERSION)}
    sink = pa.BufferOutputStream()
    pq.write_table(table.replace_schema_metadata(metadata), sink)
    with files.translate_errors("write", url):
        files.write_bytes(url, sink.getvalue().to_pybytes())


def read_table(url: str) -> pa.Table | None:
    """None when there is no such file."""
    with files.translate_errors("read", url):
        if not files.exists(url):
            return None
        data = files.read_bytes(url)
    name = files.redact(url)
    try:
        table = pq.ParquetFile(pa.BufferReader(data)).read()
        version = int((table.schema.metadata or {})[_VERSION_KEY])
    except pa.ArrowInvalid, KeyError:
        raise ZsvcError(f"{name} is damaged or was not written by zsvc. Move it, or choose another output.") from None
    if version > FORMAT_VERSION:
        raise ZsvcError(f"{name} was written by a newer zsvc (format {version}). Upgrade zsvc.")
    return table
