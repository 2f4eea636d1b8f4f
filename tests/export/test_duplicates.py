"""`--drop-duplicates` on real files. The embeddings are constructed to have given cosines."""

import json

import numpy as np
import pytest
import skimage.data
from PIL import Image

from testkit.stored_runs import make_blank_row, make_embedding, make_image_row, make_row, write_run, write_video
from zsvc import export_captions


def make_similar_embedding(name, cosine):
    """A unit vector with this cosine to `make_embedding("base")`."""
    base = np.array(make_embedding("base"))
    direction = np.array(make_embedding(name))
    direction -= (direction @ base) * base
    return [(cosine * base + (1 - cosine**2) ** 0.5 * direction / np.linalg.norm(direction)).tolist()]


def write_pan(path, photograph, width, crf):
    """Three seconds of a window that moves across the photograph."""
    windows = [Image.fromarray(photograph[:240, 4 * index : 4 * index + 320]) for index in range(30)]
    return write_video(path, [np.asarray(window.resize((width, width * 3 // 4))) for window in windows], crf=crf)


def read_duplicates(path):
    return {record["id"]: record["duplicate_of"] for record in map(json.loads, path.read_text().splitlines())}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("duplicates")
    coffee = skimage.data.coffee()
    videos = [  # the name, the photograph, the width, the CRF, the cosine to the original and the confidence
        ("degraded", coffee, 96, 42, 0.8, 0.9),
        ("original", coffee, 320, 20, 1.0, 0.6),
        ("recoded", coffee, 320, 30, 0.99, 0.5),
        ("different", skimage.data.cat(), 320, 20, 0.96, 0.5),
    ]
    rows = [make_blank_row("black")]
    for name, photograph, width, crf, cosine, confidence in videos:
        uri = write_pan(directory / f"{name}.mp4", photograph, width, crf)
        fields = {"width": width, "height": width * 3 // 4, "confidence": confidence}
        rows.append(make_row(name, uri=uri, keyframe_embeddings=make_similar_embedding(name, cosine), **fields))
    rows.append(make_row("missing", keyframe_embeddings=make_similar_embedding("missing", 0.85)))
    return write_run(directory / "run", rows)


def test_copies_are_dropped_for_the_largest_version_and_a_similar_clip_is_kept(run, out, caplog):
    result = export_captions(run, out, drop_duplicates=True, keep_blank=True)
    assert result.removed == {"near-duplicate (cosine ≥ 0.98)": 1, "a copy (same duration and pixels)": 1}
    assert read_duplicates(out / "duplicates.jsonl") == {"degraded": "original", "recoded": "original"}
    assert "The media of 1 rows is missing" in caplog.text


def test_a_row_that_a_filter_removed_displaces_no_other(run, tmp_path):
    export_captions(run, tmp_path / "out.csv", drop_duplicates=True, where="id <> 'original'")
    assert read_duplicates(tmp_path / "out.csv.duplicates.jsonl") == {"degraded": "recoded"}


def test_the_threshold_sets_where_embeddings_decide_alone(run, out):
    export_captions(run, out, duplicate_threshold=0.95)
    assert read_duplicates(out / "duplicates.jsonl").keys() == {"degraded", "recoded", "different"}


def test_a_recompressed_image_is_a_copy(tmp_path, out):
    rows = []
    for name, width, quality, cosine in ("small", 100, 10, 0.8), ("large", 600, 90, 1.0):
        path = tmp_path / f"{name}.jpg"
        Image.fromarray(skimage.data.coffee()).resize((width, width * 2 // 3)).save(path, quality=quality)
        embeddings = make_similar_embedding(name, cosine)
        rows.append(make_image_row(name, uri=str(path), width=width, keyframe_embeddings=embeddings))
    export_captions(write_run(tmp_path / "run", rows), out, drop_duplicates=True)
    assert read_duplicates(out / "duplicates.jsonl") == {"small": "large"}
