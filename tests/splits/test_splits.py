"""Nouns, noun pairs, train/test partitions and `zsvc splits`."""

import json
import random
import re
from collections import Counter
from itertools import combinations

import pandas as pd
import pytest

from testkit.stored_runs import make_row, write_run
from zsvc import ZsvcError, evaluate_captions, make_splits
from zsvc.cli.main import main
from zsvc.corpus import References
from zsvc.splits.nouns import Noun, find_nouns, tokenize_caption
from zsvc.splits.pairs import PairOptions, count_pairs
from zsvc.splits.partitions import Partition, assign_subsets, load_partitions

TRAINING_CAPTIONS = ["A dog with a ball."] * 3 + ["A cat on a table near the cat.", "A cat under a table."]
TEST_CAPTIONS = {
    "a": ["A dog with a ball.", "A cat on a table."],
    "b": ["A ball near a dog.", "Two dogs with balls."],
    "c": ["A dog with a ball on a table.", "It rains."],
}


def write_json(path, value):
    path.write_text(json.dumps(value))
    return str(path)


def generate_texts(count):
    rng = random.Random(0)
    fragments = ["dog", "the", "runs", "'s", "'", "’", "S", "<b>", "一只狗", "İ", "½", "🐕", "x" * 200, "4x4"]
    fragments += ["_", "\n", "\0", " ", " "]
    return ["".join(rng.choices(fragments, k=rng.randint(1, 30))) for _ in range(count)]


def load_default_partitions(source, test_fraction=None):
    training, test = load_partitions(str(source), None, None, None, test_fraction)
    return list(training.references.listed), list(test.references.listed)


def classify_captions(training_captions, test_captions, options):
    test = Partition("test.json", None, References(test_captions))
    training_counts = count_pairs(map(options.find_pairs, training_captions))
    return assign_subsets(test, list(map(options.find_pairs, test.list_captions())), training_counts, options)


def test_tokens_follow_the_rule_that_stored_vocabularies_were_built_with():
    assert tokenize_caption("The man’s hat, o'clock") == ["the", "man", "'s", "hat", "o", "clock"]
    for text in generate_texts(3000):
        assert tokenize_caption(text) == re.findall(r"[^\W_]+|(?<=[^\W_])'s\b", text.lower().replace("’", "'"))


def test_nouns_are_distinguished_from_verbs_by_context():
    assert find_nouns("A man rides a horse.") == [Noun(1, "man", "man"), Noun(4, "horse", "horse")]
    expected = [Noun(0, "women", "woman"), Noun(2, "skis", "ski"), Noun(5, "fedoras", "fedora")]
    assert find_nouns("Women’s SKIS, and 2 fedoras!") == expected
    assert find_nouns(["<start>", "a", "dog"])[-1] == Noun(2, "dog", "dog")
    assert find_nouns("") == find_nouns("... 123") == []


def test_noun_positions_index_the_tokens_of_any_text():
    noun_count = 0
    for text in [*generate_texts(100), "a dog on " * 1000]:
        tokens = tokenize_caption(text)
        for noun in find_nouns(text):
            assert tokens[noun.position] == noun.word and noun.lemma
            noun_count += 1
    assert noun_count > 1000


@pytest.mark.parametrize(
    ("options", "expected_subsets"),
    [
        ({}, "normal few zero zero zero normal"),
        ({"k": 3}, "few few zero zero zero normal"),
        ({"k": 1}, "normal normal zero zero zero normal"),
        ({"ordered": False}, "normal few normal zero zero normal"),
        ({"lemmas": True}, "normal few zero normal zero normal"),
        ({"rule": "all"}, "normal few zero zero normal normal"),
        ({"unit": "image"}, "few few zero zero zero zero"),
    ],
)
def test_each_option_changes_the_subsets(options, expected_subsets):
    rows, _, _ = classify_captions(TRAINING_CAPTIONS, TEST_CAPTIONS, PairOptions(**options))
    assert [name.removesuffix("_shot") for name in rows["subset"].to_pylist()] == expected_subsets.split()


def test_credentials_in_ids_and_captions_are_not_stored():
    url = "https://user:password@example.com/dog.jpg?signature=password"
    caption = f"A dog with a ball, from {url}"
    rows, pairs, _ = classify_captions([caption], {url: [caption]}, PairOptions())
    stored_text = json.dumps([rows.to_pylist(), pairs.to_pylist()])
    assert "example.com" in stored_text and "password" not in stored_text


def test_job_counts_match_a_serial_count_and_evaluate_reads_its_splits(ray_session, tmp_path, monkeypatch, capsys):
    rng = random.Random(0)
    subjects = ["man", "woman", "dog", "cat", "boy"]
    objects = ["guitar", "ball", "table", "car", "horse", "bottle"]
    caption_nouns = [(rng.choice(subjects), *rng.sample(objects, 2)) for _ in range(60)]
    columns = {
        "id": [f"clip{index // 2}" for index in range(60)],
        "split": ["train"] * 40 + ["test"] * 20,
        "caption": ["A {} with a {} near a {}.".format(*nouns) for nouns in caption_nouns],
    }
    pd.DataFrame(columns).to_csv(tmp_path / "all.csv")
    monkeypatch.setattr("zsvc.workflows.splits.CAPTIONS_PER_CALL", 7)
    with pytest.raises(SystemExit, match=r"^0$"):
        main(["splits", str(tmp_path / "all.csv"), str(tmp_path / "out"), "--k", "1"])
    assert "Train: 40 captions of 20 items" in capsys.readouterr().out

    expected_counts = Counter(pair for nouns in caption_nouns[:40] for pair in combinations(nouns, 2))
    pairs = pd.read_parquet(tmp_path / "out/pairs.parquet")
    assert {(pair.first, pair.second): pair.train for pair in pairs.itertuples() if pair.train} == expected_counts
    min_counts = [min(expected_counts[pair] for pair in combinations(nouns, 2)) for nouns in caption_nouns[40:]]
    splits = pd.read_parquet(tmp_path / "out/splits.parquet")
    assert splits["pair_count"].tolist() == min_counts
    assert splits["subset"].tolist() == [{0: "zero_shot", 1: "few_shot"}.get(count, "normal") for count in min_counts]
    metadata = json.loads((tmp_path / "out/splits.json").read_text())
    assert Counter(metadata["sizes"]["captions"]) == Counter(splits["subset"])
    assert metadata["tagger"].startswith("HanTa")
    assert metadata["reading"]["k"] == 1

    captions = write_json(tmp_path / "captions.json", dict.fromkeys(splits["id"], "A dog."))
    summary = evaluate_captions(captions, tmp_path / "scores", splits=tmp_path / "out", metrics="vocabulary").summary
    assert set(summary["subset"].to_pylist()) == {"all", *splits["subset"]}


def test_remote_run_is_the_training_source_for_another_sources_test_captions(bucket, tmp_path):
    run = write_run(f"{bucket}/run", [make_row(f"{index}.mp4", text) for index, text in enumerate(TRAINING_CAPTIONS)])
    splits = make_splits(run, f"{bucket}/splits", test_from=write_json(tmp_path / "test.json", TEST_CAPTIONS))
    assert splits.rows["pair_count"].to_pylist() == [3, 2, 0, 0, 0, None]


@pytest.mark.parametrize(("name", "expected_sizes"), [("msvd", [1200, 670]), ("flickr8k", [6000, 1000])])
def test_published_splits_are_the_default(shared, name, expected_sizes):
    assert [len(ids) for ids in load_default_partitions(shared / "data" / name)] == expected_sizes


def test_karpathy_splits_take_precedence_over_cocos_official_splits(tmp_path):
    names = [f"COCO_{'train' if index < 2 else 'val'}2014_{index:012}.jpg" for index in range(6)]
    for split, indices in {"train": range(2), "val": range(2, 6)}.items():
        images = [{"id": index, "file_name": names[index]} for index in indices]
        annotations = [{"image_id": index, "caption": "A dog."} for index in indices]
        write_json(tmp_path / f"captions_{split}2014.json", {"images": images, "annotations": annotations})
    (tmp_path / "karpathy_val_images.txt").write_text(names[4])
    (tmp_path / "karpathy_test_images.txt").write_text(names[5])
    assert load_default_partitions(tmp_path) == (names[:4], names[5:])


def test_source_without_splits_holds_out_whole_source_videos(tmp_path):
    clips = {f"{video:011}_{start}_99": ["A dog."] for video in range(300) for start in (1, 2)}
    source = write_json(tmp_path / "captions.json", clips)
    training_ids, test_ids = load_default_partitions(source)
    assert 40 <= len(test_ids) <= 80
    assert len(training_ids) + len(test_ids) == 600
    assert not {id[:11] for id in training_ids} & {id[:11] for id in test_ids}
    _, test_ids = load_default_partitions(source, test_fraction=0.5)
    assert 250 <= len(test_ids) <= 350


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"test": "train"}, "share 1 item"),
        ({"test": "val"}, "has no split 'val'. It has test, train"),
        ({"test_share": 0.001}, "too few items"),
        ({"test_share": 10}, "between 0 and 1"),
        ({"k": 0}, "at least 1"),
        ({"unit": "pair"}, "caption or image"),
    ],
)
def test_invalid_options_are_refused_before_any_output(tmp_path, options, message):
    rows = [{"id": name, "split": name, "caption": "A dog with a ball."} for name in ("train", "test")]
    with pytest.raises(ZsvcError, match=message):
        make_splits(write_json(tmp_path / "all.json", rows), tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_splits_json_of_another_program_is_not_replaced(tmp_path):
    splits_path = tmp_path / "splits.json"
    with pytest.raises(ZsvcError, match=r"splits\.json"):
        make_splits(write_json(splits_path, TEST_CAPTIONS), tmp_path)
    assert json.loads(splits_path.read_text()) == TEST_CAPTIONS
