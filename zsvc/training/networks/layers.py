"""The transformer layers of the captioner and the generator. Each has a residual connection and post-normalization.

The names of module attributes are checkpoint keys, and their order is that of the saved optimizer state.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from zsvc.settings.training import CaptionerSettings


class PaddedBatch(NamedTuple):
    """A batch of matrices with different row counts."""

    values: Tensor  # [items, rows, width]
    mask: Tensor  # [items, rows], false for padding

    @classmethod
    def from_arrays(cls, matrices: Sequence[np.ndarray], device: torch.device) -> Self:
        values = pad_sequence([torch.tensor(matrix) for matrix in matrices], batch_first=True)
        row_counts = torch.tensor([len(matrix) for matrix in matrices])
        mask = torch.arange(values.shape[1]) < row_counts[:, None]
        return cls(values.to(device).float(), mask.to(device))

    def average_rows(self) -> Tensor:
        """The mean of each item's unmasked rows, [items, width]."""
        return (self.values * self.mask[..., None]).sum(dim=1) / self.mask.sum(dim=1, keepdim=True)


class Dropout(nn.Dropout):
    """On a CPU, random number generation dominates dropout, so each 64-bit number is used for four activations."""

    def forward(self, hidden: Tensor) -> Tensor:
        if not (self.training and self.p and hidden.is_cpu):
            return super().forward(hidden)
        random_int64 = torch.empty(hidden.numel() // 4 + 1, dtype=torch.int64).random_(-(2**63), None)
        random_int16 = random_int64.view(torch.int16)[: hidden.numel()].view(hidden.shape)
        keep_mask = random_int16 >= int(self.p * 2**16) - 2**15
        return hidden * keep_mask / (1 - self.p)


def build_sinusoidal_positions(length: int, width: int) -> Tensor:
    angles = torch.arange(length)[:, None] / 10_000 ** (torch.arange(0, width, 2) / width)
    return torch.stack([angles.sin(), angles.cos()], dim=2).flatten(1)


def build_projection(input_width: int, settings: CaptionerSettings) -> nn.Module:
    width = settings.width
    return nn.Sequential(nn.Linear(input_width, width), nn.ReLU(), Dropout(settings.dropout), nn.LayerNorm(width))


def initialize_weights(model: nn.Module) -> None:
    for layer in model.modules():
        if isinstance(layer, nn.Linear):
            nn.init.xavier_uniform_(layer.weight)
            nn.init.zeros_(layer.bias)


class Attention(nn.Module):
    def __init__(self, settings: CaptionerSettings) -> None:
        super().__init__()
        inner_width = settings.heads * settings.head_width
        self.head_count = settings.heads
        self.query = nn.Linear(settings.width, inner_width)
        self.key_value = nn.Linear(settings.width, 2 * inner_width)
        self.out = nn.Linear(inner_width, settings.width)
        self.norm = nn.LayerNorm(settings.width)
        self.dropout = Dropout(settings.dropout)

    def project_kv(self, source: Tensor) -> Tensor:
        """[..., rows, width] -> keys and values [..., rows, 2, heads, head_width]"""
        return self.key_value(source).unflatten(-1, (2, self.head_count, -1))

    def forward(self, hidden: Tensor, kv: Tensor, mask: Tensor) -> Tensor:
        """`mask` is [items, queries or 1, keys]. If `kv` is a stack of several sources, so is the result."""
        keys, values = (tensor.transpose(-2, -3) for tensor in kv.unbind(-3))
        queries = self.query(hidden).unflatten(-1, (self.head_count, -1)).transpose(-2, -3)
        # For a few dozen rows in bfloat16 on a CPU, torch's fused attention takes four times as long.
        scores = (queries * queries.shape[-1] ** -0.5) @ keys.mT
        weights = scores.masked_fill(~mask[:, None], -torch.inf).softmax(dim=-1)
        context = (weights @ values).transpose(-2, -3).flatten(-2)
        return self.norm(hidden + self.dropout(self.out(context)))


class FeedForward(nn.Module):
    def __init__(self, settings: CaptionerSettings) -> None:
        super().__init__()
        self.up = nn.Linear(settings.width, settings.feed_forward)
        self.down = nn.Linear(settings.feed_forward, settings.width)
        self.dropout = Dropout(settings.dropout)
        self.norm = nn.LayerNorm(settings.width)

    def forward(self, hidden: Tensor) -> Tensor:
        activations = self.dropout(self.up(hidden).relu())
        return self.norm(hidden + self.dropout(self.down(activations)))


class EncoderLayer(nn.Module):
    """Self-attention, with `memory_slots` learned keys and values that are never masked."""

    def __init__(self, settings: CaptionerSettings, memory_slots: int = 0) -> None:
        super().__init__()
        self.attention = Attention(settings)
        self.feed_forward = FeedForward(settings)
        kv_std = torch.tensor([settings.head_width, max(memory_slots, 1)]).rsqrt()[:, None, None]
        self.memory = nn.Parameter(torch.randn(memory_slots, 2, settings.heads, settings.head_width) * kv_std)

    def forward(self, hidden: Tensor, mask: Tensor) -> Tensor:
        kv = self.attention.project_kv(hidden)
        memory_kv = self.memory.to(kv.dtype).expand(len(hidden), -1, -1, -1, -1)
        kv = torch.cat([kv, memory_kv], dim=1)
        attention_mask = functional.pad(mask, (0, len(self.memory)), value=True)[:, None]
        return self.feed_forward(self.attention(hidden, kv, attention_mask))
