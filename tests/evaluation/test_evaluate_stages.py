"""The metric models as Ray stages, with the real CLIP and SigLIP and with tiny ones."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

from testkit.stored_runs import COLOURS, make_blank_row, make_image_row, make_row, write_run, write_video
from tests.evaluation.corpora import read_items, read_summary_rows, write_image, write_json
from zsvc import compare_runs, evaluate_captions, load_settings
from zsvc.evaluation.dataset import open_evaluation_dataset
from zsvc.evaluation.metrics.models import CLIP_NAMES, METRIC_MODELS
from zsvc.evaluation.stored_embeddings import find_stored_embeddings
from zsvc.models.encoders import load_encoder
from zsvc.store.fingerprint import compute_digest

CLIP_SETTINGS = {"clip_model": CLIP_NAMES[0], "frames_per_segment": None}  # as under the preset `paper`


def test_the_golden_clip_scores_are_reproduced_beside_an_unreadable_item(ray_session, shared, tmp_path):
    directory = shared / "data/metrics/clipscore"
    golden = json.loads((shared / "golden/metrics.json").read_text())
    references = json.loads((directory / "refs.json").read_text())
    broken_path = write_json(tmp_path / "broken.jpg", [])
    rows = [{"id": "broken", "path": broken_path, "caption": "A cat.", "references": ["A cat."]}]
    for kind in ("good", "bad"):
        for name, text in json.loads((directory / f"{kind}_captions.json").read_text()).items():
            path = shutil.copy(directory / f"images/{name}.jpg", tmp_path / f"{kind}-{name}.jpg")
            rows.append({"id": path.stem, "path": path.name, "caption": text, "references": references[name]})
    result = evaluate_captions(write_json(tmp_path / "captions.json", rows), tmp_path, metrics="clip")

    items = read_items(result)
    for kind in ("good", "bad"):
        for name, value in golden[f"data/metrics/clipscore/{kind}_captions.json"].items():
            assert np.mean([items[f"{kind}-image{n}"][name] for n in (1, 2)]) == pytest.approx(value, abs=1e-3)
    summary = read_summary_rows(result)["clip_score"]
    assert (summary["items"], summary["failed"], summary["expected"], summary["basis"]) == (4, 1, 5, CLIP_NAMES[0])
    assert summary["value"] == pytest.approx(sum(item["clip_score"] for item in items.values()) / 5)
    assert "could not read 1 item, such as broken" in result.warnings[0]


@pytest.mark.slow
def test_siglip_scores_every_segments_own_frames_though_another_model_does_not_load(ray_session, tmp_path):
    video = write_video(tmp_path / "colours.mp4")  # a second each of red, green and blue
    Image.new("RGB", (64, 64), "yellow").save(tmp_path / "yellow.png")
    rows = [
        make_row("colours.mp4", f"A plain {name} screen.", uri=video, segment=index, start_s=index, end_s=index + 1)
        for index, name in zip(range(len(COLOURS)), ["red", "green", "red"], strict=True)
    ]
    rows.append(make_image_row("yellow.png", "A yellow screen.", uri=str(tmp_path / "yellow.png")))
    run = write_run(tmp_path / "run", rows)
    result = evaluate_captions(run, metrics="siglip,clip_score", judges={"clip": str(tmp_path)})

    assert result.scores.columns["siglip_recall"].tolist() == [1, 1, 0, 1]
    assert result.values["siglip_recall"] == pytest.approx((2 / 3 + 1) / 2)
    assert read_summary_rows(result)["siglip_score"]["basis"] == METRIC_MODELS["siglip"].model
    assert list(result.errors) == ["clip_score"] and "did not load" in result.errors["clip_score"]


def test_stored_embeddings_are_scored_without_the_media_and_only_once(ray_session, tiny, tmp_path, monkeypatch):
    text = load_encoder(tiny["clip_model"], "cpu", precision="float32").embed_texts(["A photo depicts A dog runs."])[0]
    frames = {"a.mp4": [text], "b.mp4": [text, -text]}  # a frame's score is clamped at 0 before the mean
    rows = [make_row(name, keyframe_embeddings=[frame.tolist() for frame in frames[name]]) for name in frames]
    rows.append(make_blank_row("c.mp4"))
    run = write_run(
        tmp_path, rows, settings=CLIP_SETTINGS | {"clip_model": tiny["clip_model"]}, engine={"precision": "int8"}
    )
    judges = {"clip": tiny["clip_model"]}
    result = evaluate_captions(run, metrics="clip_score", judges=judges)
    assert result.scores.columns["clip_score"] == pytest.approx([2.5, 1.25, np.nan], abs=5e-3, nan_ok=True)
    summary = read_summary_rows(result)["clip_score"]
    assert summary["basis"] == f"{tiny['clip_model']}, on the run's int8 embeddings"
    assert (summary["items"], summary["failed"], summary["expected"]) == (2, 0, 2)

    monkeypatch.delattr("zsvc.workflows.evaluate_models.run_metric_model")
    again = evaluate_captions(run, metrics="clip_score", judges=judges)
    assert (again.errors, again.summary) == ({}, result.summary)
    comparison = compare_runs(run, run, judges=judges)
    assert [row.metric for row in comparison.differences] == ["content_words", "clip_score"]
    (tmp_path / "other.png").touch()
    errors = evaluate_captions(run, metrics="clip_score", judges=judges, media=tmp_path / "other.png").errors
    assert "None of the media" in errors["clip_score"]


def test_another_encoders_run_is_embedded_again_from_only_the_captioned_media(ray_session, tiny, tmp_path):
    media_directory = tmp_path / "media"
    media_directory.mkdir()
    video = write_video(media_directory / "a.mp4")
    image = write_image(media_directory / "b.png", seed=0)
    rows = [
        make_row("a.mp4", uri=video, digest=compute_digest(video)),
        make_image_row("b.png", uri=image, digest=compute_digest(image)),
    ]
    run = write_run(tmp_path / "run", rows, settings={"clip_model": "another/encoder"})
    write_image(image, seed=1)
    options = {"metrics": "clip_score", "judges": {"clip": tiny["clip_model"]}}

    approximate = evaluate_captions(run, None, load_settings(precision="bfloat16"), **options)
    assert read_summary_rows(approximate)["clip_score"]["basis"] == f"{tiny['clip_model']}, frames in bfloat16"
    assert approximate.scores.failed["clip_score"].tolist() == [False, True]
    assert "b.png has changed since it was captioned" in approximate.warnings[0]

    moved = media_directory.rename(tmp_path / "moved")
    exact = evaluate_captions(run, None, load_settings(precision="float32"), media=moved, **options)
    assert read_summary_rows(exact)["clip_score"]["basis"] == tiny["clip_model"]
    assert exact.scores.failed["clip_score"].tolist() == [False, True]
    assert exact.values == pytest.approx(approximate.values, abs=0.02)


@pytest.mark.parametrize(
    ("make_last_row", "settings", "precision", "expected"),
    [
        (make_row, {}, "auto", True),
        (make_row, {"clip_model": CLIP_NAMES[1]}, "int8", True),
        (make_row, {}, "float32", False),
        (make_row, {"clip_model": "timm/ViT-B-16-SigLIP2"}, "auto", False),
        (make_row, {"fps": 1.0}, "auto", False),
        (make_row, {"frames_per_segment": 8}, "auto", False),
        (make_image_row, {"fps": 1.0, "frames_per_segment": 8}, "auto", True),
    ],
)
def test_stored_embeddings_need_the_same_model_frames_and_precision(
    tmp_path, make_last_row, settings, precision, expected
):
    rows = [make_image_row("a.jpg"), make_last_row("b")]
    run = write_run(tmp_path, rows, settings=CLIP_SETTINGS | settings, engine={"precision": "int8"})
    stored = find_stored_embeddings(open_evaluation_dataset(run), CLIP_NAMES[0])
    assert bool(stored and stored.satisfies(precision)) is expected
