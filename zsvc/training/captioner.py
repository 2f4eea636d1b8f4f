"""Captions media with a trained checkpoint."""

import hashlib
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

from torch import Tensor

from zsvc.errors import ZsvcError
from zsvc.models import catalog
from zsvc.models.encoders import load_encoder
from zsvc.search.clip_scorer import CLIP_SCORE_SCALE
from zsvc.search.service import CaptionRequest, CaptionResult, CaptionService
from zsvc.settings import Settings
from zsvc.store import files
from zsvc.training.beam import beam_search
from zsvc.training.checkpoint import Checkpoint, find_checkpoint_file
from zsvc.training.data.vocabulary import PAD
from zsvc.training.features.extraction import Grids, embed_grids
from zsvc.training.networks.layers import PaddedBatch

get_image_size = catalog.get_image_size


def _load_checkpoint(settings: Settings) -> tuple[Checkpoint, dict[str, Any]]:
    """Return the checkpoint and its features manifest, after checking that `settings` can reproduce those features."""
    checkpoint = Checkpoint.load(str(settings.checkpoint))
    display_url = files.redact(str(settings.checkpoint))
    manifest = checkpoint.features_manifest
    if manifest is None:
        raise ZsvcError(
            f"The checkpoint {display_url} was trained on a TSV or HDF5 file, whose features zsvc cannot extract from "
            "media. Caption a split of that file with `zsvc train captioner --set test_split=NAME`."
        )
    clip_files = catalog.fetch_clip_files(settings.clip_model)
    is_local_model = clip_files.revision.startswith("sha256:")
    is_same_repository = not is_local_model and clip_files.name == manifest["clip_model"].partition("@")[0]
    if clip_files.revision != manifest["clip_revision"] and not is_same_repository:
        raise ZsvcError(
            f"The checkpoint {display_url} was trained on the features of another CLIP model. "
            f"Use `--set clip_model={manifest['clip_model']}`, at revision {manifest['clip_revision']}."
        )
    return checkpoint, manifest


def fetch_models(settings: Settings) -> dict[str, dict[str, str]]:
    """Validate the checkpoint, download its CLIP model, and return each one's name and revision, by role."""
    _load_checkpoint(settings)
    checkpoint_url = str(settings.checkpoint)
    digest = hashlib.sha256(files.read_bytes(find_checkpoint_file(checkpoint_url))).hexdigest()
    clip_files = catalog.fetch_clip_files(settings.clip_model)
    return {
        "captioner": {"name": files.redact(checkpoint_url), "revision": f"sha256:{digest[:40]}"},
        "clip": {"name": clip_files.name, "revision": clip_files.revision},
    }


class CycleCaptioner(CaptionService):
    def _load(self) -> None:
        self.capacity = self._settings.batch_size or (16 if self._device.type == "cpu" else 256)
        self._checkpoint, manifest = _load_checkpoint(self._settings)
        self._checkpoint.model.to(self._device)
        self._grid_side = manifest["grid_side"]
        self._encoder = load_encoder(self._settings.clip_model, self._device, self._precision)
        self._pending: list[tuple[CaptionRequest, Grids]] = []

    def _admit(self, requests: Sequence[CaptionRequest]) -> None:
        items = [(request.frames, request.is_video) for request in requests]
        item_grids = embed_grids(self._encoder, items, self._settings.keyframe_threshold)
        self._pending += zip(requests, item_grids, strict=True)

    def _step(self) -> list[tuple[Future[CaptionResult], CaptionResult]]:
        batch = self._pending
        self._pending = []
        settings = self._checkpoint.settings
        features = PaddedBatch.from_arrays([grids.pool_grid(self._grid_side) for _, grids in batch], self._device)
        item_beams, item_log_probs = beam_search(self._checkpoint.model, features, settings.beams, settings.max_tokens)
        return [
            (request.future, self._build_result(request, grids, beams, log_probs))
            for (request, grids), beams, log_probs in zip(batch, item_beams, item_log_probs.tolist(), strict=True)
        ]

    def _discard_items(self) -> None:
        self._pending = []

    def _build_result(
        self, request: CaptionRequest, grids: Grids, beams: Tensor, log_probs: list[float]
    ) -> CaptionResult:
        texts = [self._checkpoint.vocabulary.decode(tokens) for tokens in beams.tolist()]
        token_counts = (beams != PAD).sum(dim=1).tolist()
        clip_scores = (CLIP_SCORE_SCALE * self._encoder.embed_texts(texts) @ grids.embeddings.mean(dim=0)).tolist()
        return CaptionResult(
            caption=texts[0],
            origin="generated",
            clip_score=clip_scores[0],
            sentences=[
                {"text": text, "tokens": token_count, "clip_score": score, "log_prob": log_prob}
                for text, token_count, score, log_prob in zip(texts, token_counts, clip_scores, log_probs, strict=True)
            ],
            keyframe_times_s=[request.times_s[index] for index in grids.indices],
            keyframe_embeddings=grids.embeddings.cpu().numpy(),
        )
