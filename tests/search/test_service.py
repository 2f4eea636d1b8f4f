"""The caption services, with tiny models."""

from contextlib import closing

import numpy as np
import pytest

from zsvc import load_settings
from zsvc.runtime.captioners import load_captioner


@pytest.mark.parametrize("preset", ["fast", "paper"])
def test_stored_embeddings_give_the_same_result_as_their_frames(tiny, preset):
    settings = load_settings(preset, {**tiny, "precision": "float32", "max_tokens": 6})
    frames = np.random.default_rng(0).integers(256, size=(3, 224, 224, 3), dtype=np.uint8)
    with closing(load_captioner(settings)) as captioner:
        expected = captioner.submit("clip", frames, [0.0, 1.0, 2.0], True).result()
        times_s = expected.keyframe_times_s
        actual = captioner.submit_embeddings("clip", expected.keyframe_embeddings, times_s, True).result()
        # Frames this similar would be reduced to one keyframe.
        repeated = captioner.submit_embeddings("clip", expected.keyframe_embeddings[[0, 0]], [0.0, 1.0], True).result()
    assert (actual.caption, actual.sentences) == (expected.caption, expected.sentences)
    assert np.array_equal(actual.keyframe_embeddings, expected.keyframe_embeddings)
    assert repeated.keyframe_times_s == [0.0, 1.0]
