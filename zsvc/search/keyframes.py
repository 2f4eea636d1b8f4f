"""Chooses the frames that represent an item."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from zsvc.models.encoder import ImageTextEncoder
from zsvc.models.transfer import HostTransfer, to_device

# An item's frames [frames, size, size, 3] or their stored embeddings [frames, width], and whether they are a video's.
ItemFrames = tuple[np.ndarray, bool]


@dataclass(frozen=True)
class Keyframes:
    indices: list[int]  # into the item's frames
    embeddings: Tensor  # [keyframes, width]
    _transfer: HostTransfer  # of a whole batch's frames
    _rows: slice | list[int]  # in that batch

    @property
    def on_host(self) -> np.ndarray:
        """The values of `embeddings`. It waits for the device."""
        return self._transfer.wait()[self._rows]


def is_embedded(frames: np.ndarray) -> bool:
    return frames.ndim == 2


def pick_keyframes(embeddings: np.ndarray, threshold: float) -> list[int]:
    """Keep the first frame, and each later one whose cosine to the last kept one is at most `threshold`."""
    indices = [0]
    for index in range(1, len(embeddings)):
        if embeddings[index] @ embeddings[indices[-1]] <= threshold:
            indices.append(index)
    return indices


def _embed_items(encoder: ImageTextEncoder, items: Sequence[ItemFrames]) -> Tensor:
    """The embeddings of all the items' frames, in order. It does not wait for the device."""
    parts = []
    for are_embeddings, arrays in groupby((frames for frames, _ in items), is_embedded):
        rows = [row for array in arrays for row in array]
        parts.append(to_device(np.stack(rows), encoder.device) if are_embeddings else encoder.embed_frames(rows))
    return torch.cat(parts)


def embed_keyframes(encoder: ImageTextEncoder, items: Sequence[ItemFrames], threshold: float | None) -> list[Keyframes]:
    return select_keyframes(_embed_items(encoder, items), items, threshold)


def select_keyframes(embeddings: Tensor, items: Sequence[ItemFrames], threshold: float | None) -> list[Keyframes]:
    """`embeddings` are those of all the items' frames, in order.

    Only a video's frames are reduced, by `threshold`, and only that waits for the device.
    """
    transfer = HostTransfer(embeddings)
    all_keyframes = []
    start = 0
    all_embeddings = embeddings.split([len(frames) for frames, _ in items])
    for (frames, is_video), item_embeddings in zip(items, all_embeddings, strict=True):
        rows = slice(start, start + len(frames))
        keyframes = Keyframes(list(range(len(frames))), item_embeddings, transfer, rows)
        if is_video and threshold is not None and not is_embedded(frames):
            indices = pick_keyframes(keyframes.on_host, threshold)
            kept_embeddings = item_embeddings[to_device(indices, embeddings.device)]
            keyframes = Keyframes(indices, kept_embeddings, transfer, [start + index for index in indices])
        all_keyframes.append(keyframes)
        start = rows.stop
    return all_keyframes
