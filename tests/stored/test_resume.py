"""Jobs continue from what release 876e5a5 stored."""

import json
import shutil

import pyarrow.parquet as pq
import pytest

import zsvc

pytestmark = pytest.mark.usefixtures("ray_session")

SEGMENT_KEYS = [*((f"{index}.png", 0) for index in range(5)), ("video.mp4", 0), ("video.mp4", 1)]


def read_rows(path):
    return pq.read_table(path).to_pylist()


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.glob("*.parquet")}


def test_an_interrupted_run_resumes_with_each_item_once(stored):
    run_directory = stored / "runs/interrupted-paper"
    finished_rows = read_rows(run_directory / "captions")
    models = {"language_model": stored / "models/language", "clip_model": stored / "models/clip"}
    settings = zsvc.load_settings(
        "paper", models, sentences=2, candidates=8, max_tokens=6, segment_by="window", segment_s=2
    )

    run = zsvc.caption_corpus(stored / "corpus", run_directory, settings)

    rows = run.captions().to_table().to_pylist()
    expected_keys = [(prefix + id, segment) for prefix in ("", "media/") for id, segment in SEGMENT_KEYS]
    assert sorted((row["id"], row["segment"]) for row in rows) == sorted(expected_keys)
    kept_rows = {(row["id"], row["segment"]): row for row in rows if row["job_id"] is None}
    assert len(kept_rows) == len(finished_rows) > 0
    assert all(kept_rows[row["id"], row["segment"]].items() >= row.items() for row in finished_rows)
    assert run.errors().to_table()["id"].to_pylist() == ["media/broken.png"]
    assert run.info["status"] == "finished"
    references = zsvc.load_references(str(run_directory / "references.parquet"))
    assert references.get("0.png") == ["a dog on a table", "the dog is on the table"]  # from the finished shard


def test_a_run_of_the_former_default_is_refused_with_the_upgrade_step_and_left_whole(stored):
    run_directory = stored / "runs/interrupted-default"
    old_parts = read_files(run_directory / "captions")
    with pytest.raises(zsvc.ZsvcError, match=r"cannot be resumed.*new run directory"):
        zsvc.caption_corpus(stored / "corpus", run_directory, zsvc.Run.open(run_directory).settings)
    assert old_parts and read_files(run_directory / "captions") == old_parts


def test_evaluating_again_keeps_the_stored_scores(stored):
    run_directory = stored / "runs/finished"
    expected = {row["metric"]: row["value"] for row in read_rows(run_directory / "scores/summary.parquet")}
    result = zsvc.evaluate_captions(run_directory, metrics=["vocabulary"])
    assert result.values["vocabulary"] > 0
    assert {metric: result.values[metric] for metric in expected} == pytest.approx(expected)


@pytest.mark.skipif(not shutil.which("java"), reason="the n-gram metrics need Java")
def test_the_stored_splits_break_scores_down(stored):
    run_directory = stored / "nightly/runs/first/cards/paper"
    result = zsvc.evaluate_captions(run_directory, metrics=["rouge_l"], splits=str(stored / "splits"))
    assert not result.errors
    assert "zero_shot" in result.summary["subset"].to_pylist()


@pytest.mark.skipif(not shutil.which("java"), reason="the n-gram metrics need Java")
def test_a_new_night_is_compared_with_the_stored_history(stored):
    config = json.loads((stored / "nightly.json").read_text())
    del config["variants"]
    config["tolerances"] = {"speed": 1}
    (stored / "nightly.json").write_text(json.dumps(config))
    old_history = read_files(stored / "nightly/history")

    zsvc.run_nightly(stored / "nightly.json", night="second")

    baselines = {row["metric"]: row["baseline_night"] for row in read_rows(stored / "nightly/history/second.parquet")}
    assert [baselines[metric] for metric in ("rouge_l", "cider", "clip_score", "coverage")] == ["first"] * 4
    assert read_files(stored / "nightly/history").items() > old_history.items()


def test_features_are_extended_and_training_continues_from_the_checkpoint(stored):
    media_directory = stored / "corpus/media"
    shutil.copy(media_directory / "0.png", media_directory / "broken.png")
    models = {"clip_model": stored / "models/clip", "detector": stored / "models/detector"}
    old_parts = read_files(stored / "features")
    zsvc.extract_features(media_directory, stored / "features", **models, detector_size=32, region_threshold=0)
    new_parts = read_files(stored / "features").keys() - old_parts.keys()
    assert [row["id"] for name in new_parts for row in read_rows(stored / "features" / name)] == ["broken.png"]

    old_manifest = json.loads((stored / "checkpoint/training.json").read_text())
    settings = {**old_manifest["settings"], "self_critical_epochs": 1}
    manifest = zsvc.train_captioner(stored / "features", stored / "references.jsonl", stored / "checkpoint", **settings)
    assert manifest["history"][:-1] == old_manifest["history"]
    assert manifest["history"][-1]["stage"] == "self_critical"
