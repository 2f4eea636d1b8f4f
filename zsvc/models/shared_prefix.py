"""Packs groups of texts with a common prefix, so that a causal transformer computes each shared token once."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from zsvc.models.transfer import to_device

_GATHER_WINDOW = 16  # queries in one attention window
_TRITON_WINDOW = 32


@dataclass(frozen=True)
class PrefixGroup:
    """Text i is `prefix[:shared_lengths[i]] + suffixes[i]`. A suffix includes the end token."""

    prefix: Sequence[int]
    shared_lengths: list[int]
    suffixes: list[Sequence[int]]

    @property
    def token_count(self) -> int:
        return len(self.prefix) + sum(map(len, self.suffixes))


@dataclass(frozen=True)
class PrefixLayout:
    """Each group's prefix and suffixes in one packed sequence, on the device.

    A token attends to part of its group's prefix and to its own suffix up to itself; a prefix token counts as a
    suffix of length 1. Each group is cut into windows. A window attends to the prefix, to itself and to the `overlap`
    tokens before it, so the cost is linear in the number of tokens.
    """

    tokens: Tensor  # [tokens]
    shared_lengths: Tensor  # [tokens]: how many prefix tokens each token attends to
    suffix_starts: Tensor  # [tokens]: the index at which each token's suffix starts
    group_starts: Tensor  # [groups]
    end_indices: Tensor  # [texts]: the index of each text's end token
    windows: Tensor  # [windows, 3]: start, stop and the group's start
    window_size: int
    max_shared_length: int
    overlap: int

    @property
    def positions(self) -> Tensor:
        return self.shared_lengths + torch.arange(len(self.tokens), device=self.tokens.device) - self.suffix_starts


class LayoutBuilder:
    """Builds layouts with the window size of the attention that will run them."""

    def __init__(self, device: torch.device, use_triton: bool = False) -> None:
        self._device = device
        self._window_size = _TRITON_WINDOW if use_triton else _GATHER_WINDOW

    def pack_groups(self, groups: Sequence[PrefixGroup]) -> PrefixLayout:
        def to_array(values: chain[int]) -> np.ndarray:
            return np.fromiter(values, np.int64)

        return self.pack_arrays(
            prefix_tokens=to_array(chain.from_iterable(group.prefix for group in groups)),
            prefix_lengths=np.array([len(group.prefix) for group in groups]),
            suffix_tokens=to_array(chain.from_iterable(suffix for group in groups for suffix in group.suffixes)),
            suffix_lengths=to_array(chain.from_iterable(map(len, group.suffixes) for group in groups)),
            shared_lengths=to_array(chain.from_iterable(group.shared_lengths for group in groups)),
            suffix_counts=np.array([len(group.suffixes) for group in groups]),
        )

    def pack_arrays(
        self,
        prefix_tokens: np.ndarray,
        prefix_lengths: np.ndarray,
        suffix_tokens: np.ndarray,
        suffix_lengths: np.ndarray,
        shared_lengths: np.ndarray,
        suffix_counts: np.ndarray,
    ) -> PrefixLayout:
        """As `pack_groups`, from the groups' fields concatenated. `suffix_counts` is the number of texts per group."""
        # A segment is one prefix token or one suffix.
        segment_counts = prefix_lengths + suffix_counts
        segment_ranks = enumerate_runs(segment_counts)
        is_suffix = segment_ranks >= prefix_lengths.repeat(segment_counts)
        segment_lengths = np.ones_like(segment_ranks)
        segment_lengths[is_suffix] = suffix_lengths
        segment_shared_lengths = segment_ranks.copy()
        segment_shared_lengths[is_suffix] = shared_lengths
        segment_stops = segment_lengths.cumsum()
        suffix_starts = (segment_stops - segment_lengths).repeat(segment_lengths)

        tokens = np.empty_like(suffix_starts)
        is_suffix_token = is_suffix.repeat(segment_lengths)
        tokens[is_suffix_token] = suffix_tokens
        tokens[~is_suffix_token] = prefix_tokens

        group_stops = segment_stops[segment_counts.cumsum() - 1]
        group_starts = np.concatenate([[0], group_stops[:-1]])
        window_counts = -((group_starts - group_stops) // self._window_size)
        window_group_starts = group_starts.repeat(window_counts)
        window_starts = window_group_starts + self._window_size * enumerate_runs(window_counts)
        window_stops = np.minimum(window_starts + self._window_size, group_stops.repeat(window_counts))
        return PrefixLayout(
            tokens=to_device(tokens, self._device),
            shared_lengths=to_device(segment_shared_lengths.repeat(segment_lengths), self._device),
            suffix_starts=to_device(suffix_starts, self._device),
            group_starts=to_device(group_starts, self._device),
            end_indices=to_device(segment_stops[is_suffix] - 1, self._device),
            windows=to_device(np.stack([window_starts, window_stops, window_group_starts], axis=1), self._device),
            window_size=self._window_size,
            max_shared_length=int(segment_shared_lengths.max()),
            overlap=int((window_starts - suffix_starts[window_starts]).max()),
        )

    def pack_dense(self, prefixes: Tensor, prefix_lengths: Tensor, suffixes: Tensor) -> PrefixLayout:
        """A layout of fixed shape, built on the device.

        `prefixes` [groups, padded length] are padded on the right. `suffixes` are [groups, texts, suffix length].
        """
        group_count, padded_length = prefixes.shape
        _, text_count, suffix_length = suffixes.shape
        group_size = padded_length + text_count * suffix_length
        group_starts = torch.arange(group_count, device=self._device)[:, None] * group_size
        columns = torch.arange(group_size, device=self._device)
        is_prefix = columns < padded_length
        suffix_columns = torch.where(is_prefix, columns, columns - (columns - padded_length) % suffix_length)
        window_starts = group_starts + columns[:: self._window_size]
        window_stops = torch.minimum(window_starts + self._window_size, group_starts + group_size)
        windows = torch.stack([window_starts, window_stops, group_starts.expand_as(window_starts)], dim=2)
        return PrefixLayout(
            tokens=torch.cat([prefixes, suffixes.flatten(1)], dim=1).flatten(),
            shared_lengths=torch.where(is_prefix, columns, prefix_lengths[:, None]).flatten(),
            suffix_starts=(group_starts + suffix_columns).flatten(),
            group_starts=group_starts.flatten(),
            end_indices=(group_starts + columns[padded_length + suffix_length - 1 :: suffix_length]).flatten(),
            windows=windows.flatten(0, 1),
            window_size=self._window_size,
            max_shared_length=padded_length,
            overlap=suffix_length - 1,
        )


def enumerate_runs(run_lengths: np.ndarray) -> np.ndarray:
    """Each element's index within its run: [2, 3] -> [0, 1, 0, 1, 2]."""
    return np.arange(run_lengths.sum()) - (run_lengths.cumsum() - run_lengths).repeat(run_lengths)


class GatherAttention:
    """The attention of a `PrefixLayout` in torch operations, which gather each window's queries, keys and values."""

    def __init__(self, layout: PrefixLayout, head_count: int) -> None:
        device = layout.tokens.device
        token_count = len(layout.tokens)
        window_starts, window_stops, group_starts = layout.windows.T[:, :, None]  # each [windows, 1]
        queries = torch.minimum(window_starts + torch.arange(layout.window_size, device=device), window_stops - 1)
        prefix_columns = torch.arange(layout.max_shared_length, device=device)
        near_keys = window_starts + torch.arange(-layout.overlap, layout.window_size, device=device)
        keys = torch.cat([group_starts + prefix_columns, near_keys], dim=1).clamp_(0, token_count - 1)

        prefix_visible = prefix_columns[:, None] < layout.shared_lengths[queries][:, None]
        near_keys = near_keys[:, :, None]
        near_visible = (near_keys >= layout.suffix_starts[queries][:, None]) & (near_keys <= queries[:, None])
        visible = torch.cat([prefix_visible, near_visible], dim=1)
        self._bias = torch.where(visible[:, None], 0.0, -torch.inf)  # [windows, 1, keys, queries]

        # Indices into qkv viewed as [vectors, head width], so that one gather also groups each window's heads.
        heads = torch.arange(head_count, device=device)
        self._gather_indices = [
            ((3 * tokens[:, None] + part) * head_count + heads[:, None]).flatten()
            for part, tokens in enumerate((queries, keys, keys))
        ]
        tokens = torch.arange(token_count, device=device)[:, None]
        token_windows = torch.searchsorted(window_starts[:, 0].contiguous(), tokens, right=True) - 1
        window_offsets = tokens - window_starts[token_windows, 0]
        self._output_indices = ((token_windows * head_count + heads) * layout.window_size + window_offsets).flatten()

    def __call__(self, qkv: Tensor) -> Tensor:
        """qkv [tokens, 3, heads, head width] -> [tokens, heads × head width]."""
        token_count, _, head_count, head_width = qkv.shape
        query, key, value = (
            qkv.view(-1, head_width).index_select(0, indices).view(len(self._bias), head_count, -1, head_width)
            for indices in self._gather_indices
        )
        if qkv.device.type == "cpu":  # where the fused kernel takes twice as long on such small windows
            weights = torch.add(self._bias, key @ query.mT, alpha=head_width**-0.5).softmax(dim=2)
            attended = weights.mT.to(value.dtype) @ value
        else:
            bias = self._bias.mT.contiguous().to(query.dtype)
            attended = functional.scaled_dot_product_attention(query, key, value, bias)
        return attended.reshape(-1, head_width).index_select(0, self._output_indices).view(token_count, -1)


class TritonAttention:
    """As `GatherAttention`, in one kernel that reads the packed tokens in place."""

    def __init__(self, layout: PrefixLayout) -> None:
        from zsvc.models.triton_attention import attend_shared_prefix

        self._attend = attend_shared_prefix
        self._layout = layout

    def __call__(self, qkv: Tensor) -> Tensor:
        layout = self._layout
        return self._attend(qkv, layout.windows, layout.shared_lengths, layout.suffix_starts, layout.window_size)
