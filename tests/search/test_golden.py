"""The real models, against values from the authors' code."""

import json

import numpy as np
import pytest
import torch

from zsvc import caption_files, load_settings
from zsvc.models.encoders import load_encoder
from zsvc.search.methods import load_method
from zsvc.search.state import SearchRequest, SearchState


class ScriptedGenerator:
    """Draws the given prompt indices in order."""

    def __init__(self, prompt_indices):
        self._prompt_indices = iter(prompt_indices)

    def integers(self, high):
        return next(self._prompt_indices)

    def random(self):
        return 0.5


@pytest.fixture(autouse=True)
def _use_small_tiles(monkeypatch):
    """One item fills few rows of a tile, and the padding rows cost as much as real ones."""
    monkeypatch.setattr("zsvc.models.language._BODY_TILE_ROWS", 16)
    monkeypatch.setattr("zsvc.models.language._HEAD_TILE_ROWS", 1)


@pytest.mark.slow
def test_released_writes_the_authors_greedy_sentences(shared):
    golden = json.loads((shared / "golden/released_greedy.json").read_text())
    settings = load_settings("released", golden["settings"])
    (row,) = caption_files(shared / golden["image"], settings)
    assert [sentence["text"] for sentence in row.sentences] == golden["sentences"]


@pytest.mark.parametrize("step_count", [15, pytest.param(50, marks=pytest.mark.slow)])  # step 13 starts a sentence
def test_float32_follows_the_released_trace(shared, monkeypatch, step_count):
    trace = json.loads((shared / "golden/released_trace.json").read_text())
    settings = load_settings("released", precision="float32")
    method = load_method(settings, load_encoder(settings.clip_model), "float32")
    assert method.rules.is_allowed.sum() == 46_917
    prompts = [method.model.decode(step["context"]) for step in trace["steps"] if step["position"] == 0]
    request = SearchRequest("golden", torch.tensor(trace["keyframe_embeddings"]))
    row = SearchState(request, ScriptedGenerator([*map(settings.prompts.index, prompts), 0]))
    method.allocate(1)
    method.admit(0, row)
    gradients = []
    update = method.pseudo_tokens.update
    monkeypatch.setattr(method.pseudo_tokens, "update", lambda *arguments: gradients.append(update(*arguments)))

    for step in trace["steps"][:step_count]:
        assert row.sentences[-1].context == step["context"]
        output = method.compute_step([row])
        assert output.vision_loss.item() == pytest.approx(step["vision_loss"], abs=0.02)
        assert output.language_loss.item() == pytest.approx(step["language_loss"], abs=0.02)
        assert gradients.pop().norm().item() == pytest.approx(step["gradient_norm"], rel=0.02)
        assert method.pseudo_tokens.offset.norm().item() == pytest.approx(step["offset_norm_after"], rel=0.001)
        assert output.options[0].tolist() == step["options"]
        method.append_tokens([row], np.array([step["chosen"]]), np.zeros(1))
