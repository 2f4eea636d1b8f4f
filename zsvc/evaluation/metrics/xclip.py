"""X-CLIP, a video-text metric model that is sensitive to the order of the frames."""

import numpy as np
import torch
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from transformers import AutoTokenizer, XCLIPModel

from zsvc.evaluation.metrics import Columns
from zsvc.evaluation.metrics.models import Example
from zsvc.evaluation.metrics.pixels import normalize_frames


class XClip:
    def __init__(self, model: str, device: str = "cpu") -> None:
        self.device = device
        self.tokenizer = AutoTokenizer.from_pretrained(model)
        self.model = XCLIPModel.from_pretrained(model, dtype=torch.float32).to(device).eval()

    @torch.inference_mode()
    def _compute_cosine(self, example: Example) -> float:
        pixels = normalize_frames(example.frames, IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD, self.device)
        frame_count = self.model.config.vision_config.num_frames
        video = pixels[torch.arange(frame_count) * len(pixels) // frame_count]  # an image is a still video
        token_limit = self.model.config.text_config.max_position_embeddings
        text = self.tokenizer([example.caption], truncation=True, max_length=token_limit, return_tensors="pt")
        # The text's embedding depends on the video, so only the whole forward pass gives X-CLIP's score.
        output = self.model(input_ids=text.input_ids.to(self.device), pixel_values=video[None])
        return float(output.logits_per_video / self.model.logit_scale.exp())

    def score(self, examples: list[Example]) -> Columns:
        return {"xclip_score": np.array([self._compute_cosine(example) for example in examples])}
