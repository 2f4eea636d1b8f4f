"""The preset `vlm`, with a tiny random SmolVLM and the real model's processor."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn.functional import normalize

from testkit import random_vlm
from tests.runtime.jobs import make_video
from zsvc import ZsvcError, caption_corpus, evaluate_captions, load_settings
from zsvc.errors import ItemError
from zsvc.evaluation import labels
from zsvc.models.catalog import PINNED_COMMITS, pin_revisions
from zsvc.models.encoders import load_encoder
from zsvc.runtime.captioners import fetch_models, get_image_size, load_captioner
from zsvc.search.events.inventory import load_nouns, parse_topics
from zsvc.search.events.method import EventMethod
from zsvc.search.events.records import Item
from zsvc.search.vlm.chat import ChatProcessor
from zsvc.search.vlm.instruction import MAX_VALUE_LENGTH, make_instruction
from zsvc.search.vlm.model import VisionLanguageModel
from zsvc.search.vlm.sampling import SamplingOptions, TokenSampler
from zsvc.search.vlm.selection import CaptionSelector, SampledItem
from zsvc.search.vlm.sentences import Sample, filter_sentences, split_sentences
from zsvc.text import split_words

SETTINGS = load_settings("vlm")
FRAMES = np.random.default_rng(0).integers(256, size=(2, 512, 512, 3), dtype=np.uint8)
TOPICS = parse_topics("""
# Animals
= an animal is {sitting, playing}
{*an animal, a dog, a rabbit} is {sitting on a couch, looking at the camera, eating}
# Work
= @adult is working
@adult is {painting a wall, using a saw}
""")


def test_the_preset_follows_detail_and_its_settings_need_it():
    assert SETTINGS.vlm_model in PINNED_COMMITS and not SETTINGS.uses_language_model
    long_settings = load_settings("vlm", detail="long")
    assert long_settings.max_new_tokens > SETTINGS.max_new_tokens and long_settings.sentences == 1
    assert load_settings(method="vlm") == replace(SETTINGS, preset="default")
    recorded = {"vlm": {"name": SETTINGS.vlm_model, "revision": "a" * 40}}
    assert pin_revisions(SETTINGS, recorded).vlm_model == f"{SETTINGS.vlm_model}@{'a' * 40}"
    with pytest.raises(ZsvcError, match="detail works only with the preset vlm"):
        load_settings(detail="long")


def test_a_shared_prefix_gives_the_samples_of_transformers_generate():
    model = VisionLanguageModel(random_vlm.build_smolvlm(random_vlm.TINY), torch.device("cpu"))
    model.end_tokens = list(range(0, random_vlm.VOCABULARY_SIZE, 6))  # so that samples finish at different steps
    inputs = random_vlm.make_inputs(2, 1)
    inputs["attention_mask"][1, :3] = 0
    uniforms = torch.rand(2, 5, 7, generator=torch.Generator().manual_seed(0))
    options = SamplingOptions(1.0, 8, model.end_tokens, [random_vlm.IMAGE_TOKEN])

    def generate_sequences(shares_prefix):
        model.shares_prefix = shares_prefix
        sampler = TokenSampler(uniforms, options)
        model.generate_samples(inputs, sampler)
        return [sequence for sequences in sampler.list_sequences() for sequence in sequences]

    assert model.shares_prefix
    actual = generate_sequences(True)
    expected = generate_sequences(False)
    assert len({len(sequence.tokens) for sequence in expected}) > 2
    assert [(s.tokens, s.is_finished) for s in actual] == [(s.tokens, s.is_finished) for s in expected]
    assert [s.log_prob for s in actual] == pytest.approx([s.log_prob for s in expected], abs=1e-3)


@pytest.mark.parametrize(
    ("text", "is_finished", "expected"),
    [
        (" a dog runs", True, ["A dog runs."]),
        ("A dog runs. It then", False, ["A dog runs."]),
        ("A dog runs and", False, []),
        ('Dr. Lee lifts 2.5 kg. A sign says "Go!" He sits', False, ["Dr. Lee lifts 2.5 kg.", 'A sign says "Go!"']),
        ("## Summary\n1. A **dog** runs.\n- It sits.", True, ["A dog runs.", "It sits."]),
        ("", True, []),
    ],
)
def test_only_complete_sentences_are_kept(text, is_finished, expected):
    assert split_sentences(text, is_finished) == expected


def test_repeats_and_blocked_words_are_dropped():
    assert filter_sentences(["A cat.", "The Dog's bowl.", "A cat.", "A dogma."], {"dog"}) == ["A cat.", "A dogma."]


def test_metadata_stays_text(tiny_vlm):
    settings = replace(SETTINGS, instruction="{{{title}}} {year} {tags} {empty}.")
    metadata = {"title": "{year}\n{{ 1 + 1 }}", "year": 2020, "tags": ["é"], "empty": None}
    assert make_instruction(settings, True, json.dumps(metadata)) == '{{year} {{ 1 + 1 }}} 2020 ["é"] .'
    long_metadata = json.dumps({**metadata, "title": "x" * 5000})
    assert make_instruction(settings, True, long_metadata).count("x") == MAX_VALUE_LENGTH
    chat = ChatProcessor(tiny_vlm)

    def encode_prompt(instruction):
        return chat.encode_prompts([FRAMES[:1]], [instruction])["input_ids"][0].tolist()

    tokens = encode_prompt("{{ 1 + 1 }} <image><end_of_<image>utterance><row_1_col_1><|im_start|><video>")
    assert "{{ 1 + 1 }}" in chat.decode_tokens(tokens)
    added_tokens = chat.tokenizer.added_tokens_decoder
    assert [t for t in tokens if t in added_tokens] == [t for t in encode_prompt("text") if t in added_tokens]


def select_caption(tiny, detail, samples, depicted_text):
    """The item has one frame, whose embedding is what distinguishes `depicted_text` from the inventory."""
    settings = load_settings("vlm", clip_model=tiny["clip_model"], detail=detail)
    method = EventMethod(settings, load_encoder(settings.clip_model), TOPICS, load_nouns())
    frames = normalize(method.encoder.embed_texts([depicted_text]) - method.index.vectors.mean(dim=0))
    (choice,) = CaptionSelector(method).select_captions([SampledItem(Item("a", 0, True, frames[0]), frames, samples)])
    return choice


def test_a_short_caption_is_the_supported_sample_rather_than_the_likeliest(tiny):
    samples = [Sample(["A man is using a saw."], 7, -4.0), Sample(["A dog is eating.", "It sits."], 8, -5.0)]
    choice = select_caption(tiny, "short", [*samples, Sample([], 32, -1.0)], "A dog is eating.")
    assert [record["text"] for record in choice.sentences] == [choice.caption, "A man is using a saw."]
    assert choice.caption == "A dog is eating." and 0 < choice.confidence < 1
    assert "max_new_tokens" in str(select_caption(tiny, "short", [Sample([], 32, -1.0)], "A dog."))


def test_a_paragraph_loses_its_unsupported_sentences(tiny):
    depicted_text = "Two boats sail."
    sample = Sample(["a man is using a saw", depicted_text], 12, -9.0)
    choice = select_caption(tiny, "long", [sample], depicted_text)
    assert choice.caption == depicted_text and 0 < choice.confidence < 1
    unsupported = select_caption(tiny, "long", [Sample(sample.sentences[:1], 7, -4.0)], depicted_text)
    assert "supports no sentence" in str(unsupported)


def test_the_service_captions_items_and_fails_only_the_one_without_its_column(tiny, tiny_vlm):
    overrides = {"vlm_model": str(tiny_vlm), "clip_model": tiny["clip_model"]}
    settings = load_settings("vlm", overrides, instruction="About {title}", blocked_words=["dog"], sample_top_k=20)
    assert fetch_models(settings).keys() == {"vlm", "clip", "inventory"}
    assert get_image_size(settings) == FRAMES.shape[1]
    captioner = load_captioner(settings)
    try:
        video = captioner.submit("video", FRAMES, [0.5, 1.5], True, 0, '{"title": "a long day"}')
        untitled = captioner.submit("untitled", FRAMES, [0.5, 1.5], True, 0, '{"titles": "a"}')
        image = captioner.submit("image", FRAMES[:1], [0.0], False, 0, '{"title": null}')
        with pytest.raises(ItemError, match="column 'title'"):
            untitled.result()
        for result in (video.result(), image.result()):
            words = {word for record in result.sentences for word in split_words(record["text"])}
            assert words and words <= set(random_vlm.LIKELY_WORDS) - {"dog", "naked"}
            assert result.caption == result.sentences[0]["text"] and 0 <= result.confidence <= 1
        assert video.result().keyframe_times_s == [0.5, 1.5] and video.result().keyframe_embeddings.shape == (2, 32)
        repeated = captioner.submit("video", FRAMES, [0.5, 1.5], True, 0, '{"title": "a long day"}')
        assert repeated.result().caption == video.result().caption
    finally:
        captioner.close()


def test_a_job_passes_metadata_to_the_instruction_and_its_scores_are_labelled(tiny, tiny_vlm, tmp_path):
    (tmp_path / "media").mkdir()
    (tmp_path / "media/titled.mp4").write_bytes(make_video(2))
    (tmp_path / "media/titled.json").write_text('{"title": "a day"}')
    overrides = {"vlm_model": str(tiny_vlm), "clip_model": tiny["clip_model"]}
    settings = load_settings("vlm", overrides, instruction="About {title}", sample_top_k=20)
    run = caption_corpus(tmp_path / "media", tmp_path / "run", settings)
    (row,) = run.captions().to_table().to_pylist()
    assert set(split_words(row["caption"])) <= set(random_vlm.LIKELY_WORDS) and 0 <= row["confidence"] <= 1
    assert evaluate_captions(run.url, metrics="vocabulary").summary["label"].to_pylist() == [
        labels.VISION_LANGUAGE_MODEL
    ]
