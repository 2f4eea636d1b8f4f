"""A directory of scores: `items.parquet` and `summary.parquet`."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from functools import cached_property
from os import PathLike
from typing import Any, Self, override

import numpy as np
import pyarrow as pa

from zsvc.errors import ZsvcError
from zsvc.evaluation.bootstrap import compute_interval
from zsvc.evaluation.metrics import METRICS, Columns
from zsvc.evaluation.metrics.formulas import compute_mean
from zsvc.store import files
from zsvc.store.artifact import ArtifactFormat, OutputDirectory, check_known_keys
from zsvc.store.tables import read_table, write_table

SUMMARY = pa.schema(
    [
        ("metric", pa.string()),
        ("subset", pa.string()),
        ("value", pa.float64()),
        ("items", pa.int64()),  # scored
        ("interval", pa.list_(pa.float64())),  # [low, high] at 95%; null for the vocabulary, and for one item
        ("expected", pa.int64()),
        ("failed", pa.int64()),  # they count as 0 in `value`, or are left out of a perplexity
        ("label", pa.string()),  # see `labels`; empty for an ordinary run
        ("basis", pa.string()),  # the metric model, document frequencies or training captions
    ]
)

type SummaryRow = dict[str, Any]


@dataclass(frozen=True)
class MetricProvenance:
    """What one metric was computed from. The field names are stored keys."""

    expected: int
    basis: str = ""
    captions: str = ""  # digests, which show whether the scores are still valid
    references: str = ""
    value: float | None = None  # for a metric that is not a function of its items' scores


@dataclass
class Scores:
    """One row per caption, and one per item that has none. NaN marks a row that a metric does not apply to."""

    ids: pa.Array
    segments: pa.Array
    label: str = ""
    columns: Columns = field(default_factory=dict)
    failed: dict[str, np.ndarray] = field(default_factory=dict)  # by metric, bool [rows]
    origins: dict[str, MetricProvenance] = field(default_factory=dict)  # by metric

    @property
    def metric_names(self) -> list[str]:
        return [name for name in METRICS if name in self.origins]

    @cached_property
    def _item_index(self) -> tuple[np.ndarray, np.ndarray]:
        """The distinct ids, and every row's index into them."""
        encoded = self.ids.dictionary_encode()
        return encoded.dictionary.to_numpy(zero_copy_only=False), encoded.indices.to_numpy()

    def copy_metric(self, source: Scores, name: str) -> None:
        self.columns[name] = source.columns[name]
        if column := METRICS[name].statistics_column:
            self.columns[column] = source.columns[column]
        self.failed[name] = source.failed[name]
        self.origins[name] = source.origins[name]

    def compute_statistics(self, name: str, row_mask: np.ndarray | bool = True) -> tuple[np.ndarray, np.ndarray]:
        """The ids that a metric applies to within `row_mask`, and their statistics for `Metric.compute_value`.

        The statistics are the formula's own, then the fraction of the item's rows that were scored, then 1. The
        segments of a video are averaged, so that items have equal weight and are resampled whole.
        """
        values = self.columns[name]
        is_applicable = ~np.isnan(values) & row_mask
        is_scored = is_applicable & ~self.failed[name]
        column = METRICS[name].statistics_column
        formula_inputs = self.columns[column] if column else np.column_stack([values, is_applicable])
        row_statistics = np.column_stack([np.where(is_scored[:, None], formula_inputs, 0), is_scored, is_applicable])
        ids, item_indices = self._item_index
        totals = np.column_stack([np.bincount(item_indices, weights, len(ids)) for weights in row_statistics.T])
        has_rows = totals[:, -1] > 0
        return ids[has_rows], totals[has_rows] / totals[has_rows, -1:]

    def list_scored_ids(self, name: str) -> list[str]:
        """The items that a metric applies to and of which no row failed."""
        ids, statistics = self.compute_statistics(name)
        return ids[statistics[:, -2] == 1].tolist()

    def build_summary(self) -> pa.Table:
        return pa.Table.from_pylist([self.summarize_metric(name) for name in self.metric_names], SUMMARY)

    def summarize_metric(
        self, name: str, row_mask: np.ndarray | bool = True, weights: Mapping[str, int] | None = None
    ) -> SummaryRow | None:
        """None when the metric applies to no row in `row_mask`. An item counts as often as `weights` says."""
        origin = self.origins[name]
        ids, statistics = self.compute_statistics(name, row_mask)
        if not len(ids):
            return None
        all_ids, item_indices = self._item_index
        failed_ids = all_ids[np.unique(item_indices[self.failed[name] & row_mask])]
        is_complete = statistics[:, -2] == 1
        if weights:
            statistics = statistics * np.array([[weights[item_id]] for item_id in ids])
        interval = None
        if origin.value is not None:
            value = origin.value
        elif name == "perplexity_median":
            # A resampled median is an order statistic, whose rank is normally distributed around the middle.
            margin = min(0.5, 0.98 / len(statistics) ** 0.5)
            value, *interval = np.quantile(compute_mean(statistics), [0.5, 0.5 - margin, 0.5 + margin]).tolist()
        else:
            value = float(METRICS[name].compute_value(statistics.sum(axis=0)))
            interval = list(compute_interval(statistics, METRICS[name].compute_value))
        return {
            "metric": name,
            "subset": "all",
            "value": value,
            "items": int(statistics[is_complete, -1].sum()),
            "interval": interval if len(ids) > 1 else None,  # one item gives no estimate of the variance
            "expected": origin.expected,
            "failed": sum(weights[item_id] for item_id in failed_ids) if weights else len(failed_ids),
            "label": self.label,
            "basis": origin.basis,
        }

    def to_table(self) -> pa.Table:
        names = self.metric_names
        columns = {"id": self.ids, "segment": self.segments}
        columns |= {name: pa.array(self.columns[name], from_pandas=True) for name in names}
        failed_rows, failed_metrics = np.nonzero(np.column_stack([self.failed[name] for name in names]))
        offsets = np.searchsorted(failed_rows, np.arange(len(self.ids) + 1))
        columns["failed"] = pa.ListArray.from_arrays(offsets, pa.array(names).take(failed_metrics))
        for name, values in self.columns.items():
            if values.ndim == 2:
                columns[name] = pa.FixedSizeListArray.from_arrays(values.ravel(), values.shape[1])
        metadata = {"label": self.label, "metrics": {name: asdict(self.origins[name]) for name in names}}
        return pa.table(columns, metadata={"scores": json.dumps(metadata)})

    @classmethod
    def read(cls, url: str) -> Self | None:
        """The scores in a Parquet file written from `to_table`, or None when there is no such file."""
        table = read_table(url)
        if table is None:
            return None
        if b"scores" not in table.schema.metadata:
            raise ZsvcError(f"{files.redact(url)} is not a table of scores. Choose another output directory.")
        metadata = json.loads(table.schema.metadata[b"scores"])
        check_known_keys(url, metadata, ("label", "metrics"))
        check_known_keys(url, metadata["metrics"], METRICS)
        arrays = {name: table[name].combine_chunks() for name in table.column_names}
        scores = cls(arrays["id"], arrays["segment"], metadata.get("label", ""))
        failed_rows = arrays["failed"].value_parent_indices().to_numpy()
        failed_metrics = arrays["failed"].flatten().to_numpy(zero_copy_only=False)
        for name, origin in metadata["metrics"].items():
            check_known_keys(url, origin, [origin_field.name for origin_field in fields(MetricProvenance)])
            scores.origins[name] = MetricProvenance(**origin)
            scores.columns[name] = arrays[name].to_numpy(zero_copy_only=False)
            scores.failed[name] = np.isin(np.arange(len(table)), failed_rows[failed_metrics == name])
            if column := METRICS[name].statistics_column:
                scores.columns[column] = arrays[column].flatten().to_numpy().reshape(len(table), -1)
        return scores

    def write(self, directory: str) -> pa.Table:
        """Write both files, and return the summary."""
        summary = self.build_summary()
        write_table(f"{directory}/items.parquet", self.to_table())
        write_table(f"{directory}/summary.parquet", summary)
        return summary


class ScoresDirectory(OutputDirectory):
    """Scores are read, extended and written again, so without the lock a concurrent job's metrics would be lost.

    It has no manifest: the format version is in the Parquet metadata.
    """

    def __init__(self, url: str | PathLike[str]) -> None:
        super().__init__(url, ArtifactFormat("scores", manifest_name="", keys=()))

    @override
    def read_manifest(self) -> None:
        return None

    @override
    def _check_is_empty(self) -> None:
        """Other files may share the directory. `read_scores` refuses those that have the name of one of ours."""


def read_scores(directory: str) -> Scores | None:
    """The scores in a directory, or None when it has none yet."""
    read_summary(directory)  # refuses another program's file, before it could be overwritten
    return Scores.read(f"{directory}/items.parquet")


def read_summary(directory: str) -> pa.Table | None:
    return read_table(f"{directory}/summary.parquet")
