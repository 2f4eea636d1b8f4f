"""Frozen linear layers in each precision. They propagate gradients to their input only."""

import platform
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from zsvc.errors import ZsvcError
from zsvc.models.int8 import CalibrationData, DynamicInt8

HALF_PRECISIONS = ("bfloat16", "float16")


def choose_precision(requested: str, device: torch.device) -> str:
    """Resolve the `precision` setting for `device`."""
    has_int8 = _supports_onednn(device)
    if requested == "int8" and not has_int8:
        raise ZsvcError("precision=int8 needs an x86 CPU with AVX2, and no GPU. Use precision=auto.")
    if requested != "auto":
        return requested
    if device.type == "cuda":
        return "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float16"
    return "int8" if has_int8 else _choose_cpu_float_precision()


def get_activation_dtype(precision: str) -> torch.dtype:
    """The dtype that a `Linear` returns in `precision`."""
    return getattr(torch, precision) if precision in HALF_PRECISIONS else torch.float32


def _supports_onednn(device: torch.device) -> bool:
    return (
        device.type == "cpu"
        and platform.machine() in ("x86_64", "AMD64")
        and torch.backends.mkldnn.is_available()
        and torch.backends.cpu.get_cpu_capability() != "DEFAULT"
    )


def _choose_cpu_float_precision() -> str:
    """bfloat16 if the CPU has instructions for it, on x86 or Arm. torch's emulation is slower than float32."""
    capabilities = torch.cpu.get_capabilities()
    return "bfloat16" if capabilities.get("avx512_bf16") or capabilities.get("bf16") else "float32"


class Linear(nn.Module):
    """y = x Wᵀ + b. Until `freeze` it computes in float32 and records its last input for int8 calibration."""

    def __init__(self, weight: Tensor, bias: Tensor | None = None, *, sensitive: bool = False) -> None:
        """A `sensitive` layer loses too much accuracy in int8, and stays in floating point in that precision."""
        super().__init__()
        self.sensitive = sensitive
        self.kernel: Any = _ActivationObserver(weight.detach(), None if bias is None else bias.detach().float())

    def freeze(self, precision: str, *, gradients: bool = False, tile_rows: int | None = None) -> None:
        """Convert the weights to `precision`. In int8, the backward pass needs `gradients`.

        In float32, `tile_rows` makes each row's output bitwise independent of the other rows.
        """
        weight = self.kernel.weight.float()
        bias = self.kernel.bias
        if precision == "int8" and self.sensitive:
            precision = _choose_cpu_float_precision()
            tile_rows = None
        if precision == "int8":
            self.kernel = DynamicInt8(weight, bias, self.kernel.last_input, gradients)
        elif precision == "float32":
            self.kernel = _Float32Kernel(weight, bias, tile_rows)
        else:
            self.kernel = _HalfKernel(weight, bias, get_activation_dtype(precision))

    def get_calibration_data(self, rows: slice) -> CalibrationData:
        """The parameters and `rows` of the last input. Valid only before `freeze`."""
        return CalibrationData(self.kernel.weight, self.kernel.bias, self.kernel.last_input[rows])

    def forward(self, x: Tensor) -> Tensor:
        if isinstance(self.kernel, _HalfKernel) or x.dim() == 2:  # the other kernels take a matrix
            return self.kernel(x)
        return self.kernel(x.flatten(0, -2)).unflatten(0, x.shape[:-1])


def freeze_layers(module: nn.Module, precision: str) -> None:
    for layer in module.modules():
        if isinstance(layer, Linear):
            layer.freeze(precision)


class _ActivationObserver:
    """Keeps the weight in its stored dtype, so that a whole model is never in memory in float32."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self.weight = weight
        self.bias = bias
        self.last_input: Tensor | None = None

    def __call__(self, x: Tensor) -> Tensor:
        self.last_input = x.detach().clone()
        return functional.linear(x, self.weight.float(), self.bias)


class _Float32Kernel:
    def __init__(self, weight: Tensor, bias: Tensor | None, tile_rows: int | None) -> None:
        self.weight = weight
        self.bias = bias
        self.tile_rows = tile_rows
        self._use_onednn = tile_rows is None and _supports_onednn(weight.device)

    def __call__(self, x: Tensor) -> Tensor:
        if self._use_onednn and not x.requires_grad:  # twice as fast as torch's default on AMD CPUs
            return torch.ops.mkldnn._linear_pointwise(x, self.weight, self.bias, "none", [], "")
        if self.tile_rows is None:
            return functional.linear(x, self.weight, self.bias)
        # BLAS libraries choose the summation order by shape, so every multiplication gets the same shape.
        padded = functional.pad(x, (0, 0, 0, -len(x) % self.tile_rows))
        outputs = [functional.linear(tile, self.weight, self.bias) for tile in padded.split(self.tile_rows)]
        return torch.cat(outputs)[: len(x)]


class _HalfKernel:
    """Returns 16 bits, which halves memory traffic until the output is added to the float32 residual stream."""

    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self.weight = weight.to(dtype)
        self.bias = None if bias is None else bias.to(dtype)

    def __call__(self, x: Tensor) -> Tensor:
        return functional.linear(x.to(self.dtype), self.weight, self.bias)
