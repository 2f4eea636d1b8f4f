"""Runs the published method or a baseline as a caption service: CLIP embeds the frames, and the engine searches."""

from collections.abc import Sequence
from concurrent.futures import Future

import numpy as np

from zsvc.models.encoders import load_encoder
from zsvc.search.engine import Engine
from zsvc.search.keyframes import embed_keyframes
from zsvc.search.methods import load_method
from zsvc.search.service import CaptionRequest, CaptionResult, CaptionService
from zsvc.search.state import SearchRequest


class Captioner(CaptionService):
    def _load(self) -> None:
        settings = self._settings
        self._encoder = load_encoder(settings.clip_model, self._device, self._precision)
        self._engine = Engine(load_method(settings, self._encoder, self._precision), settings, self._device)
        self._in_flight: dict[SearchRequest, tuple[Future[CaptionResult], list[float], np.ndarray]] = {}
        self.capacity = self._engine.capacity

    def _admit(self, requests: Sequence[CaptionRequest]) -> None:
        frames = [(request.frames, request.is_video) for request in requests]
        all_keyframes = embed_keyframes(self._encoder, frames, self._settings.keyframe_threshold)
        for request, keyframes in zip(requests, all_keyframes, strict=True):
            search_request = SearchRequest(request.id, keyframes.embeddings, request.is_video, request.segment)
            times_s = [request.times_s[index] for index in keyframes.indices]
            self._in_flight[search_request] = request.future, times_s, keyframes.on_host
            self._engine.waiting.append(search_request)

    def _step(self) -> list[tuple[Future[CaptionResult], CaptionResult]]:
        finished = []
        for search_request, result in self._engine.step():
            future, times_s, embeddings = self._in_flight.pop(search_request)
            finished.append(
                (future, CaptionResult(**vars(result), keyframe_times_s=times_s, keyframe_embeddings=embeddings))
            )
        return finished

    def _discard_items(self) -> None:
        self._engine.rows.clear()
        self._engine.waiting.clear()
        self._in_flight.clear()
