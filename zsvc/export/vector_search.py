"""Finds similar unit vectors without comparing every pair."""

import numpy as np
from numpy.typing import NDArray

MAX_EXACT_ROWS = 20_000  # up to this many rows, every pair is compared
CELLS_PER_ROW = 3
BLOCK_ROWS = 1024

type Indices = NDArray[np.intp]
type Vectors = NDArray[np.floating]  # may be a memory map: it is read one block at a time


def normalize(vectors: Vectors) -> Vectors:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)


def find_duplicates(vectors: Vectors, ranking: Indices, threshold: float) -> Indices:
    """For each vector, the kept and better-ranked row that it duplicates; -1 if it is kept or not in `ranking`.

    A row is dropped only in favour of a kept row, so a chain of similar rows does not collapse into one.
    """
    duplicate_of = np.full(len(vectors), -1, dtype=np.intp)
    cells = partition_into_cells(vectors, ranking)
    pending_cells = cells
    while pending_cells:
        for cell in pending_cells:
            _mark_duplicates(vectors, cell[duplicate_of[cell] < 0], threshold, duplicate_of)
        # A kept row may have been dropped in a later cell. Its duplicates are then compared again.
        is_orphan = (duplicate_of >= 0) & (duplicate_of[duplicate_of] >= 0)
        duplicate_of[is_orphan] = -1
        pending_cells = [cell for cell in cells if is_orphan[cell].any()]
    return duplicate_of


def _mark_duplicates(vectors: Vectors, ranking: Indices, threshold: float, duplicate_of: Indices) -> None:
    """Compare each row only with kept rows, so that many copies of one clip take linear time."""
    kept_blocks: list[tuple[Indices, Vectors]] = []
    for start in range(0, len(ranking), BLOCK_ROWS):
        rows = ranking[start : start + BLOCK_ROWS]
        values = vectors[rows].astype(np.float32)
        for kept_rows, kept_values in kept_blocks:
            similarity = values @ kept_values.T
            is_duplicate = similarity.max(axis=1) >= threshold
            if is_duplicate.any():
                duplicate_of[rows[is_duplicate]] = kept_rows[similarity[is_duplicate].argmax(axis=1)]
                rows = rows[~is_duplicate]
                values = values[~is_duplicate]
        is_similar = values @ values.T >= threshold
        np.fill_diagonal(is_similar, False)
        is_kept = np.ones(len(rows), dtype=bool)
        for index in np.flatnonzero(is_similar.any(axis=1)):
            if is_kept[index]:
                duplicates = index + np.flatnonzero(is_similar[index, index:] & is_kept[index:])
                duplicate_of[rows[duplicates]] = rows[index]
                is_kept[duplicates] = False
        if is_kept.any():
            kept_blocks.append((rows[is_kept], values[is_kept]))


def find_neighbour_pairs(vectors: Vectors, rows: Indices, neighbour_count: int, min_cosine: float) -> Indices:
    """[pairs, 2]: each of `rows` with its nearest neighbours in each of its cells. A pair may repeat."""
    pairs = [np.empty((0, 2), dtype=np.intp)]
    for cell in partition_into_cells(vectors, rows):
        if len(cell) < 2:
            continue
        values = vectors[cell].astype(np.float32)
        for start in range(0, len(cell), BLOCK_ROWS):
            similarity = values[start : start + BLOCK_ROWS] @ values.T
            block_indices = np.arange(len(similarity))
            similarity[block_indices, start + block_indices] = -np.inf
            for _ in range(neighbour_count):
                nearest = similarity.argmax(axis=1)
                is_near = similarity[block_indices, nearest] >= min_cosine
                pairs.append(np.column_stack([cell[start + block_indices], cell[nearest]])[is_near])
                similarity[block_indices, nearest] = -np.inf
    return np.concatenate(pairs)


def partition_into_cells(vectors: Vectors, rows: Indices) -> list[Indices]:
    """Overlapping groups of similar rows, each in the order of `rows`: a row joins its nearest k-means centroids.

    With 2√n centroids, assigning the rows and comparing them within cells each take about n^1.5 operations.
    """
    if len(rows) <= MAX_EXACT_ROWS:
        return [rows]
    cell_count = int(2 * len(rows) ** 0.5)
    sample_rows = np.random.default_rng(0).choice(rows, min(len(rows), 16 * cell_count), replace=False)
    sample = vectors[sample_rows].astype(np.float32)
    mean = sample.mean(axis=0)  # embeddings have a large common component; removing it balances the cells
    centroids = _fit_centroids(sample - mean, cell_count)

    assignments = np.empty((len(rows), CELLS_PER_ROW), dtype=np.int32)
    for start in range(0, len(rows), BLOCK_ROWS):
        similarity = (vectors[rows[start : start + BLOCK_ROWS]].astype(np.float32) - mean) @ centroids.T
        for choice in range(CELLS_PER_ROW):
            nearest = similarity.argmax(axis=1)
            assignments[start : start + BLOCK_ROWS, choice] = nearest
            similarity[np.arange(len(nearest)), nearest] = -np.inf
    members = rows[np.argsort(assignments.ravel(), kind="stable") // CELLS_PER_ROW]
    return np.split(members, np.bincount(assignments.ravel(), minlength=cell_count).cumsum()[:-1])


def _fit_centroids(sample: Vectors, count: int) -> Vectors:
    """Four iterations of spherical k-means."""
    centroids = normalize(sample[:count])
    for _ in range(4):
        nearest = np.concatenate([(block @ centroids.T).argmax(axis=1) for block in np.array_split(sample, 16)])
        sums = np.zeros_like(centroids)
        np.add.at(sums, nearest, sample)
        centroids = normalize(sums)
    return centroids
