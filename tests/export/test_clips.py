"""A cut clip has exactly the frames of its span, with their pixels."""

import io
from itertools import pairwise

import av
import numpy as np
import pytest
from PIL import Image

from testkit.stored_runs import COLOURS, write_video
from zsvc import Settings
from zsvc.errors import ItemError
from zsvc.export.clips import encode_clip, is_whole_video
from zsvc.media.decoding import open_media

FRAME_COUNT = 30
LEVEL_STEP = 8  # frame n is grey of level n × LEVEL_STEP


def cut_clip(path, start_s, end_s):
    """The clip's frames and its duration."""
    with open_media(str(path), Settings()) as reader:
        data = encode_clip(reader, start_s, end_s)
    with av.open(io.BytesIO(data)) as container:
        frames = np.array([frame.to_ndarray(format="rgb24") for frame in container.decode()])
        return frames, container.duration / av.time_base


def write_numbered_video(path, fps):
    return write_video(path, [np.full((32, 48, 3), n * LEVEL_STEP, np.uint8) for n in range(FRAME_COUNT)], fps, crf=10)


@pytest.mark.parametrize(("name", "fps"), [("a.mp4", 25), ("a.mkv", 30), ("a.ts", 24)])
@pytest.mark.parametrize("offset_frames", [0, 0.4], ids=["at a frame", "within the previous frame"])
def test_consecutive_clips_share_no_frame_and_lose_none(tmp_path, name, fps, offset_frames):
    video = write_numbered_video(tmp_path / name, fps)
    boundaries = [0, *sorted(np.random.default_rng(fps).choice(range(1, FRAME_COUNT), 5, replace=False)), FRAME_COUNT]
    for first, stop in pairwise(boundaries):
        frames, _ = cut_clip(video, max(0, first - offset_frames) / fps, (stop - offset_frames) / fps)
        assert [round(frame.mean() / LEVEL_STEP) for frame in frames] == list(range(first, stop))


@pytest.mark.parametrize(
    ("start_s", "end_s", "expected"), [(0, 3, True), (0, 2.95, True), (0, 5, True), (0, 2.9, False), (0.1, 3, False)]
)
def test_a_video_is_whole_only_if_the_span_has_every_frame(tmp_path, start_s, end_s, expected):
    with open_media(write_numbered_video(tmp_path / "a.mp4", 10), Settings()) as reader:
        assert is_whole_video(reader, start_s, end_s) == expected


@pytest.mark.parametrize(("width", "height"), [(854, 480), (1080, 1920), (228, 224), (426, 240)])
def test_the_last_columns_are_clean(tmp_path, width, height):
    video = write_video(tmp_path / "grey.mp4", [np.full((height, width, 3), 128, np.uint8)] * 3)
    frames, duration_s = cut_clip(video, 0.1, 0.3)
    assert frames.shape == (2, height, width, 3)
    assert np.abs(frames.astype(int) - 128).max() <= 3
    assert duration_s == pytest.approx(0.2)


def test_a_frame_that_is_held_for_long_belongs_to_every_span_that_shows_it(tmp_path):
    first, *others = (Image.new("RGB", (33, 21), colour) for colour in COLOURS)
    first.save(tmp_path / "a.gif", save_all=True, append_images=others, duration=1000)
    frames, duration_s = cut_clip(tmp_path / "a.gif", 1.25, 1.75)
    assert duration_s == pytest.approx(0.5)
    assert frames.shape == (1, 22, 34, 3)
    assert np.abs(frames - np.array(COLOURS[1])).max() < 10
    frames, _ = cut_clip(tmp_path / "a.gif", 1.25, 3)
    assert np.abs(frames[:, 0, 0] - np.array(COLOURS[1:])).max() < 10
    with pytest.raises(ItemError, match="no frames"):
        cut_clip(tmp_path / "a.gif", 5, 6)
