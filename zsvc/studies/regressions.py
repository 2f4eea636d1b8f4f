"""Compares a night with earlier nights and with its floors, and decides which measures regressed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from zsvc.evaluation.basis import normalize_basis
from zsvc.evaluation.bootstrap import adjust_p_values
from zsvc.evaluation.metrics import METRICS
from zsvc.evaluation.pairing import PairedScores
from zsvc.evaluation.scores import Scores
from zsvc.studies.history import COVERAGE, SPEED, HistoryRow, is_below_floor
from zsvc.studies.nightly_config import Tolerances

MAX_NAMED_ITEMS = 5

type ScoresLoader = Callable[[HistoryRow], Scores]


@dataclass(frozen=True)
class BaselineComparison:
    row: HistoryRow
    baseline: HistoryRow
    change: float
    exceeds_tolerance: bool  # in the bad direction
    p_value: float | None = None  # None where there is no sampling noise to test against
    worst_items: list[str] = field(default_factory=list)


def get_series_key(row: HistoryRow) -> tuple[str, ...]:
    """Equal for the rows of different nights that may be compared."""
    return row["dataset"], row["variant"], row["metric"], row["label"], normalize_basis(row["basis"])


def select_baselines(row: HistoryRow, earlier_rows: Sequence[HistoryRow]) -> list[HistoryRow]:
    """The last good night, and the first since the last accepted change, so that small losses accumulate."""
    key = get_series_key(row)
    good_rows = [
        earlier
        for earlier in earlier_rows
        if get_series_key(earlier) == key and earlier["status"] != "regressed" and earlier["value"] is not None
    ]
    if not good_rows or row["value"] is None:
        return []
    first = next((earlier for earlier in reversed(good_rows) if earlier["status"] == "accepted"), good_rows[0])
    last = good_rows[-1]
    return [last] if first is last else [last, first]


def compare_with_baseline(
    row: HistoryRow, baseline: HistoryRow, load_scores: ScoresLoader, tolerances: Tolerances
) -> BaselineComparison:
    name = row["metric"]
    change = row["value"] - baseline["value"]
    if name == COVERAGE:  # the count matters too: when files vanish from a directory, the fraction stays at 1
        loss = max(-change, 1 - row["items"] / baseline["items"])
        if loss <= tolerances.coverage + 1e-12:
            return BaselineComparison(row, baseline, change, exceeds_tolerance=False)
        lost_ids = _find_lost_items(load_scores(baseline), load_scores(row))
        return BaselineComparison(row, baseline, change, exceeds_tolerance=True, worst_items=lost_ids)
    if name == SPEED:
        lost_s = row["items"] / row["value"] - row["items"] / baseline["value"]
        is_slower = -change > tolerances.speed * baseline["value"] and lost_s > tolerances.speed_slack_s
        return BaselineComparison(row, baseline, change, is_slower)
    metric = METRICS[name]
    if not metric.better:
        return BaselineComparison(row, baseline, change, exceeds_tolerance=False)
    paired = PairedScores.from_scores(name, load_scores(baseline), load_scores(row))
    if not len(paired.ids):  # no item in common, so nothing shows that the scores have held
        return BaselineComparison(row, baseline, change, exceeds_tolerance=True)
    difference = paired.compute_difference()
    exceeds_tolerance = -metric.better * difference.value > tolerances.quality * abs(baseline["value"])
    p_worse = difference.p_lower if metric.better > 0 else 1 - difference.p_lower
    gains = paired.compute_item_gains()
    worst_items = _select_lowest(paired.ids[gains < 0], gains[gains < 0])
    p_value = p_worse if difference.value else None
    return BaselineComparison(row, baseline, difference.value, exceeds_tolerance, p_value, worst_items)


def apply_floor(row: HistoryRow, floor: float | None, scores: Scores) -> None:
    """Record `floor` in a row, and mark the row as regressed if its value is lower, even on an accepted night."""
    row["floor"] = floor
    if not is_below_floor(row):
        return
    row["status"] = "regressed"
    if metric := METRICS.get(row["metric"]):
        ids, statistics = scores.compute_statistics(row["metric"])
        row["worst_items"] = _select_lowest(ids, metric.compute_value(statistics))
    elif row["metric"] == COVERAGE:
        has_failed = np.any(list(scores.failed.values()), axis=0)
        row["worst_items"] = scores.ids.filter(has_failed).unique()[:MAX_NAMED_ITEMS].to_pylist()


def assign_statuses(comparisons: Sequence[BaselineComparison], tolerances: Tolerances) -> None:
    """Write every compared row's status into it. The p-values of the whole night are corrected together."""
    p_values = [comparison.p_value for comparison in comparisons if comparison.p_value is not None]
    adjusted_p_values = iter(adjust_p_values(p_values))
    regressed_by_key: dict[tuple[str, ...], bool] = {}
    for comparison in comparisons:
        row = comparison.row
        p_value = None if comparison.p_value is None else next(adjusted_p_values)
        has_regressed = comparison.exceeds_tolerance and (p_value is None or p_value < tolerances.false_alarms)
        # A row reports its first baseline, unless it regressed only against the second.
        key = get_series_key(row)
        if key in regressed_by_key and (regressed_by_key[key] or not has_regressed):
            continue
        regressed_by_key[key] = has_regressed
        row.update(baseline_night=comparison.baseline["night"], change=comparison.change, p_value=p_value)
        if row["status"] != "accepted" and not is_below_floor(row):
            row["status"] = "regressed" if has_regressed else "ok"
            row["worst_items"] = comparison.worst_items if has_regressed else None


def _select_lowest(ids: np.ndarray, values: np.ndarray) -> list[str]:
    return ids[np.argsort(values, kind="stable")[:MAX_NAMED_ITEMS]].tolist()


def _find_lost_items(before: Scores, after: Scores) -> list[str]:
    """Some of the items that a metric scored before, and that now are missing or have failed."""
    lost_ids: set[str] = set()
    for name in before.origins.keys() & after.origins.keys():
        lost_ids |= set(before.list_scored_ids(name)) - set(after.list_scored_ids(name))
    return sorted(lost_ids)[:MAX_NAMED_ITEMS]
