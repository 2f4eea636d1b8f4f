"""One metric of two systems, on the items that both have."""

from collections.abc import Container
from dataclasses import dataclass
from typing import Self

import numpy as np

from zsvc.evaluation.bootstrap import Difference, compute_paired_difference
from zsvc.evaluation.metrics import METRICS, Metric
from zsvc.evaluation.scores import Scores


@dataclass(frozen=True)
class PairedScores:
    metric: Metric
    ids: np.ndarray
    before: np.ndarray  # [items, k], as from `Scores.statistics`
    after: np.ndarray

    @classmethod
    def from_scores(cls, name: str, before: Scores, after: Scores, only_ids: Container[str] | None = None) -> Self:
        before_ids, before_statistics = before.compute_statistics(name)
        after_ids, after_statistics = after.compute_statistics(name)
        before_index = {item_id: index for index, item_id in enumerate(before_ids)}
        if only_ids is not None:
            before_index = {item_id: index for item_id, index in before_index.items() if item_id in only_ids}
        is_shared = np.array([item_id in before_index for item_id in after_ids], bool)
        ids = after_ids[is_shared]
        before_statistics = before_statistics[[before_index[item_id] for item_id in ids]]
        return cls(METRICS[name], ids, before_statistics, after_statistics[is_shared])

    def compute_difference(self) -> Difference:
        return compute_paired_difference(self.before, self.after, self.metric.compute_value)

    def compute_item_gains(self) -> np.ndarray:
        """Every item's change, positive where it improved."""
        changes = self.metric.compute_value(self.after) - self.metric.compute_value(self.before)
        return changes * (self.metric.better or 1)
