"""Converts a decoded video frame to upright, undistorted sRGB."""

from collections import defaultdict

import av
import numpy as np
from av.sidedata.sidedata import SideDataContainer
from av.video.reformatter import ColorPrimaries, ColorRange, ColorTrc, Interpolation, VideoReformatter
from PIL import Image

from zsvc.media.geometry import MAX_ASPECT_RATIO, Pixels, ResizeMode, compute_resized_shape, crop_centre, resize_image
from zsvc.media.images import composite_over_white
from zsvc.media.interfaces import MINIATURE_SIZE, Frame

BICUBIC = Interpolation.BICUBIC | Interpolation.FULL_CHR_H_INT
HDR_TRANSFERS = (ColorTrc.SMPTE2084, ColorTrc.ARIB_STD_B67)
WHITE_NITS = 203  # ITU-R BT.2408
BT2020_LUMA = np.array([0.2627, 0.6780, 0.0593], np.float32)
BT2020_TO_BT709 = np.array(
    [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]], np.float32
)

# Matrix coefficients of ITU-T H.273.
UNSPECIFIED_MATRIX = 2
YCGCO_MATRIX = 8
BT2020_MATRIX = 9
SWSCALE_MATRICES = (0, 1, 2, 4, 5, 6, 7, 9)
YCGCO_TO_RGB = np.array([[1, -1, 1], [1, 1, 0], [1, -1, -1]], np.float32)


class FrameConverter:
    """Holds what the frames of one video have in common: the orientation and the scalers."""

    def __init__(self) -> None:
        self._scalers: dict[tuple[int, int], VideoReformatter] = defaultdict(VideoReformatter)  # by output shape
        self._row_step = 1
        self._column_step = 1
        self.is_transposed = False

    def read_orientation(self, frame: av.VideoFrame) -> None:
        # `frame.side_data` makes a reference cycle that keeps the frame alive, and `frame.rotation` loses mirroring.
        matrix = SideDataContainer(frame).get("DISPLAYMATRIX")  # type: ignore[call-arg]
        if matrix is None:
            return
        a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()  # (x, y) is shown at (ax + cy, bx + dy)
        self.is_transposed = abs(b) > abs(a)
        self._row_step = -1 if (b if self.is_transposed else d) < 0 else 1
        self._column_step = -1 if (c if self.is_transposed else a) < 0 else 1

    def apply_orientation(self, pixels: Pixels) -> Pixels:
        if self.is_transposed:
            pixels = pixels.swapaxes(0, 1)
        return pixels[:: self._row_step, :: self._column_step]

    def convert_to_rgb(self, frame: av.VideoFrame, width: int, height: int, interpolation: int = BICUBIC) -> Pixels:
        matrix = frame.colorspace
        transfer = frame.color_trc

        def scale_to(pixel_format: str) -> np.ndarray:
            # swscale refuses some tags, including transfers and primaries that it is not asked to convert.
            if matrix not in SWSCALE_MATRICES:
                frame.colorspace = BT2020_MATRIX if matrix > BT2020_MATRIX else UNSPECIFIED_MATRIX
            frame.color_trc = ColorTrc.UNSPECIFIED
            frame.color_primaries = ColorPrimaries.UNSPECIFIED
            scaler = self._scalers[width, height]
            scaled = scaler.reformat(frame, width, height, pixel_format, interpolation=interpolation, threads=1)
            frame.colorspace = matrix
            frame.color_trc = transfer
            return scaled.to_ndarray()

        if transfer in HDR_TRANSFERS:
            return apply_tone_map(scale_to("rgb48le") / np.float32(65535), transfer)
        if frame.format.has_palette or any(component.is_alpha for component in frame.format.components):
            return np.asarray(composite_over_white(Image.fromarray(scale_to("rgba"))))
        if matrix == YCGCO_MATRIX and not frame.format.is_rgb:
            return _convert_ycgco(scale_to("yuv444p"), is_full_range=frame.color_range == ColorRange.JPEG)
        # gbrp has the same values as rgb24 and is faster; PyAV returns it in RGB order. But without scaling, swscale
        # leaves gbrp's last columns unwritten at some widths.
        is_scaled = (width, height) != (frame.width, frame.height)
        return scale_to("gbrp" if is_scaled else "rgb24")


class VideoFrame(Frame):
    def __init__(self, frame: av.VideoFrame, pixel_aspect: float, converter: FrameConverter) -> None:
        self.raw_frame = frame
        self._pixel_aspect = pixel_aspect
        self._converter = converter

    def get_display_size(self) -> tuple[int, int]:
        width = round(self.raw_frame.width * self._pixel_aspect)
        return (self.raw_frame.height, width) if self._converter.is_transposed else (width, self.raw_frame.height)

    def resize(self, size: int, mode: ResizeMode) -> Pixels:
        frame = self.raw_frame
        width, height = compute_resized_shape(frame.width * self._pixel_aspect, frame.height, size, mode)
        # swscale resizes the two fields of an interlaced frame separately, which would keep the combing.
        if frame.interlaced_frame or max(width, height) > MAX_ASPECT_RATIO * size:
            image = Image.fromarray(self._converter.convert_to_rgb(frame, frame.width, frame.height))
            return self._converter.apply_orientation(resize_image(image, size, mode, self._pixel_aspect))
        pixels = self._converter.apply_orientation(self._converter.convert_to_rgb(frame, width, height))
        return crop_centre(pixels, size) if mode is ResizeMode.CROP else pixels

    def _make_miniature(self) -> Pixels:
        return self._converter.convert_to_rgb(self.raw_frame, MINIATURE_SIZE, MINIATURE_SIZE, Interpolation.AREA)


def _convert_ycgco(planes: Pixels, is_full_range: bool) -> Pixels:
    # planes [3, height, width]
    offsets = np.array([0 if is_full_range else 16, 128, 128], np.float32)
    gain = 1 if is_full_range else 255 / 219
    rgb = gain * (planes.transpose(1, 2, 0) - offsets) @ YCGCO_TO_RGB.T
    return rgb.round().clip(0, 255).astype(np.uint8)


def apply_tone_map(signal: np.ndarray, transfer: int) -> Pixels:
    """PQ or HLG (ITU-R BT.2100) to sRGB. Mid-tones keep their brightness and highlights roll off."""
    if transfer == ColorTrc.SMPTE2084:
        root = signal ** (1 / 78.84375)
        nits = 10_000 * ((root - 0.8359375).clip(0) / (18.8515625 - 18.6875 * root)) ** (1 / 0.1593017578125)
    else:
        highlights = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
        scene_light = np.where(signal <= 0.5, signal**2 / 3, highlights)
        nits = 1000 * scene_light * (scene_light @ BT2020_LUMA)[..., None] ** 0.2
    linear = (nits @ BT2020_TO_BT709.T / WHITE_NITS).clip(0)
    peak = linear.max(axis=-1, keepdims=True).clip(0.5)
    linear *= (1 - 0.25 / peak) / peak  # the identity up to 0.5, then a smooth approach to 1
    encoded = np.where(linear <= 0.0031308, 12.92 * linear, 1.055 * linear ** (1 / 2.4) - 0.055)
    return (255 * encoded).round().astype(np.uint8)
