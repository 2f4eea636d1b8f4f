"""Frames as a metric model's input."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor


def normalize_frames(frames: np.ndarray, mean: Sequence[float], std: Sequence[float], device: str) -> Tensor:
    """uint8 [n, size, size, 3] -> float32 [n, 3, size, size]"""
    pixels = torch.tensor(frames, device=device) / 255
    return ((pixels - pixels.new_tensor(mean)) / pixels.new_tensor(std)).permute(0, 3, 1, 2)
