"""Resizes and crops as the image encoders' preprocessing does."""

from enum import Enum, auto

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from zsvc.errors import ItemError

type Pixels = NDArray[np.uint8]

MAX_ASPECT_RATIO = 16  # beyond it, resizing the whole image before the crop would take too much memory


class ResizeMode(Enum):
    CROP = auto()  # the short side becomes `size`, and the centre square is kept (CLIP)
    STRETCH = auto()  # both sides become `size` (SigLIP)
    FIT = auto()  # the long side becomes `size`


def check_pixel_count(width: int, height: int, max_pixels: int) -> None:
    if width * height > max_pixels:
        raise ItemError("decode", f"the image is {width}x{height}, over the limit max_pixels={max_pixels}")


def compute_resized_shape(width: float, height: float, size: int, mode: ResizeMode) -> tuple[int, int]:
    """The width and height after resizing, before any crop."""
    if mode is ResizeMode.STRETCH:
        return size, size
    reference_side = min(width, height) if mode is ResizeMode.CROP else max(width, height)

    def scale_side(side: float) -> int:
        return size if side == reference_side else max(int(size * side / reference_side), 1)

    return scale_side(width), scale_side(height)


def crop_centre(pixels: Pixels, size: int) -> Pixels:
    top = round((pixels.shape[0] - size) / 2)
    left = round((pixels.shape[1] - size) / 2)
    return pixels[top : top + size, left : left + size]


def resize_image(image: Image.Image, size: int, mode: ResizeMode, pixel_aspect: float = 1.0) -> Pixels:
    width, height = compute_resized_shape(image.width * pixel_aspect, image.height, size, mode)
    if max(width, height) > MAX_ASPECT_RATIO * size:
        left = image.width * (1 - size / width) / 2
        top = image.height * (1 - size / height) / 2
        box = (left, top, image.width - left, image.height - top)
        return np.asarray(image.resize((size, size), Image.Resampling.BICUBIC, box))
    pixels = np.asarray(image.resize((width, height), Image.Resampling.BICUBIC))
    return crop_centre(pixels, size) if mode is ResizeMode.CROP else pixels
