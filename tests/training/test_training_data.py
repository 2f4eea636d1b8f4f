"""What is loaded and validated before training: feature files, partitions, the vocabulary and the switcher."""

import json
from dataclasses import fields
from pathlib import Path
from typing import NamedTuple

import h5py
import numpy as np
import pytest
import torch

from testkit.servers import ROOT
from tests.training.synthetic_data import ANIMALS, OBJECTS, SyntheticDataset, format_tsv_line, make_settings
from zsvc.errors import ZsvcError
from zsvc.settings import Settings
from zsvc.settings.load import build_settings, read_config
from zsvc.settings.training import CaptionerSettings, FeatureSettings, LanguageSettings
from zsvc.training.data.preparation import prepare_training_data
from zsvc.training.data.switcher import Switcher, TaggedCaption
from zsvc.training.data.texts import load_texts
from zsvc.training.data.vocabulary import Vocabulary
from zsvc.training.features.extraction import Features
from zsvc.training.features.readers import FeatureKey, open_features
from zsvc.workflows.train import train_captioner


@pytest.fixture
def dataset(tmp_path):
    return SyntheticDataset(tmp_path)


def prepare_labeled_data(dataset, **overrides):
    settings = make_settings(class_names=dataset.class_names_path, **overrides)
    return prepare_training_data(dataset.hdf5_path, dataset.captions_path, None, settings)


class Switch(NamedTuple):
    words: list[str]  # before the switch
    features: Features
    position: int
    new_word: str
    new_regions: np.ndarray


def switch_all_captions(data, seed=0):
    rng = np.random.default_rng(seed)
    embeddings = torch.randn(len(data.vocabulary), 8)
    for item, captions in zip(data.items["training"], data.captions, strict=True):
        features = data.features.read(item.key)
        for caption in captions:
            tokens, regions = data.switcher.switch_noun(caption, features, embeddings, rng)
            (position,) = np.flatnonzero(np.not_equal(caption.tokens, tokens))
            words = [data.vocabulary.words[token] for token in caption.tokens]
            yield Switch(words, features, position, data.vocabulary.words[tokens[position]], regions)


def test_tsv_and_hdf5_readers_return_the_same_regions(dataset):
    tsv_reader = open_features(dataset.tsv_path, 2)
    hdf5_reader = open_features(dataset.hdf5_path, 2, dataset.class_names_path)
    for item in dataset.items:
        key = FeatureKey(item.id)
        for reader in (tsv_reader, hdf5_reader):
            np.testing.assert_array_equal(reader.read(key).captioner_input, item.regions[:2])
        assert tsv_reader.read(key).labels is None
        assert hdf5_reader.read(key).labels == item.labels[:2]


def test_coco_file_names_match_features_keyed_by_number(dataset):
    dataset.write_captions([{**row, "id": f"COCO_train2014_{int(row['id']):012}.jpg"} for row in dataset.rows])
    items = prepare_labeled_data(dataset).items["training"]
    assert [item.key.id for item in items] == [str(number) for number in range(1, 31)]


def test_switcher_replaces_one_noun_and_only_its_regions(dataset):
    all_regions = np.concatenate([item.regions for item in dataset.training_items])
    all_labels = np.concatenate([item.labels for item in dataset.training_items])
    for switch in switch_all_captions(prepare_labeled_data(dataset)):
        old_word = switch.words[switch.position]
        # The new word co-occurs with the kept noun in training.
        assert {old_word, switch.new_word} <= set(ANIMALS) or {old_word, switch.new_word} <= set(OBJECTS)
        assert not {"dog", "boat"} <= {switch.new_word, *switch.words} - {old_word}
        expected = switch.features.regions.copy()
        expected[np.array(switch.features.labels) == old_word] = all_regions[all_labels == switch.new_word].mean(axis=0)
        np.testing.assert_allclose(switch.new_regions, expected, atol=1e-6)


def test_switcher_without_labels_replaces_the_region_nearest_the_old_prototype(dataset):
    def compute_prototype(noun):
        return np.mean([item.regions.mean(axis=0) for item in dataset.training_items if noun in item.labels], axis=0)

    data = prepare_training_data(dataset.tsv_path, dataset.captions_path, None, make_settings())
    for switch in switch_all_captions(data):
        expected = switch.features.regions.copy()
        distances = np.linalg.norm(expected - compute_prototype(switch.words[switch.position]), axis=1)
        expected[distances.argmin()] = compute_prototype(switch.new_word)
        np.testing.assert_allclose(switch.new_regions, expected, atol=1e-6)


def test_neighbour_switcher_selects_a_word_adjacent_to_the_kept_noun(dataset):
    for switch in switch_all_captions(prepare_labeled_data(dataset, switcher="neighbour")):
        noun_positions = {index for index, word in enumerate(switch.words) if word in ANIMALS + OBJECTS}
        (kept_position,) = noun_positions - {switch.position}
        assert switch.new_word in (switch.words[kept_position - 1], switch.words[kept_position + 1])


def test_random_switcher_selects_from_the_whole_vocabulary(dataset):
    data = prepare_labeled_data(dataset, switcher="random")
    new_words = {switch.new_word for seed in range(3) for switch in switch_all_captions(data, seed)}
    assert new_words == {*ANIMALS, *OBJECTS, "a", "the", "is", "on"}


def test_switcher_selects_the_nearest_sentence_and_matches_labels_by_lemma():
    vocabulary = Vocabulary.from_captions([["dogs", "cat", "ball", "grass", "sky"]], 1)

    def make_item(noun, labels, feature_value):
        features = Features(None, np.full((len(labels), 2), feature_value, float), labels)
        return features, [TaggedCaption(vocabulary.encode([noun, "grass"]), [0, 1])]

    items = {
        "dogs": make_item("dogs", ["hot dog", "dog"], 1),
        "cat": make_item("cat", ["cat"], 2),
        "ball": make_item("ball", ["sports ball"], 3),
        "sky": make_item("sky", [""], 1),
    }
    switcher = Switcher(make_settings(), vocabulary, items.values())

    def switch_noun(noun, nearest_noun):
        embeddings = torch.randn(len(vocabulary), 8)
        embeddings[vocabulary.words.index(nearest_noun)] = embeddings[vocabulary.words.index(noun)] + 0.01
        features, (caption,) = items[noun]
        return switcher.switch_noun(caption, features, embeddings, np.random.default_rng(0))

    for nearest_noun, feature_value in (("cat", 2), ("ball", 3)):
        tokens, regions = switch_noun("dogs", nearest_noun)
        assert vocabulary.decode(tokens) == f"{nearest_noun} grass"
        assert regions[:, 0].tolist() == [1, feature_value]
    assert switch_noun("sky", "cat") is None


@pytest.mark.parametrize("switcher", ["combination", "random"])
def test_held_out_items_do_not_affect_the_vocabulary_pairs_or_prototypes(dataset, switcher):
    original = prepare_labeled_data(dataset, switcher=switcher, test_split="test")
    original.features._file.close()
    assert "zebra" not in original.vocabulary.words
    dog_token, boat_token, _ = original.vocabulary.encode(["dog", "boat"])
    assert boat_token not in original.switcher.cooccurring_nouns[dog_token]
    assert len(original.switcher.cooccurring_nouns[dog_token]) == 3

    with h5py.File(dataset.hdf5_path, "r+") as file:
        for row in dataset.rows:
            if row["split"] != "train":
                row["references"] = ["a dog and a cat and a giraffe"]
                file[f"{row['id']}_features"][:] = 1000
    dataset.write_captions(dataset.rows)
    modified = prepare_labeled_data(dataset, switcher=switcher, test_split="test")
    assert modified.vocabulary.words == original.vocabulary.words
    assert modified.switcher.cooccurring_nouns == original.switcher.cooccurring_nouns
    np.testing.assert_equal(modified.switcher.prototypes, original.switcher.prototypes)


def test_held_out_items_are_removed_from_a_source_without_splits(dataset, tmp_path):
    captions_path = tmp_path / "all.json"
    captions_path.write_text(json.dumps({f"{row['id']}.jpg": row["references"] for row in dataset.rows}))
    settings = make_settings(test_split="test")
    data = prepare_training_data(dataset.tsv_path, str(captions_path), dataset.captions_path, settings)
    assert {name: len(items) for name, items in data.items.items()} == {"training": 30, "validation": 8, "test": 2}
    assert "zebra" not in data.vocabulary.words

    settings = make_settings(validation_share=0.2, test_share=0.2)
    data = prepare_training_data(dataset.tsv_path, str(captions_path), None, settings)
    assert sorted(int(item.key.id) for items in data.items.values() for item in items) == list(range(1, 41))


def test_language_model_texts_come_from_splits_or_plain_text(dataset, tmp_path):
    assert [len(texts) for texts in load_texts(dataset.captions_path, None, LanguageSettings())] == [60, 16]
    text_path = tmp_path / "lines.txt"
    text_path.write_text("".join(f"a dog runs {index % 50} miles\n" for index in range(100)))
    training, validation = load_texts(str(text_path), None, LanguageSettings(validation_share=0.2))
    assert len(training) + len(validation) == 100
    assert validation and not set(training) & set(validation)


def truncate_file(path, size):
    Path(path).write_bytes(Path(path).read_bytes()[:size])
    return path


def replace_hdf5_array(dataset, name, array):
    with h5py.File(dataset.hdf5_path, "r+") as file:
        del file[name]
        if array is not None:
            file[name] = array
    return dataset.hdf5_path


def replace_third_tsv_line(dataset, line):
    lines = Path(dataset.tsv_path).read_text().splitlines(keepends=True)
    lines[2] = line
    Path(dataset.tsv_path).write_text("".join(lines))
    return dataset.tsv_path


ONES = np.ones((2, 12), np.float32)
# The expected message -> a function that corrupts a feature file and returns its path.
CORRUPTIONS = {
    "truncated or not HDF5": lambda dataset: truncate_file(dataset.hdf5_path, 5000),
    "line 1 has 5 tab-separated fields": lambda dataset: truncate_file(dataset.tsv_path, 30),
    "the item '3' is corrupt": lambda dataset: replace_third_tsv_line(dataset, format_tsv_line(3, ONES)[:-9] + "\n"),
    "num_boxes is 3": lambda dataset: replace_third_tsv_line(
        dataset, format_tsv_line(3, ONES).replace("\t2\t", "\t3\t")
    ),
    "the id '2' twice": lambda dataset: replace_third_tsv_line(dataset, format_tsv_line(2, ONES)),
    "'33' is corrupt: a feature is not a finite": lambda dataset: replace_hdf5_array(
        dataset, "33_features", np.full((3, 12), np.nan)
    ),
    "not rows × width": lambda dataset: replace_hdf5_array(dataset, "4_features", ONES[0]),
    "no features for 1 of the 30 training items: 7": lambda dataset: replace_hdf5_array(dataset, "7_features", None),
    "'3' has regions of width 5.*'1' has regions of width 12": lambda dataset: replace_third_tsv_line(
        dataset, format_tsv_line(3, ONES[:, :5])
    ),
    "needs 10 columns": lambda dataset: replace_hdf5_array(dataset, "4_cls_prob", ONES),
    "not found": lambda dataset: dataset.tsv_path + ".0",
    "it has no features.json": lambda dataset: str(Path(dataset.tsv_path).parent),
}


@pytest.mark.parametrize("message", CORRUPTIONS)
def test_invalid_features_fail_before_ray_starts(dataset, tmp_path, monkeypatch, message):
    monkeypatch.setattr("zsvc.workflows.train.ray_session", lambda _: pytest.fail("training started"))
    features_path = CORRUPTIONS[message](dataset)
    with pytest.raises(ZsvcError, match=message):
        train_captioner(features_path, dataset.captions_path, tmp_path / "model", class_names=dataset.class_names_path)
    assert not (tmp_path / "model").exists()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"validation_split": "train"}, "training and validation share 30 items"),
        ({"test_split": "val"}, "validation and test share"),
        ({"min_count": 1000}, "lower min_count"),
        ({"batch_size": 50}, "multiple of micro_batch"),
        ({"epoch": 3}, "Did you mean 'epochs'"),
    ],
)
def test_invalid_settings_are_reported_with_their_remedy(dataset, tmp_path, settings, message):
    with pytest.raises(ZsvcError, match=message):
        train_captioner(dataset.tsv_path, dataset.captions_path, tmp_path / "model", **settings)


def test_directory_with_another_programs_training_json_is_refused(dataset, tmp_path):
    manifest_path = tmp_path / "model/training.json"
    manifest_path.parent.mkdir()
    manifest_path.write_text('{"format_version": 1, "loss": 0.1}')
    with pytest.raises(ZsvcError, match="is not a model directory"):
        train_captioner(dataset.tsv_path, dataset.captions_path, manifest_path.parent)
    assert json.loads(manifest_path.read_text())["loss"] == 0.1


def test_skip_missing_omits_items_without_features(dataset):
    replace_hdf5_array(dataset, "7_features", None)
    assert len(prepare_labeled_data(dataset, skip_missing=True).items["training"]) == 29


@pytest.mark.parametrize("name", ["train_coco", "train_flickr8k"])
def test_job_configurations_select_the_full_cycle(name):
    settings = build_settings(CaptionerSettings, read_config(ROOT / f"jobs/{name}.yaml"))
    assert (settings.generator, settings.switcher) == ("transformer", "combination")


def test_docs_list_every_training_setting():
    page = (ROOT / "docs/training.md").read_text()
    names = {field.name for cls in (FeatureSettings, CaptionerSettings, LanguageSettings) for field in fields(cls)}
    assert not [name for name in names - {field.name for field in fields(Settings)} if f"`{name}`" not in page]
