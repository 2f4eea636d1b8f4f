"""BLEU, METEOR, ROUGE-L and CIDEr-D against pycocoevalcap, and with captions that break its wrappers."""

import gzip
import json
import random

import numpy as np
import pytest
from pycocoevalcap.bleu.bleu import Bleu
from pycocoevalcap.cider.cider import Cider
from pycocoevalcap.rouge.rouge import Rouge

from tests.evaluation.corpora import make_corpus, read_items, read_summary_rows, write_json
from zsvc import evaluate_captions
from zsvc.evaluation.metrics import METRICS, NGRAM, ngram
from zsvc.evaluation.metrics.java import Tokenizer

MAGIC = "data/metrics/magic_coco_outputs.json.gz"
AWKWARD_TEXTS = [
    *(f"A dog{mark}runs." for mark in ["\n", "\r", "\r\n", "\u2028", "\u2029", "\x85", "\x0b", "\x0c", "\x00", "\t"]),
    *["A dog ||| runs", "|||", "||||||| x |||", "SCORE ||| a ||| a", "EVAL ||| 1 2 3", "", " ", "...", "\n\n"],
    *['<a href="open', "<!-- a dog", "Vitamin C.", "\\", "一只狗 🐕", " ".join(["a very long road"] * 25)],
]


@pytest.fixture(scope="module")
def magic(shared, tmp_path_factory):
    return evaluate_captions(shared / MAGIC, tmp_path_factory.mktemp("magic"), metrics="ngram")


def test_the_golden_values_are_reproduced(shared, magic):
    golden = json.loads((shared / "golden/metrics.json").read_text())[MAGIC]
    items = golden.pop("items")
    assert magic.values == pytest.approx(golden, abs=1e-4)
    for row in read_summary_rows(magic).values():
        assert row["items"] == row["expected"] == items
        assert row["interval"][0] < row["value"] < row["interval"][1]


def test_awkward_texts_change_no_other_items_score(shared, magic, tmp_path):
    """With the whole file's document frequencies, even CIDEr on a sample equals CIDEr on the whole."""
    ordinary = json.loads(gzip.decompress((shared / MAGIC).read_bytes()))[: 2 * len(AWKWARD_TEXTS) + 1]
    awkward = [{"prediction": text, "captions": ["A dog runs."]} for text in AWKWARD_TEXTS]
    awkward += [{"prediction": "A dog runs.", "captions": [text, "A cat."]} for text in AWKWARD_TEXTS]
    mixed = [ordinary[-1]]
    for number, (bad, good) in enumerate(zip(awkward, ordinary, strict=False)):
        mixed += [{"split": "test", "image_name": f"awkward{number}", **bad}, good]
    result = evaluate_captions(
        write_json(tmp_path / "mixed.json", mixed), tmp_path, metrics="ngram", idf_from=shared / MAGIC
    )

    assert result.errors == {}
    actual, expected = read_items(result), read_items(magic)
    for item_id in (item["image_name"] for item in ordinary):
        assert [actual[item_id][name] for name in NGRAM] == pytest.approx(
            [expected[item_id][name] for name in NGRAM], abs=1e-9
        )
    assert all(np.isfinite(row[name]) and not row["failed"] for row in actual.values() for name in NGRAM)
    assert [actual[f"awkward{AWKWARD_TEXTS.index('')}"][name] for name in NGRAM] == pytest.approx([0] * 7, abs=1e-6)
    assert actual["awkward0"]["meteor"] == actual["awkward3"]["rouge_l"] == 1  # a line break is a space


def test_each_item_and_the_corpus_score_as_in_pycocoevalcap():
    captions, references = make_corpus(40)
    texts = [caption.lower().rstrip(".") for caption in captions.values()]
    reference_lists = [[text.lower().rstrip(".") for text in group] for group in references.values()]
    pycoco_inputs = dict(enumerate(reference_lists)), {n: [text] for n, text in enumerate(texts)}
    overall, item_scores = Bleu().compute_score(*pycoco_inputs, verbose=0)
    columns = ngram.compute_bleu_scores(texts, reference_lists)
    assert np.array([columns[name] for name in NGRAM[:4]]) == pytest.approx(np.array(item_scores), abs=1e-9)
    totals = columns["bleu_counts"].sum(axis=0)
    assert [METRICS[name].formula(totals) for name in NGRAM[:4]] == pytest.approx(overall)
    assert overall[3] != pytest.approx(columns["bleu4"].mean(), abs=1e-3)  # a corpus score is not a mean
    assert ngram.compute_rouge_scores(texts, reference_lists)["rouge_l"] == pytest.approx(
        Rouge().compute_score(*pycoco_inputs)[1]
    )
    cider = ngram.DocumentFrequencies(reference_lists).compute_scores(texts, reference_lists)["cider"]
    assert cider == pytest.approx(Cider().compute_score(*pycoco_inputs)[1])


def test_a_texts_tokens_do_not_depend_on_its_neighbours():
    generator = random.Random(0)
    pieces = [
        *AWKWARD_TEXTS[:-1],
        "Mr.",
        "U.S.",
        "A",
        "The",
        "<b",
        ">",
        "'",
        '"',
        "-->",
        "it's",
        "(",
        "1 1/2",
        "&amp;",
        "No.",
    ]
    texts = [
        generator.choice(["", " "]).join(generator.choices(pieces, k=generator.randint(1, 4))) for _ in range(1500)
    ]
    order = generator.sample(range(len(texts)), len(texts))
    tokens = Tokenizer()(texts)
    assert Tokenizer()([texts[index] for index in order]) == [tokens[index] for index in order]
