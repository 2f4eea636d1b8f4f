import random
import string

import numpy as np
import open_clip
import pytest
import torch
from torch.nn.functional import normalize

from zsvc import load_settings
from zsvc.media import decode
from zsvc.models import clip_tokens
from zsvc.models.catalog import fetch_clip_files, read_clip_config
from zsvc.models.clip import FastClipEncoder, OpenClipEncoder
from zsvc.models.clip_candidates import TableCandidateEncoder
from zsvc.models.encoders import load_encoder

WORDS = ["a", "Dog", "skate", "board", "it", "don", "McDonald", "NASA", "the", "zebra", "l", "café", "4", "o", "&amp"]
PIECES = ["'s", "'t", "'", "ing", "S", "board", ",", ".", "ll", " '", " ", "", "é", ";", " New York", "\n", "…", "7"]


def generate_continuations(seed, row_count):
    """Texts and suffixes with word pieces, apostrophes and mixed case. Some exceed CLIP's 77 tokens."""
    generator = random.Random(seed)

    def draw_suffix():
        if generator.random() < 0.4:
            return generator.choice(PIECES)
        return " " + generator.choice([str.upper, str])(generator.choice(WORDS))

    def draw_text():
        return "".join(draw_suffix() for _ in range(generator.choice([0, 1, 3, 8, 20, 55, 70])))

    return [(draw_text(), [draw_suffix() for _ in range(generator.randrange(25))]) for _ in range(row_count)]


@torch.no_grad()
def embed_with_open_clip(name, rows):
    location = f"local-dir:{fetch_clip_files(name).directory}"
    tokens = open_clip.get_tokenizer(location)([text + suffix for text, suffixes in rows for suffix in suffixes])
    return normalize(open_clip.create_model(location).eval().encode_text(tokens))


def assert_embeddings_equal(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("seed", range(3))
def test_shared_prefix_embeddings_match_open_clip(tiny, seed):
    clip = load_encoder(tiny["clip_model"])
    rows = generate_continuations(seed, 30)
    assert isinstance(clip, FastClipEncoder)
    assert_embeddings_equal(clip.embed_continuations(rows), embed_with_open_clip(tiny["clip_model"], rows))


def test_candidates_embedded_through_the_token_table_match_open_clip(tiny):
    token_texts = [*PIECES, *(f" {word}" for word in WORDS), "\N{COMBINING ACUTE ACCENT}"]
    texts = [text for text, _ in generate_continuations(4, 40)]
    texts += ["a " * count + "skate" for count in range(72, 78)]  # around the maximum length
    candidates = np.random.default_rng(0).permuted(np.tile(np.arange(len(token_texts)), (len(texts) + 2, 1)), axis=1)
    encoder = TableCandidateEncoder(load_encoder(tiny["clip_model"]), token_texts, len(token_texts))
    encoder.allocate(len(candidates) + 1)
    encoder.start(texts, torch.tensor(candidates))
    actual = encoder.finish(texts, candidates[: len(texts)])
    rows = [(text, [token_texts[token] for token in tokens]) for text, tokens in zip(texts, candidates, strict=False)]
    assert_embeddings_equal(actual.flatten(0, 1), embed_with_open_clip(tiny["clip_model"], rows))


def test_the_fast_tokenizer_matches_open_clip():
    generator = random.Random(0)
    reference = open_clip.SimpleTokenizer()
    parts = [*WORDS, *PIECES, *string.printable, "'re", "'VE", "’", "<end_of_text>", "antidisestablishment", "..."]
    parts += ["&", "<", "#", "lt", "38"]
    for _ in range(3000):
        text = "".join(generator.choices(parts, k=generator.randrange(6)))
        assert clip_tokens.encode(text) == reference.encode(text), text


def test_whole_texts_match_open_clip(tiny):
    texts = [text + suffix for text, suffixes in generate_continuations(9, 12) for suffix in suffixes]
    expected = embed_with_open_clip(tiny["clip_model"], [("", texts)])
    assert_embeddings_equal(load_encoder(tiny["clip_model"]).embed_texts(texts), expected)


def test_frames_match_open_clip(tiny):
    name = tiny["clip_model"]
    frames = np.random.default_rng(0).integers(256, size=(18, 224, 224, 3), dtype=np.uint8)
    reference = OpenClipEncoder(fetch_clip_files(name).directory, read_clip_config(name), torch.device("cpu"))
    assert_embeddings_equal(load_encoder(name).embed_frames(frames), reference.embed_frames(frames))


def test_the_real_model_is_close_to_float32_in_every_precision(shared):
    settings = load_settings("paper")
    rows = generate_continuations(5, 3) + generate_continuations(7, 4)
    frames = next(decode([str(shared / "data/awkward/hopper.jpg")], settings)).frames
    expected_texts = embed_with_open_clip(settings.clip_model, rows)
    float32_clip = load_encoder(settings.clip_model)
    assert_embeddings_equal(float32_clip.embed_continuations(rows), expected_texts)
    for precision in ("auto", "bfloat16"):
        clip = load_encoder(settings.clip_model, precision=precision)
        cosines = (clip.embed_continuations(rows) * expected_texts).sum(dim=1)
        assert cosines.mean() > 0.995 and cosines.min() > 0.98  # the worst is a random text of over 50 words
        assert (clip.embed_frames(frames) * float32_clip.embed_frames(frames)).sum() > 0.99
