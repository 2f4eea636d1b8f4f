"""The precision and recall of each flag, on clips that are constructed from real shots.

ZSVC_SHARED=... python -m benchmarks.flags [--split report] [--clips-per-kind 10]
"""

import argparse
from collections import Counter
from collections.abc import Iterator

import numpy as np
from PIL import Image

from benchmarks.real_shots import HEIGHT, RATE, SPLIT_DIRECTORIES, WIDTH, X264_DEFAULTS, blend_frames, load_shots
from testkit.slides import draw_slide, draw_text
from testkit.videos import encode_video
from zsvc.media import decode
from zsvc.settings import Settings

FLAGS = ("blank", "static", "text", "multi_shot")
EXPECTED_FLAGS = {
    "single shot": set(),
    "night": set(),
    "fade in and out": set(),
    "watermark": set(),
    "slow pan": set(),
    "uniform": {"blank", "static"},
    "noisy black": {"blank", "static"},
    "frozen": {"static"},
    "product on white": {"static"},
    "slide": {"static", "text"},
    "overlay": {"text"},
    "cuts": {"multi_shot"},
    "short first or last shot": {"multi_shot"},
    "dissolve": {"multi_shot"},
}
SAMPLING_SETTINGS = {
    "frames_per_segment=6": Settings(frames_per_segment=6),
    "frames_per_segment=3": Settings(frames_per_segment=3),
    "fps=3": Settings(),
}
# Keyframes at scene changes, as x264 inserts them by default, and at fixed intervals, as streaming services do.
ENCODER_OPTIONS = (X264_DEFAULTS, {**X264_DEFAULTS, "x264-params": "keyint=50:scenecut=0"})
CLIP_FRAMES = 200


def build_clip(kind: str, shots: list[np.ndarray], rng: np.random.Generator) -> np.ndarray:
    # Each shot plays forwards and then backwards, which doubles its duration without a cut.
    shot, other_shot, third_shot = (
        np.concatenate([shots[index], shots[index][::-1]]) for index in rng.choice(len(shots), 3, replace=False)
    )
    still = shot[rng.integers(CLIP_FRAMES)]
    match kind:
        case "night":
            return shot // 6
        case "fade in and out":
            faded_in = blend_frames(shot[19::-1], 0, 20)[::-1]
            return np.concatenate(
                [0 * shot[:5], faded_in, shot[20:-25], blend_frames(shot[-25:-5], 0, 20), 0 * shot[:5]]
            )
        case "watermark":
            return np.maximum(shot, draw_text(0 * still, rng, 1, 0.06, (255, 255, 255), width_fraction=0.2))
        case "slow pan":
            return np.stack([still[:, offset // 10 : offset // 10 + WIDTH - 20] for offset in range(CLIP_FRAMES)])
        case "uniform":
            return np.full_like(shot, [(0, 0, 0), (255, 255, 255), tuple(rng.integers(0, 256, 3))][rng.integers(3)])
        case "noisy black":
            return rng.normal(10, 2, (10, HEIGHT, WIDTH, 1)).astype(np.uint8).repeat(3, 3)[np.arange(CLIP_FRAMES) % 10]
        case "frozen":
            return repeat_frame(still)
        case "product on white":
            side = int(rng.integers(12, 60))
            canvas = np.full_like(still, 255)
            canvas[60 : 60 + side, 130 : 130 + side] = Image.fromarray(still).resize((side, side))
            return repeat_frame(canvas)
        case "slide":
            slide = Image.fromarray(draw_slide(rng, 4 * WIDTH, 4 * HEIGHT))
            return repeat_frame(np.asarray(slide.reduce(4)))
        case "overlay":
            line_count = int(rng.integers(3, 6))
            key = np.full_like(still, 1)
            text = draw_text(key, rng, line_count, rng.uniform(0.08, 0.13), (255, 255, 255), outline=True)
            return np.where(text == key, shot, text)
        case "cuts":
            first_cut, second_cut = sorted(rng.integers(25, CLIP_FRAMES - 25, 2))
            last_shot = third_shot if rng.random() < 0.5 else other_shot
            return np.concatenate([shot[:first_cut], other_shot[first_cut:second_cut], last_shot[second_cut:]])
        case "short first or last shot":
            length = int(rng.integers(8, 25))
            cut = length if rng.random() < 0.5 else CLIP_FRAMES - length
            return np.concatenate([shot[:cut], other_shot[cut:]])
        case "dissolve":
            start = int(rng.integers(40, 140))
            mixed = blend_frames(shot[start : start + 15], other_shot[start : start + 15], 15)
            return np.concatenate([shot[:start], mixed, other_shot[start + 15 :]])
    return shot


def repeat_frame(pixels: np.ndarray) -> np.ndarray:
    return np.broadcast_to(pixels, (CLIP_FRAMES, *pixels.shape))


def generate_videos(split: str, clips_per_kind: int) -> Iterator[tuple[str, bytes]]:
    shots = load_shots(split)
    rng = np.random.default_rng(0)
    for kind in EXPECTED_FLAGS:
        for number in range(clips_per_kind):
            options = ENCODER_OPTIONS[number % len(ENCODER_OPTIONS)]
            yield kind, encode_video(build_clip(kind, shots, rng), rate=RATE, codec_options=options)


def print_accuracy(videos: list[tuple[str, bytes]], settings: Settings) -> None:
    results = [(kind, next(decode([video], settings, crop=False)).signals.flags) for kind, video in videos]
    for flag in FLAGS:
        flagged = Counter(kind for kind, flags in results if flag in flags)
        expected = Counter(kind for kind, _ in results if flag in EXPECTED_FLAGS[kind])
        correct_count = (flagged & expected).total()
        print(
            f"  {flag}: precision {correct_count}/{flagged.total()}, recall {correct_count}/{expected.total()}; "
            f"false {dict(flagged - expected)}, missed {dict(expected - flagged)}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--split", choices=SPLIT_DIRECTORIES, default="report")
    parser.add_argument("--clips-per-kind", type=int, default=10)
    arguments = parser.parse_args()
    videos = list(generate_videos(arguments.split, arguments.clips_per_kind))
    for name, settings in SAMPLING_SETTINGS.items():
        print(f"{name}, {len(videos)} clips")
        print_accuracy(videos, settings)


if __name__ == "__main__":
    main()
