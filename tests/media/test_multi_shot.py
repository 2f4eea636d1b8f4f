import numpy as np
import pytest

from testkit.videos import encode_video
from tests.media.helpers import decode_segment, make_shot

FIXED_KEYFRAMES = {"x264-params": "keyint=50:scenecut=0"}
SPARSE = {"frames_per_segment": 4, "crop": False}


def is_multi_shot(frames, **sampling):
    return "multi_shot" in decode_segment(encode_video(frames, codec_options=FIXED_KEYFRAMES), **sampling).signals.flags


def make_fast_pan(seed):
    """Its colours change along the way, so that frames 2 s apart are almost unrelated."""
    frames = np.array(make_shot(seed, 200, step=0.2), np.float32)
    frames[..., 0] += 25 * np.sin(np.arange(200) / 25)[:, None, None]
    return frames.clip(0, 255).astype(np.uint8)


@pytest.mark.parametrize("target", [0, 255], ids=["black", "white"])
def test_a_moving_shot_that_fades_in_and_out_is_one_shot(target):
    weights = np.interp(np.arange(100), [0, 20, 79, 99], [0, 1, 1, 0])[:, None, None, None]
    for seed in range(3):
        frames = weights * np.array(make_shot(seed, 100, step=0.4)) + (1 - weights) * target
        assert not is_multi_shot(frames.astype(np.uint8))


def test_motion_between_distant_samples_is_not_a_cut():
    for seed in range(3):
        assert not is_multi_shot(make_fast_pan(seed), **SPARSE)


def test_a_dissolve_sets_multi_shot_wherever_the_probes_fall():
    first = np.array(make_shot(3, 100, step=0.03))
    second = np.array(make_shot(4, 100, step=0.03))
    for start in range(40, 48, 2):
        weights = np.interp(np.arange(100), [start, start + 15], [0, 1])[:, None, None, None]
        assert is_multi_shot(((1 - weights) * first + weights * second).astype(np.uint8))
