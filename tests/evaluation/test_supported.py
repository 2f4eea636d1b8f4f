"""The `supported` metric."""

import json

import numpy as np
import pytest

from zsvc.evaluation.metrics.supported import count_content_words, is_supported

REFERENCES = ["A man slices two onions.", "The women are running in a kitchen"]


@pytest.mark.parametrize(
    ("caption", "expected"),
    [
        ("A man is slicing an onion.", True),
        ("SOME MEN ran into the woman's kitchen!", True),  # words of several references, in other inflections
        ("A man is slicing a carrot.", False),
        ("A manager slices onions.", False),
        ("", False),
        ("It is there.", False),
    ],
)
def test_every_content_word_must_occur_in_some_reference(caption, expected):
    assert is_supported(caption, REFERENCES) is expected


def test_content_words_exclude_function_words():
    assert count_content_words("A man is slicing an onion with his knife.") == 4


def test_one_human_reference_of_msrvtt_is_supported_by_the_others_two_times_in_five(shared):
    items = json.loads((shared / "data/msrvtt/references_tune.json").read_text()).values()
    results = [is_supported(texts[i], texts[:i] + texts[i + 1 :]) for texts in items for i in range(len(texts))]
    assert np.mean(results) == pytest.approx(0.40, abs=0.02)
