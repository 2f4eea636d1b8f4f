import numpy as np
import pytest
from PIL import Image, ImageFilter

from testkit.slides import draw_slide, draw_text
from testkit.videos import encode_image, encode_video
from tests.media.helpers import decode_segment, decode_segments, make_quadrants, make_shot
from zsvc.media import frames_at


@pytest.fixture(params=[{}, {"frames_per_segment": 6, "crop": False}], ids=["fps", "frames_per_segment"])
def sampling(request):
    return request.param


@pytest.fixture
def photo(shared):
    return frames_at([str(shared / "data/awkward/flower.webp")], [0], 320, crop=False)[0]


def get_signals(source, **options):
    return decode_segment(source, **options).signals


def test_size_and_frame_rate_are_those_displayed(sampling):
    video = encode_video(
        [make_quadrants()] * 30,
        rate=15,
        codec_attributes={"sample_aspect_ratio": 2},
        configure_stream=lambda stream: stream.set_display_rotation(90),
    )
    signals = get_signals(video, **sampling)
    assert (signals.width, signals.height, signals.fps) == (64, 192, 15)


def test_an_image_has_no_frame_rate_motion_or_video_flags():
    signals = get_signals([encode_image(make_quadrants()), encode_image(make_shot(0, 1)[0])])
    assert (signals.fps, signals.motion, signals.flags) == (None, None, [])


def test_motion_rises_with_speed(sampling):
    results = [get_signals(encode_video(make_shot(0, 100, step)), **sampling) for step in (0, 0.05, 0.25)]
    assert results[0].motion < 0.002 < results[1].motion < results[2].motion / 2
    assert [signals.flags for signals in results] == [["static"], [], []]


def test_brightness_and_sharpness(photo):
    assert get_signals(encode_image(np.full((40, 40, 3), 51, np.uint8))).brightness == pytest.approx(0.2)
    blurred = Image.fromarray(photo).filter(ImageFilter.GaussianBlur(2))
    assert get_signals(encode_image(blurred)).sharpness < get_signals(encode_image(photo)).sharpness / 3


@pytest.mark.parametrize("colour", [(0, 0, 0), (255, 255, 255), (0, 0, 200)])
def test_one_colour_is_blank(colour, sampling):
    pixels = np.full((64, 96, 3), colour, np.uint8)
    assert get_signals(encode_video([pixels] * 30), **sampling).flags == ["blank", "static"]
    assert get_signals(encode_image(pixels, "JPEG"), **sampling).flags == ["blank"]


def test_dark_scenes_and_small_objects_are_not_blank(photo, sampling):
    product = np.full((720, 1280, 3), 255, np.uint8)
    product[300:308, 20:28] = 120  # outside the centre crop
    for pixels in (photo // 12, product, 255 - product):
        assert "blank" not in get_signals(encode_image(pixels), **sampling).flags
        assert "blank" not in get_signals(encode_video([pixels] * 2), **sampling).flags


def test_slides_and_heavy_overlays_are_text_and_watermarks_are_not(photo, sampling):
    rng = np.random.default_rng(0)
    white = (255, 255, 255)
    for pixels, is_text in [
        (draw_slide(rng, 1280, 720), True),
        (draw_text(photo, rng, 5, 0.08, white, outline=True), True),
        (draw_text(photo, rng, 1, 0.05, white, width_fraction=0.2), False),
        (photo, False),
    ]:
        assert ("text" in get_signals(encode_image(pixels), **sampling).flags) == is_text
        assert ("text" in get_signals(encode_video([pixels] * 2), **sampling).flags) == is_text


@pytest.mark.parametrize("cut_frame", [10, 70, 140])
def test_a_cut_anywhere_sets_multi_shot(cut_frame, sampling):
    frames = make_shot(1, cut_frame) + make_shot(2, 150 - cut_frame)
    assert get_signals(encode_video(frames, codec_options={}), **sampling).flags == ["multi_shot"]


def test_signals_belong_to_each_segment(sampling):
    frames = make_shot(1, 50) + [np.zeros((64, 64, 3), np.uint8)] * 50 + make_shot(2, 50, step=0)
    segments = decode_segments(encode_video(frames), segment_by="window", segment_s=2, **sampling)
    assert [segment.signals.flags for segment in segments] == [[], ["blank", "static"], ["static"]]
