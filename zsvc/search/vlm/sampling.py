"""Draws the tokens of several samples for each item, from random numbers that belong to the item."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from zsvc.models.transfer import to_host


@dataclass(frozen=True)
class TokenSequence:
    tokens: list[int]  # without the end token
    log_prob: float  # at temperature 1, including the end token
    is_finished: bool  # false if the token limit truncated it


@dataclass(frozen=True)
class SamplingOptions:
    temperature: float
    top_k: int
    end_tokens: Sequence[int]
    banned_tokens: Sequence[int] = ()


class TokenSampler:
    """The state of one batch. `uniforms` [items, samples, steps] are in [0, 1), and 0 selects the likeliest token."""

    def __init__(self, uniforms: Tensor, options: SamplingOptions) -> None:
        device = uniforms.device
        self.item_count, self.sample_count, self.max_steps = uniforms.shape
        self.is_finished = torch.zeros(uniforms.shape[:2], dtype=torch.bool, device=device)
        self._uniforms = uniforms
        self._options = options
        self._end_tokens = torch.tensor(options.end_tokens, device=device)
        self._banned_tokens = torch.tensor(options.banned_tokens, dtype=torch.long, device=device)
        self._tokens = torch.zeros(uniforms.shape, dtype=torch.long, device=device)
        self._lengths = torch.zeros(uniforms.shape[:2], dtype=torch.long, device=device)
        self._log_probs = torch.zeros(uniforms.shape[:2], device=device)
        self._step = 0

    def draw_tokens(self, logits: Tensor, sample_indices: Tensor) -> Tensor:
        """logits [items, columns, vocabulary] -> each column's next token. Every unfinished sample needs a column."""
        log_probs = logits.log_softmax(dim=2, dtype=torch.float32).index_fill_(2, self._banned_tokens, -torch.inf)
        top_log_probs, top_tokens = log_probs.topk(min(self._options.top_k, logits.shape[2]))
        cumulative = (top_log_probs / self._options.temperature).softmax(dim=2).cumsum(dim=2)
        uniforms = self._uniforms[:, :, self._step].gather(1, sample_indices)
        ranks = (cumulative < uniforms[:, :, None] * cumulative[:, :, -1:]).sum(dim=2, keepdim=True)
        tokens = top_tokens.gather(2, ranks)[:, :, 0]

        was_finished = self.is_finished.gather(1, sample_indices)
        is_finished = was_finished | torch.isin(tokens, self._end_tokens)
        self._log_probs.scatter_add_(1, sample_indices, top_log_probs.gather(2, ranks)[:, :, 0] * ~was_finished)
        self._lengths.scatter_add_(1, sample_indices, (~is_finished).long())
        self._tokens[:, :, self._step].scatter_(1, sample_indices, tokens)
        self.is_finished.scatter_(1, sample_indices, is_finished)
        self._step += 1
        return tokens

    def list_sequences(self) -> list[list[TokenSequence]]:
        """Each item's samples."""
        arrays = [
            to_host(tensor).tolist() for tensor in (self._tokens, self._lengths, self._log_probs, self.is_finished)
        ]
        return [
            [
                TokenSequence(tokens[:length], log_prob, is_finished)
                for tokens, length, log_prob, is_finished in zip(*item_arrays, strict=True)
            ]
            for item_arrays in zip(*arrays, strict=True)
        ]
