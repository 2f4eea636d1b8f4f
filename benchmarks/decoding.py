"""The CPU time of decoding a clip, beside another installation of zsvc, and peak memory on a one-hour video.

python -m benchmarks.decoding [--baseline-python PATH] [--rounds 5] [--memory]

With ZSVC_SHARED set, real MSR-VTT and MSVD clips are timed too.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import av
import numpy as np
from PIL import Image
from rich.console import Console
from rich.table import Table
from skimage import data

from benchmarks.usage import peak_mb
from testkit.videos import encode_video
from zsvc.media import DecoderProcess
from zsvc.settings import Settings

RATE = 30
# Runs in either installation, so it uses only the documented interface.
TIMING_SCRIPT = """
import json, sys, time
from zsvc.media import decode
from zsvc.settings import Settings

settings, options = json.loads(sys.argv[1])
for line in sys.stdin:
    start = time.process_time()
    list(decode([line.rstrip()], Settings(**settings), **options))
    print(1000 * (time.process_time() - start), flush=True)
"""
WITHOUT_SIGNALS = """
from zsvc.media import sampling, signals
for method in ("add_frame", "has_cut", "compute_signals"):
    setattr(signals.SignalCollector, method, lambda *arguments, **options: None)
sampling.select_cut_probes = lambda frame_times_s, *arguments: frame_times_s[:0]
"""


def generate_frames(width: int, height: int, duration_s: int) -> Iterator[np.ndarray]:
    """A zoom into a photograph, with grain."""
    photo = Image.fromarray(data.coffee())
    rng = np.random.default_rng(0)
    grain = rng.integers(0, 8, (height + 64, width, 1), np.uint8)
    for index in range(duration_s * RATE):
        box = (index / 3, index / 5, 600 - index / 4, 338 - index / 8)
        pixels = np.asarray(photo.resize((width, height), Image.Resampling.BILINEAR, box)).clip(0, 248)
        yield pixels + grain[rng.integers(64) :][:height]


def write_clip(path: Path, width: int, height: int, duration_s: int, keyframe_interval: int = 250) -> str:
    """H.264 in x264's default frame structure."""
    options = {"preset": "veryfast", "crf": "23", "g": str(keyframe_interval)}
    path.write_bytes(encode_video(generate_frames(width, height, duration_s), rate=RATE, codec_options=options))
    return str(path)


def repeat_clip(clip_path: str, path: Path, count: int) -> str:
    with av.open(clip_path) as source, av.open(path, "w") as output:
        stream = output.add_stream_from_template(source.streams.video[0])
        for repetition in range(count):
            offset = repetition * source.streams.video[0].duration
            source.seek(0)
            for packet in source.demux(video=0):
                if packet.size:
                    packet.pts += offset
                    packet.dts += offset
                    packet.stream = stream
                    output.mux(packet)
    return str(path)


def start_timer(python: str, prelude: str = "", **settings: Any) -> subprocess.Popen:
    """A process that decodes each path on its standard input, and prints the CPU milliseconds."""
    options = {"crop": False} if "frames_per_segment" in settings else {}
    command = [python, "-c", prelude + TIMING_SCRIPT, json.dumps([settings, options])]
    if python != sys.executable:
        command.insert(1, "-I")  # so that it imports its own zsvc
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def measure_cpu_ms(timer: subprocess.Popen, path: str) -> float:
    print(path, file=timer.stdin, flush=True)
    return float(timer.stdout.readline())


def print_cpu_times(clips: dict[str, list[str]], baseline_python: str | None, rounds: int) -> None:
    """The mean over the clips of the median over `rounds`. The columns take turns, since a machine's speed drifts."""
    timers = {"baseline": start_timer(baseline_python)} if baseline_python else {}
    timers["fps=3"] = start_timer(sys.executable)
    timers["6 frames"] = start_timer(sys.executable, frames_per_segment=6)
    timers["6, no signals"] = start_timer(sys.executable, WITHOUT_SIGNALS, frames_per_segment=6)
    timers["3 frames"] = start_timer(sys.executable, frames_per_segment=3)
    table = Table("Clips", *timers, title="CPU ms a clip")
    for name, paths in clips.items():
        times_ms = [
            [[measure_cpu_ms(timer, path) for timer in timers.values()] for _ in range(rounds)] for path in paths
        ]
        table.add_row(name, *(f"{time_ms:.1f}" for time_ms in np.median(times_ms, axis=1).mean(axis=0)))
    for timer in timers.values():
        timer.communicate()
    Console(width=120).print(table)


def print_peak_memory(name: str, path: str, **settings: Any) -> None:
    with DecoderProcess(Settings(**settings)) as decoder:
        segment_count = sum(1 for _ in decoder.decode([path]))
        print(f"{name}: {segment_count} segments, decoder's peak {peak_mb(decoder.pids[0]):.0f} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--baseline-python", help="the interpreter of the installation to compare with")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--memory", action="store_true")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        small_clip = write_clip(directory / "240p.mp4", 426, 240, 10)
        clips = {
            "Generated 240p, 10 s": [small_clip],
            "Generated 1080p, 5 s, one keyframe": [write_clip(directory / "1080p.mp4", 1920, 1080, 5)],
            "Generated 1080p, 5 s, keyframes 1 s apart": [write_clip(directory / "1080p-1s.mp4", 1920, 1080, 5, RATE)],
        }
        if shared := os.environ.get("ZSVC_SHARED"):
            msrvtt_paths = [*Path(shared, "data/msrvtt/videos").iterdir(), Path(shared, "data/msrvtt/golden_clip.mp4")]
            clips["5 MSR-VTT, 240p"] = list(map(str, msrvtt_paths))
            clips["4 MSVD, 240p to 360p"] = list(map(str, sorted(Path(shared, "data/msvd/videos").iterdir())[:4]))
        print_cpu_times(clips, arguments.baseline_python, arguments.rounds)
        if arguments.memory:
            hour = repeat_clip(small_clip, directory / "hour.mp4", 360)
            print_peak_memory("240p, one hour, by scene", hour, frames_per_segment=6)
            print_peak_memory("240p, one hour, kept whole", hour, segment_by="none")


if __name__ == "__main__":
    main()
