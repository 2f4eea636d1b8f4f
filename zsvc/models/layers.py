"""Replaces the linear layers of a transformers model with `Linear`, fusing those that share an input."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D

from zsvc.models.linear import Linear

_FUSIBLE_LAYER_NAMES = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))  # in Llama-style models
_RMS_NORM_CLASS_NAMES = ("LlamaRMSNorm", "Qwen2RMSNorm")  # others may differ: Gemma's adds 1 to its weight

_PendingOutputs = dict[int, tuple[Tensor, Tensor]]  # slice index -> (input, output)


def replace_layers(module: nn.Module) -> list[Linear]:
    """Modify `module` in place, and return the new layers, which are not yet frozen."""
    layers = [_fuse_layers(module, names) for names in _FUSIBLE_LAYER_NAMES if _can_fuse(module, names)]
    for name, child in module.named_children():
        if isinstance(child, nn.Linear | Conv1D):
            layer = Linear(child.weight.T if isinstance(child, Conv1D) else child.weight, child.bias)
            setattr(module, name, layer)
            layers.append(layer)
        elif isinstance(child, NewGELUActivation):
            setattr(module, name, nn.GELU(approximate="tanh"))  # the same function in one kernel
        elif type(child).__name__ in _RMS_NORM_CLASS_NAMES:
            setattr(module, name, _convert_rms_norm(child))
        else:
            layers += replace_layers(child)
    return layers


def _convert_rms_norm(stock_norm: Any) -> nn.RMSNorm:
    """The same function in one kernel instead of six."""
    norm = nn.RMSNorm(len(stock_norm.weight), stock_norm.variance_epsilon)
    norm.weight = stock_norm.weight
    return norm


def _can_fuse(module: nn.Module, names: Sequence[str]) -> bool:
    if not all(isinstance(getattr(module, name, None), nn.Linear) for name in names):
        return False
    layers = [getattr(module, name) for name in names]
    return len({(layer.in_features, layer.bias is None) for layer in layers}) == 1


def _fuse_layers(module: nn.Module, names: Sequence[str]) -> Linear:
    layers = [getattr(module, name) for name in names]
    bias = None if layers[0].bias is None else torch.cat([layer.bias for layer in layers])
    fused = Linear(torch.cat([layer.weight for layer in layers]), bias)
    output_sizes = [layer.out_features for layer in layers]
    pending_outputs: _PendingOutputs = {}
    for index, name in enumerate(names):
        setattr(module, name, _FusedLayerSlice(fused, output_sizes, index, pending_outputs))
    return fused


class _FusedLayerSlice(nn.Module):
    """One original layer's columns of a fused layer. The first slice called with an input computes all of them."""

    def __init__(self, fused: Linear, output_sizes: list[int], index: int, pending_outputs: _PendingOutputs) -> None:
        super().__init__()
        self.fused = fused
        self.output_sizes = output_sizes
        self.index = index
        self.pending_outputs = pending_outputs

    def forward(self, x: Tensor) -> Tensor:
        if self.index not in self.pending_outputs or self.pending_outputs[self.index][0] is not x:
            outputs = self.fused(x).split(self.output_sizes, dim=-1)
            self.pending_outputs.update(enumerate((x, output) for output in outputs))
        return self.pending_outputs.pop(self.index)[1]
