"""The input of an evaluation: the captions of a run or a file, with their references."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from zsvc.corpus import References, load_captions, load_references
from zsvc.corpus.columns import normalize_name
from zsvc.corpus.datasets import load_dataset_references
from zsvc.corpus.ids import format_names, format_span_suffix
from zsvc.corpus.tables import read_column_names, read_table
from zsvc.errors import ZsvcError
from zsvc.schema import CAPTIONS
from zsvc.store import files
from zsvc.store.fingerprint import compute_json_digest
from zsvc.store.run import Run

MAX_ROWS = 10_000_000
MAX_CHARACTERS = 10_000
_RUN_COLUMNS = ("id", "segment", "caption", "uri", "start_s", "end_s", "flags", "span", "fingerprint", "digest")
# `part` is the name of the run's file that holds the row.
ROWS = pa.schema([*map(CAPTIONS.field, _RUN_COLUMNS), ("part", pa.string())])
_REFERENCE_COLUMNS = ("references", "reference", "refs", "captions")  # none of them can mean the caption to score


@dataclass(frozen=True)
class EvaluationDataset:
    url: str
    rows: pa.Table  # ROWS; the caption of a failed item is null
    references: list[list[str]]  # for every row; empty where it has none
    expected_count: int  # of items
    run: Run | None = None
    reference_keys: Mapping[str, str] = field(default_factory=dict)  # an id -> the references' own id for the item

    @cached_property
    def ids(self) -> list[str]:
        return self.rows["id"].to_pylist()

    @cached_property
    def captions(self) -> list[str]:
        return self.rows["caption"].fill_null("").to_pylist()

    @cached_property
    def is_captioned(self) -> np.ndarray:
        return self.rows["caption"].is_valid().to_numpy(zero_copy_only=False)

    @cached_property
    def is_blank(self) -> np.ndarray:
        """The rows with the flag `blank`, whose caption is empty because they show nothing."""
        flags = self.rows["flags"]
        is_blank = np.zeros(len(flags), bool)
        is_blank[pc.list_parent_indices(flags).filter(pc.equal(pc.list_flatten(flags), "blank")).to_numpy()] = True
        return is_blank

    @cached_property
    def blank_ids(self) -> set[str]:
        """The items whose every segment is blank."""
        blank_row_ids = self.rows["id"].filter(self.is_blank)
        has_content = pc.is_in(blank_row_ids, self.rows["id"].filter(~self.is_blank))
        return set(blank_row_ids.filter(pc.invert(has_content)).to_pylist())

    @cached_property
    def is_compared(self) -> np.ndarray:
        """The rows that are scored against references.

        References describe a whole item. So a blank segment is left out, unless the item has no other kind: then its
        empty caption disagrees with the annotators, and counts.
        """
        has_references = np.array([bool(references) for references in self.references])
        is_blank_item = np.array([item_id in self.blank_ids for item_id in self.ids])
        return has_references & (~self.is_blank | is_blank_item)

    @cached_property
    def has_references(self) -> bool:
        return any(self.references)

    @cached_property
    def captions_digest(self) -> str:
        """Changes with a caption or its media. For rows without a content digest, it equals that of older scores."""
        names = ["id", "segment", "caption"]
        if self.rows["digest"].null_count < len(self.rows):
            names += ["digest", "span"]
        return compute_json_digest([self.rows[name].to_pylist() for name in names])

    @cached_property
    def references_digest(self) -> str:
        return compute_json_digest(self.references)


def open_evaluation_dataset(url: str, references_url: str | None = None, split: str | None = None) -> EvaluationDataset:
    """`url` is a run or a file of captions. `split` selects references for a file; a run has recorded its own."""
    run = Run.find(url)
    rows = _read_run_rows(run) if run else _read_file_rows(url)
    if len(rows) > MAX_ROWS:
        raise ZsvcError(f"There are {len(rows):,} captions, and at most {MAX_ROWS:,} can be scored at once.")
    ids = rows["id"].to_pylist()
    locations = _get_locations(rows)
    references: References | None
    if references_url:
        references = load_references(references_url, None if run else split)
    elif run:
        references = load_references(run.references_url) if run.references_url else None
        locations = dict.fromkeys(ids)  # the run stored its references such that the id alone is enough
    else:
        references = _load_own_references(url)
    references = references or References({})
    keys_by_id = _match_references(locations, references) if references else {}
    matches = [references.listed[keys_by_id[item_id]] if item_id in keys_by_id else [] for item_id in ids]
    for item_id, caption, texts in zip(ids, rows["caption"].to_pylist(), matches, strict=True):
        if max(map(len, [caption or "", *texts])) > MAX_CHARACTERS:
            raise ZsvcError(f"A caption or reference of {item_id!r} is longer than {MAX_CHARACTERS:,} characters.")

    expected_count = len(set(ids))
    if run:
        counts = run.info.get("counts", {})
        expected_count = max(expected_count, counts.get("expected") or 0, counts.get("found") or 0)
    else:  # a file does not list its failures, but its references show what it omits
        expected_count += len({key for key, _ in references.items()} - set(keys_by_id.values()))
    return EvaluationDataset(url, rows, matches, expected_count, run, keys_by_id)


def _match_references(locations: dict[str, str | None], references: References) -> dict[str, str]:
    """The key in `references` of every item that has one. `locations` maps an id to its URI, if known."""
    keys = references.match_keys(list(locations), list(locations.values()))
    keys_by_id = {item_id: key for item_id, key in zip(locations, keys, strict=True) if key is not None}
    if not any(references.listed[key] for key in keys_by_id.values()):
        raise ZsvcError(
            f"No caption has a reference: the captions are for {format_names(list(locations), 3)}, "
            f"and the references for {format_names(list(references.listed), 3)}. They must share ids or file stems."
        )
    return keys_by_id


def _get_locations(rows: pa.Table) -> dict[str, str | None]:
    """Every item's URI, with the suffix of its time span, as `References.match_keys` takes it."""
    locations: dict[str, str | None] = {}
    for item_id, uri, span in zip(*(rows[name].to_pylist() for name in ("id", "uri", "span")), strict=True):
        if uri and span:
            start, _, end = span.partition(",")
            uri += format_span_suffix(float(start), float(end) if end else None)
        locations[item_id] = uri
    return locations


def _load_own_references(url: str) -> References | None:
    """The references in another column of a table of captions. Columns may be numbered, as `reference1`."""
    try:
        column_names = read_column_names(next(read_table(url, ("caption",))))
    except ZsvcError:  # not a table, but a mapping from id to caption
        return None
    base_names = {normalize_name(name).rstrip("0123456789") for name in column_names}
    column = next((name for name in _REFERENCE_COLUMNS if name in base_names), None)
    return load_dataset_references(url, None, {"references": column}) if column else None


def _conform_to_schema(table: pa.Table) -> pa.Table:
    """`table` with the columns of `ROWS`; those that it lacks are null."""
    columns = [
        table[column.name] if column.name in table.column_names else pa.nulls(len(table), column.type)
        for column in ROWS
    ]
    return pa.table(columns, schema=ROWS)


def _read_run_rows(run: Run) -> pa.Table:
    with files.translate_errors("read", run.url):
        captions = run.captions().to_table(columns=[*_RUN_COLUMNS, "__filename"])
        errors = run.errors().to_table(columns=["id", "uri"])
    if not len(captions):
        raise ZsvcError(f"The run {files.redact(run.url)} has no captions to score.")
    captions = captions.append_column("part", pc.replace_substring_regex(captions["__filename"], ".*/", ""))
    errors = errors.group_by("id").aggregate([("uri", "min")]).rename_columns({"uri_min": "uri"})
    failures = errors.filter(pc.invert(pc.is_in(errors["id"], captions["id"].combine_chunks())))
    failures = failures.append_column("segment", pa.array(np.zeros(len(failures), np.int32)))
    rows = pa.concat_tables([_conform_to_schema(captions), _conform_to_schema(failures)])
    return rows.sort_by([("id", "ascending"), ("segment", "ascending")])


def _read_file_rows(url: str) -> pa.Table:
    display_url = files.redact(url)
    with files.translate_errors("read", url):
        if files.get_info(url)["type"] == "directory":
            raise ZsvcError(f"{display_url} is a directory with no run.json. Give a run, or a file of captions.")
    rows = _conform_to_schema(load_captions(url))
    if not len(rows):
        raise ZsvcError(f"{display_url} holds no captions.")
    keys = list(zip(*(rows[name].to_pylist() for name in ("id", "segment", "start_s")), strict=True))
    if repeated_ids := [repr(item_id) for (item_id, *_), count in Counter(keys).items() if count > 1]:
        raise ZsvcError(
            f"{display_url} has several captions for {format_names(repeated_ids)}. "
            "Keep one for each item, or distinguish a video's segments with a `segment` or `start_s` column."
        )
    row_counts: Counter[str] = Counter()
    segments = []
    for item_id, segment, _ in keys:
        segments.append(row_counts[item_id] if segment is None else segment)
        row_counts[item_id] += 1
    return rows.set_column(ROWS.get_field_index("segment"), "segment", pa.array(segments, pa.int32()))
