"""CLIP's text and image transformers, run from open_clip's weights on packed tokens."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from itertools import repeat
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from zsvc.models.attention import disable_cudnn_attention
from zsvc.models.int8 import FixedInt8
from zsvc.models.linear import Linear
from zsvc.models.shared_prefix import GatherAttention, PrefixLayout, TritonAttention

Weights = Mapping[str, Tensor]
Attention = Callable[[Tensor], Tensor]  # qkv [tokens, 3, heads, head width] -> [tokens, heads × head width]
ALL_TOKENS = slice(None)
_QUICK_GELU_GAIN = 1.702


def load_layer_norm(weights: Weights, name: str, eps: float = 1e-5) -> nn.LayerNorm:
    weight = weights[f"{name}.weight"]
    norm = nn.LayerNorm(len(weight), eps, device=weight.device).requires_grad_(False)
    norm.load_state_dict({"weight": weight, "bias": weights[f"{name}.bias"]})
    return norm


class Block(nn.Module):
    """A pre-norm transformer block. `weights` has open_clip's names under the prefix `name`."""

    def __init__(self, weights: Weights, name: str, heads: int, quick_gelu: bool, eps: float = 1e-5) -> None:
        super().__init__()
        # QuickGELU(x) = SiLU(1.702 x) / 1.702. The constant is folded into the adjacent weights.
        gain = _QUICK_GELU_GAIN if quick_gelu else 1.0
        activation = nn.SiLU(inplace=True) if quick_gelu else nn.GELU()
        qkv = Linear(weights[f"{name}.attn.in_proj_weight"], weights[f"{name}.attn.in_proj_bias"])
        up = Linear(weights[f"{name}.mlp.c_fc.weight"] * gain, weights[f"{name}.mlp.c_fc.bias"] * gain)
        down = Linear(weights[f"{name}.mlp.c_proj.weight"] / gain, weights[f"{name}.mlp.c_proj.bias"])
        self.heads = heads
        self.qkv: Any = nn.Sequential(load_layer_norm(weights, f"{name}.ln_1", eps), qkv)
        self.out = Linear(weights[f"{name}.attn.out_proj.weight"], weights[f"{name}.attn.out_proj.bias"])
        self.mlp: Any = nn.Sequential(load_layer_norm(weights, f"{name}.ln_2", eps), up, activation, down)

    def forward(self, x: Tensor, attention: Attention, output_tokens: Tensor | slice) -> Tensor:
        """x [tokens, width]. After attention, only `output_tokens` are computed and returned."""
        attended = attention(self.qkv(x).unflatten(1, (3, self.heads, -1)))
        x = x[output_tokens] + self.out(attended[output_tokens])
        return x + self.mlp(x)

    def quantize_static(self, rows: slice) -> None:
        """Convert `qkv` and `mlp` to int8 with static ranges, calibrated on `rows` of the last input."""
        attention_norm, qkv = self.qkv
        mlp_norm, up, activation, down = self.mlp
        activation_name = "swish" if isinstance(activation, nn.SiLU) else "gelu"
        self.qkv = FixedInt8(attention_norm, qkv.get_calibration_data(rows))
        self.mlp = FixedInt8(mlp_norm, up.get_calibration_data(rows), activation_name, down.get_calibration_data(rows))


class Tower(nn.Module):
    """A stack of blocks, from the weights `{name}.resblocks.{index}`."""

    def __init__(
        self, weights: Weights, name: str, layers: int, heads: int, quick_gelu: bool, eps: float = 1e-5
    ) -> None:
        super().__init__()
        self.blocks: Any = nn.ModuleList(
            Block(weights, f"{name}.resblocks.{index}", heads, quick_gelu, eps) for index in range(layers)
        )

    def forward(self, x: Tensor, attentions: Iterable[Attention], output_tokens: Tensor | slice) -> Tensor:
        """x [tokens, width], with one attention function per block. The last block computes only `output_tokens`."""
        last_block = self.blocks[-1]
        with disable_cudnn_attention():
            for block, attention in zip(self.blocks, attentions, strict=False):
                x = block(x, attention, output_tokens if block is last_block else ALL_TOKENS)
        return x


class TextTower(nn.Module):
    def __init__(self, weights: Weights, config: dict[str, Any]) -> None:
        super().__init__()
        text_config = config["text_cfg"]
        self.token_embeddings = weights["token_embedding.weight"]
        self.position_embeddings = weights["positional_embedding"]
        self.heads = text_config["heads"]
        self.width = text_config["width"]
        self.head_width = self.width // self.heads
        self.use_triton = False
        self.tower = Tower(weights, "transformer", text_config["layers"], self.heads, config.get("quick_gelu", False))
        self.norm = load_layer_norm(weights, "ln_final")
        self.projection = weights["text_projection"]
        # The start token attends only to itself, and its activations are hundreds of times larger than the others'.
        # Its keys and values are computed once in float32, so that the int8 ranges need not include it.
        self.start_qkv: list[Tensor] = []
        start_embedding = self.token_embeddings[-2:-1] + self.position_embeddings[:1]
        self.tower(start_embedding, repeat(self._record_start_qkv), ALL_TOKENS)

    def _record_start_qkv(self, qkv: Tensor) -> Tensor:
        self.start_qkv.append(qkv)
        return qkv[:, 2].flatten(1)

    def forward(self, layout: PrefixLayout) -> Tensor:
        """The unnormalized embeddings [texts, embedding width]."""
        x = self.token_embeddings.index_select(0, layout.tokens)
        x += self.position_embeddings.index_select(0, layout.positions)
        attention = TritonAttention(layout) if self.use_triton else GatherAttention(layout, self.heads)
        attentions = (partial(_attend_with_start, attention, layout.group_starts, qkv) for qkv in self.start_qkv)
        return self.norm(self.tower(x, attentions, layout.end_indices)) @ self.projection

    def quantize_static(self, calibration_layout: PrefixLayout) -> None:
        """`calibration_layout` holds one prefix group. Its start token is excluded from the ranges."""
        self(calibration_layout)
        for block in self.tower.blocks:
            block.quantize_static(slice(1, None))


def _attend_with_start(attention: Attention, start_indices: Tensor, start_qkv: Tensor, qkv: Tensor) -> Tensor:
    return attention(qkv.index_put_((start_indices,), start_qkv.to(qkv.dtype)))


class ImageTower(nn.Module):
    def __init__(self, weights: Weights, config: dict[str, Any]) -> None:
        super().__init__()
        vision_config = config["vision_cfg"]
        heads = vision_config["width"] // vision_config.get("head_width", 64)
        quick_gelu = config.get("quick_gelu", False)
        self.patch_size = vision_config["patch_size"]
        self.patch_embedding = Linear(weights["visual.conv1.weight"].flatten(1), sensitive=True)
        self.class_embedding = weights["visual.class_embedding"]
        self.position_embeddings = weights["visual.positional_embedding"]
        self.input_norm = load_layer_norm(weights, "visual.ln_pre")
        self.tower = Tower(weights, "visual.transformer", vision_config["layers"], heads, quick_gelu)
        self.output_norm = load_layer_norm(weights, "visual.ln_post")
        self.projection = weights["visual.proj"]

    def forward(self, pixels: Tensor) -> Tensor:
        """Normalized pixels [frames, 3, size, size] -> unnormalized embeddings [frames, embedding width]."""
        class_tokens = slice(None, None, len(self.position_embeddings))
        return self._encode_tokens(pixels, class_tokens) @ self.projection

    def encode_grid(self, pixels: Tensor) -> Tensor:
        """The last layer's output [frames, 1 + patches, width]."""
        return self._encode_tokens(pixels, ALL_TOKENS).unflatten(0, (len(pixels), -1))

    def _encode_tokens(self, pixels: Tensor, output_tokens: slice) -> Tensor:
        frame_count = len(pixels)
        patches = self.patch_embedding(split_patches(pixels, self.patch_size))
        x = torch.cat([self.class_embedding.expand(frame_count, 1, -1), patches], dim=1) + self.position_embeddings
        x = self.input_norm(x).flatten(0, 1)
        attention = partial(attend_within_sequences, sequence_count=frame_count)
        return self.output_norm(self.tower(x, repeat(attention), output_tokens))


def split_patches(pixels: Tensor, patch_size: int) -> Tensor:
    """[frames, 3, size, size] -> [frames, patches, 3 × patch_size²], in the order of a convolution's weights."""
    patches = pixels.unfold(2, patch_size, patch_size).unfold(3, patch_size, patch_size)
    return patches.permute(0, 2, 3, 1, 4, 5).flatten(3).flatten(1, 2)


def attend_within_sequences(qkv: Tensor, sequence_count: int) -> Tensor:
    """Bidirectional `Attention` over `sequence_count` packed sequences of equal length."""
    query, key, value = qkv.unflatten(0, (sequence_count, -1)).permute(2, 0, 3, 1, 4)
    attended = functional.scaled_dot_product_attention(query, key, value)
    return attended.transpose(1, 2).reshape(len(qkv), -1)


def fits_towers(config: dict[str, Any]) -> bool:
    """Whether an open_clip configuration describes exactly the original CLIP architecture."""
    vision_keys = set(config["vision_cfg"])
    return (
        set(config) <= {"embed_dim", "quick_gelu", "vision_cfg", "text_cfg"}
        and {"layers", "width", "patch_size"} <= vision_keys
        and vision_keys <= {"layers", "width", "patch_size", "image_size", "head_width", "mlp_ratio"}
        and isinstance(config["vision_cfg"]["layers"], int)
        and set(config["text_cfg"]) == {"context_length", "vocab_size", "width", "heads", "layers"}
    )
