"""Triton kernels for attention over very short packed sequences, in 16 bits on a GPU.

Library kernels work on tiles of 64 or 128 tokens and need padded, gathered inputs. These read the packed tokens in
place, in tiles of 32. Import this module only when it is needed: Triton compiles with the system's C compiler.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_MIN_TILE = 16  # of `tl.dot`


@triton.jit
def _load_tile(pointer, stride, indices, mask, WIDTH: tl.constexpr):  # type: ignore[no-untyped-def]
    return tl.load(pointer + indices[:, None] * stride + tl.arange(0, WIDTH)[None, :], mask[:, None], 0.0)


@triton.jit
def _store_tile(pointer, stride, indices, mask, tile, WIDTH: tl.constexpr):  # type: ignore[no-untyped-def]
    pointers = pointer + indices[:, None] * stride + tl.arange(0, WIDTH)[None, :]
    tl.store(pointers, tile.to(pointer.dtype.element_ty), mask[:, None])


@triton.jit
def _shared_prefix_kernel(  # type: ignore[no-untyped-def]
    qkv, output, windows, shared_lengths, suffix_starts, scale,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """One program per window and head. An online softmax runs over the prefix's tiles, then the suffixes' tiles."""
    window = tl.program_id(0) // HEADS
    head = tl.program_id(0) % HEADS
    window_start = tl.load(windows + 3 * window)
    window_stop = tl.load(windows + 3 * window + 1)
    group_start = tl.load(windows + 3 * window + 2)
    queries = window_start + tl.arange(0, TILE)
    is_query = queries < window_stop
    prefix_stops = group_start + tl.load(shared_lengths + queries, is_query, 0)
    own_starts = tl.load(suffix_starts + queries, is_query, 0)
    prefix_stop = tl.max(prefix_stops)
    near_start = tl.load(suffix_starts + window_start)
    prefix_tile_count = tl.cdiv(prefix_stop - group_start, TILE).to(tl.int32)
    near_tile_count = tl.cdiv(window_stop - near_start, TILE).to(tl.int32)

    stride = 3 * HEADS * WIDTH
    head_qkv = qkv + head * WIDTH
    query = _load_tile(head_qkv, stride, queries, is_query, WIDTH)
    running_max = tl.full([TILE], -1e30, tl.float32)
    running_sum = tl.zeros([TILE], tl.float32)
    accumulator = tl.zeros([TILE, WIDTH], tl.float32)
    for tile in range(prefix_tile_count + near_tile_count):
        in_prefix = tile < prefix_tile_count
        keys = (
            tl.where(in_prefix, group_start, near_start - prefix_tile_count * TILE) + tile * TILE + tl.arange(0, TILE)
        )
        is_key = keys < tl.where(in_prefix, prefix_stop, window_stop)
        visible_starts = tl.where(in_prefix, 0, own_starts)
        visible_stops = tl.where(in_prefix, prefix_stops, queries + 1)
        visible = (keys[None, :] >= visible_starts[:, None]) & (keys[None, :] < visible_stops[:, None])
        key = _load_tile(head_qkv + HEADS * WIDTH, stride, keys, is_key, WIDTH)
        value = _load_tile(head_qkv + 2 * HEADS * WIDTH, stride, keys, is_key, WIDTH)
        scores = tl.where(visible, tl.dot(query, tl.trans(key)) * scale, float("-inf"))
        new_max = tl.maximum(running_max, tl.max(scores, 1))
        rescale = tl.exp(running_max - new_max)
        weights = tl.exp(scores - new_max[:, None])
        running_sum = running_sum * rescale + tl.sum(weights, 1)
        accumulator = accumulator * rescale[:, None] + tl.dot(weights.to(value.dtype), value)
        running_max = new_max
    _store_tile(output + head * WIDTH, HEADS * WIDTH, queries, is_query, accumulator / running_sum[:, None], WIDTH)


@torch.library.custom_op("zsvc::attend_shared_prefix", mutates_args=())
def attend_shared_prefix(
    qkv: Tensor, windows: Tensor, shared_lengths: Tensor, suffix_starts: Tensor, tile: int
) -> Tensor:
    """The attention of a `PrefixLayout` with windows of `tile` tokens. qkv is [tokens, 3, heads, head width]."""
    token_count, _, head_count, head_width = qkv.shape
    output = qkv.new_empty(token_count, head_count * head_width)
    _shared_prefix_kernel[(len(windows) * head_count,)](
        qkv.contiguous(), output, windows, shared_lengths, suffix_starts, head_width**-0.5,
        head_count, head_width, tile, num_warps=2, num_stages=1,
    )  # fmt: skip
    return output


@attend_shared_prefix.register_fake
def _fake_shared_prefix(qkv: Tensor, *_: Any) -> Tensor:
    return qkv.new_empty(qkv.shape[0], qkv.shape[2] * qkv.shape[3])


@triton.jit
def _packed_kernel(  # type: ignore[no-untyped-def]
    queries, keys, values, prefix_keys, prefix_values, starts, lengths, scale, input_stride,
    output, output_gradient, query_gradient, key_gradient, value_gradient, prefix_key_gradient, prefix_value_gradient,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, PREFIX: tl.constexpr,
    TILE: tl.constexpr, PREFIX_TILE: tl.constexpr, BACKWARD: tl.constexpr,
):  # fmt: skip
    """One program per row and head; a row fits in one tile. The backward pass recomputes the probabilities."""
    row = tl.program_id(0) // HEADS
    head_offset = tl.program_id(0) % HEADS * WIDTH
    columns = tl.arange(0, TILE)
    tokens = tl.load(starts + row) + columns
    is_token = columns < tl.load(lengths + row)
    prefix_columns = tl.arange(0, PREFIX_TILE)
    prefix_tokens = tl.program_id(0) * PREFIX + prefix_columns
    is_prefix = prefix_columns < PREFIX

    query = _load_tile(queries + head_offset, input_stride, tokens, is_token, WIDTH)
    key = _load_tile(keys + head_offset, input_stride, tokens, is_token, WIDTH)
    value = _load_tile(values + head_offset, input_stride, tokens, is_token, WIDTH)
    prefix_key = _load_tile(prefix_keys, WIDTH, prefix_tokens, is_prefix, WIDTH)
    prefix_value = _load_tile(prefix_values, WIDTH, prefix_tokens, is_prefix, WIDTH)
    scores = tl.where(columns[None, :] <= columns[:, None], tl.dot(query, tl.trans(key)) * scale, float("-inf"))
    prefix_scores = tl.where(is_prefix[None, :], tl.dot(query, tl.trans(prefix_key)) * scale, float("-inf"))
    max_scores = tl.maximum(tl.max(scores, 1), tl.max(prefix_scores, 1))[:, None]
    weights = tl.exp(scores - max_scores)
    prefix_weights = tl.exp(prefix_scores - max_scores)
    total = (tl.sum(weights, 1) + tl.sum(prefix_weights, 1))[:, None]
    weights = weights / total
    prefix_weights = prefix_weights / total

    stride = HEADS * WIDTH
    dtype = query.dtype
    if BACKWARD:
        d_output = _load_tile(output_gradient + head_offset, stride, tokens, is_token, WIDTH)
        d_weights = tl.dot(d_output, tl.trans(value))
        d_prefix_weights = tl.dot(d_output, tl.trans(prefix_value))
        d_mean = (tl.sum(weights * d_weights, 1) + tl.sum(prefix_weights * d_prefix_weights, 1))[:, None]
        d_scores = (weights * (d_weights - d_mean) * scale).to(dtype)
        d_prefix_scores = (prefix_weights * (d_prefix_weights - d_mean) * scale).to(dtype)
        d_query = tl.dot(d_scores, key) + tl.dot(d_prefix_scores, prefix_key)
        _store_tile(query_gradient + head_offset, stride, tokens, is_token, d_query, WIDTH)
        d_key = tl.dot(tl.trans(d_scores), query)
        _store_tile(key_gradient + head_offset, stride, tokens, is_token, d_key, WIDTH)
        d_value = tl.dot(tl.trans(weights.to(dtype)), d_output)
        _store_tile(value_gradient + head_offset, stride, tokens, is_token, d_value, WIDTH)
        d_prefix_key = tl.dot(tl.trans(d_prefix_scores), query)
        _store_tile(prefix_key_gradient, WIDTH, prefix_tokens, is_prefix, d_prefix_key, WIDTH)
        d_prefix_value = tl.dot(tl.trans(prefix_weights.to(dtype)), d_output)
        _store_tile(prefix_value_gradient, WIDTH, prefix_tokens, is_prefix, d_prefix_value, WIDTH)
    else:
        attended = tl.dot(weights.to(dtype), value) + tl.dot(prefix_weights.to(dtype), prefix_value)
        _store_tile(output + head_offset, stride, tokens, is_token, attended, WIDTH)


def _launch_packed_kernel(
    inputs: list[Tensor], starts: Tensor, lengths: Tensor, max_length: int, scale: float, outputs: list[Tensor | None]
) -> None:
    """`inputs` and `outputs` are the kernel's tensor parameters, in order."""
    query, key, value, prefix_key, prefix_value = inputs
    row_count, head_count, prefix_length, head_width = prefix_key.shape
    if not query.stride() == key.stride() == value.stride() == (query.stride(0), head_width, 1):
        query, key, value = (x.contiguous() for x in (query, key, value))
    tile, prefix_tile = (max(_MIN_TILE, triton.next_power_of_2(length)) for length in (max_length, prefix_length))
    _packed_kernel[(row_count * head_count,)](
        query, key, value, prefix_key.contiguous(), prefix_value.contiguous(), starts, lengths, scale, query.stride(0),
        *outputs, head_count, head_width, prefix_length, tile, prefix_tile, outputs[0] is None, num_warps=tile // 16,
    )  # fmt: skip


@torch.library.custom_op("zsvc::attend_packed", mutates_args=())
def attend_packed(inputs: list[Tensor], starts: Tensor, lengths: Tensor, max_length: int, scale: float) -> Tensor:
    """Causal attention for packed rows, each after its own prefix. The output of a token in no row is undefined.

    `inputs` are the queries, keys and values [tokens, heads, head width], then the prefixes' keys and values
    [rows, heads, prefix length, head width].
    """
    output = inputs[0].new_empty(inputs[0].shape)
    _launch_packed_kernel(inputs, starts, lengths, max_length, scale, [output, *[None] * 6])
    return output


@torch.library.custom_op("zsvc::differentiate_packed", mutates_args=())
def _differentiate_packed(
    inputs: list[Tensor], starts: Tensor, lengths: Tensor, max_length: int, scale: float, output_gradient: Tensor
) -> list[Tensor]:
    gradients = _allocate_gradients(inputs)
    _launch_packed_kernel(inputs, starts, lengths, max_length, scale, [None, output_gradient.contiguous(), *gradients])
    return gradients


@attend_packed.register_fake
def _fake_packed(inputs: list[Tensor], *_: Any) -> Tensor:
    return inputs[0].new_empty(inputs[0].shape)


def _allocate_gradients(inputs: list[Tensor], *_: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in inputs]


def _save_packed_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    tensors, starts, lengths, ctx.max_length, ctx.scale = inputs
    ctx.save_for_backward(*tensors, starts, lengths)


def _backward_packed(ctx: Any, output_gradient: Tensor) -> tuple[Any, ...]:
    *tensors, starts, lengths = ctx.saved_tensors
    gradients = _differentiate_packed(tensors, starts, lengths, ctx.max_length, ctx.scale, output_gradient)
    return gradients, None, None, None, None


_differentiate_packed.register_fake(_allocate_gradients)
attend_packed.register_autograd(_backward_packed, setup_context=_save_packed_inputs)
