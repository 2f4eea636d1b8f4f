"""Frames to features: a grid of CLIP's patch tokens, and regions pooled from it inside a detector's boxes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from zsvc.models.encoder import ImageTextEncoder
from zsvc.search.keyframes import ItemFrames, select_keyframes
from zsvc.training.features.detector import Box, Detector

MAX_REGIONS = 100


@dataclass(frozen=True, eq=False)
class Features:
    """The input of the networks for one item. It has a grid, regions, or both."""

    grid: np.ndarray | None  # [cells, width]
    regions: np.ndarray | None  # [regions, width]
    labels: list[str] | None = None  # each region's class; "" for none

    @property
    def captioner_input(self) -> np.ndarray:
        """The paper's X: the grid, or else the regions."""
        return self.generator_input if self.grid is None else self.grid

    @property
    def generator_input(self) -> np.ndarray:
        """The paper's R: the regions, or else the grid."""
        return self.captioner_input if self.regions is None else self.regions


@dataclass(frozen=True)
class Grids:
    """The output of CLIP's last layer for an item's keyframes."""

    indices: list[int]  # of the keyframes, among the item's frames
    embeddings: Tensor  # [keyframes, width]
    tokens: Tensor  # [keyframes, 1 + patches, width]: the class token, then the patches in row-major order

    @property
    def patches(self) -> Tensor:
        """[keyframes, width, side, side]"""
        side = math.isqrt(self.tokens.shape[1] - 1)
        return self.tokens[:, 1:].mT.unflatten(2, (side, -1))

    def pool_grid(self, side: int | None) -> np.ndarray:
        """The class token and `side` × `side` cells, each averaged over the keyframes. None keeps every patch."""
        patches = self.patches.mean(dim=0)
        max_side = patches.shape[1]
        cells = functional.adaptive_avg_pool2d(patches, min(side or max_side, max_side))
        class_token = self.tokens[:, :1].mean(dim=0)
        return torch.cat([class_token, cells.flatten(1).T]).half().cpu().numpy()

    def pool_region(self, keyframe: int, box: Box) -> Tensor:
        """The mean of the keyframe's patches, weighted by their area inside `box`."""
        patches = self.patches[keyframe]
        edges = torch.linspace(0, 1, patches.shape[1] + 1, device=patches.device)
        left, top, right, bottom = box.corners
        heights = edges.clamp(top, bottom).diff()
        widths = edges.clamp(left, right).diff()
        areas = heights[:, None] * widths + 1e-9
        return (patches * areas).sum(dim=(1, 2)) / areas.sum()


def embed_grids(encoder: ImageTextEncoder, items: Sequence[ItemFrames], keyframe_threshold: float) -> list[Grids]:
    embeddings, tokens = encoder.embed_grid(np.concatenate([frames for frames, _ in items]))
    item_keyframes = select_keyframes(embeddings, items, keyframe_threshold)
    item_tokens = tokens.split([len(frames) for frames, _ in items])
    return [
        Grids(keyframes.indices, keyframes.embeddings, frame_tokens[keyframes.indices])
        for keyframes, frame_tokens in zip(item_keyframes, item_tokens, strict=True)
    ]


def detect_regions(
    detector: Detector, item_frames: Sequence[np.ndarray], item_grids: Sequence[Grids], max_keyframes: int
) -> list[tuple[np.ndarray, list[str]]]:
    """Return each item's regions and their labels.

    The first region is the whole item, so every item has one. The boxes follow by descending probability.
    """
    item_keyframes = [_sample_indices(len(grids.indices), max_keyframes) for grids in item_grids]
    detector_frames = [
        frames[grids.indices[keyframe]]
        for frames, grids, keyframes in zip(item_frames, item_grids, item_keyframes, strict=True)
        for keyframe in keyframes
    ]
    frame_boxes = iter(detector(np.stack(detector_frames)))
    results = []
    for grids, keyframes in zip(item_grids, item_keyframes, strict=True):
        detections = [(box, keyframe) for keyframe in keyframes for box in next(frame_boxes)]
        detections = sorted(detections, reverse=True)[: MAX_REGIONS - 1]
        whole_item = grids.tokens[:, 1:].mean(dim=(0, 1))
        regions = torch.stack([whole_item, *(grids.pool_region(keyframe, box) for box, keyframe in detections)])
        labels = ["", *(box.label for box, _ in detections)]
        results.append((regions.half().cpu().numpy(), labels))
    return results


def _sample_indices(length: int, max_count: int) -> list[int]:
    """Up to `max_count` evenly spaced indices below `length`."""
    return np.linspace(0, length - 1, min(max_count, length)).round().astype(int).tolist()
