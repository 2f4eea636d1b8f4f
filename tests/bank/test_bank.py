import json

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image

import zsvc
from tests.corpus.inputs import list_ids, write_file
from zsvc import ZsvcError, load_settings
from zsvc.bank.stored import StoredBank
from zsvc.models.encoders import load_encoder
from zsvc.runtime.captioners import fetch_models

OWN_CAPTIONS = ["a man is peeling a very large orange", "someone takes the skin off an orange with a knife"]
REFERENCES = {
    "AAAAAAAAAAA_1_5": OWN_CAPTIONS,
    "AAAAAAAAAAA_9_14": ["A man is squeezing an orange."],
    **{f"BBBBBBBBBB{i}_0_4": ["A dog is running.", "a dog is running"] for i in range(3)},
    "CCCCCCCCCCC_0_4": ["Obama is running", "a naked man", "dog"],
}


@pytest.fixture(scope="module")
def bank(tiny, tmp_path_factory):
    directory = tmp_path_factory.mktemp("bank")
    (directory / "references.json").write_text(json.dumps(REFERENCES))
    return zsvc.build_bank(directory / "references.json", directory / "bank", load_settings(**tiny))


@pytest.fixture(scope="module")
def encoder(tiny):
    return load_encoder(tiny["clip_model"])


@pytest.fixture
def list_visible(encoder):
    return lambda bank, id: bank.load(encoder).find_nearest(id, torch.ones(encoder.width), 100)[0]


def test_a_bank_keeps_each_occurrence_of_a_caption_and_leaves_out_offensive_ones(bank, list_visible):
    assert (bank.info["captions"], bank.info["left_out"]) == (10, 2)
    assert list_visible(bank, "other.mp4").count("a dog is running") == 6


@pytest.mark.parametrize("id", ["AAAAAAAAAAA_1_5", "videos/AAAAAAAAAAA_1_5.avi", "AAAAAAAAAAA_20_30.mp4"])
def test_an_item_never_sees_the_captions_of_its_source_video(bank, list_visible, id):
    assert set(list_visible(bank, id)) == {"a dog is running", "obama is running"}
    assert list_visible(bank, "BBBBBBBBBB1_0_4").count("a dog is running") == 4


def test_msrvtt_clips_of_one_youtube_video_hide_each_other_across_splits(tiny, list_visible, tmp_path):
    videos = [("video1", "train", "x" * 11), ("video2", "train", "y" * 11), ("video3", "test", "x" * 11)]
    annotations = {
        "videos": [{"video_id": i, "split": s, "url": f"https://www.youtube.com/watch?v={v}"} for i, s, v in videos],
        "sentences": [{"video_id": id, "caption": f"all about {id}"} for id, _, _ in videos],
    }
    (path := tmp_path / "videodatainfo.json").write_text(json.dumps(annotations))
    bank = zsvc.build_bank(path, tmp_path / "bank", load_settings(**tiny, split="train"))
    assert list_visible(bank, "video3.mp4") == ["all about video2"]


def test_a_row_says_when_its_caption_came_from_the_bank(bank, tiny, tmp_path):
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)).save(tmp_path / "a.png")
    settings = load_settings(**tiny, bank=bank.url)
    (row,) = zsvc.caption_files(tmp_path / "a.png", settings)
    assert row.origin == "bank" and "Obama" not in row.caption
    assert row.caption.lower().rstrip(".") in str(REFERENCES).lower()
    assert fetch_models(settings)["bank"]["revision"] == bank.info["identity"]


def test_references_in_a_bank_without_ids_are_detected(bank, encoder, tiny, tmp_path):
    (tmp_path / "captions.txt").write_text("\n".join([*OWN_CAPTIONS, "a dog is running"]))
    unnamed = zsvc.build_bank(tmp_path / "captions.txt", tmp_path / "bank", load_settings(**tiny))
    assert unnamed.find_leaked_ids(REFERENCES.items()) == ["AAAAAAAAAAA_1_5"]
    assert bank.find_leaked_ids(REFERENCES.items()) == []
    assert np.isclose(unnamed.load(encoder).find_nearest("x", torch.ones(32), 1)[1].norm(), 1, atol=0.01)


def test_mistakes_are_named(bank, tiny, tmp_path):
    with pytest.raises(ZsvcError, match="not empty"):
        zsvc.build_bank(bank.info["made_from"], bank.url, load_settings(**tiny))
    with pytest.raises(ZsvcError, match="not a caption bank"):
        StoredBank(tmp_path)
    with pytest.raises(ZsvcError, match="bank works only with"):
        load_settings("paper", bank=bank.url)
    (tmp_path / "bank.json").write_text('{"format_version": 2}')
    with pytest.raises(ZsvcError, match="newer zsvc"):
        StoredBank(tmp_path)


@pytest.mark.parametrize(
    ("text", "file_names"),
    [
        ("path,start,end,caption\na.mp4,0,2,first one\nb.mp4,6,9,second one", ["a.mp4", "b.mp4"]),
        ("id,path,start,end,caption\nx,a.mp4,0,2,first one\ny,b.mp4,6,9,second one", ["a.mp4", "b.mp4"]),
        ("id,path,caption\n1,imgs/a.jpg,first one\n2,imgs/b.jpg,second one", ["a.jpg", "b.jpg"]),
        (
            "url,caption\nhttp://h.example/a.mp4?Signature=SECRET,first one\n"
            "http://u:SECRET@h.example/b.mp4,second one",
            ["a.mp4", "http://h.example/b.mp4?Signature=other"],
        ),
    ],
)
def test_a_rows_caption_is_hidden_under_its_id_and_its_file_name(tiny, list_visible, tmp_path, text, file_names):
    manifest = write_file(tmp_path / "m.csv", text)
    bank = zsvc.build_bank(manifest, tmp_path / "bank", load_settings(**tiny))
    for ids in (list_ids(manifest), file_names):
        assert [list_visible(bank, id) for id in ids] == [["second one"], ["first one"]]
    tables = [pq.read_table(path).to_pylist() for path in (tmp_path / "bank").glob("*.parquet")]
    assert "SECRET" not in str([tables, bank.info])


def test_an_item_with_an_unrelated_id_is_recognized_by_its_location(bank, encoder):
    texts, _ = bank.load(encoder).find_nearest("row-7", torch.ones(encoder.width), 100, "/data/AAAAAAAAAAA_1_5.avi")
    assert set(texts) == {"a dog is running", "obama is running"}


def test_a_file_name_is_not_taken_for_a_row_number(tiny, list_visible, tmp_path):
    table = write_file(tmp_path / "r.csv", "id,path,caption\n1,imgs/2.jpg,number two\n2,imgs/1.jpg,number one")
    bank = zsvc.build_bank(table, tmp_path / "bank", load_settings(**tiny))
    assert list_visible(bank, "1.jpg") == ["number two"]
    assert "number two" not in list_visible(bank, "1")


def test_another_encoder_embeds_the_text_again_once(bank, tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    other_encoder = load_encoder(tiny["clip_model"])
    other_encoder.identity = f"another {tmp_path}"
    embed_texts = other_encoder.embed_texts
    monkeypatch.setattr(other_encoder, "embed_texts", lambda texts: -embed_texts(texts))
    query = -embed_texts(["obama is running."])[0]
    texts, embeddings = bank.load(other_encoder).find_nearest("x", query, 1)
    assert texts == ["obama is running"]
    assert torch.allclose(embeddings[0], query, atol=1e-2)
    monkeypatch.setattr(other_encoder, "embed_texts", lambda _: pytest.fail("the cache was not used"))
    assert bank.load(other_encoder).find_nearest("x", query, 1)[0] == texts


def test_only_an_unfinished_bank_is_overwritten(bank, tiny, tmp_path, monkeypatch):
    settings = load_settings(**tiny)
    for name in ("items.parquet", "captions.parquet"):
        write_file(tmp_path / "mine" / name, "the user's")
    with pytest.raises(ZsvcError, match="not empty"):
        zsvc.build_bank(bank.info["made_from"], tmp_path / "mine", settings)
    assert (tmp_path / "mine/captions.parquet").read_text() == "the user's"

    def interrupt(_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("zsvc.workflows.bank.fetch_clip_files", interrupt)
        zsvc.build_bank(bank.info["made_from"], tmp_path / "bank", settings)
    with pytest.raises(ZsvcError, match="unfinished"):
        StoredBank(tmp_path / "bank")
    assert zsvc.build_bank(bank.info["made_from"], tmp_path / "bank", settings).info == bank.info
