"""CLIP-S and RefCLIP-S, after Hessel et al., "CLIPScore"."""

from functools import cached_property

import numpy as np
import torch

from zsvc.evaluation.metrics import Columns
from zsvc.evaluation.metrics.formulas import divide_or_zero
from zsvc.evaluation.metrics.models import STANDARD_FRAMES, Example
from zsvc.models.encoder import ImageTextEncoder
from zsvc.models.encoders import load_encoder
from zsvc.models.linear import choose_precision
from zsvc.search.keyframes import embed_keyframes

PREFIX = "A photo depicts "
SCALE = 2.5


class ClipScore:
    """Video frames, which are nearly all of the cost, are embedded in `precision`; texts and images in float32."""

    def __init__(self, model: str, device: str = "cpu", precision: str = "float32") -> None:
        self.model = model
        self.device = device
        self.video_precision = choose_precision(precision, torch.device(device))
        self.encoder = load_encoder(model, device, precision="float32")

    def score(self, examples: list[Example]) -> Columns:
        """Besides the metrics, `precision` says how a row's frames were embedded. It is empty for stored embeddings."""
        texts = list(dict.fromkeys(text for example in examples for text in (example.caption, *example.references)))
        embeddings = self.encoder.embed_texts([PREFIX + text for text in texts]).cpu().numpy()
        embedding_by_text = dict(zip(texts, embeddings, strict=True))
        frame_scores = np.zeros(len(examples))
        reference_scores = np.zeros(len(examples))
        for row, (example, keyframes) in enumerate(zip(examples, self._embed_keyframes(examples), strict=True)):
            caption = embedding_by_text[example.caption]
            frame_scores[row] = SCALE * np.maximum(0, keyframes @ caption).mean()
            reference_scores[row] = max([0, *(embedding_by_text[text] @ caption for text in example.references)])
        return {
            "clip_score": frame_scores,
            "ref_clip_score": divide_or_zero(2 * frame_scores * reference_scores, frame_scores + reference_scores),
            "precision": np.array([self._get_precision(example) for example in examples]),
        }

    @cached_property
    def _video_encoder(self) -> ImageTextEncoder:
        return load_encoder(self.model, self.device, self.video_precision)

    def _get_precision(self, example: Example) -> str:
        if example.keyframe_embeddings is not None:
            return ""
        return self.video_precision if example.is_video else "float32"

    def _embed_keyframes(self, examples: list[Example]) -> list[np.ndarray]:
        embeddings: dict[int, np.ndarray] = {}
        rows_by_precision: dict[str, list[int]] = {}
        for row, example in enumerate(examples):
            if example.keyframe_embeddings is None:
                rows_by_precision.setdefault(self._get_precision(example), []).append(row)
            else:
                embeddings[row] = example.keyframe_embeddings
        for precision, rows in rows_by_precision.items():
            encoder = self.encoder if precision == "float32" else self._video_encoder
            items = [(examples[row].frames, examples[row].is_video) for row in rows]
            selections = embed_keyframes(encoder, items, STANDARD_FRAMES["keyframe_threshold"])
            embeddings |= {row: selection.on_host for row, selection in zip(rows, selections, strict=True)}
        return [embeddings[row] for row in range(len(examples))]
