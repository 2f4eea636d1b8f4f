"""Each row's current sentence as tokens in arrays of fixed shape, and the language model's two passes over it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from zsvc.models.attention import LENGTH_DIM
from zsvc.models.cuda_graphs import round_up_to_bucket
from zsvc.models.language import KVCache, LanguageModel
from zsvc.models.transfer import to_device

# On a GPU, smaller shapes than these are no faster, so they are not given graphs of their own.
_MIN_ROW_BUCKET = 16
_MIN_TOKEN_BUCKET = 1024


class ContextBatch(NamedTuple):
    """The input of one step, on the device. On a GPU it is padded with rows of one token."""

    tokens: Tensor  # [rows, padded length]: the start token, the prompt, then the generated tokens
    lengths: Tensor  # [rows]
    generated_counts: Tensor  # [rows]
    packed_token_count: int  # of the conditioned pass


class Prompts:
    """Each prompt's tokens, after the start token, and their keys and values."""

    def __init__(self, model: LanguageModel, texts: Sequence[str], max_extra_tokens: int) -> None:
        self.texts = texts
        self.tokens = [[model.start_token, *model.encode(text)] for text in texts]
        self.max_length = max(map(len, self.tokens))
        model.check_length(self.max_length + max_extra_tokens)
        self.states = model.allocate_cache(len(texts), self.max_length).states
        for index, tokens in enumerate(self.tokens):
            self.states[:, :, index, :, : len(tokens)] = model.forward_sequence(tokens).stack_states()[:, :, 0]


class Contexts:
    """The tokens of every slot, and a preallocated cache for the pass without pseudo-tokens."""

    def __init__(self, model: LanguageModel, prompts: Prompts, capacity: int, max_tokens: int, recompute: bool) -> None:
        self._model = model
        self._prompts = prompts
        self._recompute = recompute
        self._tokens = np.zeros((capacity, prompts.max_length + max_tokens), np.int64)
        self._lengths = np.ones(capacity, np.int64)
        self._generated_counts = np.zeros(capacity, np.int64)
        self._prompt_indices = np.zeros(capacity, np.int64)
        self._cache_states = model.allocate_cache(*self._tokens.shape).states

    def start_sentence(self, slot: int, prompt_index: int) -> None:
        tokens = self._prompts.tokens[prompt_index]
        self._tokens[slot, : len(tokens)] = tokens
        self._lengths[slot] = len(tokens)
        self._generated_counts[slot] = 0
        self._prompt_indices[slot] = prompt_index

    def append(self, tokens: np.ndarray) -> None:
        """Append one token to each of the first slots."""
        row_count = len(tokens)
        self._tokens[np.arange(row_count), self._lengths[:row_count]] = tokens
        self._lengths[:row_count] += 1
        self._generated_counts[:row_count] += 1

    def move(self, source: int, target: int) -> None:
        for values in (self._tokens, self._lengths, self._generated_counts, self._prompt_indices):
            values[target] = values[source]
        self._cache_states[:, :, target] = self._cache_states[:, :, source]

    def prepare_batch(self, row_count: int) -> ContextBatch:
        """Copy the first `row_count` slots to the device, and load the prompts of new sentences into the cache."""
        device = self._model.device
        self._load_prompt_states(np.flatnonzero(self._generated_counts[:row_count] == 0))
        capacity, padded_length = self._tokens.shape
        padded_row_count = row_count
        if device.type != "cpu":
            padded_row_count = min(capacity, max(_MIN_ROW_BUCKET, round_up_to_bucket(row_count, 2)))
            self._lengths[row_count:padded_row_count] = 1
        lengths = self._lengths[:padded_row_count]
        generated_counts = self._generated_counts[:padded_row_count]

        token_count = int(lengths.sum() if self._recompute else np.where(generated_counts, 1, lengths).sum())
        if device.type != "cpu":
            min_token_count = min(_MIN_TOKEN_BUCKET, padded_row_count * padded_length)
            token_count = max(min_token_count, round_up_to_bucket(token_count, 8))
        elif self._model.precision != "float32":  # in float32, a row's sums must not depend on other rows' lengths
            padded_length = int(lengths.max())
        tokens = to_device(self._tokens[:padded_row_count, :padded_length], device)
        return ContextBatch(tokens, to_device(lengths, device), to_device(generated_counts, device), token_count)

    def run_unconditioned(self, batch: ContextBatch) -> Tensor:
        """The hidden states [rows, width] that predict each row's next token without the pseudo-tokens."""
        positions = batch.lengths[:, None] - 1
        cache = KVCache(self._get_cache_states(batch))
        return self._model.forward_cached(batch.tokens.gather(1, positions), positions, cache, positions)[:, 0]

    def run_conditioned(self, batch: ContextBatch, pseudo_tokens: Tensor) -> Tensor:
        """The same after `pseudo_tokens`, which are shaped as `KVCache.states`."""
        tokens = batch.tokens
        lengths = batch.lengths
        caches = [KVCache(pseudo_tokens)]
        columns = torch.arange(tokens.shape[1], device=tokens.device).expand_as(tokens)
        if not self._recompute:  # after the first step, all tokens but the last come from the unconditioned cache
            cached_counts = torch.where(batch.generated_counts > 0, lengths - 1, 0)
            caches.append(KVCache(self._get_cache_states(batch), columns < cached_counts[:, None]))
            columns = (columns + cached_counts[:, None]).clamp_max(tokens.shape[1] - 1)
            tokens = tokens.gather(1, columns)
            lengths = lengths - cached_counts
        positions = columns + pseudo_tokens.shape[LENGTH_DIM]
        return self._model.forward_packed(tokens, positions, lengths, batch.packed_token_count, caches)

    def _get_cache_states(self, batch: ContextBatch) -> Tensor:
        row_count, padded_length = batch.tokens.shape
        return self._cache_states[:, :, :row_count, :, :padded_length]

    def _load_prompt_states(self, slots: np.ndarray) -> None:
        if len(slots):
            device_slots, prompt_indices = to_device(np.stack([slots, self._prompt_indices[slots]]), self._model.device)
            prompt_states = self._prompts.states.index_select(2, prompt_indices)
            self._cache_states[:, :, :, :, : self._prompts.max_length].index_copy_(2, device_slots, prompt_states)
