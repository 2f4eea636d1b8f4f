"""SigLIP and SigLIP 2 from open_clip's weights, on the same layers as CLIP, so in any precision."""

import re
import string
from collections.abc import Callable, Sequence
from functools import partial
from itertools import repeat
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from zsvc.models.encoder import Continuations, ImageTextEncoder, make_calibration_pixels
from zsvc.models.linear import Linear, freeze_layers
from zsvc.models.towers import ALL_TOKENS, Tower, Weights, attend_within_sequences, split_patches
from zsvc.models.transfer import to_device

HEAD_WIDTH = 64
NORM_EPSILON = 1e-6
_CALIBRATION_TEXTS = (
    "a fishing boat tied up in the harbour at dawn",
    "a girl is feeding carrots to a brown horse",
    "two cooks are rolling dough on a wooden table",
    "a crowd watches a singer on a brightly lit stage",
    "someone is typing",
    "a lamp",
)
_TIMM_TO_OPEN_CLIP = {
    "visual.trunk.blocks": "visual.resblocks",
    "norm1": "ln_1",
    "norm2": "ln_2",
    "attn.qkv.": "attn.in_proj_",
    "attn.proj": "attn.out_proj",
    "fc1": "c_fc",
    "fc2": "c_proj",
}
_WITHOUT_PUNCTUATION = str.maketrans("_", " ", string.punctuation.replace("_", ""))

Tokenize = Callable[[list[str]], list[list[int]]]  # each text's tokens, followed by the end token


def is_siglip(model_config: dict[str, Any]) -> bool:
    """Whether an open_clip configuration describes a base or large SigLIP at a fixed resolution."""
    name = model_config["vision_cfg"].get("timm_model_name", "")
    return bool(re.fullmatch(r"vit_(base|large)_patch\d+_siglip_\d+", name))


def canonicalize_text(text: str) -> str:
    """Lower case without punctuation, as SigLIP was trained."""
    return " ".join(text.translate(_WITHOUT_PUNCTUATION).lower().split())


def _build_tower(weights: Weights, name: str, width: int, gelu_approximation: str) -> Tower:
    layer_count = sum(key.startswith(f"{name}.resblocks.") and key.endswith("ln_1.bias") for key in weights)
    tower = Tower(weights, name, layer_count, width // HEAD_WIDTH, False)
    for module in tower.modules():
        if isinstance(module, nn.LayerNorm):
            module.eps = NORM_EPSILON
        elif isinstance(module, nn.GELU):
            module.approximate = gelu_approximation
    return tower


def _get_affine(weights: Weights, name: str) -> tuple[Tensor, Tensor]:
    return weights[f"{name}.weight"], weights[f"{name}.bias"]


def _normalize_layer(x: Tensor, affine: tuple[Tensor, Tensor]) -> Tensor:
    return functional.layer_norm(x, x.shape[-1:], *affine, eps=NORM_EPSILON)


class AttentionPool(nn.Module):
    """One learned query attends to the patches. It is constant, so no patch needs its own key or value."""

    def __init__(self, weights: Weights, name: str) -> None:
        super().__init__()
        query = functional.linear(weights[f"{name}.latent"][0, 0], *_get_affine(weights, f"{name}.q"))
        key_weight, value_weight = weights[f"{name}.kv.weight"].unflatten(0, (2, -1, HEAD_WIDTH))
        # The key's bias shifts all the scores of a head equally, so it has no effect.
        self.score_weight = torch.einsum("hd,hdw->wh", query.view(-1, HEAD_WIDTH), key_weight) * HEAD_WIDTH**-0.5
        self.value_weight = value_weight.clone()
        self.value_bias = weights[f"{name}.kv.bias"].chunk(2)[1].clone()
        self.projection = _get_affine(weights, f"{name}.proj")
        self.norm = _get_affine(weights, f"{name}.norm")
        self.up = _get_affine(weights, f"{name}.mlp.fc1")
        self.down = _get_affine(weights, f"{name}.mlp.fc2")

    def forward(self, patches: Tensor) -> Tensor:
        """[frames, patches, width] -> [frames, width]."""
        pooled = (patches @ self.score_weight).softmax(dim=1).mT @ patches  # [frames, heads, width]
        values = torch.einsum("fhw,hdw->fhd", pooled, self.value_weight).flatten(1) + self.value_bias
        x = functional.linear(values, *self.projection)
        hidden = functional.gelu(functional.linear(_normalize_layer(x, self.norm), *self.up))
        return x + functional.linear(hidden, *self.down)


class SiglipImageTower(nn.Module):
    def __init__(self, weights: Weights, device: torch.device) -> None:
        super().__init__()
        weights = {
            _rename_block_weight(name): weight.to(device, torch.float32, copy=True)
            for name, weight in weights.items()
            if name.startswith("visual.")
        }
        kernel, bias = _get_affine(weights, "visual.trunk.patch_embed.proj")
        self.patch_size = kernel.shape[-1]
        self.patches = Linear(kernel.flatten(1), bias, sensitive=True)
        self.positions = weights["visual.trunk.pos_embed"]
        self.tower = _build_tower(weights, "visual", len(kernel), "none")
        self.norm = _get_affine(weights, "visual.trunk.norm")
        self.pool = AttentionPool(weights, "visual.trunk.attn_pool")

    def forward(self, pixels: Tensor) -> Tensor:
        """Normalized pixels [frames, 3, size, size] -> [frames, width]."""
        x = self.patches(split_patches(pixels, self.patch_size)) + self.positions
        attentions = repeat(partial(attend_within_sequences, sequence_count=len(pixels)))
        hidden = self.tower(x.flatten(0, 1), attentions, ALL_TOKENS)
        return self.pool(_normalize_layer(hidden, self.norm).view_as(x))


def _rename_block_weight(name: str) -> str:
    if ".blocks." in name:
        for timm_name, open_clip_name in _TIMM_TO_OPEN_CLIP.items():
            name = name.replace(timm_name, open_clip_name)
    return name


class SiglipTextTower(nn.Module):
    def __init__(self, weights: Weights, config: dict[str, Any], device: torch.device) -> None:
        super().__init__()
        # On a CPU the table stays a view of the weights file, of which only the rows in use are ever read.
        self.tokens = weights["text.token_embedding.weight"].to(device)
        weights = {
            name: weight.to(device, torch.float32, copy=True)
            for name, weight in weights.items()
            if name.startswith("text.") and "token_embedding" not in name
        }
        self.positions = weights["text.positional_embedding"]
        approximation = config.get("act_kwargs", {}).get("approximate", "none")
        self.tower = _build_tower(weights, "text.transformer", config["width"], approximation)
        self.norm = _get_affine(weights, "text.ln_final")
        self.projection = _get_affine(weights, "text.text_projection")

    def forward(self, tokens: Tensor) -> Tensor:
        """tokens [texts, context length] -> [texts, width].

        The tower is not causal and keeps its working state at the padded positions, so none of them can be skipped.
        """
        length = len(self.positions)
        x = self.tokens[tokens].float() + self.positions
        attentions = repeat(partial(attend_within_sequences, sequence_count=len(tokens)))
        hidden = self.tower(x.flatten(0, 1), attentions, slice(length - 1, None, length))
        return functional.linear(_normalize_layer(hidden, self.norm), *self.projection)


class SiglipEncoder(ImageTextEncoder):
    """The text tower is built on first use, since retrieval from stored embeddings does not need it."""

    def __init__(
        self,
        weights: Weights,
        config: dict[str, Any],
        tokenize: Tokenize,
        device: torch.device,
        precision: str,
    ) -> None:
        super().__init__(config, device)
        self._weights = weights
        self._text_config = config["model_cfg"]["text_cfg"]
        self._tokenize = tokenize
        self._precision = precision
        self._context_length = self._text_config["context_length"]
        self._pad_token = 0 if self._text_config["vocab_size"] > 32_000 else 1  # Gemma's tokenizer, or T5's
        self._text: SiglipTextTower | None = None
        self._image = SiglipImageTower(weights, device)
        self._limit_cpu_pass(self._image.positions.shape[1])
        if precision == "int8":
            self._image(make_calibration_pixels(self.image_size)[:2])
        freeze_layers(self._image, precision)

    def repeated_parts(self) -> list[nn.Module]:
        return list(self._image.tower.blocks)

    def _encode_pixels(self, pixels: Tensor) -> Tensor:
        return self._image(pixels)

    def _encode_continuations(self, rows: Sequence[Continuations]) -> Tensor:
        if self._text is None:
            self._text = SiglipTextTower(self._weights, self._text_config, self.device)
            if self._precision == "int8":
                self._text(self._pad_tokens(_CALIBRATION_TEXTS))
            freeze_layers(self._text, self._precision)
        tokens = self._pad_tokens([text + piece for text, pieces in rows for piece in pieces])
        return torch.cat([self._text(batch) for batch in tokens.split(16 if self.device.type == "cpu" else 2048)])

    def _pad_tokens(self, texts: Sequence[str]) -> Tensor:
        padded = np.full((len(texts), self._context_length), self._pad_token)
        for row, (*tokens, end_token) in zip(padded, self._tokenize(list(map(canonicalize_text, texts))), strict=True):
            tokens = [*tokens[: self._context_length - 1], end_token]
            row[: len(tokens)] = tokens
        return to_device(padded, self.device)
