from itertools import accumulate, pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from testkit.videos import encode_video
from tests.media.helpers import BLUE, RED, decode_segments, make_shot
from zsvc.media import shots

BLACK = np.zeros((64, 64, 3), np.uint8)


def get_frame_ranges(segments):
    return [(round(25 * segment.start_s), round(25 * segment.end_s)) for segment in segments]


def split_frames(frames, **options):
    return decode_segments(encode_video(frames), 32, segment_by="scene", **options)


def blend(first_frames, second_frames):
    weights = np.linspace(0, 1, len(first_frames) + 2)[1:-1, None, None, None]
    return list(((1 - weights) * first_frames + weights * second_frames).round().astype(np.uint8))


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.lists(st.integers(13, 60), min_size=1, max_size=5), st.sampled_from([None, 4]), st.sampled_from([1, 5]))
def test_hard_cuts_are_exact_and_samples_stay_in_their_shot(lengths, frames_per_segment, darkening):
    frames = [frame // darkening for seed, length in enumerate(lengths) for frame in make_shot(seed, length)]
    segments = split_frames(frames, min_segment_s=0.5, frames_per_segment=frames_per_segment)
    assert get_frame_ranges(segments) == list(pairwise(accumulate(lengths, initial=0)))
    for segment in segments:
        assert segment.start_s <= segment.times_s[0] <= segment.times_s[-1] < segment.end_s
        assert "multi_shot" not in segment.signals.flags


def test_cuts_do_not_depend_on_block_boundaries(monkeypatch):
    monkeypatch.setattr(shots, "BLOCK_FRAMES", 60)
    monkeypatch.setattr(shots, "CONTEXT_FRAMES", 20)
    lengths = [59, 61, 61, 70, 55]
    frames = [frame for seed, length in enumerate(lengths) for frame in make_shot(seed, length)]
    assert get_frame_ranges(split_frames(frames)) == list(pairwise(accumulate(lengths, initial=0)))


def test_three_shots(shared):
    segments = decode_segments(shared / "cases/media/three_shots.mp4", segment_by="scene")
    assert [(segment.start_s, segment.end_s) for segment in segments] == [(0, 4.08), (4.08, 7.12), (7.12, 10.12)]


@pytest.mark.parametrize("length", [6, 15, 30])
def test_a_dissolve_is_trimmed(length):
    first = make_shot(1, 75 + length, step=0.1)
    second = make_shot(2, 75 + length, step=0.1)
    frames = first[:75] + blend(first[75:], second[:length]) + second[length:]
    (start, first_end), (second_start, end) = get_frame_ranges(split_frames(frames))
    assert (start, end) == (0, len(frames))
    assert 70 <= first_end <= 75
    assert 75 + length <= second_start <= 80 + length


def test_fades_are_trimmed_at_the_ends_and_between_shots():
    def fade_in_and_out(frames):
        return [BLACK] * 3 + blend([BLACK] * 10, frames[:10]) + frames[10:-10] + blend(frames[-10:], [BLACK] * 10)

    frames = fade_in_and_out(make_shot(1, 97)) + fade_in_and_out(make_shot(2, 97)) + [BLACK] * 3
    assert get_frame_ranges(split_frames(frames)) == [(13, 90), (113, 190)]


def test_a_long_blank_shot_is_a_segment():
    segments = split_frames(make_shot(1, 60) + [BLACK] * 60 + make_shot(2, 60), frames_per_segment=3)
    assert get_frame_ranges(segments) == [(0, 60), (60, 120), (120, 180)]
    assert ["blank" in segment.signals.flags for segment in segments] == [False, True, False]
    assert get_frame_ranges(split_frames([BLACK] * 10)) == [(0, 10)]


def test_a_flash_and_a_fast_pan_are_not_cuts():
    frames = make_shot(1, 120)
    frames[60] = np.clip(frames[60] * 3.0, 0, 255).astype(np.uint8)
    assert get_frame_ranges(split_frames(frames)) == [(0, 120)]
    assert get_frame_ranges(split_frames(make_shot(1, 120, step=2))) == [(0, 120)]


def test_a_merged_short_shot_sets_multi_shot():
    segments = split_frames(make_shot(1, 60) + make_shot(2, 20) + make_shot(3, 60))
    assert get_frame_ranges(segments) == [(0, 60), (60, 140)]
    assert [segment.signals.flags for segment in segments] == [[], ["multi_shot"]]


def test_a_change_between_solid_colours_is_a_cut():
    frames = [np.full_like(BLACK, RED)] * 60 + [np.full_like(BLACK, BLUE)] * 70
    assert get_frame_ranges(split_frames(frames)) == [(0, 60), (60, 130)]
