"""Runs the method `vlm` as a caption service."""

from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass

import numpy as np
import torch
from torch.nn import functional

from zsvc.errors import ItemError
from zsvc.models.encoders import load_encoder
from zsvc.models.transfer import to_device, to_host
from zsvc.search.events.inventory import load_nouns, load_topics
from zsvc.search.events.method import EventMethod
from zsvc.search.events.records import Item
from zsvc.search.keyframes import Keyframes, embed_keyframes
from zsvc.search.service import CaptionRequest, CaptionResult, CaptionService
from zsvc.search.vlm.generator import Prompt, SampleGenerator
from zsvc.search.vlm.instruction import make_instruction
from zsvc.search.vlm.selection import CaptionSelector, SampledItem

BATCH_SIZES = {"cpu": 4, "cuda": 64}
MAX_PROMPT_FRAMES = 16  # of more keyframes, the model is given this many, evenly spaced

type Outcome = tuple[Future[CaptionResult], CaptionResult | ItemError]


@dataclass(frozen=True, eq=False)
class _PendingItem:
    request: CaptionRequest
    keyframes: Keyframes
    prompt: Prompt


class VlmCaptioner(CaptionService):
    def _load(self) -> None:
        settings = self._settings
        self._generator = SampleGenerator(settings, self._device, self._precision)
        self._encoder = load_encoder(settings.clip_model, self._device, self._precision)
        self._selector = CaptionSelector(EventMethod(settings, self._encoder, load_topics(), load_nouns()))
        self._pending_items: list[_PendingItem] = []
        self._failures: list[Outcome] = []
        self.capacity = settings.batch_size or BATCH_SIZES[self._device.type]

    def _admit(self, requests: Sequence[CaptionRequest]) -> None:
        # Evenly spaced frames are all kept. Those sampled at `fps` are reduced to keyframes.
        threshold = self._settings.keyframe_threshold if self._settings.frames_per_segment is None else None
        frames = [(self._resize_for_encoder(request.frames), request.is_video) for request in requests]
        pending_items = []
        failures: list[Outcome] = []
        for request, keyframes in zip(requests, embed_keyframes(self._encoder, frames, threshold), strict=True):
            try:
                pending_items.append(_PendingItem(request, keyframes, self._make_prompt(request, keyframes)))
            except ItemError as error:
                failures.append((request.future, error))
        self._pending_items += pending_items
        self._failures += failures

    def _resize_for_encoder(self, frames: np.ndarray) -> np.ndarray:
        pixels = to_device(frames, self._device).permute(0, 3, 1, 2).float()
        resized = functional.interpolate(pixels, self._encoder.image_size, mode="bicubic", antialias=True)
        return to_host(resized.clamp(0, 255).round().to(torch.uint8).permute(0, 2, 3, 1))

    def _make_prompt(self, request: CaptionRequest, keyframes: Keyframes) -> Prompt:
        keyframe_count = len(keyframes.indices)
        positions = np.linspace(0, keyframe_count - 1, min(keyframe_count, MAX_PROMPT_FRAMES)).round().astype(int)
        frames = request.frames[np.array(keyframes.indices)[positions]]
        instruction = make_instruction(self._settings, request.is_video, request.metadata)
        return Prompt(request.id, request.segment, frames, instruction)

    def _step(self) -> list[Outcome]:
        outcomes = self._failures
        self._failures = []
        if not self._pending_items:
            return outcomes
        frame_count = len(self._pending_items[0].prompt.frames)
        batch = [pending for pending in self._pending_items if len(pending.prompt.frames) == frame_count]
        if self._precision == "float32":  # so that an item's result does not depend on its neighbours
            del batch[1:]
        self._pending_items = [pending for pending in self._pending_items if pending not in batch]
        return outcomes + self._caption_batch(batch)

    def _caption_batch(self, batch: Sequence[_PendingItem]) -> list[Outcome]:
        all_samples = self._generator.generate_samples([pending.prompt for pending in batch])
        sampled_items = []
        for pending, samples in zip(batch, all_samples, strict=True):
            request = pending.request
            embeddings = pending.keyframes.embeddings
            item = Item(request.id, request.segment, request.is_video, embeddings.mean(dim=0))
            sampled_items.append(SampledItem(item, embeddings, samples))
        outcomes: list[Outcome] = []
        for pending, choice in zip(batch, self._selector.select_captions(sampled_items), strict=True):
            if isinstance(choice, ItemError):
                outcomes.append((pending.request.future, choice))
                continue
            times_s = [pending.request.times_s[index] for index in pending.keyframes.indices]
            result = CaptionResult(
                **vars(choice), keyframe_times_s=times_s, keyframe_embeddings=pending.keyframes.on_host
            )
            outcomes.append((pending.request.future, result))
        return outcomes

    def _discard_items(self) -> None:
        self._pending_items.clear()
        self._failures.clear()
