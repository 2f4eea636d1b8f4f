import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import psutil
import pytest

from testkit.videos import encode_image, encode_video
from tests.media.helpers import (
    decode_segment,
    decode_segments,
    make_noise,
    make_numbered,
    make_quadrants,
    read_numbers,
)
from zsvc.errors import ItemError
from zsvc.media import DecoderProcess, source
from zsvc.settings import Settings
from zsvc.store import files

IMAGE = encode_image(make_quadrants())
WINDOWS = {"segment_by": "window", "segment_s": 2}


@pytest.fixture(scope="module")
def video():
    return encode_video(make_numbered(120), rate=3)


@pytest.fixture(scope="module")
def decoder():
    with DecoderProcess(Settings(decode_timeout_s=1.5, **WINDOWS)) as process:
        yield process


@contextmanager
def serve_directory(directory, delay_s=0):
    class Handler(SimpleHTTPRequestHandler):
        def do_HEAD(self):
            time.sleep(delay_s)
            super().do_HEAD()

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=directory)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def can_decode(decoder):
    return np.array_equal(next(decoder.decode([IMAGE], 80)).frames, decode_segment(IMAGE).frames)


def test_one_child_serves_results_and_errors(decoder, video):
    assert can_decode(decoder)
    pids = decoder.pids
    for actual, expected in zip(
        decoder.decode([video], 80, 3, 9), decode_segments(video, 80, 3, 9, **WINDOWS), strict=True
    ):
        assert (actual.start_s, actual.times_s, read_numbers(actual.frames)) == (
            expected.start_s,
            expected.times_s,
            read_numbers(expected.frames),
        )
    with pytest.raises(ItemError, match="not a video"):
        list(decoder.decode([b"text"]))
    assert read_numbers(decoder.frames_at([video], [10, 2], 80)) == [30, 6]
    assert decoder.pids == pids


@pytest.mark.parametrize(("fault", "message"), [(signal.SIGKILL, "crashed"), (signal.SIGSTOP, "hung")])
def test_a_crash_or_hang_fails_one_item(decoder, video, fault, message):
    segments = decoder.decode([video])
    next(segments)
    (pid,) = decoder.pids
    os.kill(pid, fault)
    with pytest.raises(ItemError, match=message):
        list(segments)
    assert not psutil.pid_exists(pid)
    assert can_decode(decoder)


def test_a_child_that_hangs_before_a_large_request_is_replaced(decoder):
    assert can_decode(decoder)
    os.kill(*decoder.pids, signal.SIGSTOP)
    with pytest.raises(ItemError, match="hung"):
        list(decoder.decode([encode_image(make_noise(1, 1500)[0], "BMP")]))
    assert can_decode(decoder)


def test_a_slow_consumer_does_not_time_out_and_an_abandoned_video_leaks_nothing(decoder, video):
    segments = decoder.decode([video])
    next(segments)
    time.sleep(2)
    assert len(list(segments)) == 19
    next(decoder.decode([video]))
    assert can_decode(decoder)


def test_a_video_may_take_longer_than_the_timeout():
    long = encode_video([make_quadrants()] * 2000, rate=60)
    with (
        DecoderProcess(Settings(decode_timeout_s=1.5, fps=60, max_frames=2000)) as decoder,
        ThreadPoolExecutor() as pool,
    ):
        next(decoder.decode([long], end_s=0.1))
        child = psutil.Process(*decoder.pids)
        result = pool.submit(list, decoder.decode([long], 32))
        for _ in range(5):  # as on a slow machine: 2 s of stops in all
            used_s = child.cpu_times().user
            while child.cpu_times().user < used_s + 0.04 and not result.done():
                time.sleep(0.005)
            child.suspend()
            time.sleep(0.4)
            child.resume()
        assert result.result()[0].end_s == pytest.approx(2000 / 60)


def test_a_slow_store_does_not_time_out_and_errors_hide_credentials(decoder, tmp_path):
    (tmp_path / "a.png").write_bytes(IMAGE)
    with serve_directory(tmp_path, delay_s=2) as host:
        assert len(list(decoder.decode([f"http://{host}/a.png"]))) == 1
    with serve_directory(tmp_path) as host, pytest.raises(ItemError, match=r"absent\.png.*not found") as raised:
        list(decoder.decode([f"http://user:hunter2@{host}/absent.png?X-Amz-Signature=hunter2"]))
    assert raised.value.stage == "read"
    assert "hunter2" not in raised.value.message


def test_a_large_remote_file_is_read_in_blocks_and_a_failed_read_keeps_its_cause(bucket, monkeypatch):
    url = files.join(bucket, "a.mkv")
    data = encode_video(make_noise(100), "matroska")
    files.write_bytes(url, data)
    monkeypatch.setattr(source, "MAX_IN_MEMORY_BYTES", 1000)
    monkeypatch.setattr(source, "CACHE_BLOCK_BYTES", 50_000)
    monkeypatch.setattr(files, "open_read", partial(files.open_read, block_size=50_000))
    sizes = []
    read = files.read_bytes
    monkeypatch.setattr(files, "read_bytes", lambda *args: sizes.append(args[2] - args[1]) or read(*args))
    assert np.array_equal(decode_segment(url).frames, decode_segment(data).frames)
    assert max(sizes) <= 50_000 < len(data) / 4
    assert sum(sizes) == len(data)  # although the video is demuxed twice

    def fail_in_the_middle(url, start, end):
        if start < len(data) // 2 <= end:
            raise OSError("the disk is gone")
        return read(url, start, end)

    monkeypatch.setattr(files, "read_bytes", fail_in_the_middle)
    with pytest.raises(ItemError, match="the disk is gone") as raised:
        decode_segments(url)
    assert raised.value.stage == "read"


def test_threads_share_a_decoder_and_may_end_before_it(video):
    with DecoderProcess(Settings()) as decoder:
        with ThreadPoolExecutor(2) as pool:
            results = pool.map(lambda n: read_numbers(decoder.frames_at([video], [n], 80)), range(10))
        assert list(results) == [[3 * n] for n in range(10)]
        pids = decoder.pids
        assert can_decode(decoder)
        assert decoder.pids == pids
    assert decoder.pids == []


SCRIPT = """
import sys
from zsvc.media import DecoderProcess
from zsvc.settings import Settings
decoder = DecoderProcess(Settings(decode_timeout_s=600))
next(decoder.decode([sys.argv[1]]))
print(*decoder.pids, {"torch", "ray"} & set(sys.modules) or "light", flush=True)
next(decoder.decode([sys.argv[2]]))
"""


def test_a_script_needs_no_main_guard_and_its_hung_child_exits_with_it(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    (tmp_path / "a.png").write_bytes(IMAGE)
    os.mkfifo(tmp_path / "stuck")
    command = [sys.executable, "script.py", "a.png", "stuck"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as parent:
        pid, imports = parent.stdout.readline().split(maxsplit=1)
        child = psutil.Process(int(pid))
        time.sleep(0.2)
        parent.kill()
    assert imports == "light\n"
    deadline = time.monotonic() + 20
    with suppress(psutil.NoSuchProcess):
        while child.status() != psutil.STATUS_ZOMBIE:
            assert time.monotonic() < deadline
            time.sleep(0.02)


def test_a_directory_of_frames_in_a_bucket_is_a_video(bucket):
    for number, frame in enumerate(make_numbered(11)):
        files.write_bytes(files.join(bucket, f"frames/{number}.png"), encode_image(frame))
    assert read_numbers(decode_segment(files.join(bucket, "frames"), fps=25).frames) == list(range(11))
