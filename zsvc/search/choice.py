"""Chooses the caption among an item's sentences, as the setting `choose_by` requests."""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from zsvc.search.clip_scorer import CLIP_SCALE, CLIP_SCORE_SCALE
from zsvc.search.state import Sentence
from zsvc.text import split_words

_VOTE_INVERSE_TEMPERATURE = 0.2  # on CLIP logits, for a sentence's weight in the consensus
_CLIP_LOGIT_WEIGHT = 0.05  # relative to the consensus score
_FLUENCY_WEIGHT = 0.02
_LENGTH_BONUS = 2.0  # nats per token, so that fluency does not favor the shortest sentence
_MAX_NGRAM_LENGTH = 4
_STOP_WORD_WEIGHT = 0.3  # of an n-gram that consists of stop words
_STOP_WORDS = frozenset(
    """
    a an the some another each other several many both this these one two three four five six
    his her its their it them him himself herself itself themselves
    is are has have be being been
    of in on at to with from for by into onto over under near next beside behind between through across along around
    against above below beneath among inside outside up down off out towards toward past atop underneath
    and or while as that who very front top side together
    """.split()  # noqa: SIM905
)

_NgramVector = dict[tuple[str, ...], float]


def choose_sentence(sentences: Sequence[Sentence], clip_scores: Sequence[float], choose_by: str) -> int:
    """The index of the best sentence."""
    if choose_by == "perplexity":
        return int(np.argmax([sentence.log_prob / sentence.token_count for sentence in sentences]))
    if choose_by == "consensus":
        return int(compute_rerank_scores(sentences, clip_scores).argmax())
    return int(np.argmax(clip_scores))


def compute_rerank_scores(sentences: Sequence[Sentence], clip_scores: Sequence[float]) -> np.ndarray:
    """A weighted sum of each sentence's consensus with the others, its CLIP logit and its fluency."""
    clip_logits = CLIP_SCALE * np.array(clip_scores) / CLIP_SCORE_SCALE
    votes = np.exp(_VOTE_INVERSE_TEMPERATURE * (clip_logits - clip_logits.max()))
    consensus = compute_consensus([sentence.text for sentence in sentences], votes / votes.sum())
    fluency = np.array([sentence.log_prob + _LENGTH_BONUS * sentence.token_count for sentence in sentences])
    return consensus + _CLIP_LOGIT_WEIGHT * clip_logits + _FLUENCY_WEIGHT * fluency


def compute_consensus(texts: Sequence[str], weights: np.ndarray) -> np.ndarray:
    """Each text's weighted n-gram similarity to the others, from 0 to 1, as in CIDEr. `weights` sum to 1."""
    weighted_vectors = list(zip(map(_build_ngram_vector, texts), weights.tolist(), strict=True))
    centroid: _NgramVector = defaultdict(float)
    for vector, weight in weighted_vectors:
        for ngram, value in vector.items():
            centroid[ngram] += weight * value
    similarities = [
        sum(value * (centroid[ngram] - weight * value) for ngram, value in vector.items())
        for vector, weight in weighted_vectors
    ]
    return np.array(similarities) / _MAX_NGRAM_LENGTH


def _build_ngram_vector(text: str) -> _NgramVector:
    """The concatenation of one unit vector per n-gram length."""
    words = split_words(text)
    vector: _NgramVector = {}
    for length in range(1, _MAX_NGRAM_LENGTH + 1):
        ngrams = (tuple(words[start : start + length]) for start in range(len(words) - length + 1))
        weights = {ngram: _STOP_WORD_WEIGHT if _STOP_WORDS.issuperset(ngram) else 1.0 for ngram in ngrams}
        norm = math.hypot(*weights.values())
        vector |= {ngram: weight / norm for ngram, weight in weights.items()}
    return vector
