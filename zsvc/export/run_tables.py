"""Reads a run's tables in bounded memory, and aligns other tables with its captions."""

import re
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pyarrow.dataset import Dataset, ParquetFileFragment
from pyarrow.fs import LocalFileSystem

from zsvc import schema
from zsvc.errors import ZsvcError
from zsvc.evaluation.metrics import METRICS
from zsvc.store import files
from zsvc.store.run import Run
from zsvc.store.threads import map_concurrently

EVALUATED_PREFIX = "evaluated_"  # of a metric that has the name of a caption column
SIGNAL_COLUMNS = ("width", "height", "fps", "motion", "brightness", "sharpness")
_STORED_INDEX_COLUMNS = ("id", "segment", "start_s", "end_s", "clip_score", "confidence", "flags", *SIGNAL_COLUMNS)


class PartReader:
    """Reads the parts that a table had when it was listed, so a row keeps its index while a job adds parts."""

    def __init__(self, dataset: Dataset) -> None:
        self.schema = dataset.schema
        self._fragments = list(dataset.get_fragments())
        is_local = isinstance(dataset.filesystem, LocalFileSystem)
        self._thread_count = 2 if is_local else 16  # a remote store's latency is per request

    def iter_parts(self, columns: list[str]) -> Iterator[pa.Table]:
        return map_concurrently(lambda part: self._read_part(part, columns), self._fragments, self._thread_count)

    def _read_part(self, fragment: ParquetFileFragment, columns: list[str]) -> pa.Table:
        try:
            return fragment.to_table(self.schema, columns=columns, use_threads=False)
        except (pa.ArrowException, OSError) as error:
            raise ZsvcError(files.redact(f"cannot read {fragment.path}: {error}")) from None


class CaptionReader(PartReader):
    """`index` holds every row's id, flags and numbers, with `words` and `duration_s`. Text is read on request."""

    def __init__(self, run: Run) -> None:
        super().__init__(run.captions())
        columns = [*_STORED_INDEX_COLUMNS, "caption"]
        parts = [_make_index(part) for part in self.iter_parts(columns)]
        self._part_offsets = np.cumsum([0, *map(len, parts)])
        self.index = pa.concat_tables([_make_index(self.schema.empty_table().select(columns)), *parts])

    def __len__(self) -> int:
        return len(self.index)

    def get_values(self, column: str) -> np.ndarray:
        """A numeric column of `index`, with NaN for null."""
        return self.index[column].to_numpy()

    def get_flag_mask(self, flag: str) -> np.ndarray:
        flags = self.index["flags"].combine_chunks()
        mask = np.zeros(len(self), dtype=bool)
        mask[flags.value_parent_indices().filter(pc.equal(flags.flatten(), flag)).to_numpy()] = True
        return mask

    def iter_rows(self, row_indices: np.ndarray, columns: list[str]) -> Iterator[pa.Table]:
        """The rows at `row_indices`, which must be ascending, one part at a time."""
        indices_by_part = np.split(row_indices, np.searchsorted(row_indices, self._part_offsets[1:-1]))

        def read_rows(part_index: int) -> pa.Table:
            part = self._read_part(self._fragments[part_index], columns)
            return part.take(indices_by_part[part_index] - self._part_offsets[part_index])

        part_indices = [part_index for part_index, indices in enumerate(indices_by_part) if len(indices)]
        return map_concurrently(read_rows, part_indices, self._thread_count)

    def iter_sentence_scores(self) -> Iterator[pa.ListArray]:
        """The `sentences` column with only its `clip_score` field, which leaves most of each part unread."""

        def read_scores(fragment: ParquetFileFragment) -> pa.ListArray:
            with fragment.open() as stream:
                part = pq.ParquetFile(stream)
                leaves = [leaf.path for leaf in part.schema if re.fullmatch(r"sentences\..*\.clip_score", leaf.path)]
                return part.read(leaves, use_threads=False)["sentences"].combine_chunks()

        return map_concurrently(read_scores, self._fragments, self._thread_count)


def _make_index(part: pa.Table) -> pa.Table:
    text = pc.utf8_trim_whitespace(part["caption"].fill_null(""))
    word_counts = pc.if_else(pc.equal(text, ""), 0, pc.list_value_length(pc.utf8_split_whitespace(text)))
    durations_s = pc.round(pc.subtract(part["end_s"], part["start_s"]), 6)
    return part.drop_columns("caption").append_column("words", word_counts).append_column("duration_s", durations_s)


def find_row_indices(table: pa.Table, rows: pa.Table) -> pa.ChunkedArray:
    """The index in `table` of each of `rows`, matched by id and segment; null for a row that `table` lacks."""
    return pc.index_in(_make_row_keys(rows), value_set=_make_row_keys(table))


def _make_row_keys(table: pa.Table) -> pa.ChunkedArray:
    segments = pc.fill_null(table["segment"], 0).cast(pa.string())
    return pc.binary_join_element_wise(table["id"].cast(pa.string()), segments, "\0")


def read_item_scores(run: Run, rows: pa.Table) -> dict[str, np.ndarray]:
    """The metrics in `scores/items.parquet` for each of `rows`: NaN where it was not scored, or its scoring failed."""
    url = files.join(run.url, "scores", "items.parquet")
    with files.translate_errors("read", url):
        if not files.exists(url):
            return {}
        with files.open_read(url, block_size=2**16) as stream:
            try:
                return _align_scores(pq.ParquetFile(stream), rows)
            except (pa.ArrowException, KeyError) as error:
                raise ZsvcError(files.redact(f"{url} is damaged ({error}): remove it and evaluate again")) from None


def _align_scores(items: pq.ParquetFile, rows: pa.Table) -> dict[str, np.ndarray]:
    item_indices = find_row_indices(items.read(["id", "segment"]), rows)
    failed_metrics = items.read(["failed"])["failed"].combine_chunks()
    scores = {}
    for metric in METRICS:
        if metric not in items.schema_arrow.names:
            continue
        values = items.read([metric])[metric].cast(pa.float32()).to_numpy().copy()
        values[failed_metrics.value_parent_indices().filter(pc.equal(failed_metrics.flatten(), metric))] = np.nan
        values = pa.array(values).take(item_indices).to_numpy(zero_copy_only=False)
        if not np.isnan(values).all():
            scores[EVALUATED_PREFIX + metric if metric in schema.CAPTIONS.names else metric] = values
    return scores
