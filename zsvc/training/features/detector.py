"""Labeled bounding boxes from a frozen DETR."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from zsvc.errors import ZsvcError
from zsvc.models.catalog import fetch_detector_files

_IMAGENET_MEAN = (0.485, 0.456, 0.406)
_IMAGENET_STD = (0.229, 0.224, 0.225)


class Box(NamedTuple):
    probability: float
    label: str
    corners: tuple[float, ...]  # left, top, right, bottom, as fractions of the frame


class Detector:
    def __init__(self, name: str, device: torch.device, precision: str, size: int, threshold: float) -> None:
        """Frames are resized to `size` × `size`. Boxes with a probability below `threshold` are dropped."""
        from transformers import AutoConfig, DetrForObjectDetection

        directory = fetch_detector_files(name).directory
        config = AutoConfig.from_pretrained(directory)
        if config.model_type != "detr":
            raise ZsvcError(f"The detector {name!r} is a {config.model_type} model. Set `detector` to a DETR model.")
        supports_bfloat16 = device.type == "cuda" or torch.cpu.get_capabilities().get("avx512_bf16", False)
        self._dtype = torch.bfloat16 if supports_bfloat16 and precision != "float32" else torch.float32
        model: torch.nn.Module = DetrForObjectDetection.from_pretrained(directory)
        self._model = model.to(device, self._dtype, memory_format=torch.channels_last).eval()  # type: ignore[call-overload]
        self._labels = config.id2label
        self._device = device
        self._size = size
        self._threshold = threshold
        self._mean = 255 * torch.tensor(_IMAGENET_MEAN, device=device)[:, None, None]
        self._std = 255 * torch.tensor(_IMAGENET_STD, device=device)[:, None, None]

    @torch.no_grad()
    def __call__(self, frames: np.ndarray) -> list[list[Box]]:
        """Return the boxes of each of `frames`, which is uint8 [frames, side, side, 3]."""
        batch_size = 8 if self._device.type == "cpu" else 64
        batches = torch.tensor(frames, device=self._device).split(batch_size)
        return [boxes for batch in batches for boxes in self._detect_batch(batch)]

    def _detect_batch(self, frames: Tensor) -> list[list[Box]]:
        pixels = functional.interpolate(frames.permute(0, 3, 1, 2).float(), self._size, mode="bilinear")
        output = self._model(pixel_values=((pixels - self._mean) / self._std).to(self._dtype))
        class_probabilities = output.logits.float().softmax(dim=2)[..., :-1]  # the last class is "no object"
        probabilities, class_indices = class_probabilities.max(dim=2)
        centers, sizes = output.pred_boxes.float().chunk(2, dim=2)
        corners = torch.cat([centers - sizes / 2, centers + sizes / 2], dim=2).clamp(0, 1)
        return [
            [
                Box(probability, self._labels[class_index], tuple(box_corners))
                for probability, class_index, box_corners in zip(*frame_outputs, strict=True)
                if probability >= self._threshold
            ]
            for frame_outputs in zip(probabilities.tolist(), class_indices.tolist(), corners.tolist(), strict=True)
        ]
