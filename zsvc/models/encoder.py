"""The interface of a frozen image-text encoder, which turns frames and texts into unit vectors."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from itertools import batched
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from zsvc.errors import ZsvcError
from zsvc.models.catalog import read_image_size
from zsvc.models.memory import configure_malloc
from zsvc.models.transfer import to_device
from zsvc.text import find_common_prefix

_MEAN = (0.48145466, 0.4578275, 0.40821073)
_STD = (0.26862954, 0.26130258, 0.27577711)
_CPU_PASS_PATCHES = 1200  # from about twice this, malloc maps and unmaps the widest activations in every layer

# A text so far, and the pieces that may each be appended to it.
Continuations = tuple[str, Sequence[str]]


def get_frame_batch_size(device: torch.device) -> int:
    return 16 if device.type == "cpu" else 512


class ImageTextEncoder(ABC):
    identity = ""  # the weights' revision and the precision, as a key for cached embeddings

    def __init__(self, config: dict[str, Any], device: torch.device) -> None:
        configure_malloc()  # every job that runs a model runs this one
        self.device = device
        self.pass_frames = get_frame_batch_size(device)
        self.width = config["model_cfg"]["embed_dim"]
        self.image_size = read_image_size(config)
        preprocess = config.get("preprocess_cfg", {})
        self._mean = 255 * torch.tensor(preprocess.get("mean", _MEAN), device=device)[:, None, None]
        self._std = 255 * torch.tensor(preprocess.get("std", _STD), device=device)[:, None, None]

    @torch.no_grad()
    def embed_frames(self, frames: np.ndarray | Sequence[np.ndarray]) -> Tensor:
        """uint8 [frames, size, size, 3] -> [frames, width]."""
        return functional.normalize(torch.cat([self._encode_pixels(pixels) for pixels in self._iterate_pixels(frames)]))

    def embed_grid(self, frames: np.ndarray) -> tuple[Tensor, Tensor]:
        """As `embed_frames`, and the last layer [frames, 1 + patches, its width]: the summary, then patches by row."""
        raise ZsvcError("A grid of features needs a CLIP with the original vision transformer, such as ViT-B/32.")

    def repeated_parts(self) -> list[nn.Module]:
        """The modules that `torch.compile` can fuse, with one graph for all the layers of a tower."""
        return []

    def embed_texts(self, texts: Sequence[str]) -> Tensor:
        """[texts, width]. A text past the model's length is cut, and keeps its end token."""
        return self.embed_groups([texts[start : start + 16] for start in range(0, len(texts), 16)])

    def embed_groups(self, groups: Sequence[Sequence[str]]) -> Tensor:
        """As `embed_texts`. The words that begin all the texts of a group are read once."""
        rows = []
        for group in groups:
            prefix = find_common_prefix(min(group, default=""), max(group, default="")).rpartition(" ")[0]
            rows.append((prefix, [text[len(prefix) :] for text in group]))
        return self.embed_continuations(rows)

    @torch.no_grad()
    def embed_continuations(self, rows: Sequence[Continuations]) -> Tensor:
        """The embeddings of `text + piece` for every piece of every row, in order: [pieces, width]."""
        if not any(pieces for _, pieces in rows):
            return torch.empty(0, self.width, device=self.device)
        return functional.normalize(self._encode_continuations(rows))

    def _limit_cpu_pass(self, patch_count: int) -> None:
        """`patch_count` is that of one frame."""
        if self.device.type == "cpu":
            self.pass_frames = max(1, min(self.pass_frames, _CPU_PASS_PATCHES // patch_count))

    def _iterate_pixels(self, frames: np.ndarray | Sequence[np.ndarray]) -> Iterator[Tensor]:
        """Normalized batches [frames, 3, size, size] on the device. Each frame is copied once on the host."""
        is_cuda = self.device.type == "cuda"
        for batch in batched(frames, self.pass_frames):
            staging = torch.empty((len(batch), *batch[0].shape), dtype=torch.uint8, pin_memory=is_cuda)
            np.stack(batch, out=staging.numpy())
            pixels = to_device(staging, self.device).permute(0, 3, 1, 2).contiguous()
            yield pixels.float().sub_(self._mean).div_(self._std)

    @abstractmethod
    def _encode_pixels(self, pixels: Tensor) -> Tensor: ...

    @abstractmethod
    def _encode_continuations(self, rows: Sequence[Continuations]) -> Tensor: ...


def make_calibration_pixels(size: int) -> Tensor:
    """Noise with detail at every scale, as photographs have."""
    generator = torch.Generator().manual_seed(0)
    scales = (torch.randn(4, 3, side, side, generator=generator) for side in (2, 4, 8, 16, 32, 64))
    layers = [(scale.mean(dim=1, keepdim=True) + 0.3 * scale) * 0.6 for scale in scales]
    return torch.stack([functional.interpolate(layer, size, mode="bicubic") for layer in layers]).sum(dim=0)
