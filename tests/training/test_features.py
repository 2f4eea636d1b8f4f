"""The settings of feature extraction, the pooling of grids and regions, and the features directory."""

import numpy as np
import pytest
import torch

import zsvc
from zsvc.errors import ZsvcError
from zsvc.media import decode
from zsvc.settings.presets import PRESETS
from zsvc.settings.training import FeatureSettings
from zsvc.store.artifact import OutputDirectory
from zsvc.training.features.detector import Box, Detector
from zsvc.training.features.extraction import Grids, detect_regions
from zsvc.training.features.readers import FEATURES_FORMAT, FeatureKey, open_features, serialize_part
from zsvc.training.features.settings import load_feature_settings

CLIP_B32 = "timm/vit_base_patch32_clip_224.openai"


def get_frame_settings(settings):
    return settings.clip_model, settings.fps, settings.frames_per_segment, settings.keyframe_threshold


@pytest.mark.parametrize(("preset", "fps"), [(None, 3), ("default", 3), ("paper", 3), ("FAST", 1)])
def test_feature_settings_are_independent_of_the_captioning_presets(monkeypatch, preset, fps):
    for name in PRESETS:
        monkeypatch.setitem(PRESETS, name, {"clip_model": "timm/ViT-B-16-SigLIP2", "frames_per_segment": 4, "fps": 9})
    assert get_frame_settings(load_feature_settings({"preset": preset})) == (CLIP_B32, fps, None, 0.9)
    overrides = {"preset": preset, "clip_model": "my/clip", "frames_per_segment": "6"}
    assert get_frame_settings(load_feature_settings(overrides)) == ("my/clip", fps, 6, 0.9)


@pytest.mark.parametrize("preset", [None, "fast"])
def test_captioning_with_a_checkpoint_samples_frames_as_feature_extraction_does(preset):
    caption_settings = zsvc.load_settings(preset, checkpoint="models/mine")
    assert get_frame_settings(caption_settings) == get_frame_settings(load_feature_settings({"preset": preset}))


def make_grids():
    """Two keyframes of 4 × 4 patches. A patch's features are its row, its column and its keyframe."""
    class_token = [9, 9, 9]
    tokens = [[class_token, *([row, column, frame] for row in range(4) for column in range(4))] for frame in range(2)]
    return Grids([0, 5], torch.zeros(2, 1), torch.tensor(tokens).float())


def test_grid_is_the_class_token_then_cells_in_row_major_order():
    grids = make_grids()
    cells = [[row, column, 0.5] for row in (0.5, 2.5) for column in (0.5, 2.5)]
    assert grids.pool_grid(2).tolist() == [[9, 9, 9], *cells]
    assert grids.pool_grid(None).shape == grids.pool_grid(99).shape == (17, 3)


def test_regions_are_pooled_inside_their_boxes_from_their_own_keyframes():
    def detect_boxes(frames):
        assert frames.ravel().tolist() == [0, 5]
        return [[Box(0.8, "dog", (0.75, 0, 1, 0.5))], [Box(0.9, "cat", (0, 0.5, 0.375, 0.75))]]

    ((regions, labels),) = detect_regions(detect_boxes, [np.arange(6)], [make_grids()], max_keyframes=4)
    assert labels == ["", "cat", "dog"]
    np.testing.assert_allclose(regions, [[1.5, 1.5, 0.5], [2, 1 / 3, 1], [0.5, 3, 0]], atol=1e-3)


def test_real_detector_locates_a_person(shared):
    (segment,) = decode([str(shared / "data/awkward/hopper.jpg")], FeatureSettings())
    frames = np.full((1, 448, 448, 3), 128, np.uint8)
    frames[0, :224, 224:] = segment.frames[0]
    (boxes,) = Detector("facebook/detr-resnet-50", torch.device("cpu"), "auto", 448, 0.7)(frames)
    left, top, right, bottom = max(box for box in boxes if box.label == "person").corners
    assert 0.45 < left < 0.7 < right
    assert top < 0.2 and 0.4 < bottom < 0.55


def test_features_directory_round_trips_exactly_and_detects_corruption(tmp_path):
    rng = np.random.default_rng(0)
    grid = rng.normal(size=(5, 64)).astype(np.float16)
    regions = rng.normal(size=(2, 64)).astype(np.float16)
    row = {"id": "a/b.mp4", "segment": 1, "uri": "u", "shard": None, "start_s": 2.0, "end_s": 4.0}
    data = bytearray(serialize_part([{**row, "grid": grid, "regions": regions, "labels": ["", "dog"]}]))
    OutputDirectory(tmp_path, FEATURES_FORMAT).write_manifest({"clip_model": CLIP_B32, "clip_revision": "0" * 40})
    part_path = tmp_path / "part-0.parquet"
    part_path.write_bytes(data)
    key = FeatureKey("a/b.mp4", 1)
    features = open_features(str(tmp_path)).read(key)
    np.testing.assert_equal((features.grid, features.regions, features.labels), (grid, regions, ["", "dog"]))

    data[data.index(grid[2].tobytes())] ^= 1
    part_path.write_bytes(data)
    with pytest.raises(ZsvcError, match=r"'a/b.mp4#1' is corrupt"):
        open_features(str(tmp_path)).read(key)
    part_path.write_bytes(data[:-20])
    with pytest.raises(ZsvcError, match=r"cannot read .*part-0.parquet"):
        open_features(str(tmp_path))
