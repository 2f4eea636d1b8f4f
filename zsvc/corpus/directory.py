"""Opens a listing of files as an input: media with their sidecars and metadata tables, and shards."""

import logging
import os
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import batched, islice

import pyarrow as pa

from zsvc.corpus.columns import TableOptions
from zsvc.corpus.corpus import Corpus, SourceRow, spool_sources
from zsvc.corpus.datasets import HUB_ANNOTATION_FILE
from zsvc.corpus.detection import detect_format, is_archive
from zsvc.corpus.formats import ItemDetails, read_annotations
from zsvc.corpus.ids import format_names, format_span_suffix, get_extension, is_media, strip_extension
from zsvc.corpus.listing import FileEntry
from zsvc.corpus.matching import DetailsEncoder
from zsvc.corpus.metadata import MetadataEncoder
from zsvc.corpus.opening import get_uncompressed_name, split_zip_url, translate_read_errors
from zsvc.corpus.parquet_shards import read_parquet_rows
from zsvc.corpus.references import REFERENCES
from zsvc.corpus.rows import normalize_split_name
from zsvc.corpus.shards import PACK_FORMAT, ShardOptions, is_tar, open_media_file
from zsvc.corpus.sidecars import SIDECAR_TYPES, Sidecars
from zsvc.corpus.spool import Spool
from zsvc.corpus.tables import BATCH_ROWS, PARQUET_TYPES
from zsvc.corpus.tar_shards import sample_tar_keys
from zsvc.errors import ZsvcError
from zsvc.settings import Settings
from zsvc.store.files import is_local, redact
from zsvc.store.threads import map_concurrently

logger = logging.getLogger(__name__)

_METADATA_TABLE = re.compile(r"metadata\.(jsonl|csv|parquet)")  # as in the `datasets` library's folder formats
_SAMPLED_DIRECTORIES = 16
_READ_THREADS = 32


@dataclass
class Listing:
    """A listing's files by kind. Media files, which may be millions, are in a temporary file."""

    media: Spool = field(default_factory=Spool)  # of FileEntry's fields
    media_count: int = 0
    tar_shards: list[FileEntry] = field(default_factory=list)
    sidecar_urls: dict[str, str] = field(default_factory=dict)  # by path
    tables: list[FileEntry] = field(default_factory=list)
    hub_annotations: list[FileEntry] = field(default_factory=list)
    archives: list[FileEntry] = field(default_factory=list)
    ignored: Counter[str] = field(default_factory=Counter)

    def add_entries(self, entries: Iterable[FileEntry], all_are_media: bool = False) -> None:
        for batch in batched(entries, BATCH_ROWS, strict=False):
            media = [entry for entry in batch if self._classify(entry, all_are_media)]
            if media:
                columns = [pa.array(column, pa.string()) for column in zip(*media, strict=True)]
                self.media.add(pa.record_batch(columns, list(FileEntry._fields)))
                self.media_count += len(media)

    def iterate_media(self) -> Iterator[FileEntry]:
        for batch in self.media:
            yield from map(FileEntry, *batch.to_pydict().values(), strict=True)

    def _classify(self, entry: FileEntry, all_are_media: bool) -> bool:
        """Whether `entry` is media. Any other file is recorded here."""
        if is_media(entry.path):
            return True
        if is_tar(entry.path) and not split_zip_url(entry.url):
            self.tar_shards.append(entry)
            return False
        if all_are_media:
            return True
        name = get_uncompressed_name(entry.path)
        extension = get_extension(entry.path)
        if get_extension(name) in ("csv", "tsv", "jsonl", "ndjson", *PARQUET_TYPES):
            self.tables.append(entry)
        if HUB_ANNOTATION_FILE.fullmatch(entry.path.lower()):
            self.hub_annotations.append(entry)
        if is_archive(entry.path) and not split_zip_url(entry.url):
            self.archives.append(entry)
        if extension in SIDECAR_TYPES:
            self.sidecar_urls[f"{entry.path.rpartition('.')[0]}.{extension}"] = entry.url
        elif extension != "parquet" and not _METADATA_TABLE.fullmatch(name):  # Parquet indexes accompany shards
            self.ignored[f".{extension}" if extension else "without an extension"] += 1
        return False


def open_listing(listing: Listing, settings: Settings) -> Corpus:
    """Every media file and tar shard of `listing`."""
    encoder = MetadataEncoder()
    table_rows = _read_metadata_tables(listing, settings, encoder)
    sidecar_batches = Spool()
    captions = Spool()
    reference_count = 0
    if listing.sidecar_urls.keys() - {PACK_FORMAT.manifest_name} or table_rows:
        reference_count = _read_sidecars(listing, table_rows, encoder, sidecar_batches, captions)

    def make_sources() -> Iterator[SourceRow]:
        details_encoder = DetailsEncoder(encoder)
        sidecar_metadata = (
            metadata
            for batch in sidecar_batches
            for metadata in (encoder.encode(batch[0]) if pa.types.is_struct(batch[0].type) else batch[0]).to_pylist()
        )
        for entry in listing.iterate_media():
            metadata = next(sidecar_metadata, None)
            for id, details, _ in table_rows.pop(entry.path, None) or [(entry.path, None, [])]:
                source = details_encoder.make_source(id, entry, details)
                source.metadata = source.metadata or metadata
                yield source
        yield from _make_tar_sources(listing.tar_shards)

    sources = spool_sources(make_sources())
    if table_rows:
        logger.warning(
            "%d files in metadata tables are missing: %s.", len(table_rows), format_names(list(table_rows), 3)
        )
    return Corpus(
        sources.__iter__, captions if reference_count else (), ignored=listing.ignored, metadata_schema=encoder.schema
    )


type _TableRows = dict[str, list[tuple[str, ItemDetails | None, list[str]]]]  # path -> (id, details, references)


def _read_metadata_tables(listing: Listing, settings: Settings, encoder: MetadataEncoder) -> _TableRows:
    """The rows of every `metadata.jsonl`, whose paths are relative to its own directory."""
    rows: _TableRows = defaultdict(list)
    for table in listing.tables if listing.media_count else ():
        if not _METADATA_TABLE.fullmatch(get_uncompressed_name(table.path)):
            continue
        try:
            annotations = read_annotations(
                detect_format(table.url, True), TableOptions.from_settings(settings), encoder
            )
        except ZsvcError as error:
            raise ZsvcError(
                f"{error}. To caption the files without that table, give a glob such as '**/*.mp4'."
            ) from None
        rows_by_id: dict[str, tuple[str, ItemDetails, list[str]]] = {}
        for key, details in annotations.details.items():
            path = posixpath.normpath(posixpath.join(posixpath.dirname(table.path), details.file_name))
            id = path + format_span_suffix(details.start_s, details.end_s)
            if id not in rows_by_id:
                rows_by_id[id] = (id, details, [])
                rows[path].append(rows_by_id[id])
            rows_by_id[id][2].extend(annotations.captions[key])
    return rows


def _read_sidecars(
    listing: Listing, table_rows: _TableRows, encoder: MetadataEncoder, metadata: Spool, captions: Spool
) -> int:
    """Adds a row to `metadata` for each media file and to `captions` for each item. Returns the reference count."""

    def find_urls(path: str) -> dict[str, str]:
        names = (f"{stem}.{extension}" for stem in (strip_extension(path), path) for extension in SIDECAR_TYPES)
        return {name: listing.sidecar_urls[name] for name in names if name in listing.sidecar_urls}

    def read_files(urls: dict[str, str]) -> Sidecars:
        sidecars = Sidecars()
        for name, url in urls.items():
            with translate_read_errors(url), open_media_file(url) as file:
                size = file.seek(0, os.SEEK_END)
                file.seek(0)
                sidecars.add_file(name, file, size)
        return sidecars

    reference_count = 0
    sidecar_count = 0
    for entries in batched(listing.iterate_media(), BATCH_ROWS, strict=False):
        urls = [find_urls(entry.path) for entry in entries]
        sidecar_count += sum(map(len, urls))
        is_remote = any(urls) and not is_local(entries[0].url)
        batch = list(map_concurrently(read_files, urls, _READ_THREADS) if is_remote else map(read_files, urls))
        records = [sidecars.get_metadata() or {} for sidecars in batch]
        names = dict.fromkeys(name for record in records for name in record)
        columns = encoder.add_columns({name: [record.get(name) for record in records] for name in names}, is_text=False)
        metadata.add(pa.record_batch({"metadata": pa.nulls(len(entries)) if columns is None else columns}))
        rows = [
            {"id": id, "references": references or sidecars.get_references()}
            for entry, sidecars in zip(entries, batch, strict=True)
            for id, _, references in table_rows.get(entry.path) or [(entry.path, None, [])]
        ]
        captions.add(pa.RecordBatch.from_pylist(rows, REFERENCES))
        reference_count += sum(len(row["references"]) for row in rows)
    if sidecar_count:
        logger.info("Read %d .txt and .json files beside the media as references and metadata.", sidecar_count)
    return reference_count


def _sample_directories(shards: list[FileEntry]) -> list[list[FileEntry]]:
    shards_by_directory = defaultdict(list)
    for shard in shards:
        shards_by_directory[posixpath.dirname(shard.path)].append(shard)
    return list(islice(shards_by_directory.values(), _SAMPLED_DIRECTORIES))


def _have_common_keys(key_sets: Iterable[set[str]]) -> bool:
    return any(count > 1 for count in Counter(key for keys in key_sets for key in keys).values())


def _make_tar_sources(shards: list[FileEntry]) -> Iterator[SourceRow]:
    """Separate runs of a download tool number their samples alike, so those keys get their shard's directory."""

    def sample_keys(directory_shards: list[FileEntry]) -> set[str]:
        with suppress(ZsvcError), translate_read_errors(directory_shards[0].url):  # it becomes an error row
            return sample_tar_keys(directory_shards[0].url)
        return set()

    directories = _sample_directories(shards)
    keys_repeat = len(directories) > 1 and _have_common_keys(map_concurrently(sample_keys, directories, _READ_THREADS))
    if keys_repeat:
        logger.info("Keys repeat across the shards' directories, so each id begins with its shard's directory.")
    for shard in shards:
        directory = posixpath.dirname(shard.path)
        yield _make_shard_source(shard, ShardOptions(f"{directory}/" if keys_repeat and directory else ""))


def _make_shard_source(shard: FileEntry, options: ShardOptions) -> SourceRow:
    return SourceRow(shard.path, [options.add_to_url(shard.url)], is_shard=True, fingerprint=shard.fingerprint)


def open_parquet_shards(url: str, shards: list[FileEntry], settings: Settings) -> Corpus:
    """Parquet files with embedded media. A split selects files by name (`train-00000.parquet`), or else rows."""
    table_options = TableOptions.from_settings(settings)
    options = ShardOptions(overrides=table_options.overrides, use_times=table_options.use_times)
    if settings.split:
        split = normalize_split_name(settings.split)
        split_shards = [
            shard for shard in shards if split in map(normalize_split_name, re.split(r"[-_./]", shard.path))
        ]
        shards = split_shards or shards
        options = replace(options, split=None if split_shards else split)

    encoder = MetadataEncoder()
    id_sets: list[set[str]] = []
    for shard in (shard for directory_shards in _sample_directories(shards) for shard in directory_shards[:2]):
        with translate_read_errors(shard.url):
            _, rows = read_parquet_rows(shard.url, table_options, encoder, quiet=bool(id_sets))
        if options.split and not any(row["split"] for row in rows):
            raise ZsvcError(f"No file name or `split` column in {redact(url)} names the split {settings.split!r}.")
        id_sets.append({row["id"] for row in rows})
    ids_repeat = _have_common_keys(id_sets)
    if ids_repeat:
        logger.info("Ids repeat across the Parquet files, so each id begins with its file's path.")
    sources = (
        _make_shard_source(shard, replace(options, id_prefix=f"{shard.path}/" if ids_repeat else ""))
        for shard in shards
    )
    return Corpus(spool_sources(sources).__iter__, metadata_schema=encoder.schema)
