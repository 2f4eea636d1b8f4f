"""The rows that an export can write: the run's columns, its scores and its metadata, as one typed table."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa

from zsvc import schema
from zsvc.corpus.run_media import RunMedia
from zsvc.errors import ZsvcError
from zsvc.evaluation.labels import get_run_label
from zsvc.export.metadata import MetadataColumns
from zsvc.export.run_tables import CaptionReader, read_item_scores
from zsvc.export.source_splits import assign_splits, find_source_columns
from zsvc.store import files
from zsvc.store.run import Run

BATCH_ROWS = 32_768
_UNEXPORTED_COLUMNS = ("sentences", "metadata", *schema.CONTENT.names)
_CAPTION_COLUMNS = [name for name in schema.CAPTIONS.names if name not in _UNEXPORTED_COLUMNS]
_DERIVED_COLUMNS = ("duration_s", "words")


def is_finished(run: Run) -> bool:
    return run.info.get("status") == "finished"


class ExportRows:
    """Holds a few numbers for each row. Text and metadata are streamed."""

    def __init__(self, run: Run, media: RunMedia, split_fractions: Mapping[str, float], split_by: str | None) -> None:
        self.run = run
        self.media = media
        self.captions = CaptionReader(run)
        if not len(self.captions):
            raise ZsvcError(f"{files.redact(run.url)} has no captions to export")
        self.scores = read_item_scores(run, self.captions.index)
        self.split_names: list[str] = list(split_fractions)
        self._constants = {}  # in every row, so that they are kept by a file without a card
        if label := get_run_label(run):
            self._constants["run_label"] = label
        if not is_finished(run):
            self._constants["run_status"] = "unfinished"

        fields = [schema.CAPTIONS.field(name) for name in _CAPTION_COLUMNS]
        fields += [self.captions.index.field(name) for name in _DERIVED_COLUMNS]
        fields += [pa.field(name, pa.float32()) for name in self.scores]
        fields += [pa.field(name, pa.string()) for name in self._constants]
        if split_fractions:
            fields.append(pa.field("split", pa.string()))
        self.metadata = MetadataColumns(run, self.captions, [field.name for field in fields])
        self.schema = pa.schema([*fields, *self.metadata.schema])

        self.split_indices: np.ndarray | None = None  # into `split_names`, for each row
        if split_fractions:
            self.split_indices = assign_splits(self._iter_source_keys(split_by), split_fractions)

    def __len__(self) -> int:
        return len(self.captions)

    def iter_batches(self, row_indices: np.ndarray) -> Iterator[pa.Table]:
        """The rows at `row_indices`, which must be ascending, with the columns of `schema`."""
        parts = self.captions.iter_rows(row_indices, [*_CAPTION_COLUMNS, "metadata"])
        offset = 0
        for batch in _rebatch(parts, BATCH_ROWS):
            indices = row_indices[offset : offset + len(batch)]
            offset += len(batch)
            columns = batch.select(_CAPTION_COLUMNS).columns
            columns += self.captions.index.select(_DERIVED_COLUMNS).take(indices).columns
            columns += [pa.array(values[indices], from_pandas=True) for values in self.scores.values()]
            columns += [pa.repeat(value, len(batch)) for value in self._constants.values()]
            if self.split_indices is not None:
                columns.append(pa.array(self.split_names).take(self.split_indices[indices]))
            columns += self.metadata.parse(batch["metadata"], self.metadata.schema.names)
            yield pa.table(columns, schema=self.schema)

    def _iter_source_keys(self, split_by: str | None) -> Iterator[tuple[pa.Table, Sequence[pa.Array]]]:
        names = find_source_columns(self.metadata.schema.names, self.metadata.keys, split_by)
        for part in self.captions.iter_parts(["id", "uri", "digest", "metadata"]):
            yield part, self.metadata.parse(part["metadata"], names)


def _rebatch(tables: Iterator[pa.Table], row_count: int) -> Iterator[pa.Table]:
    """The same rows in tables of `row_count` rows, apart from the last."""
    pending: list[pa.Table] = []
    pending_count = 0
    for table in tables:
        pending.append(table)
        pending_count += len(table)
        while pending_count >= row_count:
            combined = pa.concat_tables(pending)
            yield combined.slice(0, row_count).combine_chunks()
            pending = [combined.slice(row_count)]
            pending_count -= row_count
    if pending_count:
        yield pa.concat_tables(pending).combine_chunks()
