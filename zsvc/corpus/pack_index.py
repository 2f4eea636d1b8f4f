"""The shards of a pack directory, and the index that records each item's content."""

import hashlib
import io
import json
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from zsvc.corpus.opening import translate_read_errors
from zsvc.corpus.references import REFERENCES
from zsvc.corpus.shard_item import split_uris
from zsvc.corpus.shards import Sample, make_sample, read_shard, write_shard
from zsvc.errors import ItemError, ZsvcError
from zsvc.store import files
from zsvc.store.artifact import OutputDirectory, check_known_keys
from zsvc.store.fingerprint import compute_digest
from zsvc.store.threads import map_concurrently

INDEX = pa.schema([*REFERENCES, *(pa.field(name, pa.string()) for name in ("fingerprint", "digest", "fields_digest"))])
READ_THREADS = 16


@dataclass
class PackItem:
    id: str
    uris: list[str]
    start_s: float | None
    end_s: float | None
    references: list[str]
    metadata: dict[str, Any] | None
    fingerprint: str | None = None  # of its files' locations and listing entries
    media: list[Any] | None = None  # bytes or temporary files; None if it was not read
    digest: str | None = None  # of `media`
    size: int = 0
    error: str | None = None

    @property
    def fields_digest(self) -> str:
        """Of everything that a sample stores besides its media."""
        times = [None if time_s is None else float(time_s) for time_s in (self.start_s, self.end_s)]
        return compute_digest(json.dumps([times, self.references, self.metadata], sort_keys=True).encode())

    def set_media(self, media: list[Any]) -> None:
        self.media = media
        digests = []
        for data in media:
            file = io.BytesIO(data) if isinstance(data, bytes) else data
            self.size += file.seek(0, os.SEEK_END)
            file.seek(0)
            digests.append(hashlib.file_digest(file, "sha256").hexdigest())
        self.digest = compute_digest(" ".join(digests).encode())

    def close(self) -> None:
        media: list[bytes | IO[bytes]] = self.media or []
        for data in media:
            if not isinstance(data, bytes):
                data.close()


@dataclass(slots=True)
class IndexEntry:
    shard_number: int
    fingerprint: str | None
    digest: str | None
    fields_digest: str


def read_pack_items(uri: str, max_bytes: int | None = None) -> Iterator[PackItem]:
    for item in read_shard(uri, max_bytes):
        pack_item = PackItem(item.id, split_uris(item.uri), item.start_s, item.end_s, item.references, item.metadata)
        pack_item.set_media(item.media)
        pack_item.error = item.error
        yield pack_item


class PackedShards:
    """A shard is the record. Its index is removed before it changes, and rebuilt from it when missing."""

    def __init__(self, directory: OutputDirectory) -> None:
        self._directory = directory
        self._stale_indexes: set[int] = set()
        self.entries: dict[str, IndexEntry] = {}
        with files.translate_errors("read", directory.url):
            self._names = set(files.list_names(directory.url))
        self.numbers = sorted(int(name[:-4]) for name in self._names if re.fullmatch(r"\d+\.tar", name))
        for name in self._names:
            if re.fullmatch(r"\d+\.parquet", name) and name.replace(".parquet", ".tar") not in self._names:
                directory.remove_file(name)
        for number, rows in zip(
            self.numbers, map_concurrently(self._load_index, self.numbers, READ_THREADS), strict=True
        ):
            self._register(number, rows)

    def append_shard(self, items: Iterable[PackItem]) -> None:
        number = self.numbers[-1] + 1 if self.numbers else 0
        self._write_shard(number, items)
        self.numbers.append(number)

    def replace_items(self, number: int, replacements: dict[str, PackItem]) -> None:
        """Rewrite a shard atomically, so that each item is in the directory exactly once at any moment."""

        def merge_items() -> Iterator[PackItem]:
            for item in self._read_shard(number):
                item.fingerprint = self.entries[item.id].fingerprint
                yield replacements.get(item.id, item)

        self._directory.remove_file(f"{number:05d}.parquet")
        self._write_shard(number, merge_items())

    def update_fingerprint(self, item: PackItem) -> None:
        """For an item whose file was touched or moved, so that the next call need not read it."""
        entry = self.entries[item.id]
        if entry.fingerprint != item.fingerprint:
            entry.fingerprint = item.fingerprint
            self._stale_indexes.add(entry.shard_number)

    def save_fingerprints(self) -> None:
        for number in sorted(self._stale_indexes):
            rows = self._read_index(number).to_pylist()
            self._write_index(number, [row | {"fingerprint": self.entries[row["id"]].fingerprint} for row in rows])

    def _write_shard(self, number: int, items: Iterable[PackItem]) -> None:
        rows = []

        def make_samples() -> Iterator[Sample]:
            for item in items:
                fields = {"start_s": item.start_s, "end_s": item.end_s, "metadata": item.metadata}
                yield make_sample(item.id, item.uris, item.media or [], item.references, **fields)
                item.close()
                rows.append(_make_index_row(item))

        write_shard(self._get_url(number, "tar"), make_samples(), self._directory.verify_lock)
        self._write_index(number, rows)
        self._register(number, rows)

    def _load_index(self, number: int) -> list[dict[str, Any]]:
        """An index without digests is rebuilt, like a missing one."""
        if f"{number:05d}.parquet" in self._names:
            index = self._read_index(number)
            if index.schema.names == INDEX.names:
                return index.to_pylist()
        rows = list(map(_make_index_row, self._read_shard(number)))
        self._write_index(number, rows)
        return rows

    def _read_shard(self, number: int) -> Iterator[PackItem]:
        url = self._get_url(number, "tar")
        try:
            for item in read_pack_items(url):
                if item.error:
                    raise ItemError("read", item.error)
                yield item
        except ItemError as error:
            raise ZsvcError(f"{files.redact(url)} is damaged: {error}. Delete it to pack its items again.") from None

    def _read_index(self, number: int) -> pa.Table:
        url = self._get_url(number, "parquet")
        with translate_read_errors(url):
            index = pq.ParquetFile(pa.BufferReader(files.read_bytes(url))).read()
        check_known_keys(url, index.schema.names, INDEX.names)
        return index

    def _write_index(self, number: int, rows: list[dict[str, Any]]) -> None:
        with self._directory.open_write(f"{number:05d}.parquet") as stream:
            pq.write_table(pa.Table.from_pylist(rows, INDEX), stream)

    def _register(self, number: int, rows: list[dict[str, Any]]) -> None:
        for row in rows:
            self.entries[row["id"]] = IndexEntry(number, row["fingerprint"], row["digest"], row["fields_digest"])

    def _get_url(self, number: int, extension: str) -> str:
        return files.join(self._directory.url, f"{number:05d}.{extension}")


def _make_index_row(item: PackItem) -> dict[str, Any]:
    return {name: getattr(item, name) for name in INDEX.names}
