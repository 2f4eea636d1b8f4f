import io
from functools import cache
from itertools import islice, pairwise
from math import ceil

import av
import numpy as np
import pytest
from av.video.frame import PictureType
from hypothesis import given, settings
from hypothesis import strategies as st

from testkit.videos import encode_animation, encode_image, encode_video
from tests.media.helpers import (
    decode_segment,
    decode_segments,
    make_noise,
    make_numbered,
    make_shot,
    measure_error,
    read_numbers,
)
from zsvc.errors import ItemError
from zsvc.media import frames_at
from zsvc.media import video as video_module
from zsvc.media.frame_converter import FrameConverter
from zsvc.media.h264 import uses_single_reference

FORMATS_AND_CODECS = [
    ("mp4", "libx264"),
    ("matroska", "libx264"),
    ("avi", "libx264"),
    ("mpegts", "libx264"),
    ("flv", "libx264"),
    ("h264", "libx264"),
    ("webm", "libvpx"),
    ("mpeg", "mpeg2video"),
    ("avi", "mpeg4"),
    ("asf", "wmv2"),
    ("ogg", "libvpx"),
    ("matroska", "ffv1"),
]
THIRDS = [ceil(25 * k / 3) for k in range(12)]


@cache
def encode_four_seconds(format="mp4", codec="libx264"):
    return encode_video(make_numbered(100), format, codec)


@pytest.mark.parametrize("decoder", ["pyav", "decord"])
@pytest.mark.parametrize("kind", FORMATS_AND_CODECS, ids="-".join)
def test_takes_the_first_frame_of_each_third_of_a_second(kind, decoder):
    if decoder == "decord":
        pytest.importorskip("decord")
    whole = decode_segment(encode_four_seconds(*kind), decoder=decoder)
    assert read_numbers(whole.frames) == THIRDS
    assert whole.times_s == pytest.approx([n / 25 for n in THIRDS], abs=1e-3)
    assert (whole.is_video, whole.start_s, whole.end_s) == (True, 0, pytest.approx(4, abs=0.05))


@pytest.mark.parametrize("kind", FORMATS_AND_CODECS, ids="-".join)
def test_a_range_and_given_times_find_their_frames(kind):
    segment = decode_segment(encode_four_seconds(*kind), start_s=2.2, end_s=3.2)
    assert (read_numbers(segment.frames), segment.start_s, segment.end_s) == ([55, 64, 72], 2.2, 3.2)
    assert read_numbers(frames_at([encode_four_seconds(*kind)], [3.0, 1.37, 3.0, 99], 80)) == [75, 34, 75, 99]


@pytest.mark.parametrize("threads", [1, 3])
def test_skipping_frames_changes_no_pixel(threads):
    texture = make_noise(1, 160)[0]
    video = encode_video([np.ascontiguousarray(texture[n : n + 80, n : n + 80]) for n in range(75)])
    sampled = decode_segment(video, decode_threads=threads)
    assert len(sampled.frames) == 9
    assert np.array_equal(sampled.frames, frames_at([video], sampled.times_s, 80))


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.lists(st.integers(1, 30), min_size=1, max_size=40), st.sampled_from([1, 3, 10]), st.sampled_from([1, 2.5]))
def test_irregular_frames_are_sampled_once_and_windows_tile_the_video(gaps, fps, window_s):
    ticks = np.cumsum([0, *gaps]).tolist()
    video = encode_video(make_numbered(len(ticks)), "matroska", pts=ticks)
    slots = [tick * fps // 25 for tick in ticks]
    segments = decode_segments(video, fps=fps, segment_by="window", segment_s=window_s)
    assert [n for segment in segments for n in read_numbers(segment.frames)] == sorted(
        {slots.index(slot) for slot in slots}
    )
    assert [segment.segment for segment in segments] == list(range(len(segments)))
    assert (segments[0].start_s, segments[-1].end_s) == (0, pytest.approx((ticks[-1] + 1) / 25))
    assert all(first.end_s == second.start_s for first, second in pairwise(segments))
    assert all(segment.start_s <= time_s < segment.end_s for segment in segments for time_s in segment.times_s)


def test_a_slow_clip_repeats_no_frame():
    video = encode_video(make_numbered(5), rate=1)
    assert (read_numbers(decode_segment(video).frames), decode_segment(video).times_s) == (
        [0, 1, 2, 3, 4],
        [0, 1, 2, 3, 4],
    )
    assert read_numbers(decode_segment(video, start_s=2.2, end_s=2.6).frames) == [2]
    assert read_numbers(decode_segment(video, start_s=4.5).frames) == [4]


@pytest.mark.parametrize("decoder", ["pyav", "decord"])
def test_an_edit_list_hides_the_trimmed_frames(decoder):
    trimmed = encode_video(make_numbered(100), pts=range(-40, 60))
    assert b"elst" in trimmed
    result = decode_segment(trimmed, decoder=decoder)
    assert read_numbers(result.frames) == [40 + n for n in THIRDS[:8]]
    assert (result.times_s[0], result.end_s) == (0, pytest.approx(2.4))


def test_decord_decodes_supported_files_itself(monkeypatch, tmp_path):
    pytest.importorskip("decord")
    pixel_formats = set()
    convert = FrameConverter.convert_to_rgb
    monkeypatch.setattr(
        FrameConverter, "convert_to_rgb", lambda *args: pixel_formats.add(args[1].format.name) or convert(*args)
    )
    (tmp_path / "a.mp4").write_bytes(encode_four_seconds())
    assert read_numbers(decode_segment(tmp_path / "a.mp4", decoder="decord").frames) == THIRDS
    assert pixel_formats == {"rgb24"}  # PyAV's frames are YUV


def test_recordings_that_are_concatenated_are_both_read():
    joined = decode_segment(encode_four_seconds("mpegts") * 2)
    assert (read_numbers(joined.frames), joined.end_s) == (THIRDS * 2, pytest.approx(8))


def test_far_apart_times_are_found_by_seeking():
    assert read_numbers(frames_at([encode_video(make_numbered(300), rate=5)], [58.1, 0, 30.5], 80)) == [290, 0, 152]


@pytest.mark.parametrize("format", ["GIF", "WEBP", "PNG"])
def test_an_animation_is_a_video(format):
    data = encode_animation(make_numbered(6), format, [200, 200, 200, 1000, 200, 200])
    result = decode_segment(data)
    assert (result.is_video, result.end_s, result.times_s) == (True, 2.0, [0, 0.4, 1.6, 1.8])
    assert read_numbers(result.frames) == [0, 2, 4, 5]
    assert read_numbers(frames_at([data], [1.0, 0.2], 80)) == [3, 1]


@pytest.mark.parametrize(("start_s", "end_s", "message"), [(9, None, "lasts 4.0 s"), (2, 1, "not a range")])
def test_a_range_outside_the_video_is_an_error(start_s, end_s, message):
    with pytest.raises(ItemError, match=message):
        decode_segments(encode_four_seconds(), start_s=start_s, end_s=end_s)


def encode_scenes(*lengths_s):
    frames = [frame for seed, length_s in enumerate(lengths_s) for frame in make_shot(seed, 3 * length_s)]
    return encode_video(frames, rate=3)


def get_spans(segments):
    return [(round(segment.start_s, 2), round(segment.end_s, 2)) for segment in segments]


def test_long_videos_split_by_scene_and_short_ones_stay_whole():
    assert get_spans(decode_segments(encode_scenes(20, 25, 20))) == [(0, 65)]
    long = encode_scenes(20, 70, 25, 1, 9)
    assert get_spans(decode_segments(long)) == [(0, 20), (20, 50), (50, 80), (80, 90), (90, 115), (115, 125)]
    assert get_spans(decode_segments(long, start_s=10, end_s=100)) == [(10, 100)]
    assert get_spans(decode_segments(long, segment_by="window", segment_s=62)) == [(0, 62), (62, 125)]


def test_a_whole_video_is_subsampled_evenly_to_max_frames():
    assert read_numbers(decode_segment(encode_video(make_numbered(100), rate=3), max_frames=16).frames) == list(
        range(0, 100, 8)
    )


@pytest.mark.parametrize("format", ["mp4", "matroska", "avi", "flv"])
def test_audio_longer_than_the_video_changes_nothing(format):
    result = decode_segment(encode_video(make_numbered(50), format, audio_s=8), whole_s=5, segment_s=1)
    assert (read_numbers(result.frames), result.end_s) == (THIRDS[:6], pytest.approx(2, abs=0.05))


def test_real_clips_stay_whole(shared):
    paths = sorted((shared / "data/msvd").rglob("*.avi"), key=lambda path: path.stat().st_size)[:5]
    for path in [*paths, *(shared / "data/msrvtt/videos_recut").glob("*.mp4")]:
        with av.open(str(path)) as file:
            stream = file.streams.video[0]
            length_s = float(stream.duration * stream.time_base)
            rate = float(stream.average_rate)
        result = decode_segment(path, size=16)
        assert result.end_s == pytest.approx(length_s, abs=0.1), path
        assert len(result.frames) == pytest.approx(length_s * min(rate, 3), abs=1.01), path


def assert_one_sample_per_slot(segment, count):
    slot_s = (segment.end_s - segment.start_s) / count
    assert [int((time_s - segment.start_s + 1e-3) // slot_s) for time_s in segment.times_s] == list(range(count))
    assert np.diff(segment.times_s).min(initial=slot_s) > slot_s / 2 - 0.05


@pytest.mark.parametrize("kind", FORMATS_AND_CODECS, ids="-".join)
def test_frames_per_segment_takes_one_frame_from_each_slot(kind):
    for count, start_s, end_s in [(1, None, None), (3, None, None), (8, None, None), (4, 1.3, 3.7)]:
        segment = decode_segment(encode_four_seconds(*kind), 80, start_s, end_s, frames_per_segment=count)
        assert_one_sample_per_slot(segment, count)
        assert read_numbers(segment.frames) == [round(25 * time_s) for time_s in segment.times_s]


@pytest.mark.parametrize(
    ("format", "codec", "options"),
    [
        ("mp4", "libx264", {"x264-params": "keyint=40:open-gop=1:bframes=3:b-adapt=0:scenecut=0"}),
        ("mp4", "libx264", {"x264-params": "keyint=250:scenecut=0"}),
        ("mpegts", "libx264", {"x264-params": "keyint=30:interlaced=1:scenecut=0"}),
        ("mp4", "libx265", {"x265-params": "keyint=30:log-level=none:pools=none", "preset": "ultrafast"}),
        ("avi", "mpeg4", {"bf": "2", "g": "20"}),
        ("mpegts", "mpeg2video", {"bf": "2", "g": "15"}),
    ],
)
@pytest.mark.parametrize("threads", [1, 3])
def test_sparse_decoding_gives_the_pixels_of_full_decoding(format, codec, options, threads):
    video = encode_video(make_shot(0, 150, step=1), format, codec, codec_options=options)
    whole = decode_segment(video, 64, fps=25)
    frames_by_time = dict(zip(whole.times_s, whole.frames, strict=True))
    for count, window_s in [(2, 6), (5, 6), (3, 2)]:
        options = {"frames_per_segment": count, "segment_by": "window", "segment_s": window_s}
        for segment in decode_segments(video, 64, decode_threads=threads, **options):
            assert_one_sample_per_slot(segment, count)
            assert np.array_equal(segment.frames, [frames_by_time[time_s] for time_s in segment.times_s])


def test_frames_per_segment_decodes_only_keyframes_when_each_slot_has_one(monkeypatch):
    decoded_frames = []
    monkeypatch.setattr(video_module, "check_pixel_count", lambda *args: decoded_frames.append(args))
    segment = decode_segment(encode_video(make_shot(0, 200)), frames_per_segment=4)
    assert segment.times_s == [1, 3, 5, 7]
    assert len(decoded_frames) == 1 + 4  # the header, and each sample


def test_frames_per_segment_prefers_p_frames_to_b_frames():
    video = encode_video(make_shot(0, 150, step=1), codec_options={"x264-params": "bframes=3:b-adapt=0:scenecut=0"})
    with av.open(io.BytesIO(video)) as file:
        picture_types = [frame.pict_type for frame in file.decode(video=0)]
    segment = decode_segment(video, frames_per_segment=5)
    assert_one_sample_per_slot(segment, 5)
    assert {picture_types[round(25 * time_s)] for time_s in segment.times_s} == {PictureType.P}


def test_a_video_with_fewer_frames_than_requested_gives_each_once():
    assert read_numbers(decode_segment(encode_video(make_numbered(3)), frames_per_segment=8).frames) == [0, 1, 2]


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.integers(0, 99), st.integers(1, 100), st.sampled_from([0, 128, 255]), st.sampled_from(["mp4", "mpegts"]))
def test_blank_frames_are_sampled_only_from_blank_segments(first, length, level, format):
    content = range(first, min(first + length, 100))
    frames = [frame if n in content else np.full_like(frame, level) for n, frame in enumerate(make_numbered(100))]
    video = encode_video(frames, format)
    for segment in decode_segments(video, frames_per_segment=4, segment_by="window", segment_s=2):
        available = [n for n in content if segment.start_s <= n / 25 < segment.end_s]
        assert ("blank" in segment.signals.flags) == (not available)
        if available:
            assert len(set(read_numbers(segment.frames)) & set(available)) == len(segment.frames)
            assert len(segment.frames) == min(4, len(available))


def test_a_fade_in_gives_no_black_sample(shared):
    for count in (3, 6, 8):
        frames = decode_segment(shared / "cases/media/fade_in.mp4", frames_per_segment=count).frames
        assert len(frames) == count
        assert frames.max(axis=(1, 2, 3)).min() > 20


def test_a_directory_of_images_is_a_video_in_numeric_order(tmp_path):
    for number, frame in enumerate(make_numbered(12)):
        (tmp_path / f"take2_{number}.png").write_bytes(encode_image(frame))
    (tmp_path / "notes.txt").write_text("not a frame")
    (tmp_path / "._take2_0.png").write_text("a resource fork")
    segment = decode_segment(tmp_path, frame_directory_fps=3)
    assert read_numbers(segment.frames) == list(range(12))
    assert (segment.is_video, segment.end_s, segment.signals.fps) == (True, 4, 3)
    assert read_numbers(decode_segment(tmp_path, frames_per_segment=4).frames) == [1, 4, 7, 10]
    assert read_numbers(frames_at([str(tmp_path)], [0.41], 80)) == [10]
    (tmp_path / "take2_4.png").write_text("damaged")
    with pytest.raises(ItemError, match=r"frame take2_4\.png"):
        decode_segments(tmp_path, frames_per_segment=4)


@pytest.mark.parametrize(("reference_count", "max_error"), [(1, 1), (3, 0)])
def test_reference_b_frames_are_dropped_only_where_p_frames_do_not_use_them(shared, reference_count, max_error):
    with av.open(str(shared / "data/msrvtt/golden_clip.mp4")) as file:
        frames = [frame.to_ndarray(width=672, height=672, format="rgb24") for frame in islice(file.decode(video=0), 50)]
    video = encode_video(
        frames, codec_options={"preset": "veryfast", "x264-params": f"ref={reference_count}:b-adapt=0:scenecut=0"}
    )
    segment = decode_segment(video, 224, frames_per_segment=4)
    assert_one_sample_per_slot(segment, 4)
    assert max(map(measure_error, segment.frames, frames_at([video], segment.times_s), strict=True)) <= max_error
    with av.open(io.BytesIO(video)) as file:
        assert uses_single_reference(file.streams.video[0].codec_context.extradata) == (reference_count == 1)
