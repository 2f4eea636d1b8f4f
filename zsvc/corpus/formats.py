"""Parses one file of annotations, in any format that `detection` recognizes."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from itertools import dropwhile
from typing import Any

import pyarrow as pa

from zsvc.corpus.cells import extract_captions, to_text
from zsvc.corpus.columns import TableOptions
from zsvc.corpus.detection import DetectedFile, FileFormat, read_text_lines, split_caption_line
from zsvc.corpus.ids import format_names, parse_coco_id, parse_youtube_id
from zsvc.corpus.layout import parse_watch_page
from zsvc.corpus.metadata import MetadataEncoder
from zsvc.corpus.opening import get_file_name, translate_read_errors
from zsvc.corpus.references import References, get_source_video
from zsvc.corpus.rows import RowBatch, RowReader, normalize_split_name
from zsvc.corpus.tables import read_chunks
from zsvc.store.files import redact


@dataclass(slots=True)
class ItemDetails:
    """What a table says about an item besides its captions."""

    file_name: str  # the name by which its file is located; several spans share one
    start_s: float | None = None
    end_s: float | None = None
    metadata: pa.StructArray | None = None  # of the item's batch
    metadata_index: int = 0
    error: str | None = None


@dataclass
class Annotations:
    captions: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    splits: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))  # a split's name -> its ids
    aliases: dict[str, str] = field(default_factory=dict)
    sources: dict[str, str] = field(default_factory=dict)
    details: dict[str, ItemDetails] = field(default_factory=dict)  # only when read with a `MetadataEncoder`

    def to_references(self) -> References:
        return References(dict(self.captions), self.aliases, self.sources)


def read_annotations(
    file: DetectedFile, options: TableOptions | None = None, encoder: MetadataEncoder | None = None
) -> Annotations:
    """With `encoder`, the annotations are an input: a table's times, other columns and invalid rows are kept."""
    with translate_read_errors(file.url):
        if file.is_tabular:
            return _parse_table(file, options or TableOptions(refuse_unclear_times=False), encoder)
        if file.format is FileFormat.CAPTION_LINES:
            return _parse_caption_lines(file.url)
        if file.format is FileFormat.CAPTION_MAP:
            annotations = Annotations()
            for id, captions in file.document.items():
                annotations.captions[redact(id.strip())] += extract_captions(captions)
            return annotations
        try:
            return _parse_msrvtt(file.document) if file.format is FileFormat.MSRVTT else _parse_coco(file.document)
        except (KeyError, TypeError) as error:
            raise ValueError(f"it resembles COCO's or MSR-VTT's format, but an entry lacks {error}") from None


def _to_id(value: Any) -> str:
    return redact(to_text(value) or "")


def _parse_msrvtt(document: dict[str, Any]) -> Annotations:
    annotations = Annotations()
    for video in document["videos"]:
        id = _to_id(video["video_id"])
        annotations.captions[id] = []
        if split := video.get("split"):
            annotations.splits[normalize_split_name(split)].append(id)
        if url := video.get("url"):
            annotations.sources[id] = parse_watch_page(url) or redact(url)
    for sentence in document.get("sentences", ()):
        annotations.captions[_to_id(sentence["video_id"])] += extract_captions(sentence["caption"])
    return annotations


def _parse_coco(document: dict[str, Any]) -> Annotations:
    annotations = Annotations()
    ids_by_number = {}
    for image in document.get("images", ()):
        number = _to_id(image.get("id", image.get("cocoid")))
        id = _to_id(image.get("file_name") or image.get("filename") or image["id"])
        ids_by_number[number] = id
        annotations.captions[id] += extract_captions(image.get("sentences"))
        if number and str(parse_coco_id(id)) != number:
            annotations.aliases[number] = id
        if split := normalize_split_name(image.get("split", "")):
            for name in {split, "train" if split == "restval" else split}:  # the literature trains on restval too
                annotations.splits[name].append(id)
                annotations.splits[f"karpathy_{name}"].append(id)
    for annotation in document.get("annotations", ()):
        number = _to_id(annotation["image_id"])
        annotations.captions[ids_by_number.get(number, number)] += extract_captions(annotation["caption"])
    return annotations


def _parse_caption_lines(url: str) -> Annotations:
    annotations = Annotations()
    for line in dropwhile(lambda line: not split_caption_line(line), read_text_lines(url)):
        pair = split_caption_line(line)
        if pair is None and len(line.split()) > 1:
            raise ValueError(f"the line {redact(line)!r:.100} is not a name, a tab and a caption")
        id, caption = pair or (line, "")
        annotations.captions[redact(id)] += extract_captions(caption)
    return annotations


def _parse_table(file: DetectedFile, options: TableOptions, encoder: MetadataEncoder | None) -> Annotations:
    chunks = read_chunks(file.url, options.overrides, file.document)
    batches = list(RowReader(options, encoder).read_batches(file.url, chunks))
    # A table of zsvc's results numbers the segments of an item, which keep the item's id.
    has_segments = not encoder and any(
        "segment" in batch.column_names and "span" not in batch.layout.times for batch in batches
    )
    qualify_spans = not has_segments and _has_ids_with_several_spans(batches)
    annotations = Annotations()
    ids_by_location: dict[str, dict[str, None]] = defaultdict(dict)  # the values are ordered sets
    for batch in batches:
        layout = batch.layout
        if not (layout.get_id_role(options) or layout.has_paths or layout.page_column):
            names = format_names(batch.column_names, 30)
            raise ValueError(f"it has no id column (id, video_id, image_id or path), only {names}")
        is_msvd_corpus = not layout.has_paths and {"item", "language"} <= layout.groups.keys() and layout.times
        metadata = batch.items["metadata"] if "metadata" in batch.items.schema.names else None
        rows = batch.items.select([name for name in batch.items.schema.names if name != "metadata"]).to_pylist()
        for index, (id, row) in enumerate(zip(batch.make_ids(qualify_spans).to_pylist(), rows, strict=True)):
            if is_msvd_corpus:
                id = _make_msvd_name(row)
                row |= {"id": id, "start_s": None, "end_s": None, "span_suffix": "", "error": None}
                if id is None:
                    continue
            if id is None and row["references"]:
                row["error"] = row["error"] or f"the caption {row['references'][0]!r:.100} has no id"
            if row["error"]:
                row["error"] = f"row {row['row']}: {row['error']}"
                if not encoder and not (id and row["span_suffix"]):  # the captions of an empty span match no item
                    raise ValueError(row["error"])
                if id is None or not row["span_suffix"]:
                    id = f"{id or get_file_name(file.url)}#row={row['row']}"
                    row |= {"id": id, "location": None, "span_suffix": ""}
            if id is None:
                continue
            annotations.captions[id] += row["references"]
            if row["split"]:
                annotations.splits[normalize_split_name(row["split"])].append(id)
            if row["page_id"]:
                annotations.sources[id] = row["page_id"]
            file_name = row["location"].removesuffix(row["span_suffix"]) if row["location"] else row["id"]
            location = file_name if has_segments else file_name + row["span_suffix"]
            if location != id:
                ids_by_location[location][id] = None
            if encoder:
                details = ItemDetails(file_name, row["start_s"], row["end_s"], metadata, index, row["error"])
                annotations.details.setdefault(id, details)
    _add_locations(annotations, ids_by_location)
    return annotations


def _has_ids_with_several_spans(batches: list[RowBatch]) -> bool:
    pairs: set[tuple[str, str]] = set()
    for batch in batches:
        if batch.layout.times:
            items = batch.items.select(["id", "span_suffix", "in_list"]).to_pydict()
            pairs.update(
                (id, suffix) for id, suffix, in_list in zip(*items.values(), strict=True) if id and not in_list
            )
    return any(count > 1 for count in Counter(id for id, _ in pairs).values())


def _make_msvd_name(row: dict[str, Any]) -> str | None:
    """The clip of a row of MSVD's original corpus; None for other languages and for ids that a spreadsheet damaged."""
    name = f"{row['id']}_{to_text(row['start_s'])}_{to_text(row['end_s'])}"
    return name if row["language"] == "English" and parse_youtube_id(name) else None


def _add_locations(annotations: Annotations, ids_by_location: dict[str, dict[str, None]]) -> None:
    """Make each location an alias of its id. Ids that only number the captions of one file become its aliases."""
    merged_ids = {}
    for location, ids in ids_by_location.items():
        first_id = next(iter(ids))
        if len(ids) == 1:
            annotations.aliases[location] = first_id
        elif all(id.isdecimal() for id in ids):
            merged_ids.update(dict.fromkeys(ids, location))
        else:  # different items in one file: the path names none of them
            for id in ids:
                annotations.sources.setdefault(id, get_source_video(location))
    for id, location in merged_ids.items():
        annotations.captions[location] += annotations.captions.pop(id)
        annotations.aliases[id] = location
        if id in annotations.details:
            annotations.details.setdefault(location, annotations.details.pop(id))
    for name, split_ids in annotations.splits.items():
        annotations.splits[name] = [merged_ids.get(id, id) for id in split_ids]
