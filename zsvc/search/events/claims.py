"""Checks each word that a sentence claims, and ranks an item's sentences by agreement and by that check."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from zsvc.search.events.index import EventIndex, compact_words
from zsvc.search.events.word_table import PADDING

MASS_FLOOR = 0.02
SCORE_WEIGHT = 10.0  # utility for each unit of cosine to the item, at clip_weight=1
MIN_CONTENT_WORDS = 3  # each one up to this count earns `Calibration.content_word_bonus`


@dataclass(frozen=True)
class Calibration:
    """`python -m benchmarks.calibration` fits the two logistic models. The other values were tuned by a grid."""

    word_coefficients: tuple[float, ...]  # one for each of `compute_word_features`
    confidence_coefficients: tuple[float, float]  # of the sentence's summed word log-probabilities, and a constant
    claim_weight: float
    content_word_bonus: float
    length_weight: float


VIDEO = Calibration((0.59, 0.31, 0.59, 0.45, 0.33, 0.46, -1.02), (2.13, 1.69), 1.1, 0.42, 0.0)
IMAGE = Calibration((0.03, 1.04, 0.43, 0.36, 0.06, -0.06, -0.3), (1.22, 0.85), 0.15, 0.0, 1.0)


@dataclass(frozen=True)
class Evidence:
    """For each item and each word of the table, the fraction of the neighbours' weight that speaks for it."""

    stated: Tensor  # [items, words]: the neighbours that contain the word
    implied: Tensor  # those that contain it or imply a sentence that does

    @staticmethod
    def sum_weights(content_words: Tensor, weights: Tensor, word_count: int) -> Tensor:
        """Distinct words [items, sentences, length] and weights [items, sentences] -> [items, word_count]."""
        values = weights[:, :, None].expand_as(content_words).flatten(1)
        totals = weights.new_zeros(len(weights), word_count).scatter_add_(1, content_words.flatten(1), values)
        totals[:, PADDING] = 0
        return totals


def compute_word_features(index: EventIndex, queries: Tensor, evidence: Evidence) -> Tensor:
    """[items, words, features]."""
    similarities = queries @ index.word_vectors.T
    is_known = (index.topic_counts > 0) & index.is_content
    mean = (similarities * is_known).sum(dim=1, keepdim=True) / is_known.sum()
    variance = ((similarities - mean).square() * is_known).sum(dim=1, keepdim=True) / is_known.sum()
    features = (
        (MASS_FLOOR + evidence.implied).log(),
        (MASS_FLOOR + evidence.stated).log(),
        (similarities - mean) * variance.clamp_min(1e-12).rsqrt(),
        index.topic_counts.clamp_min(1).log(),
        index.is_in_summary,
        index.is_in_subject,
        torch.ones_like(mean),
    )
    return torch.stack([feature.float().expand_as(similarities) for feature in features], dim=2)


class ClaimChecker:
    def __init__(self, index: EventIndex, clip_weight: float, inventory_fraction: float = 1.0) -> None:
        """The check and the score are tuned on the inventory, so they count by its fraction of the neighbours."""
        self._inventory_fraction = inventory_fraction
        self._index = index
        self._score_weight = SCORE_WEIGHT * clip_weight * inventory_fraction
        calibrations = (IMAGE, VIDEO)
        device = index.vectors.device
        self._word_coefficients = torch.tensor([c.word_coefficients for c in calibrations], device=device)
        self._confidence_coefficients = torch.tensor([c.confidence_coefficients for c in calibrations], device=device)
        self._rank_weights = torch.tensor(
            [(c.claim_weight, c.content_word_bonus, c.length_weight) for c in calibrations], device=device
        )

    def check_sentences(self, words: Tensor, word_features: Tensor, is_video: Tensor) -> Tensor:
        """words [items, sentences, length] -> the summed log-probability that each content word is true."""
        logits = (word_features * self._word_coefficients[is_video.long(), None]).sum(dim=2)
        log_probs = functional.logsigmoid(logits) * self._index.is_content
        content_words = compact_words(words, self._index.is_content)
        return log_probs.gather(1, content_words.flatten(1)).view_as(words).sum(dim=2)

    def compute_confidence(self, claim_log_probs: Tensor, is_video: Tensor) -> Tensor:
        slope, intercept = self._confidence_coefficients[is_video.long(), :, None].unbind(1)
        return (slope * claim_log_probs + intercept).sigmoid()

    def compute_utility(
        self, words: Tensor, agreement: Tensor, scores: Tensor, claim_log_probs: Tensor, is_video: Tensor
    ) -> Tensor:
        """[items, sentences]. A general word wins over a specific one when the specific one is unlikely."""
        claim_weight, content_word_bonus, length_weight = self._rank_weights[is_video.long(), :, None].unbind(1)
        content_word_count = self._index.is_content[words].sum(dim=2).clamp_max(MIN_CONTENT_WORDS)
        length = (words != PADDING).sum(dim=2).clamp_min(1)
        return (
            agreement.clamp_min(1e-9).log()
            + self._score_weight * scores
            + self._inventory_fraction * claim_weight * claim_log_probs
            + content_word_bonus * content_word_count
            + length_weight * length.log()
        )
