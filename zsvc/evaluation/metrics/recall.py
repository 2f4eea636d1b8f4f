"""Caption-to-clip recall: how often a caption's nearest clip in a pool is its own."""

import math

import numpy as np

MAX_POOL_SIZE = 1000  # a pool is limited, so that the cost is linear in the item count


def assign_pools(row_count: int) -> np.ndarray:
    """The pool index of every row. Pools are random, and of equal size."""
    return np.random.default_rng(0).permutation(row_count) % math.ceil(row_count / MAX_POOL_SIZE)


def compute_recall(texts: np.ndarray, clips: np.ndarray) -> np.ndarray:
    """For one pool of unit embeddings [n, d]: 1 where a text's own clip is its nearest. A tie of k gives 1/k."""
    similarity = texts @ clips.T
    is_nearest = similarity >= similarity.max(axis=1, keepdims=True) - 1e-6
    return is_nearest.diagonal() / is_nearest.sum(axis=1)
