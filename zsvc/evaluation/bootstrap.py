"""Intervals and paired comparisons, by resampling items."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import ArrayLike

from zsvc.evaluation.metrics.formulas import Formula, compute_mean

RESAMPLE_COUNT = 1000
MAX_UNITS = 5000  # more items are first summed into this many random groups, which keeps the variance


def _as_statistics(items: ArrayLike) -> np.ndarray:
    values = np.asarray(items, dtype=float)
    return np.column_stack([values, np.ones(len(values))]) if values.ndim == 1 else values


@lru_cache(1)
def _draw_resamples(unit_count: int) -> np.ndarray:
    """[RESAMPLE_COUNT, units]: how often a unit is drawn. It depends only on `unit_count`, so two calls are paired."""
    generator = np.random.default_rng(0)
    resamples = (generator.integers(unit_count, size=unit_count) for _ in range(RESAMPLE_COUNT))
    return np.array([np.bincount(resample, minlength=unit_count) for resample in resamples], float)


def _resample_totals(statistics: np.ndarray) -> np.ndarray:
    """[items, k] -> [RESAMPLE_COUNT, k]"""
    if len(statistics) > MAX_UNITS:
        starts = np.arange(MAX_UNITS) * len(statistics) // MAX_UNITS
        statistics = np.add.reduceat(np.random.default_rng(0).permutation(statistics), starts)
    return _draw_resamples(len(statistics)) @ statistics


def compute_interval(items: ArrayLike, formula: Formula = compute_mean) -> tuple[float, float]:
    """The 95% percentile interval, from scores [items] or from statistics [items, k] and their formula."""
    low, high = np.quantile(formula(_resample_totals(_as_statistics(items))), [0.025, 0.975])
    return float(low), float(high)


@dataclass(frozen=True)
class Difference:
    value: float  # after - before
    interval: tuple[float, float]
    p_lower: float  # one-sided: small when `after` is really lower; 1 - p_lower tests for higher


def compute_paired_difference(before: ArrayLike, after: ArrayLike, formula: Formula = compute_mean) -> Difference:
    """Compare two systems on the same items, in the same order."""
    from scipy.special import stdtr

    first = _as_statistics(before)
    second = _as_statistics(after)
    if first.shape != second.shape:
        raise ValueError(f"a paired comparison needs the same items, not {len(first)} and {len(second)}")
    value = float(formula(second.sum(axis=0)) - formula(first.sum(axis=0)))
    draws = formula(_resample_totals(second)) - formula(_resample_totals(first))
    low, high = np.quantile(draws, [0.025, 0.975])
    # Student's t on the bootstrap's standard error: counting draws is anti-conservative with few items, and cannot
    # give the small p-values that a multiple-testing correction needs.
    degrees_of_freedom = len(first) - 1
    p_lower = 0.5
    if degrees_of_freedom:
        standard_error = draws.std() * np.sqrt(len(first) / degrees_of_freedom)
        p_lower = stdtr(degrees_of_freedom, value / (standard_error + 1e-12))
    return Difference(value, (float(low), float(high)), float(p_lower))


def adjust_p_values(p_values: Sequence[float]) -> list[float]:
    """Holm's correction, which controls the family-wise error rate."""
    order = np.argsort(p_values)
    adjusted = np.empty(len(order))
    adjusted[order] = np.maximum.accumulate(np.asarray(p_values)[order] * np.arange(len(order), 0, -1))
    return np.minimum(adjusted, 1).tolist()
