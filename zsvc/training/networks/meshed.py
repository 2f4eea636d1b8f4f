"""The captioner C: a meshed-memory transformer, from features to words.

The names of module attributes are checkpoint keys, and their order is that of the saved optimizer state.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from zsvc.settings.training import CaptionerSettings
from zsvc.training.data.vocabulary import PAD, START
from zsvc.training.networks.layers import (
    Attention,
    EncoderLayer,
    FeedForward,
    PaddedBatch,
    build_projection,
    build_sinusoidal_positions,
    initialize_weights,
)


class EncoderOutput(NamedTuple):
    layer_kv: list[Tensor]  # for each decoder layer, its keys and values of every encoder layer's output
    mask: Tensor  # [items, 1, rows]


class MeshedLayer(nn.Module):
    """Causal self-attention, then gated cross-attention to the output of every encoder layer."""

    def __init__(self, settings: CaptionerSettings) -> None:
        super().__init__()
        self.words = Attention(settings)
        self.features = Attention(settings)
        self.gates = nn.ModuleList(nn.Linear(2 * settings.width, settings.width) for _ in range(settings.layers))
        self.feed_forward = FeedForward(settings)

    def forward(
        self, hidden: Tensor, cached_kv: Tensor | None, feature_kv: Tensor, feature_mask: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the new hidden states, and `cached_kv` extended by the new tokens."""
        kv = self.words.project_kv(hidden)
        if cached_kv is not None:
            kv = torch.cat([cached_kv, kv], dim=1)
        positions = torch.arange(kv.shape[1], device=hidden.device)
        causal_mask = positions[-hidden.shape[1] :, None] >= positions
        queries = self.words(hidden, kv, causal_mask[None])
        queries = queries.reshape(len(feature_mask), -1, queries.shape[2])  # an item's beams share its features
        contexts = self.features(queries, feature_kv, feature_mask)
        gated_contexts = [
            gate(torch.cat([queries, context], dim=2)).sigmoid() * context
            for gate, context in zip(self.gates, contexts, strict=True)
        ]
        output = self.feed_forward(sum(gated_contexts) / len(gated_contexts) ** 0.5)
        return output.view(hidden.shape), kv


class MeshedCaptioner(nn.Module):
    positions: Tensor

    def __init__(self, settings: CaptionerSettings, feature_width: int, vocabulary_size: int) -> None:
        super().__init__()
        self.input = build_projection(feature_width, settings)
        self.encoder = nn.ModuleList(EncoderLayer(settings, settings.memory_slots) for _ in range(settings.layers))
        self.embedding = nn.Embedding(vocabulary_size, settings.width, padding_idx=PAD)
        self.decoder = nn.ModuleList(MeshedLayer(settings) for _ in range(settings.layers))
        self.output = nn.Linear(settings.width, vocabulary_size)
        max_length = max(settings.max_words + 1, settings.max_tokens)
        self.register_buffer("positions", build_sinusoidal_positions(max_length, settings.width), persistent=False)
        initialize_weights(self)

    def encode(self, features: PaddedBatch) -> EncoderOutput:
        hidden = self.input(features.values)
        layer_outputs = []
        for layer in self.encoder:
            hidden = layer(hidden, features.mask)
            layer_outputs.append(hidden)
        stacked = torch.stack(layer_outputs)
        layer_kv = [layer.features.project_kv(stacked) for layer in self.decoder if isinstance(layer, MeshedLayer)]
        return EncoderOutput(layer_kv, features.mask[:, None])

    def decode(
        self, tokens: Tensor, encoded: EncoderOutput, kv_cache: list[Tensor] | None = None
    ) -> tuple[Tensor, list[Tensor]]:
        """Return the logits after each of `tokens` [items × beams, new tokens], and the next call's `kv_cache`."""
        start = kv_cache[0].shape[1] if kv_cache else 0
        hidden = self.embedding(tokens) + self.positions[start : start + tokens.shape[1]]
        next_kv_cache = []
        for index, layer in enumerate(self.decoder):
            cached_kv = kv_cache[index] if kv_cache else None
            hidden, kv = layer(hidden, cached_kv, encoded.layer_kv[index], encoded.mask)
            next_kv_cache.append(kv)
        return self.output(hidden).float(), next_kv_cache

    def forward(self, features: PaddedBatch, captions: Tensor) -> Tensor:
        """Teacher forcing: the logits of each token of `captions`, given the tokens before it."""
        input_tokens = functional.pad(captions[:, :-1], (1, 0), value=START)
        logits, _ = self.decode(input_tokens, self.encode(features))
        return logits


def compute_log_probs(captions: Tensor, logits: Tensor) -> Tensor:
    """The log-probability of each of `captions` [captions, tokens], without its padding."""
    losses = functional.cross_entropy(logits.flatten(0, 1), captions.flatten(), ignore_index=PAD, reduction="none")
    return -losses.view(captions.shape).sum(dim=1)
