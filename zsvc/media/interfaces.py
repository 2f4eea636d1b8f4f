"""The results of decoding, and the interfaces of frames and video readers."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import inf

from zsvc.errors import ItemError
from zsvc.media.frame_index import FrameIndex
from zsvc.media.geometry import Pixels, ResizeMode

TIME_TOLERANCE_S = 1e-3  # Matroska rounds timestamps to milliseconds
MINIATURE_SIZE = 32


@dataclass(frozen=True)
class Signals:
    """Measurements of one segment. `fps` and `motion` are None for images."""

    width: int  # as displayed: after rotation and pixel aspect
    height: int
    fps: float | None
    motion: float | None
    brightness: float
    sharpness: float
    flags: list[str]  # out of blank, static, text, multi_shot


@dataclass(frozen=True, eq=False)
class DecodedSegment:
    """A video, a segment of one, an image or an image set. Images have no start or end, and their times are 0."""

    segment: int
    start_s: float | None
    end_s: float | None
    frames: Pixels  # [frames, size, size, 3]
    times_s: list[float]
    is_video: bool
    signals: Signals


@dataclass(frozen=True)
class Span:
    """The time from `start_s` up to, but not including, `end_s`."""

    start_s: float
    end_s: float


def check_duration(duration_s: float, max_duration_s: float) -> None:
    if duration_s > max_duration_s:
        limit = f"max_duration_s={max_duration_s:g}"
        raise ItemError("decode", f"the video lasts {duration_s:,.0f} s or more, over the limit {limit}")


class Frame(ABC):
    """A decoded frame or image. It is converted to RGB on request, so frames that are not sampled cost no more."""

    @abstractmethod
    def get_display_size(self) -> tuple[int, int]:
        """The width and height after rotation and pixel aspect."""

    @abstractmethod
    def resize(self, size: int, mode: ResizeMode) -> Pixels:
        """Upright sRGB pixels, resized with a bicubic filter."""

    @abstractmethod
    def _make_miniature(self) -> Pixels: ...

    @cached_property
    def miniature(self) -> Pixels:
        """The whole frame averaged to `MINIATURE_SIZE` x `MINIATURE_SIZE`, for signals and shot detection."""
        return self._make_miniature()

    def __call__(self, size: int, crop: bool) -> Pixels:
        """The centre square of side `size`, or without `crop` the whole frame with a long side of `size`."""
        return self.resize(size, ResizeMode.CROP if crop else ResizeMode.FIT)


type TimedFrames = Generator[tuple[float, Frame]]  # (time_s, frame) in display order


class VideoReader(ABC):
    """A video, an animation or a directory of frames. Starting an iteration invalidates the previous one."""

    can_seek: bool
    long_side: int  # in pixels, as displayed

    @property
    @abstractmethod
    def duration_s(self) -> float:
        """Exact once `frames` or `read_index` has reached the end."""

    @abstractmethod
    def read_index(self, span: Span) -> FrameIndex:
        """List the frames of `span`, and some on either side, without decoding them."""

    @abstractmethod
    def read_frames(self, start_s: float, end_s: float = inf) -> TimedFrames:
        """Every frame before `end_s`, from the one displayed at `start_s` or an earlier one."""

    def read_frames_at(self, times_s: Sequence[float], end_s: float) -> TimedFrames:
        """Like `frames`, but frames that are not in the ascending `times_s` may be omitted."""
        return self.read_frames(times_s[0], end_s)

    def read_sparse_frames(self, times_s: Sequence[float], index: FrameIndex) -> TimedFrames:
        """Like `read_frames_at`, but decodes only what `times_s` depend on, and ends early on a decoding error."""
        return self.read_frames_at(times_s, times_s[-1] + TIME_TOLERANCE_S)
