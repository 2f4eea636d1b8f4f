from dataclasses import fields, replace

import pytest
import torch
from torch.nn.functional import normalize
from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel

from testkit.reference_baselines import ReferenceZeroCap, StockModels, list_forbidden_tokens, run_reference_magic
from zsvc import load_settings
from zsvc.models.encoders import load_encoder
from zsvc.models.language import LanguageModel
from zsvc.runtime.captioners import fetch_models
from zsvc.search.engine import Engine
from zsvc.search.methods import build_method, load_method
from zsvc.search.methods.zerocap import FORBIDDEN_PATTERN
from zsvc.search.state import SearchRequest
from zsvc.settings.baselines import BASELINE_PRESETS
from zsvc.settings.method import MethodSettings

CPU = torch.device("cpu")
LIKELY_TOKENS = [".", ",", "7", "ing", "s", "Ġdog", "Ġa", "ĠThe", "Ġred", "Ġrun", "Ġon", "ĠParis", "Ġthe", "er", "Ġcat"]


def write_language_model(directory, logit_biases, added_tokens=()):
    """A random model with raw logits of both signs, biased toward a few tokens so that every rule applies."""
    tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2")
    tokenizer.add_tokens(list(added_tokens))
    torch.manual_seed(0)
    shape = {"n_layer": 2, "n_head": 2, "n_embd": 32, "vocab_size": len(tokenizer)}
    model = GPT2LMHeadModel(GPT2Config(**shape, initializer_range=0.3, tie_word_embeddings=False)).requires_grad_(False)
    # Channel 0 is constant, so its weights are a bias on the logits.
    model.transformer.ln_f.weight[0] = 0
    model.transformer.ln_f.bias[0] = 1
    model.lm_head.weight[:, 0] = -12
    for token, bias in (dict.fromkeys(LIKELY_TOKENS, 0) | logit_biases).items():
        model.lm_head.weight[tokenizer.convert_tokens_to_ids(token), 0] = bias
    model.save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return str(directory)


class ModelPair:
    """The same weights, loaded by the stock libraries and by zsvc."""

    def __init__(self, language_model, clip_model):
        self.names = {"language_model": language_model, "clip_model": clip_model}
        self.stock = StockModels(language_model, clip_model)
        self.model = LanguageModel.load(language_model)
        self.clip = load_encoder(clip_model)

    def build_engine(self, preset, **overrides):
        settings = load_settings(preset, **self.names, **{"batch_size": 2} | overrides)
        return Engine(build_method(settings, self.model, self.clip), settings, CPU)


@pytest.fixture(scope="module")
def untuned(tiny, tmp_path_factory):
    return ModelPair(write_language_model(tmp_path_factory.mktemp("untuned"), {".": 1.5}), tiny["clip_model"])


@pytest.fixture(scope="module")
def tuned(tiny, tmp_path_factory):
    """With the two tokens that the published MAGIC checkpoint adds."""
    added_tokens = ["<-start_of_text->", "<-pad->"]
    directory = write_language_model(tmp_path_factory.mktemp("tuned"), {"<|endoftext|>": 2}, added_tokens)
    return ModelPair(directory, tiny["clip_model"])


def make_requests(count):
    """With 1, 2, 3 and 4 keyframes in turn."""
    generator = torch.Generator().manual_seed(2)
    return [
        SearchRequest(str(index), normalize(torch.randn(1 + index % 4, 32, generator=generator)))
        for index in range(count)
    ]


@pytest.mark.parametrize(
    ("overrides", "reference_options"),
    [
        ({}, {}),
        (
            {"zerocap_frames": "mean", "zerocap_repetition_penalty": 2, "zerocap_end_factor": 1.5, "prompts": "A"},
            {"average_frames": True, "repetition_penalty": 2, "end_factor": 1.5, "prompt": "A"},
        ),
    ],
    ids=["published", "options"],
)
def test_zerocap_matches_the_reference(untuned, overrides, reference_options):
    reference = ReferenceZeroCap(untuned.stock, candidate_count=12, max_tokens=5, **reference_options)
    engine = untuned.build_engine("zerocap", candidates=12, max_tokens=5, **overrides)
    requests = make_requests(3)
    beam_scores = {}
    step = engine.method.step

    def step_and_record_scores(rows):
        step(rows)
        for slot, row in enumerate(rows):
            beam_scores[row.request] = [beam.score for beam in engine.method.beams[slot]]

    engine.method.step = step_and_record_scores
    beam_lengths = set()
    for request, result in zip(requests, engine.run(requests), strict=True):
        beams = reference.search(request.keyframes)
        expected_texts = [untuned.stock.decode(reference.prompt_tokens[1:] + beam.tokens) for beam in beams]
        assert [sentence["text"] for sentence in result.sentences] == expected_texts
        assert beam_scores[request] == pytest.approx([beam.score for beam in beams], abs=2e-3)
        log_probs = [sentence["log_prob"] for sentence in result.sentences]
        assert log_probs == pytest.approx([beam.log_prob for beam in beams], abs=1e-3)
        assert result.caption == reference.choose_caption(beams, request.keyframes)
        cosine = untuned.stock.compute_cosines([result.caption], request.keyframes).mean().item()
        assert result.clip_score == pytest.approx(2.5 * cosine, abs=1e-4)
        beam_lengths |= {len(beam.tokens) for beam in beams}
    assert len(beam_lengths) > 1, "ended beams must have competed with active ones"


@pytest.mark.parametrize("kind", ["untuned", "tuned"])
def test_magic_matches_the_reference(request, kind):
    pair = request.getfixturevalue(kind)
    search_requests = make_requests(5)
    results = pair.build_engine("magic").run(search_requests)
    for search_request, result in zip(search_requests, results, strict=True):
        caption, hypothesis = run_reference_magic(pair.stock, search_request.keyframes)
        assert result.caption == caption
        assert result.sentences[0]["tokens"] == len(hypothesis.tokens)
        assert result.sentences[0]["log_prob"] == pytest.approx(hypothesis.log_prob, abs=1e-3)
    assert len({result.caption for result in results}) > 1
    assert any(2 < result.sentences[0]["tokens"] < 15 for result in results) == (kind == "tuned")


def test_magic_matches_the_reference_where_the_degeneration_penalty_decides(untuned):
    requests = make_requests(1)
    (result,) = untuned.build_engine("magic", magic_alpha=0.8, magic_beta=0.1).run(requests)
    (unpenalized,) = untuned.build_engine("magic", magic_alpha=0, magic_beta=0.1).run(requests)
    expected_caption, _ = run_reference_magic(untuned.stock, requests[0].keyframes, alpha=0.8, beta=0.1)
    assert result.caption == expected_caption
    assert result.caption != unpenalized.caption


def test_only_magic_on_an_untuned_model_is_labelled(untuned, tuned):
    def get_label(preset, pair):
        return fetch_models(load_settings(preset, **pair.names))["language"].get("label")

    assert get_label("magic", untuned) == "MAGIC on plain GPT-2"
    assert get_label("magic", tuned) is None
    assert get_label("zerocap", untuned) is None


@pytest.mark.parametrize("preset", BASELINE_PRESETS)
def test_float32_results_are_bitwise_equal_in_any_batch(tuned, preset):
    requests = make_requests(4)
    overrides = {"candidates": 8, "max_tokens": 6, "zerocap_steps": 2}
    expected = tuned.build_engine(preset, batch_size=1, **overrides).run(requests)
    assert tuned.build_engine(preset, batch_size=3, **overrides).run(requests[::-1]) == expected[::-1]


def test_zerocap_can_remove_its_prompt_and_choose_by_perplexity(untuned):
    overrides = {"candidates": 8, "max_tokens": 4, "zerocap_steps": 1, "keep_prompt": False, "choose_by": "perplexity"}
    for result in untuned.build_engine("zerocap", **overrides).run(make_requests(3)):
        likeliest = max(result.sentences, key=lambda sentence: sentence["log_prob"] / sentence["tokens"])
        assert result.caption == likeliest["text"].removeprefix("Image of a").strip()


def test_zerocap_needs_no_prompt(untuned):
    (result,) = untuned.build_engine("zerocap", prompts=[""], candidates=8, max_tokens=3).run(make_requests(1))
    assert len(result.sentences) == 5
    assert result.caption in [sentence["text"].strip() for sentence in result.sentences]


def test_the_forbidden_tokens_are_the_authors_917_and_two_more_numbers(untuned):
    forbidden = [token for token, text in enumerate(untuned.model.token_texts) if FORBIDDEN_PATTERN.fullmatch(text)]
    assert forbidden == sorted(list_forbidden_tokens(untuned.stock.tokenizer))
    assert len(forbidden) == 919


@pytest.mark.parametrize("preset", BASELINE_PRESETS)
def test_a_preset_sets_every_shared_setting_that_its_method_reads(tiny, preset):
    """This also runs `load_method`, and the machine's fastest precision."""
    settings = load_settings(preset, **tiny, max_tokens=3)
    accessed_names = set()

    class RecordingSettings:
        def __getattr__(self, name):
            accessed_names.add(name)
            return getattr(settings, name)

    method = load_method(RecordingSettings(), load_encoder(settings.clip_model, CPU, "auto"), "auto")
    results = Engine(method, replace(settings, batch_size=2), CPU).run(make_requests(3))
    assert all(result.sentences for result in results)
    accessed_names &= {field.name for field in fields(MethodSettings)}
    assert {"candidates"} < accessed_names <= set(BASELINE_PRESETS[preset])
