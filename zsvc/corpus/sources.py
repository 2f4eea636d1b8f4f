"""Determines what kind of input a URL is, and opens it."""

from collections.abc import Callable, Iterable
from contextlib import closing
from functools import partial
from itertools import chain
from typing import Any

from zsvc.corpus.columns import TableOptions
from zsvc.corpus.corpus import Corpus
from zsvc.corpus.datasets import (
    ANNOTATION_DIRECTORY,
    find_annotation_files,
    is_split_list,
    list_dataset_files,
    load_annotations,
    load_files,
)
from zsvc.corpus.detection import TEXT_FILE_TYPES, DetectedFile, FileFormat, detect_format, is_archive
from zsvc.corpus.directory import Listing, open_listing, open_parquet_shards
from zsvc.corpus.ids import format_names
from zsvc.corpus.layout import infer_layout
from zsvc.corpus.listing import (
    FileEntry,
    expand_pattern,
    is_directory,
    is_pattern,
    split_pattern,
    walk_archive,
    walk_directory,
)
from zsvc.corpus.manifest import open_manifest
from zsvc.corpus.matching import SearchRoot, match_files
from zsvc.corpus.metadata import MetadataEncoder
from zsvc.corpus.opening import (
    get_file_name,
    get_file_type,
    get_outer_url,
    get_parent,
    make_absolute_file_url,
    open_file,
    split_zip_url,
    translate_read_errors,
)
from zsvc.corpus.parquet_shards import find_media_column
from zsvc.corpus.rows import normalize_split_name
from zsvc.corpus.shards import PACK_FORMAT
from zsvc.corpus.tables import PARQUET_TYPES, open_parquet, read_chunks
from zsvc.errors import ZsvcError
from zsvc.settings import Settings
from zsvc.store.artifact import OutputDirectory
from zsvc.store.files import get_info, is_local, make_absolute, redact
from zsvc.store.fingerprint import make_fingerprint
from zsvc.store.run import decode_schema


def open_corpus(input: str, settings: Settings) -> Corpus:
    """Lists the input. Raises ZsvcError if it is missing, empty or malformed."""
    url = str(input)
    if not url.strip():
        raise ZsvcError("The input's name is empty.")
    if is_pattern(url):
        directory, pattern = split_pattern(url)
        directory = make_absolute(directory)
        return _open_files(url, directory, partial(expand_pattern, directory, pattern), settings, pattern)
    if is_directory(url):
        directory = make_absolute(url)
        return _open_files(url, directory, partial(walk_directory, directory), settings)

    with translate_read_errors(url):
        info = get_info(get_outer_url(url))
    url = make_absolute_file_url(url)
    if is_archive(url):
        if find_annotation_files(list_dataset_files(url)) and not settings.annotations:
            return _open_annotations(url, settings)
        return _open_files(url, get_parent(url), partial(walk_archive, url), settings)
    entry = FileEntry(get_file_name(url), url, make_fingerprint(info))
    if get_file_type(url) not in TEXT_FILE_TYPES:
        return _open_files(url, get_parent(get_outer_url(url)), lambda: [entry], settings, all_are_media=True)
    if _has_embedded_media(url, settings):
        return open_parquet_shards(url, [entry], settings)
    if is_split_list(url):
        return _open_annotations(url, settings)
    file = detect_format(url, has_header=bool(settings.uri_column))
    return open_manifest([file], settings) if _is_manifest(file, settings) else _open_annotations(file, settings)


def _open_files(
    url: str,
    directory: str,
    list_files: Callable[[], Iterable[FileEntry]],
    settings: Settings,
    pattern: str = "",
    all_are_media: bool = False,
) -> Corpus:
    """The files of a directory, an archive or a pattern, or those of them that a dataset's annotations name."""
    pattern_type = get_file_type(pattern)
    all_are_media |= pattern_type.isalnum() and pattern_type not in (*TEXT_FILE_TYPES, "zip")  # as in `*.h264`
    listing = Listing()
    listing.add_entries(list_files(), all_are_media)
    if not listing.media_count and not listing.tar_shards:
        tables = [table for table in listing.tables if pattern or get_file_type(table.url) in PARQUET_TYPES]
        if tables and _has_embedded_media(tables[0].url, settings):
            return open_parquet_shards(url, tables, settings)
        for archive in listing.archives.copy():
            listing.add_entries(walk_archive(archive.url, f"{archive.path}/"))
            del listing.ignored[".zip"]
        if tables and not listing.media_count:
            return open_manifest([DetectedFile(table.url, FileFormat.TABLE) for table in tables], settings)
        if not listing.media_count:
            hint = (
                " A `*` matches within one directory; `**/*` is recursive." if pattern and "**" not in pattern else ""
            )
            other_files = f" Its other files: {format_names(list(listing.ignored))}." if listing.ignored else ""
            raise ZsvcError(f"{redact(url)} has no videos, images or shards.{hint}{other_files}")
    if pattern:  # braces are expanded without a listing
        first_url = get_outer_url(next(chain(listing.tar_shards, listing.iterate_media())).url)
        with translate_read_errors(first_url):
            get_info(first_url)

    pack_manifest = _read_pack_manifest(directory, listing, settings)
    encoder = MetadataEncoder()
    options = TableOptions.from_settings(settings)
    roots = [(url, listing.iterate_media)]
    if (settings.annotations or settings.split) and pack_manifest is None:
        annotations_url = settings.annotations or _find_annotations_near(directory, url)
        annotations = load_annotations(annotations_url, settings.split, options, encoder)
        return match_files(annotations, annotations_url, encoder, roots)
    if listing.hub_annotations and not listing.tar_shards:
        annotations = load_files([entry.url for entry in listing.hub_annotations], options, encoder)
        return match_files(annotations, url, encoder, roots, keep_unlisted=True)
    corpus = open_listing(listing, settings)
    if pack_manifest and pack_manifest.get("metadata_schema"):
        corpus.metadata_schema = decode_schema(pack_manifest["metadata_schema"])
    return corpus


def _has_embedded_media(url: str, settings: Settings) -> bool:
    if get_file_type(url) not in PARQUET_TYPES:
        return False
    with translate_read_errors(url), open_file(url) as file:
        return find_media_column(open_parquet(file), TableOptions.from_settings(settings)) is not None


def _read_pack_manifest(directory: str, listing: Listing, settings: Settings) -> dict[str, Any] | None:
    """Shards cannot be filtered without reading them, so a split is chosen when they are packed."""
    is_listed = PACK_FORMAT.manifest_name in listing.sidecar_urls
    is_needed = is_listed or settings.split or settings.annotations or is_local(directory)
    manifest = OutputDirectory(directory, PACK_FORMAT).read_manifest() if listing.tar_shards and is_needed else None
    packed_split = (manifest or {}).get("split") or ""
    if manifest and settings.split and normalize_split_name(settings.split) != normalize_split_name(packed_split):
        contents = f"the split {packed_split!r}" if packed_split else "no particular split"
        raise ZsvcError(f"{redact(directory)} was packed with {contents}. Pack {settings.split!r}, or unset `split`.")
    return manifest


def _find_annotations_near(directory: str, url: str) -> str:
    parent = get_parent(directory)
    for candidate in (directory,) if parent.endswith(":/") else (directory, parent):
        if find_annotation_files(list_dataset_files(candidate)):
            return candidate
    raise ZsvcError(
        f"`split` is set, but no annotation file that zsvc knows is in or beside {redact(url)}. "
        "Name one with `--set annotations=FILE`, or unset `split`."
    )


def _is_manifest(file: DetectedFile, settings: Settings) -> bool:
    """A manifest says where its files are; annotations only name them."""
    if file.format not in (FileFormat.TABLE, FileFormat.LINES):
        return False
    options = TableOptions.from_settings(settings)
    with translate_read_errors(file.url), closing(read_chunks(file.url, options.overrides, file.document)) as chunks:
        first_chunk = next(chunks, None)
        if first_chunk is None:
            return True
        layout = infer_layout(first_chunk, options)
    names_items = "item" in layout.groups or layout.page_column or settings.media_folder
    return layout.has_paths or not names_items


def _open_annotations(source: str | DetectedFile, settings: Settings) -> Corpus:
    url = source if isinstance(source, str) else source.url
    encoder = MetadataEncoder()
    annotations = load_annotations(source, settings.split, TableOptions.from_settings(settings), encoder)
    directories = [make_absolute(settings.media_folder or get_parent(get_outer_url(url)))]
    if not settings.media_folder and ANNOTATION_DIRECTORY.fullmatch(get_file_name(directories[0])):
        directories.append(get_parent(directories[0]))
    roots: list[SearchRoot] = [
        (directory, partial(walk_archive if is_archive(directory) else walk_directory, directory))
        for directory in directories
    ]
    if not settings.media_folder and (is_archive(url) or split_zip_url(url)):
        roots.insert(0, (url, partial(walk_archive, get_outer_url(url))))
    return match_files(annotations, url, encoder, roots)
