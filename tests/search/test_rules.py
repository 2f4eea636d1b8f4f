import random

import pytest
import torch
from torch.nn.functional import normalize

from zsvc.search.choice import choose_sentence
from zsvc.search.keyframes import pick_keyframes
from zsvc.search.methods.clip_targets import ClipTargets
from zsvc.search.methods.token_rules import TokenRules
from zsvc.search.state import Sentence

CPU = torch.device("cpu")
TEXTS = ["", ".", " dog", " Dog", "dog", " cat", " 7", " a", " b", " c"]
RULES = TokenRules(TEXTS, 2.0, CPU)
FILLER = [0] * 10
PADDING = [5] * 3  # " cat", which no rule may read


def select_options(logits, context, generated_count, option_count):
    tokens = torch.tensor([context + PADDING])
    return RULES.select_options(
        logits, tokens, torch.tensor([len(context)]), torch.tensor([generated_count]), option_count
    )


def apply_rules(context, generated_count=1, logit=-10.0):
    options, logits = select_options(torch.full((1, len(TEXTS)), logit), context, generated_count, len(TEXTS))
    return {TEXTS[option]: value for option, value in zip(options[0].tolist(), logits[0].tolist(), strict=True)}


def test_a_repetition_in_any_case_or_spacing_has_its_logit_doubled_or_halved():
    assert [apply_rules([2])[text] for text in (" dog", "dog", " Dog", " cat")] == [-20, -20, -22, -10]
    assert apply_rules([2], logit=10.0)[" dog"] == 5
    assert apply_rules([2, *[0] * 15])[" dog"] == -20
    assert apply_rules([2, *[0] * 16])[" dog"] == -10


def test_digits_and_an_early_full_stop_are_banned():
    assert apply_rules([0])[" 7"] == apply_rules(FILLER[1:])["."] == -torch.inf
    assert apply_rules(FILLER)["."] == -10  # its bonus and its penalty cancel


def test_exactly_the_tokens_that_repeat_a_trigram_are_banned():
    generator = random.Random(0)
    words = [5, 7, 8]
    for _ in range(200):
        context = generator.choices(words, k=generator.randint(1, 12))
        expected = {context[i + 2] for i in range(len(context) - 2) if context[i : i + 2] == context[-2:]}
        logits = apply_rules(context)
        assert {token for token in words if logits[TEXTS[token]] == -torch.inf} == expected


def test_the_first_token_is_penalized_for_a_leading_space():
    assert [apply_rules([0], generated_count=0)[text] for text in ("dog", " dog")] == [-10, -12]


@pytest.mark.parametrize(("generated_count", "is_offered"), [(9, False), (10, True)])
def test_a_long_sentence_is_always_offered_the_full_stop(generated_count, is_offered):
    logits = torch.zeros(1, len(TEXTS))
    logits[0, RULES.stop_token] = -50
    options, _ = select_options(logits, FILLER, generated_count, 3)
    assert (RULES.stop_token in options) == is_offered


def test_a_frame_is_compared_with_the_last_keyframe():
    angles = torch.tensor([0, 0.3, 0.6, 0.9, 0.1])
    assert pick_keyframes(torch.stack([angles.cos(), angles.sin()], dim=1).numpy(), 0.9) == [0, 2, 4]


def test_a_target_averages_over_only_the_keyframes_of_its_own_row():
    torch.manual_seed(0)
    texts = normalize(torch.randn(2, 5, 8), dim=2)
    keyframes = [normalize(torch.randn(count, 8)) for count in (1, 3)]
    targets = ClipTargets(2, 8, CPU, "each", per_row=False)
    targets.set_keyframes(0, normalize(torch.randn(4, 8)))  # an earlier item in the slot
    for slot, frames in enumerate(keyframes):
        targets.set_keyframes(slot, frames)
    expected = [(100 * row @ frames.T).softmax(dim=0).mean(dim=1) for row, frames in zip(texts, keyframes, strict=True)]
    torch.testing.assert_close(targets.compute(texts), torch.stack(expected))


@pytest.mark.parametrize(("choose_by", "expected"), [("clip", 0), ("perplexity", 3), ("consensus", 1)])
def test_each_criterion_chooses_its_own_sentence(choose_by, expected):
    texts = ["red sky tonight", "a dog runs on grass", "a dog runs on sand", "thanks for watching"]
    sentences = [Sentence("", [], text, 5, -10.0 if index == 3 else -12.0) for index, text in enumerate(texts)]
    assert choose_sentence(sentences, [0.71, 0.70, 0.69, 0.5], choose_by) == expected
