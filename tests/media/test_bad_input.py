import io
import socket
import struct
import zlib
from types import SimpleNamespace

import av
import numpy as np
import pytest
from av.stream import Disposition

from testkit.videos import add_silence, encode_animation, encode_image, encode_video
from tests.media.helpers import (
    decode_segment,
    decode_segments,
    make_noise,
    make_numbered,
    make_quadrants,
    read_numbers,
)
from zsvc.errors import ItemError

FRAMES = make_noise(60, 48)
FRAMES[:, :24] //= 2  # uniform noise would average to a blank frame


def defer_encoding(*args, **options):
    return lambda: encode_video(FRAMES, *args, rate=10, **options)


FILES = {
    "mp4": defer_encoding(),
    "fragmented mp4": defer_encoding(muxer_options={"movflags": "frag_keyframe+empty_moov"}),
    "mkv": defer_encoding("matroska"),
    "live mkv": defer_encoding("matroska", muxer_options={"live": "1"}),
    "webm": defer_encoding("webm", "libvpx"),
    "avi": defer_encoding("avi", "mpeg4"),
    "flv": defer_encoding("flv"),
    "ts": defer_encoding("mpegts"),
    "mpg": defer_encoding("mpeg", "mpeg2video"),
    "vob": defer_encoding("vob", "mpeg2video"),
    "ogg": defer_encoding("ogg", "libvpx"),
    "wmv": defer_encoding("asf", "wmv2"),
    "gif": lambda: encode_animation(FRAMES[:10], "GIF", 100),
    "animated webp": lambda: encode_animation(FRAMES[:10], "WEBP", 100),
    "animated png": lambda: encode_animation(FRAMES[:10], "PNG", 100),
    "jpeg": lambda: encode_image(FRAMES[0], "JPEG"),
    "progressive jpeg": lambda: encode_image(FRAMES[0], "JPEG", progressive=True),
    **{
        format: lambda format=format: encode_image(FRAMES[0], format)
        for format in ("PNG", "WEBP", "BMP", "TIFF", "AVIF", "HEIF")
    },
}


@pytest.fixture(params=[{}, {"frames_per_segment": 3}], ids=["fps", "frames_per_segment"])
def sampling(request):
    return request.param


@pytest.fixture
def streamable(tmp_path):
    """An MP4 with its index first, as on the web: what is left of it still plays."""
    encode_video(FRAMES, rate=10, muxer_options={"movflags": "faststart"}, file=str(tmp_path / "a.mp4"))
    return (tmp_path / "a.mp4").read_bytes()


@pytest.mark.parametrize("kind", FILES)
def test_a_truncated_file_is_an_error(kind, sampling):
    data = FILES[kind]()
    assert len(decode_segment(data, **sampling).frames)
    for fraction in (0.01, 0.3, 0.5, 0.77, 0.93):
        with pytest.raises(ItemError) as raised:
            decode_segments(data[: int(len(data) * fraction) | 1], **sampling)
        assert raised.value.stage == "decode"


@pytest.mark.parametrize("decoder", ["pyav", "decord"])
def test_a_truncated_streamable_mp4_is_an_error(streamable, decoder):
    for length in (streamable.index(b"mdat") - 4, len(streamable) // 2, len(streamable) - 1):
        with pytest.raises(ItemError, match="truncated"):
            decode_segments(streamable[:length], decoder=decoder)


def test_truncation_at_a_packet_boundary_is_an_error(sampling):
    with pytest.raises(ItemError, match="truncated"):
        decode_segments(FILES["ts"]()[: -188 * 2], **sampling)


def test_a_download_whose_end_is_zeros_is_an_error(streamable, sampling):
    for data in (streamable, FILES["mkv"](), FILES["avi"](), FILES["ts"](), FILES["flv"]()):
        with pytest.raises(ItemError, match="truncated"):
            decode_segments(data[: len(data) // 2].ljust(len(data), b"\0"), **sampling)


@pytest.mark.parametrize("kind", ["mp4", "mkv", "avi", "gif", "jpeg"])
def test_data_after_the_end_is_harmless(kind):
    data = FILES[kind]()
    assert decode_segment(data + b"appended by a phone" * 9).times_s == decode_segment(data).times_s


@pytest.mark.parametrize("format", ["mp3", "mp4"])
def test_cover_art_is_not_a_video_stream(format):
    audio_file = io.BytesIO()
    with av.open(audio_file, "w", format) as output:
        audio = output.add_stream("mp3", rate=44100, layout="mono")
        cover = output.add_stream("png", width=96, height=64, pix_fmt="rgb24")
        cover.disposition = Disposition.attached_pic
        output.mux(cover.encode(av.VideoFrame.from_ndarray(make_quadrants())) + cover.encode())
        add_silence(output, audio, 1)
    assert b"PNG" in audio_file.getvalue()
    with pytest.raises(ItemError, match="no video stream"):
        decode_segments(audio_file.getvalue())


@pytest.mark.parametrize("decoder", ["pyav", "decord"])
def test_playlists_open_nothing(tmp_path, monkeypatch, decoder):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.ts").write_bytes(FILES["ts"]())
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        hls = "#EXTM3U\n#EXT-X-TARGETDURATION:6\n#EXT-X-MEDIA-SEQUENCE:0\n#EXTINF:6,\n{}\n#EXT-X-ENDLIST\n"
        url = f"http://127.0.0.1:{server.getsockname()[1]}/other.ts"
        for text in ("ffconcat version 1.0\nfile other.ts\n", hls.format("other.ts"), hls.format(url)):
            for name in ("list.mp4", "list.m3u8"):
                (tmp_path / name).write_text(text)
                with pytest.raises(ItemError, match="not a video or image"):
                    decode_segments(tmp_path / name, decoder=decoder)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_limits_name_their_setting():
    video = encode_video(make_numbered(50), rate=5)
    for source, limit in [
        (video, {"max_pixels": 6399}),
        (video, {"max_bytes": 100}),
        (video, {"max_duration_s": 9}),
        (encode_video(make_numbered(50), "matroska", rate=5, muxer_options={"live": "1"}), {"max_duration_s": 9}),
        (encode_image(make_quadrants()), {"max_pixels": 6000}),
        ([encode_image(make_quadrants())] * 3, {"max_frames": 2}),
    ]:
        with pytest.raises(ItemError, match=next(iter(limit))):
            decode_segments(source, **limit)
    assert decode_segment(video, start_s=5, max_duration_s=9, max_pixels=6400).end_s == 10


@pytest.mark.parametrize("side", [14_600, 100_000])
@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_a_huge_image_is_refused_from_its_header(side):
    png = encode_image(make_quadrants())
    header = b"IHDR" + struct.pack(">II", side, side) + png[24:29]
    with pytest.raises(ItemError, match="max_pixels"):
        decode_segments(png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:])


def test_other_files_get_a_clear_message(tmp_path):
    heic = b"\0\0\0\x18ftypheic\0\0\0\0mif1heic"
    for source, stage, message in [
        (b"", "decode", "empty"),
        (b"<html>Not results</html>", "decode", "not a video or image"),
        (heic, "decode", "not a video or image"),
        (tmp_path / "absent.mp4", "read", "absent.mp4: not found"),
        (tmp_path, "read", "directory"),
    ]:
        with pytest.raises(ItemError, match=message) as raised:
            decode_segments(source)
        assert raised.value.stage == stage


@pytest.mark.parametrize("kind", ["mp4", "mkv", "live mkv", "webm", "flv", "ts", "mpg", "avi"])
@pytest.mark.parametrize("fill", ["zeros", "noise"])
def test_a_large_hole_is_an_error(kind, fill, sampling):
    data = FILES[kind]()
    holes = [(0.3, 0.4)] if kind in ("mpg", "avi") else [(0.3, 0.4), (0.1, 0.15), (0.7, 0.15)]
    for start_fraction, size_fraction in holes:
        start = int(start_fraction * len(data))
        size = int(size_fraction * len(data))
        filler = bytes(size) if fill == "zeros" else np.random.default_rng(0).bytes(size)
        with pytest.raises(ItemError, match=r"damaged|truncated"):
            decode_segments(data[:start] + filler + data[start + size :], **sampling)


@pytest.mark.parametrize("kind", ["mkv", "webm", "flv", "ts"])
def test_a_file_without_its_middle_is_an_error(kind, sampling):
    data = FILES[kind]()
    third = len(data) // 3 // 188 * 188
    with pytest.raises(ItemError, match=r"damaged|truncated"):
        decode_segments(data[:third] + data[2 * third :], **sampling)


def test_a_hole_outside_the_requested_range_is_harmless(shared, sampling):
    path = shared / "cases/media/hole.mkv"
    with pytest.raises(ItemError, match="damaged"):
        decode_segments(path, **sampling)
    assert decode_segment(path, end_s=1, **sampling).end_s == 1


@pytest.mark.parametrize("format", ["mp4", "matroska", "flv", "mpegts"])
@pytest.mark.parametrize("audio_s", [0, 8])
def test_a_pause_in_a_recording_is_not_a_hole(format, audio_s, sampling):
    video = encode_video(FRAMES, format, pts=[*range(30), *range(170, 200)], audio_s=audio_s)
    assert decode_segment(video, **sampling).end_s > 7.5


@pytest.mark.parametrize("codec", ["libvpx", "libvpx-vp9", "libx264", "mpeg4"])
def test_a_video_may_start_before_its_first_keyframe(codec, sampling):
    original = encode_video(make_numbered(75), "matroska", codec, codec_options={"g": "25", "keyint_min": "25"})
    trimmed = io.BytesIO()
    with av.open(io.BytesIO(original)) as source, av.open(trimmed, "w", "matroska") as output:
        stream = output.add_stream_from_template(source.streams.video[0])
        for packet in [packet for packet in source.demux() if packet.size][10:]:
            packet.stream = stream
            output.mux(packet)
    frame_numbers = read_numbers(decode_segment(trimmed.getvalue(), **sampling).frames)
    assert len(frame_numbers) >= 2
    assert frame_numbers == sorted(frame_numbers)
    assert frame_numbers[0] >= 25


@pytest.mark.parametrize(
    ("format", "codec"), [("avi", "mpeg4"), ("matroska", "libx264"), ("flv", "libx264"), ("asf", "wmv2")]
)
def test_a_video_written_to_a_pipe_decodes(format, codec, sampling):
    written = io.BytesIO()
    encode_video(make_numbered(75), format, codec, file=SimpleNamespace(write=written.write))
    assert decode_segment(written.getvalue(), **sampling).end_s == pytest.approx(3, abs=0.1)
    assert read_numbers(decode_segment(written.getvalue(), start_s=2, end_s=2.2).frames) == [50]


@pytest.mark.parametrize(
    ("format", "options", "marker_size"),
    [
        ("JPEG", {}, 2),
        ("JPEG", {}, 1),
        ("JPEG", {"progressive": True}, 2),
        ("JPEG", {"restart_marker_rows": 1}, 2),
        ("PNG", {}, 12),
        ("GIF", {}, 1),
    ],
)
def test_an_image_may_lack_only_its_end_marker(format, options, marker_size):
    data = encode_image(FRAMES[0], format, **options)
    assert np.array_equal(decode_segment(data[:-marker_size]).frames, decode_segment(data).frames)


def test_a_jpeg_truncated_at_a_restart_marker_is_an_error():
    data = encode_image(FRAMES[0], "JPEG", restart_marker_rows=1)
    with pytest.raises(ItemError, match="truncated"):
        decode_segments(data[: data.rindex(b"\xff\xd1")])


@pytest.mark.parametrize("format", ["mp4", "matroska", "avi"])
def test_metadata_need_not_be_utf8(format):
    def add_titles(stream):
        stream.metadata.update(title="cafXX", handler_name="cafXX")
        stream.container.metadata["title"] = "cafXX"

    data = encode_video(make_numbered(25), format, configure_stream=add_titles)
    assert b"cafXX" in data
    assert read_numbers(decode_segment(data.replace(b"cafXX", b"caf\xe9\xff")).frames) == [0, 9, 17]


@pytest.mark.parametrize(
    "name", ["tagged_ycgco.mp4", "starts_before_keyframe.webm", "written_to_pipe.avi", "no_end_marker.jpg"]
)
def test_unusual_files_that_players_show_decode(shared, name, sampling):
    assert "blank" not in decode_segment(shared / "cases/media" / name, **sampling).signals.flags
