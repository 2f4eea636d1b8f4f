"""Videos whose frames are images: animations and directories of frames."""

import re
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from math import inf

from PIL import Image

from zsvc.errors import ItemError
from zsvc.media.frame_index import FrameIndex
from zsvc.media.images import ImageFrame
from zsvc.media.interfaces import Span, TimedFrames, VideoReader
from zsvc.media.source import DecodeProgress, translate_read_errors
from zsvc.store import files

ANIMATED_FORMATS = ("GIF", "WEBP", "PNG", "AVIF")  # further images in a JPEG, HEIF or TIFF are previews or pages
FRAME_FILE_NAME = re.compile(r"[^.].*\.(jpe?g|png|gif|webp|bmp|tiff?|avif|hei[cf]|jp2|p[pgb]m)", re.IGNORECASE)


class ImageSequence(VideoReader):
    """`boundaries_s` holds the start of each frame, and then the end of the last."""

    def __init__(self, boundaries_s: Sequence[float]) -> None:
        self._times_s = boundaries_s[:-1]
        self._duration_s = boundaries_s[-1]

    @property
    def duration_s(self) -> float:
        return self._duration_s

    def read_index(self, span: Span) -> FrameIndex:
        return FrameIndex.from_times(self._times_s, self._duration_s)


def is_animated(image: Image.Image) -> bool:
    return image.format in ANIMATED_FORMATS and getattr(image, "is_animated", False)


class AnimationReader(ImageSequence):
    """A GIF, WebP, PNG or AVIF with several frames."""

    can_seek = False

    def __init__(self, image: Image.Image, progress: DecodeProgress) -> None:
        self._image = image
        self._progress = progress
        self.long_side = max(image.size)
        boundaries_s = [0.0]
        for frame in self._load_frames():
            delay_ms = frame.info.get("duration", 0)
            delay_s = delay_ms / 1000 if delay_ms > 10 else 0.1  # as browsers do
            boundaries_s.append(round(boundaries_s[-1] + delay_s, 6))
        super().__init__(boundaries_s)

    def _load_frames(self) -> Iterator[Image.Image]:
        for frame_number in range(getattr(self._image, "n_frames", 1)):
            self._image.seek(frame_number)
            self._image.load()
            self._progress.report_progress()
            yield self._image

    def read_frames(self, start_s: float, end_s: float = inf) -> TimedFrames:
        for time_s, image in zip(self._times_s, self._load_frames(), strict=True):
            if time_s >= end_s:
                return
            yield time_s, ImageFrame(image.copy())


class FrameDirectoryReader(ImageSequence):
    """The image files of a directory, in numeric order. `load_image` decodes the image at a URL."""

    can_seek = True

    def __init__(self, url: str, fps: float, load_image: Callable[[str], Image.Image]) -> None:
        with translate_read_errors(url):
            names = [name for name in files.list_names(url) if FRAME_FILE_NAME.fullmatch(name)]
        if not names:
            raise ItemError("read", f"{files.redact(url)} is a directory without image files to use as frames")
        self._url = url
        self._names = sorted(names, key=_split_numbers)
        self._load_image = load_image
        super().__init__([round(frame_number / fps, 6) for frame_number in range(len(names) + 1)])
        self.long_side = max(self._load_frame(0).size)

    def _load_frame(self, frame_number: int) -> Image.Image:
        name = self._names[frame_number]
        try:
            return self._load_image(files.join(self._url, name))
        except ItemError as error:
            raise ItemError(error.stage, f"frame {name}: {error}") from None

    def _find_frame_number(self, time_s: float) -> int:
        return max(bisect_right(self._times_s, time_s) - 1, 0)

    def _load_timed_frame(self, frame_number: int) -> tuple[float, ImageFrame]:
        return self._times_s[frame_number], ImageFrame(self._load_frame(frame_number))

    def read_frames(self, start_s: float, end_s: float = inf) -> TimedFrames:
        for frame_number in range(self._find_frame_number(start_s), len(self._names)):
            if self._times_s[frame_number] >= end_s:
                return
            yield self._load_timed_frame(frame_number)

    def read_frames_at(self, times_s: Sequence[float], end_s: float) -> TimedFrames:
        for time_s in times_s:
            yield self._load_timed_frame(self._find_frame_number(time_s))


def _split_numbers(name: str) -> list[str | int]:
    """A sort key that puts `2.jpg` before `10.jpg`."""
    return [int(part) if position % 2 else part for position, part in enumerate(re.split(r"(\d+)", name))]
