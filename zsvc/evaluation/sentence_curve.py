"""CLIP-S by sentence number: how a search's sentences improve as its pseudo-tokens evolve."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from zsvc.store.run import Run


@dataclass(frozen=True)
class SentenceCurve:
    """Element n is a mean over the rows whose n-th sentence has a `clip_score`."""

    mean_scores: list[float]  # of the n-th sentence
    best_scores: list[float]  # of the best of the first n sentences


def compute_sentence_curve(sentence_columns: Iterable[pa.ListArray]) -> SentenceCurve:
    """`sentence_columns` are batches of a run's `sentences` column. Only its `clip_score` field is read."""
    totals: defaultdict[int, np.ndarray] = defaultdict(lambda: np.zeros(3))
    for sentences in sentence_columns:
        lengths = pc.list_value_length(sentences).fill_null(0).to_numpy()
        scores = np.full((len(lengths), lengths.max(initial=0)), np.nan)  # [rows, sentences]
        is_present = np.arange(scores.shape[1]) < lengths[:, None]
        scores[is_present] = sentences.flatten().field("clip_score").to_numpy(zero_copy_only=False)
        is_scored = np.isfinite(scores)
        score_sums = np.sum(scores, axis=0, where=is_scored)
        best_sums = np.sum(np.fmax.accumulate(scores, axis=1), axis=0, where=is_scored)
        for index, sums in enumerate(np.column_stack([score_sums, best_sums, is_scored.sum(axis=0)])):
            totals[index] += sums
    means = [(score_sum / count, best_sum / count) for score_sum, best_sum, count in totals.values() if count]
    return SentenceCurve([float(mean) for mean, _ in means], [float(best) for _, best in means])


def read_sentence_curve(run: Run) -> SentenceCurve:
    return compute_sentence_curve(batch["sentences"] for batch in run.captions().to_batches(columns=["sentences"]))
