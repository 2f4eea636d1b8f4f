"""Generates frames that can be identified after decoding, and decodes them."""

import numpy as np
from PIL import Image

from zsvc.media import decode
from zsvc.settings import Settings

RED = (200, 30, 30)
GREEN = (30, 200, 30)
BLUE = (30, 30, 200)
YELLOW = (220, 220, 30)


def make_numbered(count):
    """Frame n shows n in binary, as ten stripes, below a band that keeps frame 0 from being blank."""
    for number in range(count):
        stripes = ((number >> np.arange(10)) & 1) * 200 + 25
        frame = np.array(np.broadcast_to(stripes.repeat(8)[None, :, None], (80, 80, 3)), np.uint8)
        frame[:16] = 128
        yield frame


def read_numbers(frames):
    bits = [frame[len(frame) // 2].mean(1).reshape(10, -1).mean(1) > 125 for frame in frames]
    return (np.array(bits) @ 2 ** np.arange(10)).tolist()


def make_noise(count, side=80):
    return np.random.default_rng(0).integers(0, 256, (count, side, side, 3), np.uint8)


def make_quadrants(width=96, height=64):
    return np.array([[RED, GREEN], [BLUE, YELLOW]], np.uint8).repeat(height // 2, 0).repeat(width // 2, 1)


def make_shot(seed, count, step=0.25):
    """A pan of `step` pixels a frame over a smooth random texture, with a tint of its own."""
    rng = np.random.default_rng(seed)
    texture = Image.fromarray((rng.integers(0, 130, (8, 40, 3)) + rng.integers(0, 125, 3)).astype(np.uint8))
    offsets = [index * step / 8 % 32 for index in range(count)]
    return [np.asarray(texture.resize((64, 64), Image.Resampling.BICUBIC, (x, 0, x + 8, 8))) for x in offsets]


def decode_segments(source, size=80, start_s=None, end_s=None, crop=True, **settings):
    sources = source if isinstance(source, list) else [source if isinstance(source, bytes) else str(source)]
    return list(decode(sources, Settings(**settings), size, start_s, end_s, crop=crop))


def decode_segment(source, size=80, start_s=None, end_s=None, **options):
    (segment,) = decode_segments(source, size, start_s, end_s, **options)
    return segment


def measure_error(actual, expected):
    return np.abs(np.asarray(actual, float) - np.asarray(expected, float)).mean()
