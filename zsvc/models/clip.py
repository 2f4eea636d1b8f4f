"""CLIP encoders: any open_clip model, and a faster implementation of the original architecture."""

from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache, partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from zsvc.models.attention import supports_triton
from zsvc.models.calibration_text import OUTLIER_TEXT, SAMPLE_TEXT
from zsvc.models.encoder import Continuations, ImageTextEncoder, make_calibration_pixels
from zsvc.models.linear import freeze_layers
from zsvc.models.shared_prefix import LayoutBuilder, PrefixGroup
from zsvc.models.towers import ImageTower, TextTower, Weights
from zsvc.models.transfer import to_device
from zsvc.text import find_common_prefix

_TOKENIZER_CACHE_SIZE = 1 << 18
_CPU_PASS_TOKENS = 512  # the activations of this many tokens stay in the CPU's cache
GPU_PASS_TOKENS = 1 << 15


class OpenClipEncoder(ImageTextEncoder):
    """Any open_clip model, through open_clip's own code in float32."""

    def __init__(self, directory: Path, config: dict[str, Any], device: torch.device) -> None:
        from open_clip import create_model, get_tokenizer

        super().__init__(config, device)
        self._model = create_model(f"local-dir:{directory}", device=device).eval()
        self._tokenize = get_tokenizer(f"local-dir:{directory}")

    def _encode_pixels(self, pixels: Tensor) -> Tensor:
        return self._model.encode_image(pixels)

    def _encode_continuations(self, rows: Sequence[Continuations]) -> Tensor:
        batches = (self._tokenize([text + suffix for suffix in suffixes]) for text, suffixes in rows if suffixes)
        return torch.cat([self._model.encode_text(to_device(tokens, self.device)) for tokens in batches])


class FastClipEncoder(ImageTextEncoder):
    """The original CLIP architecture. Its text tower is causal, so a continuation costs only its own tokens."""

    def __init__(
        self,
        weights: Weights,
        config: dict[str, Any],
        tokenize: Callable[[str], list[int]],
        device: torch.device,
        precision: str,
    ) -> None:
        super().__init__(config, device)
        model_config = config["model_cfg"]
        weights = {name: weight.to(device, torch.float32) for name, weight in weights.items()}
        self.precision = precision
        text_weights = {name: weight for name, weight in weights.items() if not name.startswith("visual.")}
        self._create_text_tower = partial(TextTower, text_weights, model_config)
        self.image_tower = ImageTower(weights, model_config)
        self._limit_cpu_pass(len(self.image_tower.position_embeddings))
        self.layout_builder = LayoutBuilder(device)
        self.tokenize = tokenize
        self._tokenize_cached = lru_cache(_TOKENIZER_CACHE_SIZE)(self._tokenize_words)
        self.start_token = model_config["text_cfg"]["vocab_size"] - 2
        self.end_token = self.start_token + 1
        self.max_text_length = model_config["text_cfg"]["context_length"] - 1  # tokens before the end token
        self.pass_tokens = _CPU_PASS_TOKENS if device.type == "cpu" else GPU_PASS_TOKENS
        if precision == "float32":
            self.pass_tokens = 0  # one pass per group, so that its result is independent of the other groups
        if precision == "int8":
            self.image_tower(make_calibration_pixels(self.image_size))  # images vary too much for static ranges
        freeze_layers(self.image_tower, precision)

    @cached_property
    def text_tower(self) -> TextTower:
        """Built on first use, since scoring and feature extraction may embed only frames."""
        tower = self._create_text_tower()
        del self._create_text_tower  # it holds the float32 weights
        if self.precision == "int8":
            calibration_group, _ = self._build_group("", (*SAMPLE_TEXT, OUTLIER_TEXT))
            tower.quantize_static(self.layout_builder.pack_groups([calibration_group]))
        freeze_layers(tower, self.precision)
        return tower

    @torch.no_grad()
    def embed_grid(self, frames: np.ndarray) -> tuple[Tensor, Tensor]:
        grid = torch.cat([self.image_tower.encode_grid(pixels) for pixels in self._iterate_pixels(frames)])
        return functional.normalize(grid[:, 0] @ self.image_tower.projection), grid

    def repeated_parts(self) -> list[nn.Module]:
        # These share one compiled graph. The last block and the image tower would each add one, for little gain.
        return list(self.text_tower.tower.blocks[:-1])

    def enable_triton(self) -> None:
        """Use the Triton attention kernel in the text tower, if it supports the device, precision and head width."""
        self.text_tower.use_triton = supports_triton(self.device, self.precision, self.text_tower.head_width)
        self.layout_builder = LayoutBuilder(self.device, self.text_tower.use_triton)

    def _encode_pixels(self, pixels: Tensor) -> Tensor:
        return self.image_tower(pixels)

    def _encode_continuations(self, rows: Sequence[Continuations]) -> Tensor:
        rows = [(text, suffixes) for text, suffixes in rows if suffixes]
        embeddings = []
        output_indices: list[int] = []
        unique_text_count = 0
        pending_groups: list[PrefixGroup] = []
        pending_token_count = 0
        for row_number, (text, suffixes) in enumerate(rows, start=1):
            group, text_indices = self._build_group(text, suffixes)
            output_indices += [unique_text_count + index for index in text_indices]
            unique_text_count += len(group.suffixes)
            pending_groups.append(group)
            pending_token_count += group.token_count
            if pending_token_count >= self.pass_tokens or row_number == len(rows):
                # A GPU runs this pass while the host tokenizes the next.
                embeddings.append(self.text_tower(self.layout_builder.pack_groups(pending_groups)))
                pending_groups = []
                pending_token_count = 0
        return torch.cat(embeddings)[to_device(np.array(output_indices), self.device)]

    def _build_group(self, text: str, suffixes: Sequence[str]) -> tuple[PrefixGroup, list[int]]:
        """The unique token sequences among the continuations, and each continuation's index among them."""
        head_text, _, last_word = text.rpartition(" ")
        head = (self.start_token, *self._tokenize_cached(head_text))
        last_word_tokens = self._tokenize_cached(last_word)
        prefix = (head + last_word_tokens)[: self.max_text_length]
        unique_texts: dict[tuple[int, tuple[int, ...]], int] = {}
        text_indices = []
        for suffix in suffixes:
            if suffix.startswith(" "):
                shared_length = len(prefix)
                tokens = self._tokenize_cached(suffix[1:])
            else:  # The suffix extends the last word, which CLIP may now split differently.
                word_tokens = self._tokenize_cached(last_word + suffix)
                common_length = len(find_common_prefix(last_word_tokens, word_tokens))
                shared_length = min(len(head) + common_length, len(prefix))
                tokens = word_tokens[common_length:]
            key = (shared_length, tokens[: self.max_text_length - shared_length])
            text_indices.append(unique_texts.setdefault(key, len(unique_texts)))
        shared_lengths = [shared_length for shared_length, _ in unique_texts]
        group = PrefixGroup(prefix, shared_lengths, [(*tokens, self.end_token) for _, tokens in unique_texts])
        return group, text_indices

    def _tokenize_words(self, text: str) -> tuple[int, ...]:
        """CLIP tokenizes each word separately, so a new text reuses the cached tokens of its words."""
        if " " not in text:
            return tuple(self.tokenize(text))
        return tuple(chain.from_iterable(map(self._tokenize_cached, text.split(" "))))
