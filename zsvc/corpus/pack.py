"""Packs any input into WebDataset shards."""

import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import batched, chain, groupby
from typing import Any

from zsvc.corpus.corpus import Corpus, SourceRow
from zsvc.corpus.datasets import load_references
from zsvc.corpus.ids import format_names
from zsvc.corpus.opening import split_zip_url
from zsvc.corpus.pack_index import READ_THREADS, PackedShards, PackItem, read_pack_items
from zsvc.corpus.references import References
from zsvc.corpus.s3_listing import FINGERPRINT_BATCH_SIZE, add_listed_fingerprints
from zsvc.corpus.shard_item import check_item_size
from zsvc.corpus.shards import PACK_FORMAT, open_media_file
from zsvc.corpus.sources import open_corpus
from zsvc.errors import ItemError, ZsvcError
from zsvc.settings import Settings
from zsvc.store import files
from zsvc.store.artifact import OutputDirectory
from zsvc.store.fingerprint import compute_digest, make_fingerprint
from zsvc.store.retry import RetryPolicy, use_retry_policy
from zsvc.store.run import encode_schema
from zsvc.store.threads import map_concurrently

MAX_IN_MEMORY_BYTES = 2**23  # a larger file is buffered on disk


@dataclass
class PackResult:
    url: str
    items: int = 0  # written by this call, including replacements
    replaced: int = 0  # those of `items` that had changed since they were packed
    kept: int = 0  # in the shards, and not written by this call
    shards: int = 0  # in the directory now
    failed: dict[str, str] = field(default_factory=dict)  # id -> error; retried by the next call
    notes: list[str] = field(default_factory=list)


def pack_shards(
    input: str,
    shards: str,
    settings: Settings | None = None,
    references: str | None = None,
    *,
    shard_items: int = 1000,
    shard_mb: float = 500,
    progress: Callable[[PackResult], None] = lambda _: None,
) -> PackResult:
    """Write `input`'s items, with their ids, references and metadata, to the directory `shards`.

    A later call adds new items and replaces changed ones.
    """
    settings = settings or Settings()
    if shard_items < 1 or not shard_mb > 0:
        raise ZsvcError(f"shard_items ({shard_items}) must be at least 1, and shard_mb ({shard_mb}) above 0.")
    with use_retry_policy(RetryPolicy(settings.store_patience_s)):
        corpus = open_corpus(input, settings)
        captions = corpus.pair_references(load_references(references)) if references else corpus.load_references()
        urls = {"input": input, "annotations": settings.annotations, "references": references}
        manifest = {"split": settings.split} | {key: url and files.make_absolute(str(url)) for key, url in urls.items()}
        directory = OutputDirectory(shards, PACK_FORMAT)
        with directory.lock() as stored_manifest:
            directory.check_resume(stored_manifest or {}, manifest)
            directory.write_manifest({**manifest, "metadata_schema": encode_schema(corpus.metadata_schema)})
            packer = _Packer(directory, captions, settings.max_bytes)
            packer.pack_corpus(corpus, shard_items, shard_mb * 1e6, progress)
        return packer.result


class _Packer:
    def __init__(self, directory: OutputDirectory, references: References | None, max_bytes: int) -> None:
        self._directory = directory
        self._references = references
        self._max_bytes = max_bytes
        self._shards = PackedShards(directory)
        self._seen_ids: set[str] = set()
        self._replacements: dict[str, PackItem] = {}  # for the shard `_replaced_shard`
        self._replaced_shard = 0
        self.result = PackResult(
            directory.display_url, kept=len(self._shards.entries), shards=len(self._shards.numbers)
        )

    def pack_corpus(
        self, corpus: Corpus, max_items: int, max_bytes: float, progress: Callable[[PackResult], None]
    ) -> None:
        new_items = self._select_new_items(self._read_items(corpus))
        for first_item in new_items:
            self._shards.append_shard(self._take_shard_items(chain([first_item], new_items), max_items, max_bytes))
            self.result.shards += 1
            progress(self.result)
        self._write_replacements()
        self._shards.save_fingerprints()
        self.result.notes = corpus.get_notes()
        if removed_ids := [id for id in self._shards.entries if id not in self._seen_ids]:
            self.result.notes.append(
                f"{len(removed_ids):,} packed items are no longer in the input, and stay in the shards: "
                f"{format_names(removed_ids, 5)}."
            )

    def _take_shard_items(self, items: Iterator[PackItem], max_items: int, max_bytes: float) -> Iterator[PackItem]:
        size = 0
        for count, item in enumerate(items, 1):
            yield item
            self.result.items += 1
            size += item.size
            if count >= max_items or size >= max_bytes:
                return

    def _select_new_items(self, items: Iterator[PackItem]) -> Iterator[PackItem]:
        """Also records the failed items, and replaces the changed ones."""
        for item in items:
            if item.id in self._seen_ids:
                item.close()
                raise ZsvcError(f"The id {item.id!r} is in the input twice, again at {files.redact(item.uris[0])}.")
            self._seen_ids.add(item.id)
            entry = self._shards.entries.get(item.id)
            if item.error:
                self.result.failed[item.id] = files.redact(item.error)
            elif entry is None:
                yield item
            elif item.media is None or (item.digest, item.fields_digest) == (entry.digest, entry.fields_digest):
                self._shards.update_fingerprint(item)
                item.close()
            else:
                if entry.shard_number != self._replaced_shard:
                    self._write_replacements()
                    self._replaced_shard = entry.shard_number
                self._replacements[item.id] = item

    def _write_replacements(self) -> None:
        if self._replacements:
            self._shards.replace_items(self._replaced_shard, self._replacements)
            self.result.items += len(self._replacements)
            self.result.replaced += len(self._replacements)
            self.result.kept -= len(self._replacements)
            self._replacements = {}

    def _read_items(self, corpus: Corpus) -> Iterator[PackItem]:
        """The items in the input's order, with several files being read at once."""
        output_prefix = f"{self._directory.url}/"  # the shards may be inside the input
        sources = (source for source in _iterate_sources(corpus) if not source.uris[0].startswith(output_prefix))
        for is_shard, group in groupby(sources, key=lambda source: source.is_shard):
            if is_shard:
                yield from chain.from_iterable(map(self._read_input_shard, group))
            else:
                yield from map_concurrently(self._read_source, group, READ_THREADS)

    def _read_input_shard(self, source: SourceRow) -> Iterator[PackItem]:
        try:
            for item in read_pack_items(source.uris[0], self._max_bytes):
                item.references = self._get_references(item.id) or item.references
                yield item
        except ItemError as error:
            yield PackItem(source.id, source.uris, None, None, [], None, error=str(error))

    def _read_source(self, source: SourceRow) -> PackItem:
        """Reads the media, unless the item is packed and its fingerprint and fields are unchanged."""
        metadata = json.loads(source.metadata or "null")
        references = self._get_references(source.id)
        item = PackItem(source.id, source.uris, source.start_s, source.end_s, references, metadata)
        item.error = source.error
        if item.error:
            return item
        try:
            fingerprints = [source.fingerprint or _request_fingerprint(uri) for uri in item.uris]
            if all(fingerprints):
                item.fingerprint = compute_digest(
                    json.dumps([list(map(files.redact, item.uris)), fingerprints]).encode()
                )
            entry = self._shards.entries.get(item.id)
            is_same_file = entry and item.fingerprint and entry.fingerprint == item.fingerprint
            if not (entry and is_same_file and entry.fields_digest == item.fields_digest):
                self._read_media(item)
        except ZsvcError as error:
            item.error = str(error)
        return item

    def _get_references(self, id: str) -> list[str]:
        return (self._references.get(id) if self._references is not None else None) or []

    def _read_media(self, item: PackItem) -> None:
        media: list[Any] = []
        size = 0
        with ExitStack() as cleanup:
            for uri in item.uris:
                with files.translate_errors("read", uri), open_media_file(uri) as stream:
                    size += stream.seek(0, os.SEEK_END)
                    if size_error := check_item_size(size, self._max_bytes):
                        raise ZsvcError(size_error)
                    stream.seek(0)
                    copy = cleanup.enter_context(tempfile.SpooledTemporaryFile(MAX_IN_MEMORY_BYTES))
                    shutil.copyfileobj(stream, copy, MAX_IN_MEMORY_BYTES)
                media.append(copy)
            cleanup.pop_all()
        item.set_media(media)


def _iterate_sources(corpus: Corpus) -> Iterator[SourceRow]:
    sources = (SourceRow(**row) for batch in corpus.batches() for row in batch.to_pylist())
    for batch in batched(sources, FINGERPRINT_BATCH_SIZE, strict=False):
        add_listed_fingerprints(batch)
        yield from batch


def _request_fingerprint(uri: str) -> str | None:
    if split_zip_url(uri) or "#" in uri:  # possibly embedded media, which has no listing entry
        return None
    with files.translate_errors("read", uri):
        info = files.get_info(uri)
    if info["type"] == "directory":
        raise ZsvcError("a directory of frames cannot be packed; encode it as a video, or caption it in place")
    return make_fingerprint(info)
