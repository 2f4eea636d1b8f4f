"""Intervals and paired tests, against what theory says of them."""

import numpy as np
import pytest

from zsvc.evaluation.bootstrap import adjust_p_values, compute_interval, compute_paired_difference
from zsvc.evaluation.metrics.recall import MAX_POOL_SIZE, assign_pools, compute_recall


def test_an_interval_contains_the_true_mean_95_times_in_100():
    samples = np.random.default_rng(0).exponential(size=(400, 200))
    assert 0.91 < np.mean([low < 1 < high for low, high in map(compute_interval, samples)]) < 0.98


@pytest.mark.parametrize("item_count", [300, 60_000])
def test_an_interval_is_as_wide_as_the_standard_error_says_even_for_sorted_items(item_count):
    values = np.sort(np.random.default_rng(1).normal(size=item_count))
    low, high = compute_interval(values)
    assert high - low == pytest.approx(2 * 1.96 * values.std() / item_count**0.5, rel=0.12)


def test_pairing_finds_a_loss_that_the_spread_of_items_hides():
    generator = np.random.default_rng(2)
    before = generator.normal(size=200)
    difference = compute_paired_difference(before, before - 0.05 + generator.normal(0, 0.05, 200))
    assert np.ptp(compute_interval(before)) > 0.2
    assert difference.interval[0] < -0.05 < difference.interval[1] < 0
    assert difference.p_lower < 1e-6


@pytest.mark.parametrize("item_count", [5, 100])
def test_noise_alone_is_significant_one_time_in_twenty(item_count):
    pairs = np.random.default_rng(3).normal(size=(600, 2, item_count))
    assert 0.025 < np.mean([compute_paired_difference(*pair).p_lower < 0.05 for pair in pairs]) < 0.08


def test_holms_correction_adjusts_in_order_of_size():
    assert adjust_p_values([0.04, 0.01, 0.03, 0.9]) == pytest.approx([0.09, 0.04, 0.09, 0.9])


def test_recall_splits_a_tie_so_that_duplicates_gain_nothing():
    clips = np.eye(4)[[0, 1, 2, 2]]
    assert compute_recall(np.eye(4)[[0, 0, 2, 2]], clips).tolist() == [1, 0, 0.5, 0.5]
    sizes = np.bincount(assign_pools(2 * MAX_POOL_SIZE + 5))
    assert len(sizes) == 3 and np.ptp(sizes) <= 1
