"""Reads a run directory."""

import base64
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import pyarrow as pa
from pyarrow.fs import FSSpecHandler, LocalFileSystem, PyFileSystem

from zsvc import schema
from zsvc.errors import ZsvcError
from zsvc.settings import Settings
from zsvc.store import files
from zsvc.store.artifact import ArtifactFormat, OutputDirectory, check_known_keys
from zsvc.store.parts import list_parts, read_part
from zsvc.store.retry import get_retry_policy, use_retry_policy

if TYPE_CHECKING:
    from pyarrow.dataset import Dataset

RUN_FORMAT = ArtifactFormat(
    kind="run",
    manifest_name="run.json",
    keys=(
        *("status", "input", "references", "settings", "metadata_schema", "has_redacted_uris"),
        *("models", "packages", "engine", "hardware", "counts", "seconds", "job"),
    ),
    required_keys=("settings",),
)


class _RetryingHandler(FSSpecHandler):
    """Lets Arrow's threads read URLs through `files`, with the retry policy of the thread that created it."""

    def __init__(self, url: str) -> None:
        super().__init__(files.resolve_filesystem(url)[0])
        self._retry_policy = get_retry_policy()

    def open_input_file(self, path: str) -> pa.NativeFile:
        with use_retry_policy(self._retry_policy):
            return pa.PythonFile(files.open_read(path, block_size=2**16), mode="r")

    def normalize_path(self, path: str) -> str:
        return path


def encode_schema(columns: pa.Schema) -> str:
    """For a manifest: Arrow's IPC encoding, in base64."""
    return base64.b64encode(columns.serialize()).decode()


def decode_schema(text: str) -> pa.Schema:
    return pa.ipc.read_schema(pa.py_buffer(base64.b64decode(text)))


@dataclass(frozen=True)
class Run:
    url: str
    info: dict[str, Any]  # run.json

    @classmethod
    def open(cls, url: object) -> Run:
        run = cls.find(url)
        if run is None:
            raise ZsvcError(f"{files.redact(str(url))} is not a run directory: it has no run.json written by zsvc")
        return run

    @classmethod
    def find(cls, url: object) -> Run | None:
        """The run at `url`, or None when something else, or nothing, is there."""
        directory = OutputDirectory(str(url), RUN_FORMAT)
        info = directory.read_manifest()
        return None if info is None else cls(directory.url, info)

    @cached_property
    def settings(self) -> Settings:
        """The recorded settings. A key that this release does not know is an error."""
        stored = self.info["settings"]
        check_known_keys(files.join(self.url, RUN_FORMAT.manifest_name), stored, Settings.__dataclass_fields__)
        values: dict[str, Any] = {
            key: tuple(value) if isinstance(value, list) else value for key, value in stored.items()
        }
        return Settings(**values)

    @property
    def metadata_schema(self) -> pa.Schema:
        """The types of the fields in the `metadata` column's JSON objects."""
        encoded = self.info.get("metadata_schema")
        return decode_schema(encoded) if encoded else pa.schema([])

    @property
    def references_url(self) -> str | None:
        url = files.join(self.url, "references.parquet")
        return url if files.exists(url) else None

    def captions(self) -> Dataset:
        return self._open_dataset("captions", self.list_parts("captions"), schema.CAPTIONS)

    def embeddings(self) -> Dataset:
        """Only the parts whose captions were written too: a job may have been killed between the two."""
        names = set(self.list_parts("embeddings")) & set(self.list_parts("captions"))
        return self._open_dataset("embeddings", sorted(names), schema.EMBEDDINGS)

    def errors(self) -> Dataset:
        return self._open_dataset("errors", self.list_parts("errors"), schema.ERRORS)

    def list_parts(self, table: str) -> list[str]:
        return list_parts(files.join(self.url, table))

    def read_first_rows(self, table: str, count: int, columns: list[str]) -> list[dict[str, Any]]:
        """Unlike a dataset's `head`, it leaves no reads under way, which would abort a process that is exiting."""
        rows: list[dict[str, Any]] = []
        for name in self.list_parts(table):
            rows += read_part(files.join(self.url, table, name), columns)[:count].to_pylist()
            if len(rows) >= count:
                break
        return rows[:count]

    def _open_dataset(self, table: str, part_names: list[str], columns: pa.Schema) -> Dataset:
        import pyarrow.dataset as ds

        urls = [files.join(self.url, table, name) for name in part_names]
        filesystem = LocalFileSystem() if files.is_local(self.url) else PyFileSystem(_RetryingHandler(self.url))
        return ds.FileSystemDataset.from_paths(urls, columns, ds.ParquetFileFormat(), filesystem)
