"""Turns an item's neighbours into evidence for each word, and into a ranking of candidate captions."""

from dataclasses import dataclass

import torch
from torch import Tensor

from zsvc.search.events.claims import ClaimChecker, Evidence, compute_word_features
from zsvc.search.events.extras import ExtraBatch
from zsvc.search.events.index import EventIndex, compact_words

POOL_SIZE = 128  # inventory sentences with the most votes; they vote, and are the candidates


@dataclass(frozen=True)
class Neighbours:
    """The sentences that speak for a batch of items. The weights of each item sum to 1."""

    queries: Tensor  # [items, width]
    is_video: Tensor  # [items]
    is_excluded: Tensor  # [items or 1, inventory sentences]
    best_scores: Tensor  # [items]: the score of the nearest inventory sentence
    indices: Tensor  # [items, neighbours], into the inventory, nearest first
    weights: Tensor
    extras: ExtraBatch  # a bank's sentences, then generated ones
    extra_weights: Tensor


@dataclass(frozen=True)
class Ranking:
    """Each tensor is [items, candidates]: the pool of inventory sentences, then the extra sentences."""

    pool: Tensor  # [items, POOL_SIZE], indices into the inventory
    words: Tensor
    vectors: Tensor
    utility: Tensor  # −inf for a sentence that may not be chosen
    claim_log_probs: Tensor
    confidence: Tensor


def gather_evidence(index: EventIndex, neighbours: Neighbours) -> Evidence:
    """Generated sentences add evidence for their nouns, and take none from the other words."""
    word_count = len(index.table)
    is_generated = neighbours.extras.is_generated
    retrieved_weight = neighbours.weights.sum(dim=1) + (neighbours.extra_weights * ~is_generated).sum(dim=1)
    scale = 1 / retrieved_weight[:, None].clamp_min(1e-30)
    weights = neighbours.weights * scale
    extra_weights = torch.where(is_generated, neighbours.extra_weights, neighbours.extra_weights * scale)
    extra = Evidence.sum_weights(
        compact_words(neighbours.extras.evidence_words, index.is_content), extra_weights, word_count
    )
    stated = Evidence.sum_weights(compact_words(index.words[neighbours.indices], index.is_content), weights, word_count)
    implied = Evidence.sum_weights(index.implied_words[neighbours.indices], weights, word_count)
    return Evidence((stated + extra).clamp_max(1), (implied + extra).clamp_max(1))


def rank_sentences(index: EventIndex, checker: ClaimChecker, neighbours: Neighbours, evidence: Evidence) -> Ranking:
    relative_votes = index.relative_votes[neighbours.indices] * neighbours.weights[:, :, None]
    votes = relative_votes.new_zeros(len(relative_votes), len(index.texts))
    votes.scatter_add_(1, index.relatives[neighbours.indices].flatten(1), relative_votes.flatten(1))
    pool_votes, pool = votes.masked_fill(neighbours.is_excluded, 0).topk(min(POOL_SIZE, len(index.texts)))

    words = torch.cat([index.words[pool], neighbours.extras.words], dim=1)
    vectors = torch.cat([index.vectors[pool], neighbours.extras.vectors], dim=1)
    scores = (vectors @ neighbours.queries[:, :, None])[:, :, 0]
    all_votes = torch.cat([pool_votes, neighbours.extra_weights], dim=1)
    agreement = index.consensus.compute_agreement(words, all_votes)
    word_features = compute_word_features(index, neighbours.queries, evidence)
    claim_log_probs = checker.check_sentences(words, word_features, neighbours.is_video)
    utility = checker.compute_utility(words, agreement, scores, claim_log_probs, neighbours.is_video)
    confidence = checker.compute_confidence(claim_log_probs, neighbours.is_video)
    return Ranking(pool, words, vectors, utility.masked_fill(all_votes == 0, -torch.inf), claim_log_probs, confidence)
