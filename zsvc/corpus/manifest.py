"""Opens a manifest: a table whose rows say where the files are."""

import logging
import posixpath
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import reduce
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from zsvc.corpus.cells import redact_array
from zsvc.corpus.columns import TableOptions
from zsvc.corpus.corpus import SOURCES, Corpus
from zsvc.corpus.datasets import ANNOTATION_DIRECTORY
from zsvc.corpus.detection import DetectedFile
from zsvc.corpus.ids import UniqueIds, format_names, is_hidden
from zsvc.corpus.metadata import MetadataEncoder
from zsvc.corpus.opening import get_file_name, get_parent, join_path, split_zip_url, translate_read_errors
from zsvc.corpus.references import REFERENCES
from zsvc.corpus.rows import ABSOLUTE_PATH_PATTERN, RowBatch, RowReader, normalize_split_name
from zsvc.corpus.spool import Spool
from zsvc.corpus.tables import read_chunks
from zsvc.errors import ZsvcError
from zsvc.settings import Settings
from zsvc.store.files import is_local, make_absolute, redact

logger = logging.getLogger(__name__)

_SHARD_PATTERN = r"(?i)\.(parquet|pq|tgz|tar(\.(gz|bz2|xz|zst))?)(\?.*)?$"
_SAMPLED_PATHS = 20
_MAX_SEARCHED_DIRECTORIES = 100
_DUPLICATES_REMEDY = (
    "Keep one row per item, or name a column that is unique with `--set id_column=NAME`. "
    "If each row is a caption, give the media directory as INPUT and this file as --references."
)


def open_manifest(parts: Sequence[DetectedFile], settings: Settings) -> Corpus:
    """Reads and checks every row of a manifest's files, and keeps the result in temporary files."""
    if settings.annotations:
        raise ZsvcError(
            "`annotations` goes with a directory of media, not a manifest. For references use --references."
        )
    name = redact(parts[0].url if len(parts) == 1 else get_parent(parts[0].url))
    manifest = _Manifest(settings)
    manifest.read_parts(parts)
    if manifest.has_times and manifest.ids.count_duplicates():  # the id column names the video, not the span
        manifest = _Manifest(settings, qualify_spans=True)
        manifest.read_parts(parts)
    if settings.split and not manifest.row_count:
        splits = format_names(sorted(manifest.split_names))
        raise ZsvcError(f"No row of {name} is in the split {settings.split!r}; it has {splits}.")
    if not manifest.row_count:
        raise ZsvcError(f"The manifest {name} has no rows.")
    if manifest.error_count == manifest.row_count:
        remedy = " If its times are not positions in its files, set use_times=false." if manifest.has_times else ""
        raise ZsvcError(f"No row of {name} is valid. The first is {manifest.first_error}.{remedy}")
    manifest.ids.check(name, _DUPLICATES_REMEDY)
    if manifest.error_count:
        logger.warning("Invalid rows in %s: %d. The first is %s.", name, manifest.error_count, manifest.first_error)
    return Corpus(
        batches=manifest.iterate_sources,
        captions=manifest.captions if manifest.has_captions else (),
        expected=None if manifest.has_shards else manifest.row_count,
        metadata_schema=manifest.encoder.schema,
    )


@dataclass
class _Manifest:
    settings: Settings
    qualify_spans: bool = False
    sources: Spool = field(default_factory=Spool)  # SOURCES, with `metadata` not yet encoded
    captions: Spool = field(default_factory=Spool)
    ids: UniqueIds = field(default_factory=UniqueIds)
    encoder: MetadataEncoder = field(default_factory=MetadataEncoder)
    split_names: set[str] = field(default_factory=set)
    row_count: int = 0
    error_count: int = 0
    first_error: str | None = None
    has_shards: bool = False
    has_captions: bool = False
    has_times: bool = False

    def read_parts(self, parts: Sequence[DetectedFile]) -> None:
        options = TableOptions.from_settings(self.settings)
        reader = RowReader(options, self.encoder, quiet=self.qualify_spans)
        for part in parts:
            base_directory = None
            part_name = get_file_name(part.url) if len(parts) == 1 else redact(part.url)
            with translate_read_errors(part.url):
                for batch in reader.read_batches(part.url, read_chunks(part.url, options.overrides, part.document)):
                    if not batch.layout.has_paths:
                        names = format_names(batch.column_names, 30)
                        raise ValueError(f"it has no column of paths or URLs, only {names}; set uri_column")
                    batch.items = _mark_missing_paths(self._select_split(batch))
                    if len(batch.items):
                        base_directory = base_directory or _find_base_directory(part.url, batch, self.settings)
                        self._add_batch(batch, base_directory, part.url, part_name)

    def iterate_sources(self) -> Iterator[pa.RecordBatch]:
        for batch in self.sources:
            if pa.types.is_struct(batch["metadata"].type):
                batch = batch.set_column(
                    SOURCES.names.index("metadata"), "metadata", self.encoder.encode(batch["metadata"])
                )
            yield batch

    def _select_split(self, batch: RowBatch) -> pa.RecordBatch:
        items = batch.items
        if not self.settings.split:
            return items
        if "split" not in batch.layout.groups:
            raise ValueError("`split` is set, but it has no `split` column")
        spellings = items["split"].drop_null().unique().to_pylist()
        self.split_names.update(map(normalize_split_name, spellings))
        requested = [
            name for name in spellings if normalize_split_name(name) == normalize_split_name(self.settings.split)
        ]
        is_unparsed = pc.and_(items["split"].is_null(), items["error"].is_valid())  # it may belong to any split
        return items.filter(pc.or_(pc.is_in(items["split"], pa.array(requested, pa.string())), is_unparsed))

    def _add_batch(self, batch: RowBatch, base_directory: str, url: str, part_name: str) -> None:
        items = batch.items
        ids = batch.make_ids(self.qualify_spans)
        uris = _resolve_paths(items["paths"], base_directory)
        errors = items["error"]
        if errors.null_count < len(errors):
            row_numbers = items["row"].cast(pa.string())
            errors = redact_array(pc.binary_join_element_wise("row ", row_numbers, ": ", errors, ""))
            # An id that is made from a path or from times may not be unique when those are invalid.
            has_own_id = pc.equal(ids, items["id"]).fill_null(False)
            is_anonymous = pc.and_not(errors.is_valid(), pc.and_not(has_own_id, self.qualify_spans))
            ids = pc.if_else(
                is_anonymous, pc.binary_join_element_wise(ids.fill_null(part_name), row_numbers, "#row="), ids
            )
            uris = pc.if_else(items["location"].is_valid(), uris, pa.scalar([url], uris.type))
            self.error_count += len(errors) - errors.null_count
            self.first_error = self.first_error or errors.drop_null()[0].as_py()
        is_shard = pc.and_(pc.match_substring_regex(pc.list_element(uris, 0), _SHARD_PATTERN), errors.is_null())
        nulls = pa.nulls(len(items), pa.string())
        metadata = items["metadata"] if "metadata" in items.schema.names else nulls
        columns = [ids, uris, is_shard, items["start_s"], items["end_s"], nulls, metadata, errors]
        self.sources.add(pa.record_batch(columns, SOURCES.names))
        self.captions.add(pa.record_batch([ids, items["references"]], schema=REFERENCES))
        self.ids.add(ids)
        self.row_count += len(items)
        self.has_shards |= is_shard.true_count > 0
        self.has_captions |= len(items["references"].flatten()) > 0
        self.has_times |= bool(batch.layout.times)


def _mark_missing_paths(items: pa.RecordBatch) -> pa.RecordBatch:
    """Drops empty rows, and gives an error to other rows without a path."""
    has_path = items["location"].is_valid()
    if not has_path.false_count:
        return items
    columns = [items[name] for name in ("location", "id", "start_s", "end_s", "split", "error")]
    if "metadata" in items.schema.names:
        columns += items["metadata"].flatten()
    has_references = pc.greater(pc.list_value_length(items["references"]), 0)
    has_values = reduce(pc.or_, (column.is_valid() for column in columns), has_references)
    errors = pc.if_else(has_path, items["error"], items["error"].fill_null("it has no path"))
    return items.set_column(items.schema.get_field_index("error"), "error", errors).filter(has_values)


def _find_base_directory(url: str, batch: RowBatch, settings: Settings) -> str:
    """Where relative paths start: beside the manifest, unless its first files are only in another nearby directory."""
    if settings.media_folder:
        return make_absolute(settings.media_folder)
    if not is_local(url):
        return get_parent(url)
    directory = Path(make_absolute(get_parent(url)))
    sampled_paths = batch.items["paths"].flatten()[:_SAMPLED_PATHS].to_pylist()
    paths = [path for path in sampled_paths if not re.match(ABSOLUTE_PATH_PATTERN, path) and len(path.encode()) < 255]

    def has_files(candidate: Path) -> bool:
        return any((candidate / path).exists() for path in paths)

    if not paths or has_files(directory):
        return str(directory)
    candidates = [Path.cwd()]
    if not has_files(Path.cwd()):
        parents = [directory, directory.parent] if ANNOTATION_DIRECTORY.fullmatch(directory.name) else [directory]
        subdirectories = [path for parent in parents for path in parent.glob("*/") if not is_hidden(path.name)]
        candidates = list(filter(has_files, [*parents, *sorted(subdirectories)[:_MAX_SEARCHED_DIRECTORIES]]))
    if len(candidates) > 1:
        names = format_names(list(map(str, candidates)))
        raise ValueError(f"its files are not beside it, but in each of {names}; set media_folder to one")
    if candidates:
        logger.info("The paths in %s are relative to %s (media_folder).", url, candidates[0])
    return str(candidates[0] if candidates else directory)


def _resolve_paths(path_lists: pa.Array, base_directory: str) -> pa.Array:
    paths = path_lists.flatten()
    prefix, _, suffix = join_path(base_directory, "\0").partition("\0")
    is_absolute = pc.match_substring_regex(paths, ABSOLUTE_PATH_PATTERN)
    uris = pc.if_else(is_absolute, paths, pc.binary_join_element_wise(prefix, paths, suffix, ""))
    if pc.any(pc.match_substring_regex(uris, r"/\.\./|^~/")).as_py():
        uris = pa.array(map(_normalize_uri, uris.to_pylist()), pa.string())
    return pa.ListArray.from_arrays(pc.subtract(path_lists.offsets, path_lists.offsets[0]), uris)


def _normalize_uri(uri: str) -> str:
    """An object store does not resolve `..`, and a worker has another `~`."""
    if is_local(uri):
        return make_absolute(uri) if "/../" in uri or uri.startswith("~/") else uri
    if zip_parts := split_zip_url(uri):
        return f"zip://{posixpath.normpath(zip_parts[0])}::{zip_parts[1]}"
    protocol, _, path = uri.partition("://")
    return f"{protocol}://{posixpath.normpath(path)}" if "/../" in path else uri
