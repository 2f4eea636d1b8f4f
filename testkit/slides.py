"""Draws text on images."""

import numpy as np
from PIL import Image, ImageDraw, ImageFont

WORDS = "results method training Quarterly revenue growth of the and 2024 network SALE today Overview how to make"


def draw_text(
    pixels: np.ndarray,
    rng: np.random.Generator,
    line_count: int,
    font_fraction: float,
    colour: tuple[int, int, int],
    outline: bool = False,
    width_fraction: float = 0.85,
) -> np.ndarray:
    """Lines of random words. `font_fraction` is the font size relative to the image's height."""
    image = Image.fromarray(pixels)
    draw = ImageDraw.Draw(image)
    font = ImageFont.load_default(font_fraction * image.height)
    line_height = 1.4 * font_fraction * image.height
    top = rng.uniform(0.02, 0.98) * (image.height - line_count * line_height)
    for line_number in range(line_count):
        words = list(rng.choice(WORDS.split(), 20))
        while len(words) > 1 and font.getlength(" ".join(words)) > width_fraction * image.width:
            words.pop()
        position = (0.07 * image.width, top + line_number * line_height)
        stroke_width = max(1, round(line_height / 20)) if outline else 0
        draw.text(position, " ".join(words), colour, font, stroke_width=stroke_width, stroke_fill="black")
    return np.asarray(image)


def draw_slide(rng: np.random.Generator, width: int, height: int) -> np.ndarray:
    is_dark = rng.random() < 0.4
    background = np.full((height, width, 3), rng.integers(0, 70, 3) if is_dark else rng.integers(215, 256, 3), np.uint8)
    colour = (240, 240, 240) if is_dark else (20, 20, 40)
    font_fraction = rng.uniform(0.04, 0.11)
    return draw_text(background, rng, int(rng.integers(2, int(0.6 / font_fraction))), font_fraction, colour)
