"""Beam search, without length normalization."""

import torch
from torch import Tensor

from zsvc.training.data.vocabulary import END, PAD, START, UNKNOWN
from zsvc.training.networks.layers import PaddedBatch
from zsvc.training.networks.meshed import MeshedCaptioner


@torch.no_grad()
def beam_search(
    model: MeshedCaptioner, features: PaddedBatch, beam_count: int, max_tokens: int
) -> tuple[Tensor, Tensor]:
    """Return captions [items, beams, tokens] and their log-probabilities [items, beams], in descending order."""
    item_count = len(features.mask)
    device = features.mask.device
    encoded = model.encode(features)
    kv_cache = None
    tokens = torch.full((item_count, 1), START, device=device)  # [items × beams, tokens]
    scores = torch.zeros(item_count, 1, device=device)  # [items, beams]
    for step in range(max_tokens):
        logits, kv_cache = model.decode(tokens[:, -1:], encoded, kv_cache)
        log_probs = logits[:, 0].log_softmax(dim=1)
        banned_tokens = [START, UNKNOWN] if step else [START, UNKNOWN, END]
        log_probs[:, banned_tokens] = -torch.inf
        is_finished = _is_finished(tokens)
        log_probs.masked_fill_(is_finished[:, None], -torch.inf)
        log_probs[:, PAD] = torch.where(is_finished, 0.0, -torch.inf)  # a finished beam keeps its score

        parent_count = scores.shape[1]
        vocabulary_size = log_probs.shape[1]
        candidate_scores = (scores.view(-1, 1) + log_probs).view(item_count, -1)
        scores, candidates = candidate_scores.topk(min(beam_count, candidate_scores.shape[1]))
        item_offsets = parent_count * torch.arange(item_count, device=device)[:, None]
        parents = (candidates // vocabulary_size + item_offsets).flatten()
        next_tokens = (candidates % vocabulary_size).view(-1, 1)
        tokens = torch.cat([tokens[parents], next_tokens], dim=1)
        kv_cache = [kv[parents] for kv in kv_cache]
        if _is_finished(tokens).all():
            break
    return tokens[:, 1:].unflatten(0, (item_count, -1)), scores


def _is_finished(tokens: Tensor) -> Tensor:
    return (tokens[:, -1] == END) | (tokens[:, -1] == PAD)
