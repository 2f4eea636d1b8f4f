"""Settings that determine which frames are sampled from a file, and which files are refused."""

from dataclasses import dataclass
from typing import Literal

from zsvc.settings.field import setting


@dataclass(frozen=True, kw_only=True)
class DecoderSettings:
    """These never change a caption, so they may differ when a run resumes."""

    max_pixels: int = setting(210_000_000, "The maximum number of pixels in an image or a frame.", ge=1)
    max_bytes: int = setting(100_000_000_000, "The maximum size of a media file.", ge=1)
    max_duration_s: float = setting(86_400.0, "The maximum duration of video that is decoded for one item.", gt=0)
    decode_timeout_s: float = setting(60.0, "A decoder that makes no progress for this long is killed.", gt=0)
    decode_threads: int = setting(1, "The number of threads in each video decoder.", ge=1, le=64)


@dataclass(frozen=True, kw_only=True)
class MediaSettings(DecoderSettings):
    fps: float = setting(3.0, "Frames sampled per second, unless `frames_per_segment` is set.", gt=0, le=60)
    frames_per_segment: int | None = setting(
        None, "The number of evenly spaced, non-blank frames sampled from each segment. It replaces `fps`.", ge=1
    )
    frame_directory_fps: float = setting(25.0, "The frame rate of a video that is a directory of images.", gt=0, le=500)
    decoder: Literal["pyav", "decord"] = setting("pyav", "The library that decodes videos.")
    pixel_aspect: bool = setting(True, "Stretch non-square pixels, as a player does.")
    segment_by: Literal["auto", "scene", "window", "none"] = setting(
        "auto", "How videos are split. `auto` splits by scene those that are longer than `whole_s`."
    )
    whole_s: float = setting(120.0, "Under `auto`, the maximum duration of a video that is not split.", gt=0)
    segment_s: float = setting(30.0, "The duration of a window, and the maximum duration of a scene.", gt=0)
    min_segment_s: float = setting(2.0, "A shorter scene or last window is merged with its neighbour.", ge=0)
    scene_threshold: float = setting(
        0.3, "The change in colours and layout that counts as a cut. Lower values find more cuts.", gt=0, le=1
    )
    max_frames: int = setting(512, "The maximum number of frames in one segment; more are subsampled evenly.", ge=2)
