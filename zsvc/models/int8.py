"""Linear layers quantized to int8, through oneDNN on x86 CPUs."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

_ZERO_POINT = 128
_RANGE_MARGIN = 1.1  # a static range over the largest calibration value
_ACTIVATION_MINIMUM = -0.28  # of SiLU; GELU's is higher


class CalibrationData(NamedTuple):
    weight: Tensor
    bias: Tensor
    inputs: Tensor  # [rows, input features]


class Quantization(NamedTuple):
    """A uint8 value q represents (q − zero_point) × scale."""

    scale: float
    zero_point: int


class _QuantizedWeight:
    """An int8 weight matrix with one scale per output channel."""

    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        # Without VNNI, the CPU adds adjacent products in 16 bits. The scale keeps each such sum from overflowing.
        pair_sums = weight[:, :-1:2] + weight[:, 1::2]
        largest = torch.maximum(weight.abs().amax(dim=1), pair_sums.abs_().amax(dim=1))
        self.scale = largest.clamp_min(1e-12) / 127
        quantized = (weight / self.scale[:, None]).round_().char().contiguous()
        self.packed = torch.ops.onednn.qlinear_prepack(quantized, None)
        self.bias = bias
        self.zero_points = torch.zeros(len(weight), dtype=torch.int64)
        self.rounding_offset = torch.full(weight.shape[1:], _ZERO_POINT + 0.5)  # 0.5 turns truncation into rounding

    def multiply(
        self, x: Tensor, quantization: Quantization, activation: str = "none", output: Quantization | None = None
    ) -> Tensor:
        """Apply the layer to uint8 `x`. The result is float32, or uint8 if `output` is given."""
        output_format = (*output, torch.uint8) if output else (1.0, 0, torch.float32)
        parameters = (self.packed, self.scale, self.zero_points, self.bias)
        return torch.ops.onednn.qlinear_pointwise.default(
            x, *quantization, *parameters, *output_format, activation, [], "none"
        )

    def multiply_per_row(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Quantize float32 `x` in place with one scale per row. Returns the unscaled product and the row scales."""
        row_scales = torch.maximum(x.amax(dim=1, keepdim=True), x.amin(dim=1, keepdim=True).neg_()).clamp_min_(1e-30)
        quantized = _cast_to_uint8(torch.addcmul(self.rounding_offset, x, row_scales.reciprocal(), value=127, out=x))
        return self.multiply(quantized, Quantization(1 / 127, _ZERO_POINT)), row_scales


def _cast_to_uint8(x: Tensor) -> Tensor:
    return x.short().byte()  # torch vectorizes float32 -> int16, but not float32 -> uint8


def smooth_channels(weight: Tensor, inputs: Tensor) -> tuple[Tensor, Tensor]:
    """An offset and a scale for each input channel, measured on `inputs`, which the weights then absorb.

    A few input channels of a transformer are outliers that would otherwise take the whole int8 range.
    """
    offset = inputs[:: 1 + len(inputs) // 50].median(dim=0).values
    normalized = (inputs - offset) / (inputs.std(dim=1, keepdim=True) + 1e-6)
    input_rms = normalized.square().mean(dim=0).sqrt()
    input_rms = input_rms.clamp_min(input_rms.median() / 2 + 1e-6)
    weight_rms = weight.square().mean(dim=0).sqrt().clamp_min(1e-6)
    return offset, (input_rms / weight_rms).sqrt()


class DynamicInt8:
    """A linear layer that quantizes each input row with its own scale, so that no value is clipped."""

    def __init__(self, weight: Tensor, bias: Tensor | None, inputs: Tensor | None, gradients: bool) -> None:
        if inputs is None:
            offset = torch.zeros(weight.shape[1])
            scale = torch.ones(weight.shape[1])
        else:
            offset, scale = smooth_channels(weight, inputs)
        self.gain = 1 / scale
        self.shift = -offset / scale
        self.bias = weight @ offset + (0 if bias is None else bias)
        scaled_weight = weight * scale
        self.forward_weight = _QuantizedWeight(scaled_weight)
        if gradients:
            # No gradients are sampled, so their channels are smoothed from the weights alone.
            self.gradient_gain = weight.square().mean(dim=1).sqrt().clamp_min(1e-6).sqrt()
            self.backward_weight = _QuantizedWeight(scaled_weight.div_(self.gradient_gain[:, None]).T)

    def __call__(self, x: Tensor) -> Tensor:
        if x.requires_grad:
            return _DynamicInt8Function.apply(x, self)
        product, row_scales = self.forward_weight.multiply_per_row(torch.addcmul(self.shift, x, self.gain))
        return torch.addcmul(self.bias, product, row_scales, out=product)


class _DynamicInt8Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: DynamicInt8) -> Tensor:
        ctx.layer = layer
        return layer(x.detach())

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        product, row_scales = ctx.layer.backward_weight.multiply_per_row(gradients[0] * ctx.layer.gradient_gain)
        return product.mul_(row_scales).mul_(ctx.layer.gain), None


class FixedInt8(nn.Module):
    """LayerNorm and a linear layer, optionally followed by an activation and a second layer, with static ranges.

    The norm applies the quantization scale and oneDNN fuses the rest, so the wide hidden tensor is never float32.
    Values outside the calibrated range are clipped, so the inputs must resemble the calibration data.
    `activation` is oneDNN's name: "none", "swish" or "gelu".
    """

    def __init__(
        self,
        norm: nn.LayerNorm,
        first: CalibrationData,
        activation: str = "none",
        second: CalibrationData | None = None,
    ) -> None:
        super().__init__()
        offset, scale = smooth_channels(first.weight, first.inputs)
        largest = ((first.inputs - offset) / scale).abs().max().clamp_min(1e-6)
        step = scale * largest * _RANGE_MARGIN / 127
        self.gain = norm.weight / step
        self.shift = (norm.bias - offset) / step + _ZERO_POINT + 0.5
        self.eps = norm.eps
        self.first = _QuantizedWeight(first.weight * step, first.weight @ offset + first.bias)
        self.activation = activation
        self.second = None
        if second:
            hidden_scale = (float(second.inputs.max().clamp_min(0)) * _RANGE_MARGIN - _ACTIVATION_MINIMUM) / 255
            self.hidden_quantization = Quantization(hidden_scale, round(-_ACTIVATION_MINIMUM / hidden_scale))
            self.second = _QuantizedWeight(second.weight, second.bias)

    def forward(self, x: Tensor) -> Tensor:
        x = _cast_to_uint8(functional.layer_norm(x, self.gain.shape, self.gain, self.shift, self.eps).clamp_(0, 255))
        quantization = Quantization(1.0, _ZERO_POINT)
        if self.second is None:
            return self.first.multiply(x, quantization)
        hidden = self.first.multiply(x, quantization, self.activation, self.hidden_quantization)
        return self.second.multiply(hidden, self.hidden_quantization)
