"""Every slot's keyframes in one padded tensor, and CLIP's distribution over each row's candidates."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from zsvc.models.transfer import to_device
from zsvc.search.clip_scorer import CLIP_SCALE


class ClipTargets:
    def __init__(self, capacity: int, width: int, device: torch.device, combine_frames: str, per_row: bool) -> None:
        """With `per_row`, each row is computed separately, and is bitwise independent of the other rows."""
        self._keyframes = torch.zeros(capacity, 1, width, device=device)  # grows to the largest keyframe count
        self._keyframe_counts = np.zeros(capacity, np.int64)
        self._combine_frames = combine_frames
        self._per_row = per_row

    def set_keyframes(self, slot: int, keyframes: Tensor) -> None:
        if len(keyframes) > self._keyframes.shape[1]:
            self._keyframes = functional.pad(self._keyframes, (0, 0, 0, len(keyframes) - self._keyframes.shape[1]))
        self._keyframes[slot].zero_()
        self._keyframes[slot, : len(keyframes)] = keyframes
        self._keyframe_counts[slot] = len(keyframes)

    def move(self, source: int, target: int) -> None:
        self._keyframes[target] = self._keyframes[source]
        self._keyframe_counts[target] = self._keyframe_counts[source]

    def compute(self, text_embeddings: Tensor) -> Tensor:
        """[rows, candidates, width] -> probabilities [rows, candidates], for the first slots."""
        row_count = len(text_embeddings)
        passes = [slice(slot, slot + 1) for slot in range(row_count)] if self._per_row else [slice(row_count)]
        return torch.cat([self._compute_pass(text_embeddings[slots], slots) for slots in passes])

    def _compute_pass(self, text_embeddings: Tensor, slots: slice) -> Tensor:
        counts = self._keyframe_counts[slots, None]
        logits = CLIP_SCALE * (
            text_embeddings @ self._keyframes[slots, : counts.max()].mT
        )  # [rows, candidates, frames]
        if self._combine_frames == "summed":
            return logits.sum(dim=2).softmax(dim=1)
        frame_weights = np.where(np.arange(counts.max()) < counts, 1 / counts, 0).astype(np.float32)
        return (logits.softmax(dim=1) * to_device(frame_weights, logits.device)[:, None]).sum(dim=2)
