"""Scores texts and candidate continuations against a row's keyframes with CLIP."""

from collections.abc import Sequence
from itertools import batched

import numpy as np
import torch
from torch import Tensor

from zsvc.models.encoder import Continuations, ImageTextEncoder

CLIP_SCALE = 100.0  # CLIP's learned inverse temperature
CLIP_SCORE_SCALE = 2.5
_TEXTS_PER_GROUP = 16


class ClipScorer:
    """Caches up to `cache_size` text embeddings. They are independent of the video, and sentences often start alike."""

    def __init__(self, clip: ImageTextEncoder, cache_size: int = 0) -> None:
        self.clip = clip
        self._cached_embeddings = torch.empty(cache_size, clip.width, device=clip.device)
        self._cache_indices: dict[str, dict[str, int]] = {}  # by text, then by suffix
        self._cached_count = 0

    def compute_cosines(self, rows: Sequence[Continuations], keyframes: Sequence[Tensor]) -> list[Tensor]:
        """For each row, the cosine of every continuation to every keyframe: [suffixes, keyframes]."""
        embeddings = self.embed_continuations(rows).split([len(suffixes) for _, suffixes in rows])
        return [texts @ frames.T for texts, frames in zip(embeddings, keyframes, strict=True)]

    def compute_clip_scores(self, texts: Sequence[Sequence[str]], keyframes: Sequence[Tensor]) -> Tensor:
        """The CLIP score of each row's texts against that row's keyframes, concatenated."""
        groups = [group for row_texts in texts for group in batched(row_texts, _TEXTS_PER_GROUP)]
        embeddings = self.clip.embed_groups(groups).split([len(row_texts) for row_texts in texts])
        cosines = [(row @ frames.T).mean(dim=1) for row, frames in zip(embeddings, keyframes, strict=True)]
        return CLIP_SCORE_SCALE * torch.cat(cosines)

    def embed_continuations(self, rows: Sequence[Continuations]) -> Tensor:
        """As `ImageTextEncoder.embed_continuations`. The cache is emptied when it is full."""
        requested_count = sum(len(suffixes) for _, suffixes in rows)
        if requested_count > len(self._cached_embeddings):
            return self.clip.embed_continuations(rows)
        if self._cached_count + requested_count > len(self._cached_embeddings):
            self._cache_indices = {}
            self._cached_count = 0

        first_new_index = self._cached_count
        missing_rows = []
        for text, suffixes in rows:
            indices = self._cache_indices.setdefault(text, {})
            missing = [suffix for suffix in dict.fromkeys(suffixes) if suffix not in indices]
            indices.update((suffix, index) for index, suffix in enumerate(missing, start=self._cached_count))
            self._cached_count += len(missing)
            missing_rows.append((text, missing))
        try:
            self._cached_embeddings[first_new_index : self._cached_count] = self.clip.embed_continuations(missing_rows)
        except BaseException:
            self._cache_indices = {}  # it has indices of embeddings that were never written
            raise
        indices_in_order = [self._cache_indices[text][suffix] for text, suffixes in rows for suffix in suffixes]
        return self._cached_embeddings[indices_in_order]


class TextCandidateEncoder:
    """Embeds candidate tokens as text, with the interface of `TableCandidateEncoder`.

    It works with any encoder, and skips duplicate and cached texts. That pays on a CPU, where arithmetic is the limit.
    """

    row_bytes = 0

    def __init__(self, scorer: ClipScorer, token_texts: Sequence[str]) -> None:
        self._scorer = scorer
        self._token_texts = np.array(token_texts, dtype=object)

    def allocate(self, capacity: int) -> None:
        pass

    def start(self, texts: Sequence[str], candidates: Tensor) -> None:
        pass

    def finish(self, texts: Sequence[str], candidates: np.ndarray) -> Tensor:
        rows = list(zip(texts, self._token_texts[candidates].tolist(), strict=True))
        return self._scorer.embed_continuations(rows).unflatten(0, candidates.shape)
