"""A small synthetic dataset whose features determine its captions, in each published format that zsvc reads."""

import base64
import itertools
import json
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import h5py
import numpy as np

from zsvc.settings.training import CaptionerSettings

ANIMALS = ["dog", "cat", "horse", "bird"]
OBJECTS = ["table", "bench", "car", "boat"]
CLASSES = [*ANIMALS, *OBJECTS, "zebra"]
FEATURE_WIDTH = 12
SMALL_SETTINGS = {
    "width": 16,
    "heads": 2,
    "head_width": 8,
    "layers": 2,
    "feed_forward": 16,
    "memory_slots": 2,
    "min_count": 1,
    "batch_size": 16,
    "micro_batch": 8,
    "learning_rate": 0.01,
    "warmup_steps": 5,
    "beams": 3,
    "max_tokens": 9,
    "epochs": 2,
    "max_regions": 6,
}


def make_settings(**overrides):
    return replace(CaptionerSettings(**SMALL_SETTINGS), **overrides)


class SyntheticItem(NamedTuple):
    id: str
    split: str
    captions: list[str]
    labels: list[str]
    regions: np.ndarray


def generate_items():
    """Only the test split has a zebra, or a dog on a boat."""
    pairs = [pair for pair in itertools.product(ANIMALS, OBJECTS) if pair != ("dog", "boat")]
    pairs_by_split = {"train": pairs * 2, "val": pairs[::2], "test": [("dog", "boat"), ("zebra", "bench")]}
    numbers = itertools.count(1)
    for split, split_pairs in pairs_by_split.items():
        for animal, object_name in split_pairs:
            number = next(numbers)
            captions = [f"A {animal} on a {object_name}.", f"The {animal} is on the {object_name}"]
            labels = [animal, object_name, animal][: 2 + number % 2]
            one_hot = np.eye(FEATURE_WIDTH)[[CLASSES.index(label) for label in labels]]
            noise = np.random.default_rng(number).normal(0, 0.05, one_hot.shape)
            yield SyntheticItem(str(number), split, captions, labels, (3 * one_hot + noise).astype(np.float32))


def format_tsv_line(id, regions):
    boxes = base64.b64encode(np.zeros((len(regions), 4), np.float32).tobytes()).decode()
    features = base64.b64encode(regions.tobytes()).decode()
    return f"{id}\t640\t480\t{len(regions)}\t{boxes}\t{features}\r\n"


class SyntheticDataset:
    def __init__(self, directory):
        self.captions_path = str(directory / "captions.jsonl")
        self.hdf5_path = str(directory / "features.hdf5")
        self.tsv_path = str(directory / "features.tsv")
        self.class_names_path = str(directory / "classes.txt")
        self.items = list(generate_items())
        self.training_items = [item for item in self.items if item.split == "train"]
        self.rows = [{"id": item.id, "split": item.split, "references": item.captions} for item in self.items]

        self.write_captions(self.rows)
        Path(self.class_names_path).write_text("".join(f"{name},synonym\n" for name in CLASSES))
        tsv_lines = [format_tsv_line(item.id, item.regions) for item in self.items]
        Path(self.tsv_path).write_text("".join(tsv_lines), newline="")
        one_hot = np.eye(len(CLASSES) + 1)
        with h5py.File(self.hdf5_path, "w") as file:
            for item in self.items:
                file[f"{item.id}_features"] = item.regions
                class_indices = [CLASSES.index(label) + 1 for label in item.labels]
                # The background class has the highest probability.
                file[f"{item.id}_cls_prob"] = 0.3 * one_hot[class_indices] + 0.7 * one_hot[0]

    def write_captions(self, rows):
        Path(self.captions_path).write_text("".join(f"{json.dumps(row)}\n" for row in rows))
