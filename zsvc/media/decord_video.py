"""Decodes a video with decord, where decord is correct.

decord fails on AV1, repeats frames under an edit list, applies rotation but not mirroring, and drops colour tags and
transparency. So PyAV reads the container and the first frame, and also decodes any file that decord would get wrong.
"""

import io
from collections.abc import Sequence
from math import inf
from typing import Any

import av
from av.video.reformatter import ColorRange

from zsvc.errors import ItemError, ZsvcError
from zsvc.media.container import Container
from zsvc.media.frame_converter import HDR_TRANSFERS, VideoFrame
from zsvc.media.frame_index import FrameIndex
from zsvc.media.interfaces import Span, TimedFrames
from zsvc.media.source import MediaSource
from zsvc.media.video import PyavReader
from zsvc.settings.media import MediaSettings

SUPPORTED_CODECS = ("h264", "hevc", "mpeg4", "vp8", "vp9")
SUPPORTED_FORMATS = ("mov", "matroska", "avi")
SUPPORTED_MATRICES = (1, 2, 5, 6)  # BT.709, unspecified, and BT.601 twice


class DecordReader(PyavReader):
    def __init__(self, container: Container, settings: MediaSettings, source: MediaSource) -> None:
        super().__init__(container, settings)
        self._source = source
        self._frame_times_s: list[float] | None = None  # of the whole file, if decord is to decode the next samples

    def read_index(self, span: Span) -> FrameIndex:
        if span.start_s == 0 and self._is_supported():
            index = super().read_index(span)
            whole_index = index if span.end_s == inf else self._container.read_index(Span(0, inf), inf)
            if whole_index.is_displayed.all():
                self._frame_times_s = whole_index.frame_times_s.tolist()
            return index
        return super().read_index(span)

    def read_frames_at(self, times_s: Sequence[float], end_s: float) -> TimedFrames:
        return self._try_decord(times_s) or super().read_frames_at(times_s, end_s)

    def read_sparse_frames(self, times_s: Sequence[float], index: FrameIndex) -> TimedFrames:
        return self._try_decord(times_s) or super().read_sparse_frames(times_s, index)

    def _is_supported(self) -> bool:
        codec = self._container.stream.codec_context
        if self._source.is_streamed or self._has_alpha or self._container.format_name not in SUPPORTED_FORMATS:
            return False
        if codec.name not in SUPPORTED_CODECS or codec.pix_fmt != "yuv420p":
            return False
        if codec.color_range == ColorRange.JPEG or codec.colorspace not in SUPPORTED_MATRICES:
            return False
        _, first_frame = next(self.read_frames(0), (None, None))
        if not isinstance(first_frame, VideoFrame):
            return False
        raw_frame = first_frame.raw_frame
        return not (
            raw_frame.color_trc in HDR_TRANSFERS or raw_frame.interlaced_frame or "DISPLAYMATRIX" in raw_frame.side_data
        )

    def _try_decord(self, times_s: Sequence[float]) -> TimedFrames | None:
        """decord reads from the start of the file, so it serves only the first request."""
        frame_times_s = self._frame_times_s
        self._frame_times_s = None
        if frame_times_s is None:
            return None
        reader = self._open_decord()
        if reader is None or len(reader) != len(frame_times_s):
            return None
        return self._decode_with_decord(reader, frame_times_s, set(times_s))

    def _decode_with_decord(self, reader: Any, frame_times_s: list[float], times_s: set[float]) -> TimedFrames:
        next_number = 0
        keyframe_numbers = set(reader.get_key_indices())
        for frame_number, time_s in enumerate(frame_times_s):
            if time_s not in times_s:
                continue
            # Skipping over a keyframe would seek, and decord may seek to the wrong frame.
            if not keyframe_numbers.isdisjoint(range(next_number, frame_number + 1)):
                for _ in range(next_number, frame_number):
                    reader.next()
                    self._source.progress.report_progress()
            elif frame_number > next_number:
                reader.skip_frames(frame_number - next_number)
            next_number = frame_number + 1
            pixels = reader.next().asnumpy()
            if pixels.ndim != 3:
                raise ItemError("decode", f"decord returned no frame at {time_s:.1f} s")
            self._source.progress.report_progress()
            yield time_s, VideoFrame(av.VideoFrame.from_ndarray(pixels), self._pixel_aspect, self._converter)

    def _open_decord(self) -> Any:
        try:
            import decord
        except ImportError:
            raise ZsvcError("decoder=decord, but decord is not installed here: use decoder=pyav") from None
        file = self._source.local_path or io.BytesIO(self._source.read_at(0, self._source.size))
        try:
            return decord.VideoReader(file, num_threads=self._settings.decode_threads)
        except decord.DECORDError, RuntimeError:
            return None
