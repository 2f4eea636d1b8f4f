import math
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tools.inventory import find_faults, find_sentence_faults
from zsvc.search.events.consensus import Consensus, sum_by_key
from zsvc.search.events.embeddings import SHIPPED_PATH
from zsvc.search.events.inventory import expand_template, generalize_subject, parse_topics
from zsvc.search.events.lexicon import correct_articles, list_blocked_words


def test_the_inventory_is_well_formed_and_its_embeddings_are_shipped():
    assert find_faults() == []
    assert SHIPPED_PATH.stat().st_size < 20e6


@pytest.mark.parametrize("text", ["a apple is red", "a man is sitting on", "a a dog", "a naked man", "a {dog}"])
def test_a_malformed_sentence_is_reported(text):
    assert find_sentence_faults(text)


def test_a_template_expands_over_choices_and_subjects_in_agreement():
    events = {
        event.text: event
        for variants in expand_template("@anyone is washing his {*pet, dog} {-, outside}")
        for event in variants
    }
    assert len(events) == 7 * 2 * 2
    event = events["a girl is washing her dog outside"]
    assert event.anchor == "a person is washing their dog outside"
    assert event.general_text == "a girl is washing her pet"
    assert generalize_subject(event) == event.anchor
    assert generalize_subject(events["a group of people are washing their pet"]) == "people are washing their pet"


def test_a_summary_takes_the_subject_of_the_sentence_that_implies_it():
    (topic,) = parse_topics("# Cooking [video]\n= @adult is cooking\n= a plate of food\n@cook is frying eggs")
    assert topic.medium == "video"
    assert topic.list_summaries("a woman") == ["a woman is cooking", "a plate of food"]
    assert topic.list_summaries("a chef") == ["a person is cooking", "a plate of food"]


def test_articles_and_blocked_inflections():
    assert correct_articles("a onion and an unicycle for a hour") == "an onion and a unicycle for an hour"
    assert {"mice", "running", "ran"} <= list_blocked_words(["Mouse", "run"])


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 9)), min_size=1, max_size=30))
def test_sum_by_key_equals_a_counter(pairs):
    totals = Counter()
    for key, value in pairs:
        totals[key] += value
    keys, values = torch.tensor(pairs).T[:, None]
    assert sum_by_key(keys, values.float())[0].tolist() == [totals[key] for key, _ in pairs]


@settings(derandomize=True, max_examples=25, deadline=None)
@given(st.lists(st.lists(st.integers(1, 7), min_size=1, max_size=6, unique=True), min_size=2, max_size=6))
def test_agreement_equals_the_weighted_cosine_of_tf_idf_ngrams(sentences):
    def list_ngrams(words, order):
        return [tuple(words[start : start + order]) for start in range(len(words) - order + 1)]

    def make_vector(words, order):
        documents = [list_ngrams(sentence, order) for sentence in sentences]
        ngrams = list_ngrams(words, order)
        weights = [math.log(2 * len(documents) / sum(ngram in document for document in documents)) for ngram in ngrams]
        return {ngram: weight / math.hypot(*weights) for ngram, weight in zip(ngrams, weights, strict=True)}

    def compute_similarity(first, second):
        pairs = [(make_vector(first, order), make_vector(second, order)) for order in (1, 2, 3, 4)]
        return sum(weight * other.get(ngram, 0) for vector, other in pairs for ngram, weight in vector.items()) / 4

    votes = np.random.default_rng(0).dirichlet(np.ones(len(sentences)))
    expected = [votes @ [compute_similarity(words, other) for other in sentences] for words in sentences]
    padded = torch.tensor([words + [0] * (6 - len(words)) for words in sentences])
    consensus = Consensus(padded, torch.arange(len(sentences)), torch.device("cpu"))
    actual = consensus.compute_agreement(padded[None], torch.tensor(votes[None]).float())
    assert actual[0].tolist() == pytest.approx(expected, abs=1e-5)
