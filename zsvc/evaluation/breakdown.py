"""Scores by subset of the noun-pair splits, and by the frequency of the pair.

A group of test captions is scored in two ways. By item: every item that has such a caption, against all its
references. By caption: every such caption, as its item's sole reference.
"""

from collections import Counter
from typing import Any, Self

import numpy as np
import pyarrow as pa

from zsvc.corpus import References
from zsvc.corpus.ids import format_names
from zsvc.errors import ZsvcError
from zsvc.evaluation.dataset import EvaluationDataset
from zsvc.evaluation.metrics import METRICS
from zsvc.evaluation.scores import SUMMARY, SummaryRow, read_scores
from zsvc.evaluation.scoring import NGRAM_SCORERS, DatasetScorer, ScoringPlan, count_distinct_words
from zsvc.splits.table import Splits, find_splits
from zsvc.store import files
from zsvc.store.tables import read_table, write_table
from zsvc.text import format_count

BY_CAPTION = "_captions"  # the suffix of a group's name when it is scored by caption

type MetricTable = dict[str, dict[str, SummaryRow]]  # metric -> subset or frequency band -> row


def _match_rows(dataset: EvaluationDataset, splits: Splits) -> np.ndarray:
    """[matches, 2]: the index of every dataset row with that of every row of `splits` for the same item."""
    rows_by_id: dict[str, list[Any]] = {}
    for split_row, item_id in enumerate(splits.rows["id"].to_pylist()):
        rows_by_id.setdefault(item_id, []).append(split_row)
    # The splits were made from annotations, so they name an item as its references do.
    names = [dataset.reference_keys.get(item_id, item_id) for item_id in dataset.ids]
    lookup = References(rows_by_id)
    keys = zip(lookup.match_keys(names), lookup.match_keys(dataset.ids), strict=True)
    matches = [
        (dataset_row, split_row)
        for dataset_row, (reference_key, own_key) in enumerate(keys)
        for split_row in rows_by_id.get(reference_key or own_key or "", [])
    ]
    return np.array(matches, int).reshape(-1, 2)


class Breakdown:
    def __init__(self, scorer: DatasetScorer, splits: Splits, matches: np.ndarray, directory: str) -> None:
        self.item_scorer = scorer
        self.splits = splits
        self.directory = directory
        self.dataset_rows, self.split_rows = matches.T
        dataset = scorer.dataset
        references = [[text] for text in splits.rows["caption"].take(self.split_rows).to_pylist()]
        rows = dataset.rows.take(self.dataset_rows)
        by_caption = EvaluationDataset(dataset.url, rows, references, dataset.expected_count, dataset.run)
        stored_scores = read_scores(f"{directory}/by_caption")
        self.caption_scorer = DatasetScorer(
            by_caption, scorer.options, stored_scores, scorer.documents, scorer.tokenizer
        )
        if unmatched_count := len(set(dataset.ids) - set(by_caption.ids)):
            scorer.warnings.append(f"Not in the splits, and so in no subset: {format_count(unmatched_count)}.")

    @classmethod
    def find(cls, scorer: DatasetScorer, directory: str) -> Self | None:
        """By the splits in the options, or else by those that the directory's scores were last broken down by."""
        splits_url = scorer.options.splits
        splits = find_splits(splits_url or directory)
        if splits is None:
            if splits_url:
                raise ZsvcError(f"There are no splits at {files.redact(splits_url)}. `zsvc splits` writes them.")
            return None
        matches = _match_rows(scorer.dataset, splits)
        if len(matches):
            return cls(scorer, splits, matches, directory)
        if not splits_url:
            return None
        caption_ids = format_names(scorer.dataset.ids, 3)
        split_ids = format_names(splits.rows["id"].unique().to_pylist(), 3)
        raise ZsvcError(
            f"No caption is in the splits: the captions are for {caption_ids}, and the splits for {split_ids}. "
            "They must share ids or file stems."
        )

    def score_captions(self, plan: ScoringPlan) -> None:
        """Score by caption, with the n-gram metrics in `plan` that succeeded by item."""
        errors = self.item_scorer.errors
        self.caption_scorer.score_texts(
            {scorer: names for scorer, names in plan.items() if scorer in NGRAM_SCORERS and not errors.keys() & names}
        )
        errors |= {f"{name} by caption": reason for name, reason in self.caption_scorer.errors.items()}

    def write(self, summary: pa.Table) -> pa.Table:
        """Write the scores by frequency, and `summary` with the subsets added, which is returned."""
        from zsvc.evaluation.plots import plot_frequency

        self.splits.write(self.directory)
        if self.caption_scorer.scores.origins:
            write_table(f"{self.directory}/by_caption/items.parquet", self.caption_scorer.scores.to_table())
        summary = pa.Table.from_pylist(
            summary.to_pylist() + self._summarize_groups(self.splits.get_subset_masks()), SUMMARY
        )
        write_table(f"{self.directory}/summary.parquet", summary)
        band_rows = self._summarize_groups(self.splits.get_band_masks())
        write_table(f"{self.directory}/frequency.parquet", pa.Table.from_pylist(band_rows, SUMMARY))
        if image := plot_frequency(_build_frequency_table(band_rows)):
            with files.translate_errors("write", self.directory):
                files.write_bytes(f"{self.directory}/frequency.png", image)
        return summary

    def _summarize_groups(self, groups: dict[str, np.ndarray]) -> list[SummaryRow]:
        """`groups` are masks over the rows of the splits."""
        by_item = [row for group, mask in groups.items() for row in self._summarize_by_item(group, mask)]
        by_caption = [row for group, mask in groups.items() for row in self._summarize_by_caption(group, mask)]
        return by_item + by_caption

    def _summarize_by_item(self, group: str, split_mask: np.ndarray) -> list[SummaryRow]:
        dataset = self.item_scorer.dataset
        scores = self.item_scorer.scores
        row_mask = np.isin(np.arange(len(dataset.rows)), self.dataset_rows[split_mask[self.split_rows]])
        expected_count = len(self.splits.rows["id"].filter(split_mask).unique())
        rows = []
        for name in scores.metric_names:
            if row := scores.summarize_metric(name, row_mask):
                if name == "vocabulary":
                    row["value"] = count_distinct_words(dataset.captions[index] for index in np.flatnonzero(row_mask))
                rows.append(row | {"subset": group, "expected": expected_count})
        return rows

    def _summarize_by_caption(self, group: str, split_mask: np.ndarray) -> list[SummaryRow]:
        scores = self.caption_scorer.scores
        match_mask = split_mask[self.split_rows]
        # An item's weight is its caption count in the group. It is resampled whole, as those share one prediction.
        item_captions = set(zip(scores.ids.filter(match_mask).to_pylist(), self.split_rows[match_mask], strict=True))
        weights = Counter(item_id for item_id, _ in item_captions)
        names = [name for name in self.item_scorer.scores.metric_names if name in scores.origins]
        rows = (scores.summarize_metric(name, match_mask, weights) for name in names)
        return [row | {"subset": group + BY_CAPTION, "expected": int(split_mask.sum())} for row in rows if row]


def remove_frequency_files(directory: str) -> None:
    """Call this before the directory's scores change, which invalidates its scores by frequency."""
    with files.translate_errors("write", directory):
        for name in ("frequency.png", "frequency.parquet"):
            if files.exists(f"{directory}/{name}"):
                files.remove(f"{directory}/{name}")


def _build_frequency_table(rows: list[SummaryRow]) -> MetricTable:
    """A metric's rows are by caption where it has them, since those bands share no reference."""
    metrics_by_caption = {row["metric"] for row in rows if row["subset"].endswith(BY_CAPTION)}
    table: MetricTable = {}
    for row in sorted(rows, key=lambda row: list(METRICS).index(row["metric"])):
        is_by_caption = row["subset"].endswith(BY_CAPTION)
        # A vocabulary grows with the size of the band, so it says nothing about the pairs.
        if row["metric"] != "vocabulary" and is_by_caption == (row["metric"] in metrics_by_caption):
            band = row["subset"].removesuffix(BY_CAPTION)
            table.setdefault(row["metric"], {})[band] = row | {"unit": "captions" if is_by_caption else "items"}
    return table


def read_frequency(directory: str) -> MetricTable:
    table = read_table(f"{directory}/frequency.parquet")
    return {} if table is None else _build_frequency_table(table.to_pylist())


def build_subset_tables(summary: list[SummaryRow]) -> dict[str, MetricTable]:
    """The subsets in `summary` as two tables, by their titles."""
    tables: dict[str, MetricTable] = {}
    for row in summary:
        if row["subset"] == "all":
            continue
        if row["subset"].endswith(BY_CAPTION):
            title = "By caption: each caption of the subset as the sole reference"
        else:
            title = "By item: each item that has a caption in the subset, against all its references"
        tables.setdefault(title, {}).setdefault(row["metric"], {})[row["subset"].removesuffix(BY_CAPTION)] = row
    return tables
