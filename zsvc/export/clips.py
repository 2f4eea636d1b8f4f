"""Cuts a time span out of a video, exact to the frame."""

import io
from collections.abc import Iterator
from fractions import Fraction

import av
import numpy as np

from zsvc.errors import ItemError
from zsvc.media.interfaces import TIME_TOLERANCE_S, VideoReader

TIME_BASE = Fraction(1, 90_000)
# A frame that starts before the span belongs to the preceding clip, unless it fills this much of the span.
MIN_HELD_FRAME_S = 0.5
_X264_OPTIONS = {"crf": "18", "preset": "veryfast", "bf": "0"}
_BT601 = 6  # FFmpeg's number for the matrix with which swscale converts RGB by default


def is_whole_video(reader: VideoReader, start_s: float, end_s: float) -> bool:
    """Whether every frame of the video starts within the span."""
    if start_s > TIME_TOLERANCE_S:
        return False
    if abs(end_s - reader.duration_s) <= TIME_TOLERANCE_S:
        return True
    return all(time_s < end_s - TIME_TOLERANCE_S for time_s, _ in reader.read_frames(end_s))


def encode_clip(reader: VideoReader, start_s: float, end_s: float) -> bytes:
    """An H.264 MP4 without audio. It is re-encoded because a stream copy can start only at a codec keyframe."""
    encoded = io.BytesIO()
    with av.open(encoded, "w", format="mp4") as output:
        stream = None
        for time_s, pixels in _iter_frames(reader, start_s, end_s):
            height, width, _ = pixels.shape
            pixels = np.pad(pixels, [(0, height % 2), (0, width % 2), (0, 0)], "edge")  # 4:2:0 needs even sizes
            if stream is None:
                stream = _add_video_stream(output, pixels)
                first_time_s = time_s
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
            frame = frame.reformat(stream.codec_context.width, stream.codec_context.height, "yuv420p", threads=1)
            frame.pts = round((time_s - first_time_s) / TIME_BASE)
            frame.time_base = TIME_BASE
            output.mux(stream.encode(frame))
        if stream is None:
            raise ItemError("decode", f"the video has no frames from start_s={start_s:g}")
        for packet in stream.encode():  # no later frame gives the last one a duration
            packet.duration = max(1, round((end_s - time_s) / TIME_BASE))
            output.mux(packet)
    return encoded.getvalue()


def _add_video_stream(output: av.container.OutputContainer, pixels: np.ndarray) -> av.VideoStream:
    stream = output.add_stream("libx264", options=dict(_X264_OPTIONS))
    stream.codec_context.height, stream.codec_context.width, _ = pixels.shape
    stream.time_base = TIME_BASE
    stream.codec_context.time_base = TIME_BASE
    stream.codec_context.colorspace = _BT601
    stream.codec_context.thread_count = 1  # there is one worker for each CPU
    return stream


def _iter_frames(reader: VideoReader, start_s: float, end_s: float) -> Iterator[tuple[float, np.ndarray]]:
    """The time and the RGB pixels of each frame of the span, at full size."""
    convert_held_frame = None  # of the frame that is displayed when the span starts
    previous_s = -np.inf
    for time_s, convert_frame in reader.read_frames(start_s):
        if time_s < start_s - TIME_TOLERANCE_S:
            convert_held_frame = convert_frame
            continue
        if time_s >= end_s - TIME_TOLERANCE_S:
            break
        if convert_held_frame and time_s - start_s >= MIN_HELD_FRAME_S:
            yield start_s, convert_held_frame(reader.long_side, False)
        convert_held_frame = None
        if time_s > previous_s + TIME_TOLERANCE_S:  # the muxer needs increasing timestamps
            yield time_s, convert_frame(reader.long_side, False)
            previous_s = time_s
    if convert_held_frame and start_s < reader.duration_s:  # no frame starts within the span
        yield start_s, convert_held_frame(reader.long_side, False)
