"""Encodes arrays as videos and images, in memory."""

import io
from collections.abc import Callable, Iterable, Sequence
from fractions import Fraction
from itertools import chain
from typing import Any

import av
import numpy as np
from PIL import Image

X264_OPTIONS = {"x264-params": "bframes=3:b-adapt=0:keyint=25:scenecut=0", "preset": "veryfast", "crf": "18"}


def encode_video(
    frames: Iterable[np.ndarray],
    format: str = "mp4",
    codec: str = "libx264",
    rate: float = 25,
    *,
    pts: Sequence[int] | None = None,
    audio_s: float = 0,
    pix_fmt: str = "yuv420p",
    codec_options: dict[str, str] | None = None,
    muxer_options: dict[str, str] | None = None,
    reformat_options: dict[str, Any] | None = None,
    codec_attributes: dict[str, Any] | None = None,
    configure_stream: Callable[[av.VideoStream], object] | None = None,
    file: Any = None,
) -> bytes:
    """Encode RGB or RGBA `frames`, and return the file's content unless `file` is given."""
    frames = iter(frames)
    first_frame = next(frames)
    buffer = io.BytesIO()
    if codec_options is None and codec == "libx264":
        codec_options = X264_OPTIONS
    with av.open(file or buffer, "w", format, container_options=muxer_options or {}) as output:
        stream = output.add_stream(codec, rate=Fraction(rate), options=codec_options or {})
        height, width = first_frame.shape[:2]
        attributes = {"width": width, "height": height, "pix_fmt": pix_fmt, "thread_count": 1}
        for name, value in (attributes | (codec_attributes or {})).items():
            setattr(stream.codec_context, name, value)
        if configure_stream:
            configure_stream(stream)
        audio_stream = output.add_stream("mp3", rate=44100, layout="mono") if audio_s else None
        for index, pixels in enumerate(chain([first_frame], frames)):
            frame = av.VideoFrame.from_ndarray(
                np.ascontiguousarray(pixels), "rgba" if pixels.shape[2] == 4 else "rgb24"
            )
            frame = frame.reformat(format=pix_fmt, threads=1, **(reformat_options or {}))
            frame.pts = pts[index] if pts else index
            output.mux(stream.encode(frame))
        output.mux(stream.encode())
        if audio_stream:
            add_silence(output, audio_stream, audio_s)
    return buffer.getvalue()


def add_silence(output: av.container.OutputContainer, stream: av.AudioStream, duration_s: float) -> None:
    silence = av.AudioFrame.from_ndarray(np.zeros((1, int(44100 * duration_s)), np.float32), "fltp", "mono")
    silence.sample_rate = 44100
    silence.pts = 0
    output.mux(stream.encode(silence) + stream.encode())


def encode_image(pixels: np.ndarray | Image.Image, format: str = "PNG", **options: Any) -> bytes:
    image = pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


def encode_animation(frames: Iterable[np.ndarray], format: str, duration_ms: int | list[int]) -> bytes:
    first, *rest = map(Image.fromarray, frames)
    return encode_image(first, format, save_all=True, append_images=rest, duration=duration_ms, lossless=True)
