"""The presets `default` and `fast`: with the real models for what they say, and with tiny ones for the rules."""

from dataclasses import replace

import numpy as np
import pytest
import skimage.data
import torch
from PIL import Image
from torch.nn.functional import normalize

from zsvc import ZsvcError, load_settings
from zsvc.models.encoders import load_encoder
from zsvc.models.language import LanguageModel
from zsvc.runtime.captioners import crops_frames, fetch_models
from zsvc.search.bank import Bank
from zsvc.search.events.captioner import EventCaptioner
from zsvc.search.events.claims import ClaimChecker
from zsvc.search.events.embeddings import load_text_embeddings
from zsvc.search.events.inventory import SUBJECTS, load_nouns, load_topics, parse_topics
from zsvc.search.events.method import EventMethod
from zsvc.search.events.ranking import gather_evidence, rank_sentences
from zsvc.search.events.records import Item
from zsvc.text import split_words

SETTINGS = load_settings()
TOPICS = parse_topics("""
# Animals
= an animal is {sitting, playing}
{*an animal, a dog, a rabbit} is {sitting on a couch, looking at the camera, eating}
# Work
= @adult is working
@adult is {painting a wall, using a saw}
""")


def caption_items(method, items):
    choices = method.start_retrieval(items)()
    return [choice or method.caption_by_generation([item])[0] for item, choice in zip(items, choices, strict=True)]


@pytest.fixture(scope="module")
def encoder():
    return load_encoder(SETTINGS.clip_model, precision="auto")


@pytest.fixture(scope="module")
def model():
    return LanguageModel.load(SETTINGS.language_model, precision="auto")


@pytest.fixture(scope="module")
def photographs(encoder):
    names = ("cat", "coffee", "astronaut")
    frames = [np.asarray(Image.fromarray(getattr(skimage.data, name)()).resize((224, 224))) for name in names]
    return {name: Item(name, 0, True, vector) for name, vector in zip(names, encoder.embed_frames(frames), strict=True)}


@pytest.fixture(scope="module")
def retrieval(encoder):
    return EventMethod(SETTINGS, encoder, load_topics(), load_nouns())


def test_retrieval_names_what_a_photograph_shows_and_is_unsure_of_noise(retrieval, photographs):
    noise = Item("noise", 0, True, normalize(torch.randn(768, generator=torch.Generator().manual_seed(0)), dim=0))
    *choices, noise_choice = retrieval.start_retrieval([*photographs.values(), noise])()
    for nouns, choice in zip(({"cat"}, {"coffee"}, {"astronaut", "woman"}), choices, strict=True):
        assert not nouns.isdisjoint(split_words(choice.caption))
        assert choice.sentences[0]["text"] == choice.caption and len(choice.sentences) == SETTINGS.sentences
    assert 0 < noise_choice.confidence < choices[0].confidence < 1


def test_an_image_is_captioned_without_an_auxiliary_verb(retrieval, photographs):
    (choice,) = retrieval.start_retrieval([replace(photographs["cat"], is_video=False)])()
    assert "cat" in choice.caption and " is " not in choice.caption


def test_a_general_word_replaces_specific_ones_that_are_equally_likely(retrieval):
    index = retrieval.index

    def choose_among(texts):
        indices = torch.tensor([[index.texts.index(text) for text in texts]])
        neighbours = retrieval.find_neighbours([Item("", 0, True, index.vectors[indices[0]].mean(dim=0))], [[]])
        neighbours = replace(neighbours, indices=indices, weights=torch.full(indices.shape, 1 / len(texts)))
        ranking = rank_sentences(
            index, ClaimChecker(index, SETTINGS.clip_weight), neighbours, gather_evidence(index, neighbours)
        )
        return index.texts[ranking.pool[0, ranking.utility[0].argmax()]]

    assert choose_among(["a woman is eating a banana"]) == "a woman is eating a banana"
    foods = ("a banana", "a burger", "cake", "soup")
    events = [f"{subject} is eating {food}" for subject in SUBJECTS["person"] for food in foods]
    assert choose_among(events) in ("a person is eating food", "a person is eating")


def test_the_shipped_embeddings_are_the_encoders(encoder):
    texts = ["a dog is barking", "a hedgehog", "a person is peeling a potato"]
    assert (load_text_embeddings(encoder, texts) * encoder.embed_texts(texts)).sum(dim=1).min() > 0.995


def test_generation_writes_the_noun_that_the_inventory_lacks_and_only_then(encoder, model, photographs, retrieval):
    method = EventMethod(SETTINGS, encoder, TOPICS, load_nouns(), model)
    assert method.start_retrieval([photographs["cat"]])() == [None]
    (choice,) = method.caption_by_generation([photographs["cat"]])
    assert {"cat", "kitten"} & set(split_words(choice.caption))
    complete = EventMethod(SETTINGS, encoder, load_topics(), load_nouns(), model)
    assert complete.start_retrieval([photographs["cat"]])() == retrieval.start_retrieval([photographs["cat"]])()


def test_evolution_moves_the_later_samples_toward_the_retrieved_sentences(encoder, model, photographs):
    def count_retrieved_samples(learning_rate):
        settings = replace(SETTINGS, learning_rate=learning_rate, generations=5, choose_by="perplexity")
        method = EventMethod(settings, encoder, TOPICS, load_nouns(), model)
        items = [photographs["cat"]]
        batch, _ = method.writer.make_batch(items, method.find_neighbours(items, [[]]))
        targets = [words for words, _ in batch.targets[0]]
        later_samples = method.writer.generator.generate(batch)[0][SETTINGS.sentences // 2 :]
        return sum(sample.words in targets for sample in later_samples)

    assert count_retrieved_samples(0.08) > count_retrieved_samples(0)


def test_examples_set_the_grammar_and_prompts_begin_the_caption(encoder, model, photographs):
    examples = ("The old woman waters her roses.", "The goat climbs a steep rock.", "The boy folds his shirt.")
    items = [photographs["cat"]]
    styled = EventMethod(replace(SETTINGS, examples=examples, sentences=4), encoder, load_topics(), load_nouns(), model)
    (choice,) = caption_items(styled, items)
    assert choice.caption.startswith("The ") and "cat" in choice.caption
    prompted = replace(SETTINGS, prompts=("A close view of",), sentences=2)
    (choice,) = caption_items(EventMethod(prompted, encoder, load_topics(), load_nouns(), model), items)
    assert choice.caption.startswith("A close view of ") and "cat" in choice.caption


@pytest.fixture(scope="module")
def tiny_models(tiny):
    return load_encoder(tiny["clip_model"]), LanguageModel.load(tiny["language_model"])


def make_random_items(count):
    vectors = normalize(torch.randn(count, 32, generator=torch.Generator().manual_seed(0)))
    return [Item(str(index), 0, bool(index % 2), vector) for index, vector in enumerate(vectors)]


@pytest.mark.parametrize(
    "overrides", [{}, {"prompts": ["Look:"], "keep_prompt": False}, {"examples": ["A naked dog paints, and eats."]}]
)
def test_no_sentence_has_a_blocked_word(tiny, tiny_models, overrides):
    settings = load_settings(**tiny, **overrides, blocked_words=["dog", "paint"], max_tokens=8)
    encoder, model = tiny_models
    for choice in caption_items(EventMethod(settings, encoder, TOPICS, load_nouns(), model), make_random_items(12)):
        words = {word for sentence in choice.sentences for word in split_words(sentence["text"])}
        assert words and words.isdisjoint({"dog", "dogs", "painting", "paints", "naked"})
        assert choice.caption.endswith(".") and not choice.caption.startswith("Look")


def test_blocking_every_sentence_is_refused(tiny, tiny_models):
    with pytest.raises(ZsvcError, match="blocked_words"):
        EventMethod(load_settings(**tiny, blocked_words=["is"]), tiny_models[0], TOPICS, load_nouns())


def test_a_banks_caption_is_taken_unless_it_has_a_name(tiny, tiny_models):
    texts = ["obama is juggling torches", "a clown is juggling torches"]
    rows = torch.tensor([0, 0, 0, 1, 1])
    bank = Bank(texts, tiny_models[0].embed_texts(texts), rows, lambda id: [])
    method = EventMethod(load_settings(**tiny), tiny_models[0], TOPICS, load_nouns(), bank=bank)
    choices = caption_items(method, make_random_items(2))
    assert {(choice.caption, choice.origin) for choice in choices} == {("A clown is juggling torches.", "bank")}


def test_in_float32_a_caption_does_not_depend_on_the_batch(tiny):
    frames = np.random.default_rng(0).integers(256, size=(5, 2, 224, 224, 3), dtype=np.uint8)

    def caption_frames(batch_size, order):
        settings = load_settings(**tiny, precision="float32", batch_size=batch_size, prompts=["A view of", "Here"])
        service = EventCaptioner(settings)
        futures = {index: service.submit(str(index), frames[index], [0, 1], True) for index in order}
        results = {index: (future.result().caption, future.result().confidence) for index, future in futures.items()}
        service.close()
        return results

    assert caption_frames(1, range(5)) == caption_frames(4, [3, 0, 4, 2, 1])


def test_the_presets_sampling_and_encoder_give_way_to_the_users_choices():
    assert (SETTINGS.frames_per_segment, crops_frames(SETTINGS)) == (6, False)
    assert load_settings(fps=1).frames_per_segment is None
    for settings in (load_settings(method="published"), load_settings("paper")):
        assert "clip_224.openai" in settings.clip_model and settings.frames_per_segment is None
    assert fetch_models(load_settings("fast")).keys() == {"clip", "inventory"}
