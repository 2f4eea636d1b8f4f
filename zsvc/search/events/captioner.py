"""Runs the method `plain` as a caption service. Retrieval answers most items at once; the rest wait for a batch."""

from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from itertools import batched

from zsvc.errors import ZsvcError
from zsvc.models.encoder import ImageTextEncoder
from zsvc.models.encoders import load_encoder
from zsvc.search.bank import Bank
from zsvc.search.engine import choose_capacity
from zsvc.search.events.inventory import load_nouns, load_topics
from zsvc.search.events.method import EventMethod
from zsvc.search.events.records import Choice, Item
from zsvc.search.keyframes import Keyframes, embed_keyframes
from zsvc.search.service import CaptionRequest, CaptionResult, CaptionService
from zsvc.settings import Settings

BATCH_SIZES = {"cpu": 8, "cuda": 256}  # items that the language model works on at once, if they fit in memory
CAPACITY_FACTOR = 4  # items held for each of those, since only some need it


class EventCaptioner(CaptionService):
    def __init__(
        self,
        settings: Settings,
        device: str | None = None,
        threads: int | None = None,
        load_bank: Callable[[ImageTextEncoder], Bank] | None = None,
    ) -> None:
        self._load_bank = load_bank
        self._admitted: dict[Item, tuple[Future[CaptionResult], list[float], Keyframes]] = {}
        self._retrievals: deque[tuple[Sequence[Item], Callable[[], Sequence[Choice | None]]]] = deque()
        self._deferred_items: list[Item] = []
        super().__init__(settings, device, threads)

    def build_method(self) -> EventMethod:
        settings = self._settings
        encoder = load_encoder(settings.clip_model, self._device, self._precision)
        model = None
        if settings.uses_language_model:
            from zsvc.models.language import LanguageModel

            model = LanguageModel.load(settings.language_model, self._device, self._precision)
        bank = self._load_bank(encoder) if self._load_bank else None
        return EventMethod(settings, encoder, load_topics(), load_nouns(), model, bank)

    def _load(self) -> None:
        self._method = self.build_method()
        if self._settings.compile:
            if self._precision == "int8":
                raise ZsvcError("compile=true cannot be used with precision=int8. Remove compile.")
            for module in self._method.encoder.repeated_parts():
                module.compile(dynamic=True)
        self._batch_size = self._settings.batch_size or self._choose_batch_size()
        # In float32 each item is a batch of its own, so that its result does not depend on its neighbours.
        self._pass_size = 1 if self._precision == "float32" else self._batch_size
        self.capacity = self._batch_size * (CAPACITY_FACTOR if self._device.type == "cuda" else 1)

    def _choose_batch_size(self) -> int:
        batch_size = BATCH_SIZES[self._device.type]
        if self._method.writer is None:
            return batch_size
        return min(batch_size, choose_capacity(self._method.writer.generator.row_bytes, self._device))

    def _admit(self, requests: Sequence[CaptionRequest]) -> None:
        """It does not wait for a GPU, which therefore has later items to embed while `_step` runs on the host."""
        # Evenly spaced frames are all kept. Those sampled at `fps` are reduced to keyframes.
        threshold = self._settings.keyframe_threshold if self._settings.frames_per_segment is None else None
        frames = [(request.frames, request.is_video) for request in requests]
        admitted = {}
        for request, keyframes in zip(requests, embed_keyframes(self._method.encoder, frames, threshold), strict=True):
            item = Item(request.id, request.segment, request.is_video, keyframes.embeddings.mean(dim=0), request.uri)
            admitted[item] = request.future, [request.times_s[index] for index in keyframes.indices], keyframes
        self._retrievals += [
            (items, self._method.start_retrieval(items)) for items in batched(admitted, self._pass_size)
        ]
        self._admitted |= admitted

    def _step(self) -> list[tuple[Future[CaptionResult], CaptionResult]]:
        """Finish the oldest retrieval. Generate once a batch is full, or nothing else is left."""
        finished: list[tuple[Item, Choice]] = []
        is_idle = not self._retrievals
        if self._retrievals:
            items, wait_for_choices = self._retrievals.popleft()
            for item, choice in zip(items, wait_for_choices(), strict=True):
                if choice is None:
                    self._deferred_items.append(item)
                else:
                    finished.append((item, choice))
        if self._deferred_items and (is_idle or len(self._deferred_items) >= self._batch_size):
            deferred = self._deferred_items[: self._pass_size]
            del self._deferred_items[: self._pass_size]
            finished += zip(deferred, self._method.caption_by_generation(deferred), strict=True)
        return [self._make_result(item, choice) for item, choice in finished]

    def _make_result(self, item: Item, choice: Choice) -> tuple[Future[CaptionResult], CaptionResult]:
        future, times_s, keyframes = self._admitted.pop(item)
        return future, CaptionResult(**vars(choice), keyframe_times_s=times_s, keyframe_embeddings=keyframes.on_host)

    def _discard_items(self) -> None:
        self._admitted.clear()
        self._retrievals.clear()
        self._deferred_items.clear()
