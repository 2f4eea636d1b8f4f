"""The attention of one forward pass of a language model. transformers calls `attend` once in each layer."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from zsvc.models.linear import HALF_PRECISIONS

ROW_DIM = 2  # of `KVCache.states`
LENGTH_DIM = 4
_TRITON_HEAD_WIDTHS = (16, 32, 64, 128)
TRITON_MAX_LENGTH = 64  # of a packed row and of its cache, which must each fit in one tile


def disable_cudnn_attention() -> AbstractContextManager[object]:
    """For a forward pass. cuDNN builds an execution plan for every new shape."""
    return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])


def supports_triton(device: torch.device, precision: str, head_width: int) -> bool:
    return device.type == "cuda" and precision in HALF_PRECISIONS and head_width in _TRITON_HEAD_WIDTHS


@dataclass(frozen=True)
class KVCache:
    """Keys and values that new tokens attend to.

    states: [layers, 2, rows, key/value heads, length, head width]. With rows = 1, every row shares them.
    mask: bool [rows, length], or [rows, new tokens, length]; true where an entry is visible. None shows every entry.
    """

    states: Tensor
    mask: Tensor | None = None

    def expand_mask(self, row_count: int, query_count: int) -> Tensor:
        """The mask as [rows, new tokens, length]."""
        mask = self.mask
        if mask is None:
            mask = torch.ones(1, self.states.shape[LENGTH_DIM], dtype=torch.bool, device=self.states.device)
        if mask.dim() == 2:
            mask = mask[:, None]
        return mask.expand(row_count, query_count, -1)


class PaddedAttention:
    """Rows of equal length attend to `caches`, then to their own new tokens or to `writable_states`.

    `mask` [rows, new tokens, length] covers that last part. With `writable_states`, the new keys and values are
    first written there at `write_indices` [rows, new tokens].
    """

    def __init__(
        self,
        caches: Sequence[KVCache],
        mask: Tensor,
        dtype: torch.dtype,
        writable_states: Tensor | None = None,
        write_indices: Tensor | None = None,
    ) -> None:
        self.new_states: list[Tensor] = []  # the key and the value of each layer so far
        self._dtype = dtype
        row_count, query_count, _ = mask.shape
        self._writable_states: Sequence[Tensor] = ()
        if writable_states is not None and write_indices is not None:
            self._writable_states = writable_states.view(-1, *writable_states.shape[ROW_DIM:]).unbind()
            head_count, _, head_width = writable_states.shape[ROW_DIM + 1 :]
            self._write_indices = write_indices[:, None, :, None].expand(-1, head_count, -1, head_width)
        # One unbind has one backward node, whereas indexing would allocate a full-size gradient for each layer.
        self._cached_states = [
            cache.states.to(dtype).flatten(0, 1).expand(-1, row_count, -1, -1, -1).unbind() for cache in caches
        ]
        visible = torch.cat([*(cache.expand_mask(row_count, query_count) for cache in caches), mask], dim=2)
        self._bias = torch.where(visible, 0.0, -torch.inf).to(dtype)[:, None]

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        """Each input is [rows, heads, new tokens, head width]. Returns [rows, new tokens, heads, head width]."""
        row_count, _, query_count, head_width = query.shape
        keys = self._join_with_caches(key)
        values = self._join_with_caches(value)
        # In grouped-query attention, the query heads that share a key head are folded into the query dimension.
        query = query.to(self._dtype).reshape(row_count, keys.shape[1], -1, head_width)
        if self._bias.shape[2] != query.shape[2]:
            self._bias = self._bias.repeat(1, 1, query.shape[2] // query_count, 1)
        attended = functional.scaled_dot_product_attention(query, keys, values, self._bias, scale=scale)
        return attended.reshape(row_count, -1, query_count, head_width).transpose(1, 2)

    def _join_with_caches(self, new_state: Tensor) -> Tensor:
        state_index = len(self.new_states)
        new_state = new_state.to(self._dtype)
        self.new_states.append(new_state)
        if self._writable_states:
            new_state = self._writable_states[state_index].scatter_(2, self._write_indices, new_state)
        cached = [states[state_index] for states in self._cached_states]
        return torch.cat([*cached, new_state], dim=2) if cached else new_state


class Packing:
    """Maps between padded rows [rows, length] and one sequence of `token_count` tokens that omits the padding.

    `token_count` may exceed the sum of `lengths`. The surplus tokens are computed, and no other token reads them.
    """

    def __init__(self, lengths: Tensor, padded_length: int, token_count: int) -> None:
        self.lengths = lengths
        self.padded_length = padded_length
        stops = lengths.cumsum(dim=0)
        self.starts = stops - lengths
        self.last_indices = stops - 1
        packed_indices = torch.arange(token_count, device=lengths.device)
        rows = torch.searchsorted(stops, packed_indices, right=True).clamp_max(len(lengths) - 1)
        columns = (packed_indices - self.starts[rows]).clamp_max(padded_length - 1)
        self._pack_indices = rows * padded_length + columns
        padded_columns = torch.arange(padded_length, device=lengths.device)
        self._unpack_indices = torch.minimum(self.starts[:, None] + padded_columns, self.last_indices[:, None])

    def pack(self, padded: Tensor) -> Tensor:
        return padded.flatten(0, 1).index_select(0, self._pack_indices)

    def unpack(self, packed: Tensor) -> Tensor:
        return packed.index_select(0, self._unpack_indices.flatten()).unflatten(0, self._unpack_indices.shape)


class PackedAttention:
    """Causal attention for packed rows, which are padded only for the attention call."""

    def __init__(self, packing: Packing, caches: Sequence[KVCache], dtype: torch.dtype) -> None:
        self._packing = packing
        mask = make_causal_mask(len(packing.lengths), packing.padded_length, packing.lengths.device)
        self._padded_attention = PaddedAttention(caches, mask, dtype)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        """Each input is [1, heads, tokens, head width]. Returns [1, tokens, heads, head width]."""
        query, key, value = (
            self._packing.unpack(x.squeeze(0).transpose(0, 1)).transpose(1, 2) for x in (query, key, value)
        )
        return self._packing.pack(self._padded_attention.attend(query, key, value, scale))[None]


class TritonPackedAttention:
    """As `PackedAttention` after one unmasked cache, in one kernel, for one layer. Heads must not be grouped."""

    def __init__(self, packing: Packing, cached_keys: Tensor, cached_values: Tensor) -> None:
        from zsvc.models.triton_attention import attend_packed

        self._attend = attend_packed
        self._packing = packing
        self._cached_keys = cached_keys
        self._cached_values = cached_values

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        packing = self._packing
        # Unlike indexing, squeeze has a backward pass that copies nothing.
        inputs = [x.squeeze(0).transpose(0, 1).to(self._cached_keys.dtype) for x in (query, key, value)]
        inputs += [self._cached_keys, self._cached_values]
        scale = query.shape[3] ** -0.5 if scale is None else scale
        return self._attend(inputs, packing.starts, packing.lengths, packing.padded_length, scale).unsqueeze(0)


def make_causal_mask(row_count: int, length: int, device: torch.device) -> Tensor:
    columns = torch.arange(length, device=device)
    return (columns[:, None] >= columns).expand(row_count, -1, -1)
