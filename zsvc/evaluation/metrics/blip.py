"""BLIP's image-text matching head."""

import numpy as np
import torch
from open_clip import OPENAI_DATASET_MEAN, OPENAI_DATASET_STD
from transformers import AutoTokenizer, BlipForImageTextRetrieval

from zsvc.evaluation.metrics import Columns
from zsvc.evaluation.metrics.models import Example
from zsvc.evaluation.metrics.pixels import normalize_frames


class Blip:
    def __init__(self, model: str, device: str = "cpu") -> None:
        self.device = device
        self.tokenizer = AutoTokenizer.from_pretrained(model)
        self.model = BlipForImageTextRetrieval.from_pretrained(model, dtype=torch.float32).to(device).eval()

    @torch.inference_mode()
    def _compute_match_probability(self, example: Example) -> float:
        """The probability that the caption matches a frame, averaged over the frames."""
        pixels = normalize_frames(example.frames, OPENAI_DATASET_MEAN, OPENAI_DATASET_STD, self.device)
        token_limit = self.model.config.text_config.max_position_embeddings
        text = self.tokenizer(
            [example.caption] * len(pixels), truncation=True, max_length=token_limit, return_tensors="pt"
        )
        output = self.model(text.input_ids.to(self.device), pixels, interpolate_pos_encoding=True)
        return float(output.itm_score.softmax(dim=1)[:, 1].mean())

    def score(self, examples: list[Example]) -> Columns:
        return {"blip_score": np.array([self._compute_match_probability(example) for example in examples])}
