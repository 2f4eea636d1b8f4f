"""Paired differences between two runs, and the items whose captions changed most."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

import numpy as np

from zsvc.evaluation.basis import normalize_basis
from zsvc.evaluation.dataset import EvaluationDataset
from zsvc.evaluation.metrics import METRICS
from zsvc.evaluation.pairing import PairedScores
from zsvc.evaluation.scores import Scores

UNPAIRED_METRICS = ("vocabulary", "perplexity_median")  # not functions of statistics summed over items
_RANKING_PREFERENCE = ("cider", "siglip_score", "clip_score")


@dataclass(frozen=True)
class MetricDifference:
    metric: str
    value_a: float  # over the paired items
    value_b: float
    difference: float  # value_b - value_a
    interval: tuple[float, float] | None  # of the difference, at 95%; None for one item
    item_count: int

    @property
    def verdict(self) -> str:
        """How B compares with A. Empty when the interval includes 0."""
        if self.interval is None or self.interval[0] <= 0 <= self.interval[1]:
            return ""
        if direction := METRICS[self.metric].better:
            return "better" if direction * self.difference > 0 else "worse"
        return "higher" if self.difference > 0 else "lower"


@dataclass(frozen=True)
class ItemChange:
    id: str
    score_a: float  # in the ranking metric
    score_b: float
    gain: float  # positive when B is better


@dataclass(frozen=True)
class RunComparison:
    dataset_a: EvaluationDataset
    dataset_b: EvaluationDataset
    differences: list[MetricDifference]
    ranking_metric: str
    changes: list[ItemChange]  # the largest, by `ranking_metric`
    paired_count: int  # the items that both runs have
    changed_count: int  # those of them whose captions differ
    errors: dict[str, str]  # the metrics that could not be compared, with the reasons
    warnings: list[str]
    page_url: str


def find_mismatched_ids(dataset_a: EvaluationDataset, dataset_b: EvaluationDataset) -> set[str]:
    """The ids that name different media, or different time spans, in the two runs."""
    content_a, content_b = map(_get_content_by_id, (dataset_a, dataset_b))
    return {item_id for item_id in content_a.keys() & content_b.keys() if content_a[item_id] != content_b[item_id]}


def _get_content_by_id(dataset: EvaluationDataset) -> dict[str, tuple[str, str | None]]:
    columns = (dataset.rows[name].to_pylist() for name in ("id", "digest", "span"))
    return {item_id: (digest, span) for item_id, digest, span in zip(*columns, strict=True) if digest}


def describe_basis_mismatch(name: str, scores_a: Scores, scores_b: Scores) -> str | None:
    """Why the metric `name` is not comparable between two sets of scores, or None if it is."""
    basis_a = scores_a.origins[name].basis
    basis_b = scores_b.origins[name].basis
    if normalize_basis(basis_a) == normalize_basis(basis_b):
        return None
    return f"The bases differ: {basis_a!r} and {basis_b!r}. `--set precision=float32` embeds both runs' media again."


def compute_metric_difference(name: str, paired: PairedScores) -> MetricDifference:
    difference = paired.compute_difference()
    return MetricDifference(
        metric=name,
        value_a=float(paired.metric.compute_value(paired.before.sum(axis=0))),
        value_b=float(paired.metric.compute_value(paired.after.sum(axis=0))),
        difference=difference.value,
        interval=difference.interval if len(paired.ids) > 1 else None,
        item_count=len(paired.ids),
    )


def choose_ranking_metric(names: Collection[str]) -> str:
    """The metric by which an item's change is measured: preferably one with a better and a worse direction."""
    candidates = [*_RANKING_PREFERENCE, *(name for name in names if METRICS[name].better), *names]
    return next(name for name in candidates if name in names)


def find_changed_ids(dataset_a: EvaluationDataset, dataset_b: EvaluationDataset, ids: Iterable[str]) -> set[str]:
    """Those of `ids` whose captions differ between the runs."""
    captions_a, captions_b = map(_group_captions, (dataset_a, dataset_b))
    return {item_id for item_id in ids if captions_a[item_id] != captions_b[item_id]}


def _group_captions(dataset: EvaluationDataset) -> dict[str, list[str | None]]:
    captions: dict[str, list[str | None]] = {}
    for item_id, caption in zip(dataset.ids, dataset.rows["caption"].to_pylist(), strict=True):
        captions.setdefault(item_id, []).append(caption)
    return captions


def select_largest_changes(paired: PairedScores, changed_ids: Collection[str], max_count: int) -> list[ItemChange]:
    """The changed items with the largest absolute difference in score, largest first."""
    gains = paired.compute_item_gains()
    scores_a = paired.metric.compute_value(paired.before)
    scores_b = paired.metric.compute_value(paired.after)
    indices = [index for index in np.argsort(-np.abs(gains), kind="stable") if paired.ids[index] in changed_ids]
    return [
        ItemChange(paired.ids[index], float(scores_a[index]), float(scores_b[index]), float(gains[index]))
        for index in indices[:max_count]
    ]
