import io
from fractions import Fraction

import av
import numpy as np
import pytest
from av.video.reformatter import Interpolation
from PIL import Image, ImageOps

from testkit.videos import encode_image, encode_video
from tests.media.helpers import (
    BLUE,
    RED,
    decode_segment,
    decode_segments,
    make_noise,
    make_quadrants,
    measure_error,
)
from zsvc.errors import ItemError
from zsvc.media import frames_at, thumbnail
from zsvc.media.decoding import open_media
from zsvc.media.frame_converter import FrameConverter, apply_tone_map
from zsvc.settings import Settings


@pytest.fixture
def awkward(shared):
    return shared / "data/awkward"


def decode_first_frame(source, size=64, **settings):
    return decode_segment(source, size, **settings).frames[0]


def decode_uncropped(source, size):
    return frames_at([source if isinstance(source, bytes) else str(source)], [0], size, crop=False)[0]


def test_still_images_equal_torchvisions_preprocessing():
    from torchvision import transforms as t

    reference = t.Compose([t.Resize(224, t.InterpolationMode.BICUBIC), t.CenterCrop(224)])
    rng = np.random.default_rng(0)
    for shape in [(224, 224), (224, 225), (227, 224), (1, 1), (30, 450), *rng.integers(60, 700, (25, 2))]:
        pixels = rng.integers(0, 256, (*shape, 3), np.uint8)
        data = encode_image(pixels, "JPEG")
        assert np.array_equal(decode_first_frame(data, 224), reference(Image.open(io.BytesIO(data)))), shape


@pytest.mark.parametrize("format", ["JPEG", "PNG", "GIF", "WEBP", "BMP", "TIFF", "AVIF", "HEIF", "JPEG2000", "PPM"])
def test_image_formats(format, tmp_path):
    (tmp_path / "misnamed.mp4").write_bytes(encode_image(make_quadrants(), format))
    result = decode_segment(tmp_path / "misnamed.mp4", 64)
    assert (result.is_video, result.start_s, result.end_s, result.times_s) == (False, None, None, [0])
    assert measure_error(result.frames[0], make_quadrants(64, 64)) < 4


def test_an_image_set_keeps_every_image_in_order():
    images = [encode_image(np.full((20, 30, 3), colour, np.uint8)) for colour in (RED, RED, BLUE)]
    result = decode_segment(images)
    assert not result.is_video
    assert np.array_equal(result.frames[:, 0, 0], [RED, RED, BLUE])
    with pytest.raises(ItemError, match=r"image 2 of 2: .* video"):
        decode_segments([images[0], encode_video([make_quadrants()])])


@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    upright = make_quadrants()
    stored = [upright, upright[:, ::-1], upright[::-1, ::-1], upright[::-1]]
    stored += [pixels.swapaxes(0, 1) for pixels in stored]
    assert measure_error(decode_uncropped(encode_image(stored[orientation - 1], "JPEG", exif=exif), 96), upright) < 4


@pytest.mark.parametrize("decoder", ["pyav", "decord"])
@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("turns", range(4))
def test_rotation_and_mirroring(turns, mirrored, decoder):
    video = encode_video(
        [make_quadrants()], configure_stream=lambda stream: stream.set_display_rotation(90 * turns, hflip=mirrored)
    )
    if decoder == "decord" and not (turns or mirrored):
        pytest.importorskip("decord")
    expected = np.rot90(make_quadrants(64, 64), turns)
    assert measure_error(decode_first_frame(video, decoder=decoder), expected[:, :: -1 if mirrored else 1]) < 6


def test_pixel_aspect_makes_a_circle_round():
    y, x = np.mgrid[-32:32, -32:32] + 0.5
    squeezed = np.dstack([((2 * x) ** 2 + y**2 < 24**2) * np.uint8(255)] * 3)
    video = encode_video(
        [squeezed], configure_stream=lambda stream: setattr(stream.codec_context, "sample_aspect_ratio", 2)
    )
    for settings, width in (({}, 48), ({"pixel_aspect": False}, 24)):
        bright = decode_first_frame(video, **settings)[..., 0] > 127
        assert (bright[32].sum(), bright[:, 32].sum()) == pytest.approx((width, 48), abs=2)


@pytest.mark.parametrize("decoder", ["pyav", "decord"])
@pytest.mark.parametrize("full_range", [False, True])
@pytest.mark.parametrize(("matrix", "tag"), [("ITU601", 6), ("ITU709", 1), ("BT2020", 9)])
def test_colour_matrix_and_range(matrix, tag, full_range, decoder):
    pytest.importorskip("av" if decoder == "pyav" else "decord")

    def tag_stream(stream):
        stream.codec_context.colorspace = tag
        stream.codec_context.color_range = 1 + full_range

    conversion = {"dst_colorspace": matrix, "dst_color_range": 1 + full_range}
    frame = decode_first_frame(
        encode_video([make_quadrants()] * 2, configure_stream=tag_stream, reformat_options=conversion), decoder=decoder
    )
    assert np.abs(frame[16::32, 16::32].astype(int) - make_quadrants(2, 2)).max() <= 4


@pytest.mark.parametrize(("transfer", "grey", "white"), [(16, 0.38, 0.58), (18, 0.38, 0.75)], ids=["PQ", "HLG"])
def test_hdr_levels_of_bt2408_become_mid_grey_and_near_white(transfer, grey, white):
    levels = apply_tone_map(np.float32([0, grey, white, 1])[:, None].repeat(3, 1), transfer)[:, 1]
    assert levels.tolist() == pytest.approx([0, 100, 225, 251], abs=5)
    flat = np.full((64, 64, 3), round(255 * white), np.uint8)
    video = encode_video([flat], configure_stream=lambda stream: setattr(stream.codec_context, "color_trc", transfer))
    assert measure_error(decode_first_frame(video), 225) < 5


def test_transparency_is_composited_over_white():
    pixels = np.zeros((64, 64, 4), np.uint8)
    pixels[:, 32:] = (*RED, 255)
    files = [encode_image(pixels, format) for format in ("PNG", "WEBP", "GIF", "TIFF")]
    files += [
        encode_video([pixels], "mov", "qtrle", pix_fmt="argb"),
        encode_video([pixels], "webm", "libvpx-vp9", pix_fmt="yuva420p"),
    ]
    for data in files:
        assert measure_error(decode_first_frame(data)[32, [8, 56]], [(255, 255, 255), RED]) < 3


def test_sixteen_bit_and_cmyk_images():
    ramp = np.arange(64, dtype=np.uint16)[None].repeat(64, 0) * 4
    for format in ("PNG", "TIFF"):
        assert np.array_equal(decode_first_frame(encode_image(ramp * 257, format))[..., 0], ramp)
    assert decode_first_frame(encode_image(ramp * 257, transparency=0))[0, :2, 0].tolist() == [255, 4]
    assert (
        measure_error(
            decode_first_frame(encode_image(Image.fromarray(make_quadrants()).convert("CMYK"), "JPEG")),
            make_quadrants(64, 64),
        )
        < 3
    )


@pytest.mark.parametrize("tall", [False, True])
def test_extreme_aspect_ratios_keep_their_centre(tall):
    strip = np.full((4, 8000, 3), BLUE, np.uint8)
    strip[:, 3980:4020] = RED
    strip = np.ascontiguousarray(strip.swapaxes(0, 1)) if tall else strip
    for data in (encode_image(strip), encode_video([strip], "matroska", "ffv1")):
        assert measure_error(decode_first_frame(data, 224), RED) < 3
        assert sorted(decode_uncropped(data, 100).shape[:2]) == [1, 100]


def test_a_thumbnail_is_a_small_jpeg():
    image = Image.open(io.BytesIO(thumbnail(make_quadrants(400, 200), 100)))
    assert (image.format, image.size) == ("JPEG", (100, 50))
    assert measure_error(image, make_quadrants(100, 50)) < 8


def test_frames_are_contiguous_bytes():
    frames = decode_segment(encode_video(make_noise(10)), 32).frames
    assert (frames.shape, frames.dtype, frames.flags.c_contiguous) == ((2, 32, 32, 3), np.uint8, True)


def test_every_awkward_file_decodes_alike_with_both_decoders(awkward):
    pytest.importorskip("decord")
    paths = [path for path in awkward.iterdir() if path.suffix != ".mp3"]
    assert len(paths) >= 32
    for path in paths:
        expected = decode_segment(path, 64)
        actual = decode_segment(path, 64, decoder="decord")
        assert expected.is_video == (path.suffix not in (".jpg", ".png", ".webp")), path
        assert expected.times_s == actual.times_s, path
        assert measure_error(expected.frames, actual.frames) < 3, path


@pytest.mark.parametrize(
    ("name", "turns"),
    [
        ("video_0.mov", 0),
        ("video_90.mov", -1),
        ("video_180.mov", 2),
        ("ios9.mov", -1),
        ("nasa_13013_rotated.mp4", 1),
        ("h264_10bits.mp4", 0),
        ("h265_video.mp4", 0),
        ("av1_video.mkv", 0),
        ("testsrc2_odd_height_and_width_vp9.mp4", 0),
        ("big_buck_bunny_432_433.webm", 0),
    ],
)
def test_real_videos_stay_near_an_upright_pillow_resize(awkward, name, turns):
    exact = Interpolation.BICUBIC | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT
    with av.open(str(awkward / name)) as file:
        stored = next(file.decode(video=0)).to_ndarray(format="rgb24", interpolation=exact)
    assert (
        measure_error(
            decode_first_frame(awkward / name, 224),
            decode_first_frame(encode_image(np.rot90(stored, turns), "BMP"), 224),
        )
        < 2
    )


@pytest.mark.parametrize(
    ("name", "reference"),
    [
        ("hopper_orientation_3.jpg", "hopper.jpg"),
        ("hopper_orientation_6.jpg", "hopper.jpg"),
        ("hopper_orientation_6.webp", "hopper.jpg"),
        ("pil_sample_cmyk.jpg", "pil_sample_rgb.jpg"),
    ],
)
def test_real_images_match_their_references(awkward, name, reference):
    assert measure_error(decode_first_frame(awkward / name), decode_first_frame(awkward / reference)) < 13


def test_real_aspect_grey_and_transparency(awkward):
    assert decode_uncropped(awkward / "weird_aspect.small.mpg", 500).shape == (287, 500, 3)
    grey = ImageOps.grayscale(Image.fromarray(decode_first_frame(awkward / "hopper.jpg"))).convert("RGB")
    assert measure_error(decode_first_frame(awkward / "hopper_gray.jpg"), grey) < 5
    for name in ("pil123rgba.png", "transparent.webp"):
        assert decode_first_frame(awkward / name)[-1, 0].tolist() == [255, 255, 255]
    with pytest.raises(ItemError, match="no video stream"):
        decode_segments(awkward / "napoleon.mp3")


PIXEL_FORMATS = [
    *("yuv420p", "yuv422p", "yuv444p", "yuv410p", "yuv411p", "yuvj420p", "yuva420p", "nv12", "yuyv422"),
    *("yuv420p10le", "yuv422p10le", "yuv444p12le", "gray", "gray16le", "rgb24", "bgra", "gbrp"),
]


@pytest.mark.parametrize("pix_fmt", PIXEL_FORMATS)
def test_every_pixel_is_written_at_any_frame_size(pix_fmt):
    """Covers the encoder's input, scaled or not, and the full-size frames that an export cuts from."""
    rng = np.random.default_rng(PIXEL_FORMATS.index(pix_fmt))
    shapes = [(854, 480), (1080, 1920), (224, 224), (1, 1), *((224 + extra, 224) for extra in range(1, 17))]
    shapes += [(224, 227), *rng.integers(2, 300, (8, 2)).tolist()]
    for width, height in shapes:
        level = int(rng.integers(60, 200))  # differs between videos, so that reused memory shows
        codec = "mjpeg" if pix_fmt == "yuvj420p" else "rawvideo"  # uncompressed video has no range tag
        video = encode_video([np.full((height, width, 3), level, np.uint8)], "nut", codec, pix_fmt=pix_fmt)
        outputs = [decode_first_frame(video, 224), decode_first_frame(video, 224, crop=False)]
        with open_media(video, Settings()) as reader:
            outputs += [frame(reader.long_side, False) for _, frame in reader.read_frames(0)]
        assert [output.shape[:2] for output in outputs] == [(224, 224), (224, 224), (height, width)]
        assert max(np.abs(output.astype(int) - level).max() for output in outputs) <= 4, (width, height)


def test_without_crop_the_whole_frame_is_stretched_as_for_siglip(shared):
    pixels = make_noise(1, 300)[0, :170]
    expected = Image.fromarray(pixels).resize((224, 224), Image.Resampling.BICUBIC)
    assert np.array_equal(decode_first_frame(encode_image(pixels), 224, crop=False), expected)
    for name in ("msrvtt/golden_clip.mp4", "awkward/video_90.mov"):
        path = shared / "data" / name
        with open_media(str(path), Settings()) as reader:
            _, frame = next(reader.read_frames(0))
            expected = Image.fromarray(frame(reader.long_side, False)).resize((224, 224), Image.Resampling.BICUBIC)
        assert measure_error(decode_first_frame(path, 224, crop=False), expected) < 2


def make_circle(width, height, pixel_aspect):
    y, x = np.mgrid[:height, :width] + 0.5
    is_inside = (pixel_aspect * (x - width / 2)) ** 2 + (y - height / 2) ** 2 < (3 * height / 8) ** 2
    return np.dstack([is_inside * np.uint8(255)] * 3)


@pytest.mark.parametrize("codec", ["libx264", "libx265"])
@pytest.mark.parametrize("options", [{"fps": 25}, {"fps": 25, "decode_threads": 3}, {"frames_per_segment": 8}])
def test_size_and_pixel_aspect_may_change_in_mid_stream(codec, options):
    video = b"".join(
        encode_video(
            [make_circle(width, height, float(aspect))] * 20,
            "mpegts",
            codec,
            codec_attributes={"sample_aspect_ratio": aspect},
            codec_options={"x265-params": "log-level=none:pools=none"} if codec == "libx265" else None,
        )
        for width, height, aspect in [(64, 64, Fraction(2)), (64, 64, 1), (192, 96, Fraction(2, 3)), (96, 64, 1)]
    )
    frames = decode_segment(video, 64, **options).frames
    assert len(frames) == options.get("frames_per_segment", 80)
    is_bright = frames[..., 0] > 127
    assert is_bright[:, 32].sum(axis=1).tolist() == pytest.approx([48] * len(frames), abs=2)
    assert is_bright[:, :, 32].sum(axis=1).tolist() == pytest.approx([48] * len(frames), abs=2)


@pytest.mark.parametrize("format", ["mp4", "matroska"])
@pytest.mark.parametrize("bitstream_aspect", [0, 1])
def test_the_containers_pixel_aspect_overrides_the_bitstreams(format, bitstream_aspect):
    original = encode_video([make_circle(64, 64, 2)] * 5, codec_attributes={"sample_aspect_ratio": bitstream_aspect})
    remuxed = io.BytesIO()
    with av.open(io.BytesIO(original)) as source, av.open(remuxed, "w", format) as output:
        stream = output.add_stream_from_template(source.streams.video[0])
        stream.sample_aspect_ratio = 2
        stream.codec_context.sample_aspect_ratio = 2
        for packet in source.demux():
            if packet.size:
                packet.stream = stream
                output.mux(packet)
    assert decode_segment(remuxed.getvalue()).signals.width == 128


@pytest.mark.parametrize("attribute", ["colorspace", "transfer", "primaries"])
def test_any_colour_tag_decodes(attribute):
    key = {"colorspace": "colormatrix", "transfer": "transfer", "primaries": "colorprim"}[attribute]
    values = {
        "colorspace": "fcc smpte240m YCgCo bt2020c smpte2085 chroma-derived-nc chroma-derived-c ICtCp",
        "transfer": "linear log100 log316 iec61966-2-4 bt1361e smpte428",
        "primaries": "film smpte428 smpte431 smpte432",
    }
    for value in values[attribute].split():
        video = encode_video([np.full((64, 64, 3), 128, np.uint8)], codec_options={"x264-params": f"{key}={value}"})
        assert measure_error(decode_first_frame(video), 128) < 3, value


def test_ycgco_is_converted_with_its_own_matrix():
    red, green, blue = np.array(RED, float)
    planes = [(red + 2 * green + blue) / 4, (2 * green - red - blue) / 4 + 128, (red - blue) / 2 + 128]
    frame = av.VideoFrame.from_ndarray(
        np.array(planes).round().astype(np.uint8).repeat(256).reshape(3, 16, 16), "yuv444p"
    )
    frame.colorspace = 8
    frame.color_range = 2
    assert measure_error(FrameConverter().convert_to_rgb(frame, 8, 8), RED) < 1.5


def test_a_heic_photo_is_upright():
    exif = Image.Exif()
    exif[0x0112] = 6
    data = encode_image(np.rot90(make_quadrants()), "HEIF", exif=exif.tobytes())
    assert measure_error(decode_uncropped(data, 96), make_quadrants()) < 4
