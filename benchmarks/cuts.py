"""The accuracy of `segment_by=scene` on montages of real shots, beside PySceneDetect if it is installed.

ZSVC_SHARED=... python -m benchmarks.cuts [--split report] [--montages 10]
"""

import argparse
import tempfile
from collections import Counter
from dataclasses import dataclass
from importlib.util import find_spec
from itertools import pairwise

import numpy as np

from benchmarks.real_shots import RATE, SHOT_FRAMES, SPLIT_DIRECTORIES, X264_DEFAULTS, blend_frames, load_shots
from testkit.videos import encode_video
from zsvc.media import decode
from zsvc.settings import Settings

TRANSITION_KINDS = ("cut", "cut", "cut", "dissolve", "fade")
SHOTS_PER_MONTAGE = 16
MIN_PURE_FRAMES = 2 * RATE  # shorter shots are merged, by `min_segment_s`


@dataclass(frozen=True)
class Transition:
    kind: str
    frames: range  # those that mix two images; for a cut it is empty, and starts at the new shot


def build_montage(shots: list[np.ndarray], rng: np.random.Generator) -> tuple[np.ndarray, list[Transition]]:
    parts = []
    transitions = []
    previous_tail = None
    frame_count = 0
    for shot_index in rng.choice(len(shots), SHOTS_PER_MONTAGE, replace=False):
        shot = shots[shot_index]
        head_length = 0
        if previous_tail is not None:
            kind = str(rng.choice(TRANSITION_KINDS))
            head_length = 0 if kind == "cut" else int(rng.integers(6, 26))
            head = shot[:head_length]
            tail = previous_tail[:head_length]
            mixed = blend_frames(tail, head, head_length)
            if kind == "fade":
                level = int(rng.choice([0, 0, 255]))
                uniform = np.full_like(shot[: rng.integers(1, 6)], level)
                faded_in = blend_frames(head[::-1], level, head_length)[::-1]
                mixed = np.concatenate([blend_frames(tail, level, head_length), uniform, faded_in])
            transitions.append(Transition(kind, range(frame_count, frame_count + len(mixed))))
            parts.append(mixed)
            frame_count += len(mixed)
        end = int(rng.integers(head_length + MIN_PURE_FRAMES, SHOT_FRAMES - 24))
        parts.append(shot[head_length:end])
        frame_count += end - head_length
        previous_tail = shot[end:]
    return np.concatenate(parts), transitions


def score_segments(segments: list[range], transitions: list[Transition], counts: Counter) -> None:
    """Add to `counts`. `segments` are ranges of frame numbers."""
    boundaries = [range(before.stop, after.start) for before, after in pairwise(segments)]
    matched = set()
    for transition in transitions:
        frames = transition.frames
        nearby = [gap for gap in boundaries if gap.start <= frames.stop + 2 and gap.stop >= frames.start - 2]
        matched.update((gap.start, gap.stop) for gap in nearby)
        counts[f"{transition.kind}s"] += 1
        counts[f"{transition.kind}s found"] += bool(nearby)
        if transition.kind == "cut":
            counts["cuts exact"] += any(gap.start == gap.stop == frames.start for gap in nearby)
        elif nearby:
            removed = {number for gap in nearby for number in gap}
            counts[f"{transition.kind}s trimmed completely"] += removed >= set(frames)
            counts[f"{transition.kind} frames left"] += len(set(frames) - removed)
            counts[f"{transition.kind} frames"] += len(frames)
            counts["clean frames trimmed"] += len(removed - set(frames))
    counts["false boundaries"] += len(boundaries) - len(matched)


def segment_with_zsvc(video: bytes) -> list[range]:
    segments = decode([video], Settings(segment_by="scene", frames_per_segment=1), size=32)
    return [range(round(segment.start_s * RATE), round(segment.end_s * RATE)) for segment in segments]


def segment_with_pyscenedetect(video: bytes) -> list[range]:
    import scenedetect

    with tempfile.NamedTemporaryFile(suffix=".mp4") as file:
        file.write(video)
        file.flush()
        scenes = scenedetect.detect(file.name, scenedetect.AdaptiveDetector(), start_in_scene=True)
    return [range(start.frame_num, end.frame_num) for start, end in scenes]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--split", choices=SPLIT_DIRECTORIES, default="report")
    parser.add_argument("--montages", type=int, default=10)
    arguments = parser.parse_args()
    detectors = {"zsvc": segment_with_zsvc}
    if find_spec("scenedetect"):
        detectors["PySceneDetect's AdaptiveDetector"] = segment_with_pyscenedetect
    shots = load_shots(arguments.split)
    rng = np.random.default_rng(0)
    counts = {name: Counter() for name in detectors}
    for _ in range(arguments.montages):
        frames, transitions = build_montage(shots, rng)
        video = encode_video(frames, rate=RATE, codec_options=X264_DEFAULTS)
        for name, segment_video in detectors.items():
            score_segments(segment_video(video), transitions, counts[name])
    for name, detector_counts in counts.items():
        print(f"{name}, on montages of {len(shots)} shots")
        for measure, count in sorted(detector_counts.items()):
            print(f"  {measure}: {count}")


if __name__ == "__main__":
    main()
