"""How a metric's per-item statistics, once summed, give its value for a corpus."""

from collections.abc import Callable

import numpy as np

# Statistics summed over items [..., k] -> the corpus value [...]. Only ratios matter, so items may be weighted.
type Formula = Callable[[np.ndarray], np.ndarray]

# METEOR 1.5's parameters for English
_ALPHA = 0.85
_BETA = 0.2
_GAMMA = 0.6
_DELTA = 0.75
_MATCHER_WEIGHTS = np.array([1, 0.6, 0.8, 0.6])  # exact, stem, synonym, paraphrase


def divide_or_zero(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    return np.divide(numerator, denominator, out=np.zeros(np.shape(numerator)), where=denominator > 0)


def compute_mean(totals: np.ndarray) -> np.ndarray:
    """Statistics: the score, and 1."""
    return divide_or_zero(totals[..., 0], totals[..., 1])


def compute_bleu(totals: np.ndarray, order: int) -> np.ndarray:
    """Statistics: caption length, nearest reference length, 4 n-gram counts, 4 match counts."""
    precisions = (totals[..., 6 : 6 + order] + 1e-15) / (totals[..., 2 : 2 + order] + 1e-9)
    brevity_penalty = np.exp(np.minimum(0, 1 - (totals[..., 1] + 1e-9) / (totals[..., 0] + 1e-15)))
    return brevity_penalty * precisions.prod(axis=-1) ** (1 / order)


def compute_meteor(totals: np.ndarray) -> np.ndarray:
    """Statistics: the 23 that METEOR 1.5 prints."""

    def compute_match_rate(side: int) -> np.ndarray:  # 0 for the caption, 1 for the reference
        function_words = totals[..., 2 + side]
        content_words = totals[..., side] - function_words
        matches = _DELTA * totals[..., 4 + side : 20 : 4] + (1 - _DELTA) * totals[..., 6 + side : 20 : 4]
        return divide_or_zero(matches @ _MATCHER_WEIGHTS, _DELTA * content_words + (1 - _DELTA) * function_words)

    precision = compute_match_rate(0)
    recall = compute_match_rate(1)
    f_mean = divide_or_zero(precision * recall, _ALPHA * precision + (1 - _ALPHA) * recall)
    fragmentation = divide_or_zero(totals[..., 20], (totals[..., 21] + totals[..., 22]) / 2)
    return f_mean * (1 - _GAMMA * fragmentation**_BETA)


def compute_pooled_perplexity(totals: np.ndarray) -> np.ndarray:
    """Statistics: the summed loss, and the number of word pieces."""
    return np.exp(compute_mean(totals))
