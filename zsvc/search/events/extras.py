"""Batches the sentences that come from outside the inventory, and weights them against its own."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from zsvc.models.transfer import to_device
from zsvc.search.events.index import INVERSE_TEMPERATURE, EventIndex
from zsvc.search.events.records import ExtraSentence
from zsvc.search.events.word_table import MAX_WORDS

BANK_FRACTION = 0.85  # of the weight of an item's neighbours
BANK_INVERSE_TEMPERATURE = 30.0
# Added to a generated sentence's mean log-probability, since an event has many near-copies in the inventory.
GENERATED_LOG_WEIGHT = 2.0


@dataclass(frozen=True)
class ExtraBatch:
    """Each tensor is [items, extra sentences, ...], padded with zeros."""

    words: Tensor
    evidence_words: Tensor
    vectors: Tensor
    mean_log_probs: Tensor
    is_generated: Tensor
    is_from_bank: Tensor


def stack_extras(extras: Sequence[Sequence[ExtraSentence]], index: EventIndex) -> ExtraBatch:
    shape = (len(extras), max(map(len, extras)))
    words = np.zeros((2, *shape, MAX_WORDS), np.int64)
    figures = np.zeros((3, *shape), np.float32)
    vectors = [index.vectors[:0]] * len(extras)
    for row, sentences in enumerate(extras):
        if sentences:
            columns = slice(len(sentences))
            words[0, row, columns] = index.table.encode([extra.words for extra in sentences])
            words[1, row, columns] = index.table.encode([extra.evidence_words for extra in sentences])
            figures[:, row, columns].T[:] = [(e.mean_log_prob, not e.is_from_bank, e.is_from_bank) for e in sentences]
            vectors[row] = torch.stack([extra.vector for extra in sentences])
    device = index.vectors.device
    mean_log_probs, is_generated, is_from_bank = to_device(figures, device)
    all_words, evidence_words = to_device(words, device)
    padded_vectors = pad_sequence(vectors, batch_first=True)
    return ExtraBatch(all_words, evidence_words, padded_vectors, mean_log_probs, is_generated > 0, is_from_bank > 0)


def weigh_neighbours(scores: Tensor, queries: Tensor, extras: ExtraBatch) -> tuple[Tensor, Tensor]:
    """The weights of the retrieved sentences, whose cosines are `scores`, and of `extras`. Together they sum to 1."""
    logits = INVERSE_TEMPERATURE * scores
    extra_scores = (extras.vectors @ queries[:, :, None])[:, :, 0]
    bank_logits = (BANK_INVERSE_TEMPERATURE * extra_scores).masked_fill(~extras.is_from_bank, -1e4).log_softmax(dim=1)
    bank_logits += logits.logsumexp(dim=1, keepdim=True) + math.log(BANK_FRACTION / (1 - BANK_FRACTION))
    generated_logits = INVERSE_TEMPERATURE * extra_scores + GENERATED_LOG_WEIGHT + extras.mean_log_probs
    generated_logits = generated_logits.masked_fill(~extras.is_generated, -torch.inf)
    extra_logits = torch.where(extras.is_from_bank, bank_logits, generated_logits)
    weights = torch.cat([logits, extra_logits], dim=1).softmax(dim=1)
    return weights[:, : scores.shape[1]], weights[:, scores.shape[1] :]
