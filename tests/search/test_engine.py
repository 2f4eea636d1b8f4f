from dataclasses import replace

import pytest
import torch
from torch.nn.functional import normalize

from zsvc import ZsvcError, load_settings
from zsvc.models.encoders import load_encoder
from zsvc.models.language import LanguageModel
from zsvc.models.transfer import HostTransfer
from zsvc.search.engine import Engine
from zsvc.search.methods import build_method
from zsvc.search.state import SearchRequest

CPU = torch.device("cpu")


def make_requests(count):
    generator = torch.Generator().manual_seed(1)
    return [
        SearchRequest(f"item-{index}", normalize(torch.randn(1 + index % 4, 32, generator=generator)))
        for index in range(count)
    ]


@pytest.fixture(scope="module")
def build_engine(tiny):
    model = LanguageModel.load(tiny["language_model"])
    clip = load_encoder(tiny["clip_model"])

    def build(**overrides):
        settings = load_settings("paper", **tiny | {"max_tokens": 12} | overrides)
        return Engine(build_method(settings, model, clip), settings, CPU)

    return build


@pytest.fixture(scope="module")
def expected_results(build_engine):
    return build_engine(batch_size=1).run(make_requests(7))


def test_float32_results_are_bitwise_equal_in_any_batch(build_engine, expected_results):
    requests = make_requests(7)
    assert len({result.caption for result in expected_results}) > 1
    assert build_engine(batch_size=3).run(requests) == expected_results
    assert build_engine(batch_size=7).run(requests[::-1]) == expected_results[::-1]


def test_results_are_complete_when_the_scores_arrive_late(build_engine, expected_results, monkeypatch):
    monkeypatch.setattr(HostTransfer, "is_complete", lambda _: False)
    assert build_engine(batch_size=3).run(make_requests(7)) == expected_results


def test_the_seed_and_the_id_select_the_random_stream(build_engine, expected_results):
    (request,) = make_requests(1)
    (renamed,) = build_engine().run([replace(request, id="other")])
    (reseeded,) = build_engine(seed=1).run([request])
    assert renamed.sentences != expected_results[0].sentences
    assert reseeded.sentences != expected_results[0].sentences


def test_the_clip_score_is_that_of_the_caption_without_its_prompt(build_engine, expected_results):
    clip = build_engine().method.scorer.clip
    for request, result in zip(make_requests(7), expected_results, strict=True):
        best_sentence = max(result.sentences, key=lambda sentence: sentence["clip_score"])
        assert best_sentence["text"].removesuffix(result.caption).startswith(("Image", "Picture", "Photo", "Video"))
        cosine = (clip.embed_texts([result.caption]) @ request.keyframes.T).mean().item()
        assert result.clip_score == pytest.approx(2.5 * cosine, abs=1e-5)


def test_a_finished_slot_is_refilled_at_the_next_step(build_engine):
    engine = build_engine(batch_size=3)
    step = engine.method.step
    row_counts_while_waiting = set()

    def record_and_step(rows):
        if engine.waiting:
            row_counts_while_waiting.add(len(rows))
        step(rows)

    engine.method.step = record_and_step
    engine.run(make_requests(5))
    assert row_counts_while_waiting == {3}


def fail_above(engine, max_row_count, error):
    """Make a step with more rows raise `error`, after it has changed the method's state."""
    step = engine.method.step

    def step_and_fail(rows):
        step(rows)
        if len(rows) > max_row_count:
            raise error

    engine.method.step = step_and_fail


def test_running_out_of_memory_shrinks_the_batch_and_changes_no_result(build_engine, expected_results):
    engine = build_engine(batch_size=6)
    fail_above(engine, 2, torch.OutOfMemoryError())
    assert engine.run(make_requests(6)) == expected_results[:6]
    assert engine.capacity <= 2


def test_no_memory_for_one_item_is_a_clear_error(build_engine):
    engine = build_engine()
    fail_above(engine, 0, torch.OutOfMemoryError())
    with pytest.raises(ZsvcError, match="too little memory"):
        engine.run(make_requests(2))


def test_the_engine_is_empty_and_usable_after_another_error(build_engine, expected_results):
    engine = build_engine(batch_size=2)
    fail_above(engine, 1, ValueError("simulated failure"))
    with pytest.raises(ValueError, match="simulated failure"):
        engine.run(make_requests(3))
    assert len(engine) == 0
    assert engine.run(make_requests(1)) == expected_results[:1]


@pytest.mark.parametrize(
    "variant",
    [
        {"update": "normalised"},
        {"pseudo_start": "random"},
        {"combine_frames": "summed"},
        {"recompute_context": False},
        {"learning_rate": 0},
    ],
    ids=str,
)
def test_each_variant_changes_the_offset_and_is_independent_of_the_batch(build_engine, variant):
    def compute_offset(requests, **overrides):
        engine = build_engine(**overrides)
        engine.waiting.extend(requests)
        for _ in range(3):
            engine.step()
        return engine.method.pseudo_tokens.offset[:, :, len(requests) - 1]

    requests = make_requests(3)
    offset = compute_offset(requests[2:], **variant)
    assert not torch.allclose(offset, compute_offset(requests[2:]))
    assert torch.equal(offset, compute_offset(requests, **variant))
