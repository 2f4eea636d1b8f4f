"""Opens annotations as an input: they name the items, whose files are located by stem."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

import pyarrow as pa

from zsvc.corpus.corpus import Corpus, SourceRow, spool_sources
from zsvc.corpus.formats import Annotations, ItemDetails
from zsvc.corpus.ids import VIDEO_EXTENSIONS, format_names, get_extension, is_media
from zsvc.corpus.listing import FileEntry, walk_archive
from zsvc.corpus.metadata import MetadataEncoder
from zsvc.corpus.opening import get_parent, split_zip_url
from zsvc.corpus.references import References
from zsvc.errors import ZsvcError
from zsvc.store.files import redact
from zsvc.text import format_count

type SearchRoot = tuple[str, Callable[[], Iterable[FileEntry]]]  # a URL for messages, and its files


class DetailsEncoder:
    """Makes sources from annotated items, encoding each batch of metadata once."""

    def __init__(self, encoder: MetadataEncoder) -> None:
        self._encoder = encoder
        self._encoded_batches: dict[int, pa.Array] = {}

    def make_source(self, item_id: str, entry: FileEntry, details: ItemDetails | None) -> SourceRow:
        if details is None:
            return SourceRow(item_id, [entry.url], fingerprint=entry.fingerprint)
        metadata = None
        if details.metadata is not None:
            batch_key = id(details.metadata)
            if batch_key not in self._encoded_batches:
                self._encoded_batches[batch_key] = self._encoder.encode(details.metadata)
            metadata = self._encoded_batches[batch_key][details.metadata_index].as_py()
        error = details.error and redact(details.error)
        return SourceRow(
            item_id, [entry.url], False, details.start_s, details.end_s, entry.fingerprint, metadata, error
        )


def match_files(
    annotations: Annotations,
    annotations_url: str,
    encoder: MetadataEncoder,
    roots: Sequence[SearchRoot],
    keep_unlisted: bool = False,
) -> Corpus:
    """The annotated items that have a file in the first root that has any. `keep_unlisted` adds its other media."""
    ids_by_name = defaultdict(list)
    for id in annotations.captions:
        details = annotations.details.get(id)
        has_span = details is not None and (details.start_s, details.end_s) != (None, None)
        ids_by_name[details.file_name if details and has_span else id].append(id)
    aliases = {name[2:]: name for name in ids_by_name if name.startswith("v_")}  # ActivityNet's prefix
    names = References({name: [] for name in ids_by_name}, aliases | annotations.aliases)

    for root_url, list_files in _add_archive_roots(roots):
        entries_by_name, unlisted_entries = _find_files(names, list_files())
        if entries_by_name:
            _check_one_file_per_name(entries_by_name, root_url)
            break
    else:
        ids = list(annotations.captions)
        raise ZsvcError(
            f"Expected {format_count(len(ids))} of {redact(annotations_url)} ({format_names(ids, 3)}) and found 0 in "
            f"{redact(roots[-1][0])}. Check the split, and name the media directory as INPUT or with "
            "`--set media_folder=DIR`. zsvc does not download from YouTube, and does not search shards: "
            "choose the split when you pack."
        )

    details_encoder = DetailsEncoder(encoder)
    sources = []
    missing_ids = []
    for name, (entry,) in entries_by_name.items():
        sources += [details_encoder.make_source(id, entry, annotations.details.get(id)) for id in ids_by_name.pop(name)]
    for id in (id for ids in ids_by_name.values() for id in ids):
        if (details := annotations.details.get(id)) and details.error:
            sources.append(details_encoder.make_source(id, FileEntry(id, annotations_url), details))
        else:
            missing_ids.append(id)
    if keep_unlisted:
        sources += [details_encoder.make_source(entry.path, entry, None) for entry in unlisted_entries]
        missing_ids = []
    return Corpus(
        batches=spool_sources(sources).__iter__,
        captions=annotations.to_references() or (),
        expected=None if keep_unlisted else len(annotations.captions),
        missing=missing_ids,
        metadata_schema=encoder.schema,
    )


def _add_archive_roots(roots: Sequence[SearchRoot]) -> Iterator[SearchRoot]:
    """After the files of each root, the members of its zip archives."""
    for url, list_files in roots:
        yield url, list_files
        yield url, partial(_walk_archives, list_files)


def _walk_archives(list_files: Callable[[], Iterable[FileEntry]]) -> Iterator[FileEntry]:
    for entry in list_files():
        if get_extension(entry.path) == "zip" and not split_zip_url(entry.url):
            yield from walk_archive(entry.url)


def _find_files(names: References, entries: Iterable[FileEntry]) -> tuple[dict[str, list[FileEntry]], list[FileEntry]]:
    """The media files and directories of frames by name, and the media files that have no name."""
    entries_by_name: dict[str, list[FileEntry]] = {}
    frame_directories: dict[str, dict[FileEntry, None]] = defaultdict(dict)
    unlisted_entries = []
    for entry in entries:
        if not is_media(entry.path):
            continue
        name = names.find_key(entry.path, entry.url)
        if name is not None:
            entries_by_name.setdefault(name, []).append(entry)
            continue
        directory = entry.path.rpartition("/")[0]
        is_frame = directory and get_extension(entry.path) not in VIDEO_EXTENSIONS and not split_zip_url(entry.url)
        if is_frame and (name := names.find_key(directory)) is not None:
            frame_directories[name][FileEntry(directory, get_parent(entry.url))] = None
        else:
            unlisted_entries.append(entry)
    for name, directories in frame_directories.items():
        entries_by_name.setdefault(name, list(directories))  # a video is preferred to its extracted frames
    return entries_by_name, unlisted_entries


def _check_one_file_per_name(entries_by_name: dict[str, list[FileEntry]], root_url: str) -> None:
    duplicates = [
        f"{name!r} ({' and '.join(redact(entry.url) for entry in entries)})"
        for name, entries in entries_by_name.items()
        if len(entries) > 1
    ]
    if duplicates:
        raise ZsvcError(f"Duplicate ids in {redact(root_url)}: {format_names(duplicates, 5)}. Keep one file per item.")
