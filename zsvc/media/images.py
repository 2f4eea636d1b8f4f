"""Still images, through Pillow."""

import io
from functools import cached_property
from typing import BinaryIO, cast

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError
from pillow_heif import register_heif_opener

from zsvc.errors import ItemError
from zsvc.media.geometry import Pixels, ResizeMode, check_pixel_count, resize_image
from zsvc.media.integrity import make_truncation_error
from zsvc.media.interfaces import MINIATURE_SIZE, Frame
from zsvc.media.source import MediaSource

# Listed by name, since Pillow also claims MPEG files and would run Ghostscript for others.
IMAGE_FORMATS = ("JPEG", "PNG", "GIF", "WEBP", "BMP", "TIFF", "AVIF", "HEIF", "JPEG2000", "PPM")
JPEG_END_MARKER = b"\xff\xd9"
JPEG_RESTART_INTERVAL_MARKER = b"\xff\xdd\x00\x04"

register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)


class ImageFrame(Frame):
    def __init__(self, image: Image.Image) -> None:
        self._stored_image = image

    @cached_property
    def _image(self) -> Image.Image:
        """Upright RGB."""
        image = self._stored_image
        try:
            ImageOps.exif_transpose(image, in_place=True)
        except Exception:  # damaged EXIF data does not affect the pixels
            image.info.pop("exif", None)
        return _convert_to_rgb(image)

    def get_display_size(self) -> tuple[int, int]:
        return self._image.size

    def resize(self, size: int, mode: ResizeMode) -> Pixels:
        return resize_image(self._image, size, mode)

    def _make_miniature(self) -> Pixels:
        return np.asarray(self._image.resize((MINIATURE_SIZE, MINIATURE_SIZE), Image.Resampling.BOX, reducing_gap=2))


def open_image(source: MediaSource, max_pixels: int) -> Image.Image | None:
    """Read the header only. Return None if the file is not an image."""
    if Image.MAX_IMAGE_PIXELS is not None:
        Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, max_pixels)
    source.seek(0)
    try:
        image = Image.open(cast(BinaryIO, source), formats=IMAGE_FORMATS)
    except UnidentifiedImageError:
        return None
    except Image.DecompressionBombError:
        raise ItemError("decode", f"the image is over the limit max_pixels={max_pixels}") from None
    check_pixel_count(image.width, image.height, max_pixels)
    return image


def load_image(image: Image.Image, source: MediaSource) -> Image.Image:
    """Decode the pixels of an image from `open_image`."""
    try:
        image.load()
    except OSError:
        if image.format not in ("JPEG", "MPO"):
            raise
        return _load_jpeg_without_end_marker(source.read_at(0, source.size))
    return image


def _load_jpeg_without_end_marker(data: bytes) -> Image.Image:
    """libjpeg invents whatever is missing before an end marker. The data is complete if padding changes no pixel."""

    def load_padded(padding: bytes) -> Image.Image:
        image = Image.open(io.BytesIO(data + padding + JPEG_END_MARKER), formats=["JPEG"])
        image.load()
        return image

    image = load_padded(b"")
    is_complete = image.tobytes() == load_padded(bytes(range(1, 255))).tobytes()
    if JPEG_RESTART_INTERVAL_MARKER in data:  # after a missing restart marker, libjpeg skips the padding and fills grey
        is_complete &= np.any(np.asarray(image.getpixel((-1, -1))) != 128).item()
    if not is_complete:
        raise make_truncation_error("its JPEG data ends before the last pixel")
    return image


def composite_over_white(image: Image.Image) -> Image.Image:
    image = image.convert("RGBA")
    background = Image.new("RGB", image.size, "white")
    background.paste(image, mask=image)
    return background


def _convert_to_rgb(image: Image.Image) -> Image.Image:
    if image.mode[0] in "IF":  # Pillow would clip integer and float modes at 255
        values = np.asarray(image)
        peak = 65535 if image.mode.startswith("I;16") else float(np.nanmax(values)) or 1.0
        grey = np.nan_to_num(values * np.float32(255 / peak)).clip(0, 255).round().astype(np.uint8)
        if "transparency" in image.info:
            grey[values == image.info["transparency"]] = 255
        return Image.fromarray(grey).convert("RGB")
    if image.has_transparency_data:
        return composite_over_white(image)
    return image if image.mode == "RGB" else image.convert("RGB")


def convert_image(image: Image.Image, size: int, crop: bool) -> Pixels:
    return ImageFrame(image)(size, crop)


def thumbnail(frame: Pixels, size: int = 160, quality: int = 80) -> bytes:
    """A JPEG whose long side is at most `size`."""
    image = Image.fromarray(frame)
    image.thumbnail((size, size))
    encoded = io.BytesIO()
    image.save(encoded, "JPEG", quality=quality, optimize=True)
    return encoded.getvalue()
