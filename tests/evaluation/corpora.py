"""Small synthetic corpora, and helpers that write them and read their scores."""

import json
import random

import numpy as np
import pyarrow.parquet as pq
import pytest
from PIL import Image

from zsvc.cli.main import main

SUBJECTS = ["man", "woman", "dog", "cat", "boy", "girl", "horse", "bird"]
ACTIONS = ["sits on", "runs past", "looks at", "jumps over", "sleeps under", "stands near"]
OBJECTS = ["table", "fence", "car", "tree", "bench", "river", "house", "boat"]
FAST_METRICS = "bleu,rouge_l,cider"  # METEOR takes ten seconds to start


def make_corpus(item_count, seed=0):
    """Captions and references by id. A caption shares its subject, and often more, with its references."""
    generator = random.Random(seed)
    captions = {}
    references = {}
    for number in range(item_count):
        subject = generator.choice(SUBJECTS)
        action = generator.choice(ACTIONS)
        target = generator.choice(OBJECTS)
        references[f"clip{number}"] = [
            f"A {subject} {action} a {target}.",
            f"The {subject} {generator.choice(ACTIONS)} the {target} today.",
            f"A small {subject} {action} the {generator.choice(OBJECTS)}.",
        ]
        captions[f"clip{number}"] = f"A {subject} {action} a {generator.choice([target, generator.choice(OBJECTS)])}."
    return captions, references


def write_json(path, value):
    path.write_text(json.dumps(value))
    return str(path)


def write_image(path, seed):
    pixels = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), np.uint8)
    Image.fromarray(pixels).resize((64, 64)).save(path)
    return str(path)


def read_items(evaluation):
    return {row["id"]: row for row in pq.read_table(f"{evaluation.directory}/items.parquet").to_pylist()}


def read_summary_rows(evaluation, subset="all"):
    table = pq.read_table(f"{evaluation.directory}/summary.parquet")
    return {row["metric"]: row for row in table.to_pylist() if row["subset"] == subset}


def run_command(*arguments):
    """The exit status of `zsvc ARGUMENTS`: 0, or the message with which it failed."""
    with pytest.raises(SystemExit) as exit_info:
        main(list(map(str, arguments)))
    return exit_info.value.code
