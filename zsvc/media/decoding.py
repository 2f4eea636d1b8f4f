"""The two entry points: sampled segments for captioning, and frames at given times."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from math import inf

import av
import numpy as np
from PIL import Image

from zsvc.errors import ItemError, ZsvcError
from zsvc.media.container import Container
from zsvc.media.decord_video import DecordReader
from zsvc.media.geometry import Pixels, ResizeMode
from zsvc.media.image_sequences import AnimationReader, FrameDirectoryReader, is_animated
from zsvc.media.images import ImageFrame, load_image, open_image
from zsvc.media.integrity import check_declared_size
from zsvc.media.interfaces import TIME_TOLERANCE_S, DecodedSegment, Frame, Span, VideoReader
from zsvc.media.segments import VideoSplitter
from zsvc.media.signals import SignalCollector
from zsvc.media.source import DecodeProgress, MediaSource
from zsvc.media.video import PyavReader
from zsvc.settings.media import MediaSettings

MIN_SEEK_DISTANCE_S = 10.0


def decode(
    sources: Sequence[str | bytes],
    settings: MediaSettings,
    size: int = 224,
    start_s: float | None = None,
    end_s: float | None = None,
    *,
    crop: bool = True,
    progress: DecodeProgress | None = None,
) -> Iterator[DecodedSegment]:
    """Yield each segment of a video, or one segment for an image or an image set. Raises `ItemError`.

    Frames are `size` x `size`: the centre square, or without `crop` the whole frame stretched.
    """
    span = Span(float(start_s or 0), inf if end_s is None else float(end_s))
    mode = ResizeMode.CROP if crop else ResizeMode.STRETCH
    sample_size = None if settings.frames_per_segment is None else size
    with _open_item(sources, settings, progress or DecodeProgress(), sample_size) as item:
        if not isinstance(item, VideoReader):
            yield _decode_images(item, len(sources), size, mode)
        elif 0 <= span.start_s < span.end_s:
            yield from VideoSplitter(item, settings, size, mode, span).decode_segments()
        else:
            raise ItemError("decode", f"start_s={span.start_s:g} and end_s={span.end_s:g} are not a range of time")


def frames_at(
    sources: Sequence[str | bytes],
    times_s: Sequence[float],
    size: int = 224,
    crop: bool = True,
    settings: MediaSettings | None = None,
    *,
    progress: DecodeProgress | None = None,
) -> list[Pixels]:
    """The frame displayed at each time; for images, each image once. Without `crop` the long side is `size`."""
    with _open_item(sources, settings or MediaSettings(), progress or DecodeProgress()) as item:
        if not isinstance(item, VideoReader):
            return [image(size, crop) for image in item]
        pixels_by_time = {time_s: frame(size, crop) for time_s, frame in _find_frames(item, sorted(set(times_s)))}
        return [np.ascontiguousarray(pixels_by_time[time_s]) for time_s in times_s]


def _decode_images(images: Iterator[Frame], image_count: int, size: int, mode: ResizeMode) -> DecodedSegment:
    signals = SignalCollector(image_count, duration_s=None)
    frames = []
    for image in images:
        frames.append(image.resize(size, mode))
        signals.add_frame(0.0, image, is_sample=True)
    return DecodedSegment(0, None, None, np.stack(frames), [0.0] * image_count, False, signals.compute_signals())


def _find_frames(reader: VideoReader, times_s: list[float]) -> Iterator[tuple[float, Frame]]:
    """Yield each of the ascending `times_s` with the frame that is displayed then."""
    position_s = -inf
    for time_s in times_s:
        if time_s - position_s > MIN_SEEK_DISTANCE_S:
            frames = reader.read_frames(time_s)
            displayed = upcoming = next(frames, None)
        if displayed is None:
            raise ItemError("decode", "the video has no frame that decodes")
        while upcoming is not None and upcoming[0] <= time_s + TIME_TOLERANCE_S:
            displayed = upcoming
            upcoming = next(frames, None)
        position_s = time_s if reader.can_seek else inf
        yield time_s, displayed[1]


@contextmanager
def _open_item(
    sources: Sequence[str | bytes], settings: MediaSettings, progress: DecodeProgress, sample_size: int | None = None
) -> Iterator[VideoReader | Iterator[Frame]]:
    if len(sources) == 1:
        with open_media(sources[0], settings, progress, sample_size=sample_size) as media:
            yield iter([ImageFrame(media)]) if isinstance(media, Image.Image) else media
    elif 0 < len(sources) <= settings.max_frames:
        yield _read_image_set(sources, settings, progress)
    else:
        limit = f"from 1 to max_frames={settings.max_frames}"
        raise ItemError("decode", f"the image set has {len(sources)} images, and must have {limit}")


def _read_image_set(
    sources: Sequence[str | bytes], settings: MediaSettings, progress: DecodeProgress
) -> Iterator[Frame]:
    for number, origin in enumerate(sources, 1):
        try:
            image = _load_still_image(origin, settings, progress)
        except ItemError as error:
            raise ItemError(error.stage, f"image {number} of {len(sources)}: {error}") from None
        yield ImageFrame(image)


def _load_still_image(origin: str | bytes, settings: MediaSettings, progress: DecodeProgress) -> Image.Image:
    with open_media(origin, settings, progress, is_still=True) as media:
        if not isinstance(media, Image.Image):
            raise ItemError("decode", "it is a video, where an image is required")
        progress.report_progress()
        return media


@contextmanager
def open_media(
    origin: str | bytes,
    settings: MediaSettings,
    progress: DecodeProgress | None = None,
    *,
    is_still: bool = False,
    sample_size: int | None = None,
) -> Iterator[VideoReader | Image.Image]:
    """Open a video or load an image, by its content. Any error while it is open becomes an `ItemError`.

    With `is_still`, an animation is its first frame. `sample_size` is that of `PyavReader`.
    """
    progress = progress or DecodeProgress()
    with ExitStack() as stack:
        source = MediaSource(origin, settings.max_bytes, progress)
        stack.callback(source.release)
        try:
            check_declared_size(source)
            if isinstance(origin, str) and source.is_directory:
                load_frame = partial(_load_still_image, settings=settings, progress=progress)
                with progress.report_fetch():
                    reader = FrameDirectoryReader(origin, settings.frame_directory_fps, load_frame)
                yield reader
            elif (image := open_image(source, settings.max_pixels)) is not None:
                is_animation = not is_still and is_animated(image)
                yield AnimationReader(image, progress) if is_animation else load_image(image, source)
            else:
                container = Container(source)
                stack.callback(container.close)
                if settings.decoder == "decord":
                    yield DecordReader(container, settings, source)
                else:
                    yield PyavReader(container, settings, sample_size)
        except Exception as error:
            if source.read_error is None and isinstance(error, ZsvcError):
                raise
            reason = error.strerror if isinstance(error, av.FFmpegError) else str(error) or type(error).__name__
            raise source.read_error or ItemError("decode", f"the file does not decode: {reason}") from error
        if source.read_error:
            raise source.read_error
