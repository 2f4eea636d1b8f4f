"""The caption services of `default` and `vlm`, on a simulated device."""

import copy
from contextlib import closing

import numpy as np
import pytest
import torch
from transformers import AutoModelForImageTextToText, LlamaConfig

from testkit import random_siglip
from tests.pretend_device import DEVICE, pretend_device
from zsvc import load_settings
from zsvc.models.transfer import HostTransfer
from zsvc.search.bank import Bank
from zsvc.search.events.captioner import EventCaptioner
from zsvc.search.events.inventory import load_nouns, load_topics
from zsvc.search.events.method import EventMethod
from zsvc.search.events.records import Item
from zsvc.search.keyframes import embed_keyframes
from zsvc.search.vlm.captioner import VlmCaptioner

NARROW_LLAMA = LlamaConfig(
    vocab_size=8192, num_hidden_layers=1, hidden_size=16, intermediate_size=16, num_attention_heads=2
)
BANK_TEXTS = ["a clown is juggling torches", "a dog is running"]


class RandomEventCaptioner(EventCaptioner):
    def build_method(self):
        encoder = random_siglip.build_siglip(self._device, self._precision, layer_count=1)
        model = random_siglip.build_language_model(self._device, self._precision, NARROW_LLAMA)
        bank = Bank(BANK_TEXTS, encoder.embed_texts(BANK_TEXTS), torch.arange(2, device=self._device), lambda id: [])
        return EventMethod(self._settings, encoder, load_topics()[:3], load_nouns(), model, bank)


def caption_on_both_devices(service_class, settings, frame_size, monkeypatch):
    class DeviceService(service_class):
        def _run(self, *arguments):
            with pretend_device():  # torch's modes apply to one thread
                super()._run(*arguments)

    def caption_frames(service):
        frames = np.random.default_rng(0).integers(256, size=(2, frame_size, frame_size, 3), dtype=np.uint8)
        with closing(service):
            futures = [service.submit("video", frames, [0, 1], True), service.submit("image", frames[:1], [0], False)]
            return [future.result() for future in futures]

    expected = caption_frames(service_class(settings, "cpu"))
    monkeypatch.setattr("zsvc.search.service.choose_device", lambda _: DEVICE)
    return caption_frames(DeviceService(settings)), expected


def assert_equal_results(results, expected_results):
    for result, expected in zip(results, expected_results, strict=True):
        assert result.sentences == [pytest.approx(sentence, abs=1e-3) for sentence in expected.sentences]
        assert result.confidence == pytest.approx(expected.confidence, abs=1e-3)
        assert result.keyframe_embeddings == pytest.approx(expected.keyframe_embeddings, abs=1e-4)


@pytest.mark.parametrize("overrides", [{"fps": 1}, {"prompts": ["a view of"]}], ids=["retrieval", "generation"])
def test_the_default_gives_the_same_results_on_the_device(overrides, monkeypatch):
    settings = load_settings(**overrides, precision="float32", batch_size=2, sentences=3, max_tokens=8)
    assert_equal_results(*caption_on_both_devices(RandomEventCaptioner, settings, 224, monkeypatch))


def test_embedding_and_retrieval_are_queued_without_waiting_for_the_device(monkeypatch):
    frames = np.random.default_rng(0).integers(256, size=(2, 224, 224, 3), dtype=np.uint8)
    with pretend_device() as event_counts:
        encoder = random_siglip.build_siglip(DEVICE, "float32", layer_count=1)
        model = random_siglip.build_language_model(DEVICE, "float32", NARROW_LLAMA)
        method = EventMethod(load_settings(), encoder, load_topics()[:3], load_nouns(), model)
        event_counts.clear()
        with monkeypatch.context() as patch:
            patch.setattr(HostTransfer, "wait", lambda _: pytest.fail("it waited for the device"))
            (keyframes,) = embed_keyframes(encoder, [(frames, True)], threshold=None)
            wait_for_choices = method.start_retrieval([Item("video", 0, True, keyframes.embeddings.mean(dim=0))])
        assert set(event_counts) == {"to_device", "to_host"}
        assert len(wait_for_choices()) == 1


def test_vlm_gives_the_same_results_on_the_device(tiny, tiny_vlm, monkeypatch):
    model = AutoModelForImageTextToText.from_pretrained(tiny_vlm)  # loading uses the device that is simulated
    monkeypatch.setattr(AutoModelForImageTextToText, "from_pretrained", lambda *_, **__: copy.deepcopy(model))
    models = {"vlm_model": str(tiny_vlm), "clip_model": tiny["clip_model"]}
    settings = load_settings("vlm", models, precision="float32", batch_size=2, sentences=3)
    assert_equal_results(*caption_on_both_devices(VlmCaptioner, settings, 512, monkeypatch))
