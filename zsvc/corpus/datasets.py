"""Finds a dataset's annotation files, and selects one split from them."""

import re
from dataclasses import replace

from zsvc.corpus.columns import ColumnOverrides, TableOptions
from zsvc.corpus.detection import DetectedFile, detect_format, is_archive, read_text_lines
from zsvc.corpus.formats import Annotations, read_annotations
from zsvc.corpus.ids import format_names, parse_coco_id
from zsvc.corpus.listing import is_directory, list_archive, list_directory
from zsvc.corpus.metadata import MetadataEncoder
from zsvc.corpus.opening import get_file_name, get_parent, get_uncompressed_name, translate_read_errors
from zsvc.corpus.references import References
from zsvc.corpus.rows import normalize_split_name
from zsvc.corpus.shards import PACK_FORMAT
from zsvc.errors import ZsvcError
from zsvc.store.files import redact

# The Hugging Face copies of MSR-VTT and MSVD, which have a file for each split.
HUB_ANNOTATION_FILE = re.compile(r"(?:msrvtt|msvd)_((?:train|val|test)(?:_\dk)?)\.json")
# In a directory, the annotations are the files of the first pattern that matches any. A group is the file's split.
_ANNOTATION_FILES = [
    r"\w*videodatainfo\w*\.json",
    r"msrvtt_data\.json",
    r"sents_(train|val|test)\w*\.txt",
    r"allvideodescriptions\.txt",
    r".*(?:video_corpus|video description corpus)\.csv",
    r"flickr8k\.token\.txt",
    r"dataset_(?:coco|flickr8k|flickr30k)\.json",
    r"captions_((?:train|val)20\d\d)\.json",
    HUB_ANNOTATION_FILE.pattern,
    r"youcookii_annotations_\w+\.json",
    r"vatex_(?:public_)?(training|validation|test)\w*(?:\.\d)?\.json",
    r"references\.(?:json|jsonl|csv|parquet)",
    r"(train|val_[12])\.json",  # ActivityNet Captions
]
_SPLIT_LISTS = {
    r"(train|val|test)_list\.txt": "{}",
    r"flickr_8k\.(train|dev|test)images\.txt": "{}",
    r"karpathy_(train|val|test)_images\.txt": "karpathy_{}",
    r"msrvtt_(jsfusion)_test\.csv": "{}",
}
_S2VT_MAPPING = r"youtube_(?:video_to_id_)?mapping\.txt"
ANNOTATION_DIRECTORY = re.compile(r".*(annotations?|captions|_text|_datasets)(_trainval20\d\d)?(\.zip)?", re.IGNORECASE)


class MissingSplitError(ZsvcError):
    """The annotations do not define the requested split."""


def load_references(url: str, split: str | None = None) -> References:
    """The reference captions in a file, or in a dataset's directory or zip archive."""
    return require_captions(load_dataset_references(str(url), split), str(url), split)


def require_captions(references: References, url: str, split: str | None) -> References:
    if not references:
        raise ZsvcError(
            f"{redact(url)} holds no reference captions{f' for the split {split!r}' if split else ''}. "
            "A table needs a header, such as `id,caption`."
        )
    return references


def load_dataset_references(url: str, split: str | None, overrides: ColumnOverrides | None = None) -> References:
    """Every item of a split, with or without captions."""
    return load_annotations(url, split, TableOptions(overrides or {}, refuse_unclear_times=False)).to_references()


def load_annotations(
    source: str | DetectedFile, split: str | None, options: TableOptions, encoder: MetadataEncoder | None = None
) -> Annotations:
    """One split of a file, of a dataset's directory or archive, or of the captions beside a split's list of names."""
    url = source if isinstance(source, str) else source.url
    nearby_urls = None
    file_urls = [url]
    if is_directory(url) or is_archive(url):
        nearby_urls = list_dataset_files(url)
        file_urls = find_annotation_files(nearby_urls) or _find_pack_indexes(nearby_urls)
        if not file_urls:
            raise ZsvcError(f"{redact(url)} holds no annotation file that zsvc knows by name. Give the file itself.")
    elif is_split_list(url):
        nearby_urls = _list_siblings(url)
        file_urls = find_annotation_files(nearby_urls)
        split = split or _get_list_split(url)
    if len(file_urls) > 1 and get_uncompressed_name(file_urls[0]).startswith("dataset_"):
        raise ZsvcError(redact(f"{url} holds several datasets. Give one of {format_names(file_urls)}."))

    split_name = normalize_split_name(split) if split else None
    split_urls = [file_url for file_url in file_urls if split_name in _get_file_splits(file_url)]
    if len(versions := {_get_file_splits(file_url)[0] for file_url in split_urls}) > 1:
        raise ZsvcError(f"The split {split!r} is ambiguous in {redact(url)}. Choose {' or '.join(sorted(versions))}.")
    if isinstance(source, DetectedFile):
        annotations = read_annotations(source, options, encoder)
    else:
        annotations = load_files(split_urls or file_urls, options, encoder)
    if any(re.fullmatch(r"vid\d+", id) for id in annotations.captions):
        _restore_msvd_names(annotations, nearby_urls or _list_siblings(url))
    if split_name is None or split_urls:
        return annotations

    ids = annotations.splits.get(split_name)
    if ids is None:
        sibling_urls = nearby_urls or _list_siblings(url)
        list_urls = {name: sibling_url for sibling_url in sibling_urls if (name := _get_list_split(sibling_url))}
        ids = _read_split_ids(split_name, list_urls, annotations.to_references())
        if ids is None:
            file_splits = (name for file_url in file_urls for name in _get_file_splits(file_url))
            names = ", ".join(sorted({*annotations.splits, *list_urls, *file_splits}))
            remedy = f"It has {names}." if names else "It names no splits, so leave `split` unset."
            raise MissingSplitError(f"{redact(url)} has no split {split!r}. {remedy}")
    return replace(annotations, captions={id: annotations.captions.get(id, []) for id in ids})


def load_files(urls: list[str], options: TableOptions, encoder: MetadataEncoder | None) -> Annotations:
    has_header = any(options.overrides.values())
    return _merge_annotations([read_annotations(detect_format(url, has_header), options, encoder) for url in urls])


def is_dataset(url: str) -> bool:
    """Whether `url` stands for annotations in other files: a directory, an archive or a split's list of names."""
    return is_directory(url) or is_archive(url) or is_split_list(url)


def is_split_list(url: str) -> bool:
    """A published list of names whose captions are in a file beside it."""
    is_list = _get_list_split(url) and get_uncompressed_name(url).endswith(".txt")
    return bool(is_list and find_annotation_files(_list_siblings(url)))


def list_dataset_files(url: str) -> list[str]:
    """The files of an archive, or of a directory and its annotation subdirectories."""
    return list_archive(url) if is_archive(url) else list_directory(url, ANNOTATION_DIRECTORY)


def find_annotation_files(urls: list[str]) -> list[str]:
    urls_by_name = {get_uncompressed_name(url): url for url in urls}  # a file and its compressed copy count once
    for pattern in _ANNOTATION_FILES:
        if names := sorted(filter(re.compile(pattern).fullmatch, urls_by_name)):
            return [urls_by_name[name] for name in names]
    return []


def _find_pack_indexes(urls: list[str]) -> list[str]:
    if PACK_FORMAT.manifest_name not in map(get_file_name, urls):
        return []
    return [url for url in urls if re.fullmatch(r"\d+\.parquet", get_file_name(url))]


def _list_siblings(url: str) -> list[str]:
    try:
        return list_directory(get_parent(url))
    except ZsvcError:  # a web server need not list its directories
        return []


def _get_file_splits(url: str) -> list[str]:
    """The split that a whole file belongs to by its name, then its short form: `val2017` and `val`."""
    for pattern in _ANNOTATION_FILES:
        match = re.fullmatch(pattern, get_uncompressed_name(url))
        if match and match.groups():
            return [normalize_split_name(match[1]), normalize_split_name(re.split(r"[_\d]", match[1])[0])]
    return []


def _get_list_split(url: str) -> str | None:
    for pattern, template in _SPLIT_LISTS.items():
        if match := re.fullmatch(pattern, get_uncompressed_name(url)):
            return normalize_split_name(template.format(match[1]))
    return None


def _read_split_ids(split: str, list_urls: dict[str, str], references: References) -> list[str] | None:
    def read_ids(list_name: str) -> list[str]:
        url = list_urls[list_name]
        if get_uncompressed_name(url).endswith(".csv"):
            names = list(read_annotations(detect_format(url)).captions)
        else:
            names = [line.split()[0] for line in read_text_lines(url)]
        return [references.find_key(name) or name.rpartition("/")[2] for name in names]

    if split in list_urls:
        return read_ids(split)
    if split == "test" and "karpathy_test" in list_urls:
        return read_ids("karpathy_test")
    if split == "karpathy_train" and {"karpathy_val", "karpathy_test"} <= list_urls.keys():
        held_out_ids = {*read_ids("karpathy_val"), *read_ids("karpathy_test")}
        return [id for id in references.listed if id not in held_out_ids]
    return None


def _merge_annotations(parts: list[Annotations]) -> Annotations:
    """An item in several files keeps the captions of the first: COCO 2017 repeats the images of 2014."""
    merged, *other_parts = parts
    seen_keys = {parse_coco_id(id) or id for id in merged.captions} if other_parts else set()
    for part in other_parts:
        for id, captions in part.captions.items():
            if (key := parse_coco_id(id) or id) not in seen_keys:
                seen_keys.add(key)
                merged.captions[id] = captions
        for name, ids in part.splits.items():
            merged.splits[name] += ids
        merged.aliases |= part.aliases
        merged.sources |= part.sources
        for id, details in part.details.items():
            merged.details.setdefault(id, details)
    return merged


def _restore_msvd_names(annotations: Annotations, nearby_urls: list[str]) -> None:
    """S2VT calls the clips vid1 to vid1970; the mapping beside its captions has their file names."""
    for url in nearby_urls:
        if re.fullmatch(_S2VT_MAPPING, get_uncompressed_name(url)):
            with translate_read_errors(url):
                names = {number: name for name, number in map(str.split, read_text_lines(url))}
            annotations.captions = {names.get(id, id): captions for id, captions in annotations.captions.items()}
            annotations.aliases |= names
            return
