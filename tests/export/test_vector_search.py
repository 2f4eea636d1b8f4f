import numpy as np
import pytest

from zsvc.export import vector_search
from zsvc.export.vector_search import find_duplicates, find_neighbour_pairs, normalize, partition_into_cells


def select_greedily(vectors, ranking, threshold):
    kept_rows = []
    for row in ranking:
        if not kept_rows or (vectors[kept_rows] @ vectors[row]).max() < threshold:
            kept_rows.append(row)
    return sorted(kept_rows)


@pytest.mark.parametrize("seed", range(5))
def test_keeps_the_rows_that_the_reference_greedy_pass_keeps(seed, monkeypatch):
    monkeypatch.setattr(vector_search, "BLOCK_ROWS", 37)
    rng = np.random.default_rng(seed)
    vectors = normalize(rng.normal(size=(400, 4)).astype(np.float32))
    ranking = rng.permutation(400)[:350]
    duplicate_of = find_duplicates(vectors, ranking, 0.95)
    assert sorted(row for row in ranking if duplicate_of[row] < 0) == select_greedily(vectors, ranking, 0.95)


@pytest.mark.parametrize("seed", range(3))
def test_across_cells_every_dropped_row_duplicates_a_better_kept_row(seed, monkeypatch):
    monkeypatch.setattr(vector_search, "MAX_EXACT_ROWS", 100)
    rng = np.random.default_rng(seed)
    vectors = normalize(rng.normal(size=(3000, 5)).astype(np.float32))  # dense enough for long chains
    duplicate_of = find_duplicates(vectors, np.arange(3000), 0.95)
    dropped = np.flatnonzero(duplicate_of >= 0)
    assert len(dropped) > 2000
    assert (duplicate_of[duplicate_of[dropped]] == -1).all()
    assert (duplicate_of[dropped] < dropped).all()
    assert ((vectors[dropped] * vectors[duplicate_of[dropped]]).sum(axis=1) >= 0.95 - 1e-6).all()


def test_cells_find_planted_copies_and_compare_far_fewer_than_all_pairs():
    rng = np.random.default_rng(0)
    originals = normalize(rng.normal(size=(29_000, 64)) + rng.normal(size=64))
    copies = normalize(originals[:1000] + 0.025 * rng.normal(size=(1000, 64)))
    vectors = np.concatenate([originals, copies]).astype(np.float16)
    rows = np.arange(30_000)
    duplicate_of = find_duplicates(vectors, rows, 0.95)
    assert (duplicate_of[:29_000] == -1).all()
    assert (duplicate_of[29_000:] == rows[:1000]).mean() > 0.97
    assert sum(len(cell) ** 2 for cell in partition_into_cells(vectors, rows)) < 0.05 * 30_000**2


def test_of_identical_rows_the_best_one_is_kept():
    duplicate_of = find_duplicates(normalize(np.ones((50_000, 8))), np.arange(50_000)[::-1], 0.95)
    assert (duplicate_of[:-1] == 49_999).all()
    assert duplicate_of[-1] == -1


def test_neighbour_pairs_equal_those_of_a_full_sort(monkeypatch):
    monkeypatch.setattr(vector_search, "BLOCK_ROWS", 7)
    rng = np.random.default_rng(0)
    vectors = normalize(rng.normal(size=(60, 6)).astype(np.float32))
    rows = rng.permutation(60)[:40]
    expected = set()
    for row in rows:
        neighbours = sorted(rows, key=lambda other: -vectors[other] @ vectors[row])[1:4]
        expected |= {(row, other) for other in neighbours if vectors[other] @ vectors[row] >= 0.7}
    assert set(map(tuple, find_neighbour_pairs(vectors, rows, 3, 0.7))) == expected
