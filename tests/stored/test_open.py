"""What release 876e5a5 stored opens whole and can be used. These tests start no Ray."""

import json

import pyarrow.parquet as pq
import pytest
import torch

import zsvc
from tests.stored.relocation import read_safetensors
from tests.stored.weights import serialize_safetensors
from zsvc.bank.stored import StoredBank
from zsvc.evaluation.labels import get_run_label
from zsvc.models.catalog import fetch_detector_files, fetch_models
from zsvc.models.encoders import load_encoder

RUN_PATHS = [
    "runs/finished",
    "runs/interrupted-default",
    "runs/interrupted-paper",
    "nightly/runs/first/cards/bank",
    "nightly/runs/first/cards/paper",
]


def read_json(path):
    return json.loads(path.read_text())


def read_captions(directory):
    return sorted((row["id"], row["segment"], row["caption"]) for row in pq.read_table(directory).to_pylist())


def pack_media(stored):
    references = str(stored / "references.jsonl")
    zsvc.pack_shards(str(stored / "corpus/media"), str(stored / "corpus/shards"), references=references, shard_items=3)


def caption_with_checkpoint(stored):
    settings = zsvc.load_settings("paper", clip_model=stored / "models/clip", checkpoint=stored / "checkpoint")
    return zsvc.caption_files([stored / "corpus/media/4.png", stored / "corpus/media/video.mp4"], settings)


def load_bank(stored):
    return StoredBank(stored / "bank").load(load_encoder(str(stored / "models/clip")))


def test_the_rebuilt_models_have_the_recorded_revisions(stored):
    run = zsvc.Run.open(stored / "runs/interrupted-paper")
    assert fetch_models(run.settings) == run.info["models"]
    detector_revision = fetch_detector_files(str(stored / "models/detector")).revision
    assert detector_revision == read_json(stored / "features/features.json")["detector_revision"]


@pytest.mark.parametrize("run_path", RUN_PATHS)
def test_a_run_opens_with_every_stored_value(stored, run_path):
    run = zsvc.Run.open(stored / run_path)
    for name, dataset in {"captions": run.captions(), "embeddings": run.embeddings(), "errors": run.errors()}.items():
        expected = pq.read_table(stored / run_path / name)
        assert dataset.to_table(columns=expected.column_names).to_pylist() == expected.to_pylist()
    manifest = read_json(stored / run_path / "run.json")
    assert run.info["counts"].items() >= manifest["counts"].items()
    assert (run.settings.preset, run.settings.max_tokens) == (manifest["settings"]["preset"], 6)


def test_the_labels_in_the_history_are_those_that_its_runs_get_now(stored):
    history = pq.read_table(stored / "nightly/history").to_pylist()
    labels = {row["variant"]: get_run_label(zsvc.Run.open(row["run"])) for row in history}
    assert labels == {row["variant"]: row["label"] for row in history}
    assert labels["bank"] != labels["paper"]


def test_the_report_is_replaced_by_one_with_the_stored_captions_and_scores(stored):
    run_directory = stored / "runs/finished"
    zsvc.write_report(run_directory)
    page = (run_directory / "report.html").read_text()
    assert str(stored) in page  # the old page has the original paths
    assert "CIDEr" in page
    assert all(caption in page for _, _, caption in read_captions(run_directory / "captions"))


def test_an_export_is_replaced_by_one_with_the_same_rows(stored):
    expected = read_captions(stored / "export/data")
    assert zsvc.export_captions(stored / "runs/finished", stored / "export").rows == len(expected) == 7
    assert read_captions(stored / "export/data") == expected


def test_a_run_without_fingerprints_exports_its_media(stored):
    assert zsvc.export_captions(stored / "runs/finished", stored / "samples", "webdataset").rows == 7


def test_packing_again_adds_only_the_new_file(stored):
    shard_directory = stored / "corpus/shards"
    old_shards = {path: path.read_bytes() for path in shard_directory.glob("*.tar")}
    pack_media(stored)
    assert {path: path.read_bytes() for path in old_shards} == old_shards
    assert pq.read_table(shard_directory / "00002.parquet")["id"].to_pylist() == ["broken.png"]


def test_the_bank_finds_a_caption_and_hides_it_from_its_own_item(stored):
    rows = pq.read_table(stored / "bank/captions.parquet").to_pylist()
    (embedding,) = [row["embedding"] for row in rows if row["text"] == "a dog on a table"]
    query = torch.tensor(embedding, dtype=torch.float32)
    bank = load_bank(stored)
    assert bank.find_nearest("4.png", query, 1)[0] == ["a dog on a table"]
    hidden_texts = {row["text"] for row in rows} - set(bank.find_nearest("0.png", query, len(rows))[0])
    assert hidden_texts == {"a dog on a table", "the dog is on the table"}


def test_the_checkpoint_repeats_its_stored_predictions(stored):
    expected = [(row["id"], row["caption"]) for row in read_json(stored / "checkpoint/predictions.json")]
    assert [(row.id, row.caption) for row in caption_with_checkpoint(stored)] == expected


def open_run_settings(stored):
    return zsvc.Run.open(stored / "runs/interrupted-paper").settings


def export_run(stored):
    zsvc.export_captions(stored / "runs/finished", stored / "export")


def train_from_features(stored):
    zsvc.train_captioner(stored / "features", stored / "references.jsonl", stored / "new-checkpoint", epochs=1)


def resume_training(stored):
    settings = read_json(stored / "checkpoint/training.json")["settings"]
    settings.pop("future_key", None)
    zsvc.train_captioner(stored / "features", stored / "references.jsonl", stored / "checkpoint", **settings)


def evaluate_by_subset(stored):
    zsvc.evaluate_captions(stored / "runs/finished", metrics=["vocabulary"], splits=str(stored / "splits"))


def write_nightly_report(stored):
    zsvc.write_report(stored / "nightly/runs/first/cards/paper")


def add_unknown_key(path, section):
    """Add `future_key` to a JSON manifest, or to the one in a safetensors header."""

    def edit(text):
        manifest = json.loads(text)
        (manifest[section] if section else manifest)["future_key"] = 1
        return json.dumps(manifest)

    if path.suffix == ".json":
        path.write_text(edit(path.read_text()))
    else:
        header, data = read_safetensors(path)
        header["__metadata__"]["zsvc"] = edit(header["__metadata__"]["zsvc"])
        path.write_bytes(serialize_safetensors(header, data))


@pytest.mark.parametrize(
    ("manifest_path", "section", "use_stored_data"),
    [
        ("runs/interrupted-paper/run.json", None, open_run_settings),
        ("runs/interrupted-paper/run.json", "settings", open_run_settings),
        ("corpus/shards/pack.json", None, pack_media),
        ("bank/bank.json", None, load_bank),
        ("export/.zsvc-export.json", None, export_run),
        ("features/features.json", None, train_from_features),
        ("checkpoint/training.json", None, resume_training),
        ("checkpoint/training.json", "settings", resume_training),
        ("checkpoint/captioner.safetensors", None, caption_with_checkpoint),
        ("checkpoint/captioner.safetensors", "settings", caption_with_checkpoint),
        ("splits/splits.json", None, evaluate_by_subset),
        ("nightly/runs/first/cards/paper/scores/nightly.json", None, write_nightly_report),
    ],
)
def test_an_unknown_stored_key_is_an_error(stored, manifest_path, section, use_stored_data):
    add_unknown_key(stored / manifest_path, section)
    with pytest.raises(zsvc.ZsvcError, match="future_key"):
        use_stored_data(stored)
