"""Compares the Triton kernels with the torch implementations. Without a GPU, it needs TRITON_INTERPRET=1."""

import random

import torch

from zsvc.models.attention import KVCache, PackedAttention, Packing, TritonPackedAttention
from zsvc.models.shared_prefix import GatherAttention, LayoutBuilder, PrefixGroup, TritonAttention

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
HEAD_COUNT = 2
HEAD_WIDTH = 16
TOLERANCE = {"atol": 1e-2, "rtol": 1e-2}


def assert_shared_prefix_kernel_matches(layout):
    qkv = torch.randn(len(layout.tokens), 3, HEAD_COUNT, HEAD_WIDTH, device=DEVICE)
    actual = TritonAttention(layout)(qkv.half()).float()
    torch.testing.assert_close(actual, GatherAttention(layout, HEAD_COUNT)(qkv), **TOLERANCE)


def check_shared_prefix_kernel_matches_on_ragged_groups():
    generator = random.Random(0)
    groups = []
    for prefix_length, text_count in ((1, 1), (40, 9), (7, 25)):
        shared_lengths = [generator.randint(1, prefix_length) for _ in range(text_count)]
        suffixes = [[0] * generator.choice([1, 2, 3, 37]) for _ in range(text_count)]
        groups.append(PrefixGroup([0] * prefix_length, shared_lengths, suffixes))
    assert_shared_prefix_kernel_matches(LayoutBuilder(DEVICE, use_triton=True).pack_groups(groups))


def check_shared_prefix_kernel_matches_on_a_dense_layout():
    prefixes = torch.zeros(3, 7, dtype=torch.int64, device=DEVICE)
    prefix_lengths = torch.tensor([1, 7, 4], device=DEVICE)
    layout = LayoutBuilder(DEVICE, use_triton=True).pack_dense(prefixes, prefix_lengths, prefixes.new_zeros(3, 20, 2))
    assert_shared_prefix_kernel_matches(layout)


def check_packed_kernel_matches_in_its_output_and_its_gradients():
    lengths = torch.tensor([1, 23, 6], device=DEVICE)
    packing = Packing(lengths, padded_length=23, token_count=30)
    qkv = torch.randn(3, 1, HEAD_COUNT, 30, HEAD_WIDTH, device=DEVICE, requires_grad=True)
    states = torch.randn(1, 2, 3, HEAD_COUNT, 5, HEAD_WIDTH, device=DEVICE, requires_grad=True)
    expected = PackedAttention(packing, [KVCache(states)], torch.float32).attend(*qkv, scale=0.3)
    actual = TritonPackedAttention(packing, *states[0].half()).attend(*qkv, scale=0.3).float()
    torch.testing.assert_close(actual, expected, **TOLERANCE)
    output_gradient = torch.randn_like(expected)
    torch.testing.assert_close(
        torch.autograd.grad(actual, (qkv, states), output_gradient),
        torch.autograd.grad(expected, (qkv, states), output_gradient),
        **TOLERANCE,
    )


if __name__ == "__main__":
    torch.manual_seed(0)
    check_shared_prefix_kernel_matches_on_ragged_groups()
    check_shared_prefix_kernel_matches_on_a_dense_layout()
    check_packed_kernel_matches_in_its_output_and_its_gradients()
