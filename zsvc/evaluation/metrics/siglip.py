"""SigLIP, an image-text metric model that guides no search."""

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import open_clip
import torch
from huggingface_hub import snapshot_download
from open_clip.tokenizer import basic_clean, canonicalize_text
from tokenizers import Tokenizer
from torch.nn.functional import normalize

from zsvc.evaluation.metrics import Columns
from zsvc.evaluation.metrics.models import METRIC_MODELS, Example
from zsvc.evaluation.metrics.pixels import normalize_frames

BATCH_SIZE = 32
END_TOKEN = 1  # SigLIP pads with its end token, and reads the text's embedding at the last position


class Siglip:
    def __init__(self, model: str = METRIC_MODELS["siglip"].model, device: str = "cpu") -> None:
        file_names = ["open_clip_config.json", "open_clip_model.safetensors", "tokenizer.json"]
        directory = Path(model if Path(model).is_dir() else snapshot_download(model, allow_patterns=file_names))
        config = json.loads((directory / "open_clip_config.json").read_text())
        self.device = device
        self.mean = config["preprocess_cfg"]["mean"]
        self.std = config["preprocess_cfg"]["std"]
        self.model = open_clip.create_model(f"local-dir:{directory}", device=device, require_pretrained=True).eval()
        token_count = config["model_cfg"]["text_cfg"]["context_length"]
        self.tokenizer = Tokenizer.from_file(str(directory / "tokenizer.json"))
        self.tokenizer.enable_truncation(token_count)
        self.tokenizer.enable_padding(length=token_count, pad_id=END_TOKEN)

    @torch.inference_mode()
    def embed_frames(self, frames: np.ndarray) -> np.ndarray:
        """One clip's frames, uint8 [n, 224, 224, 3] -> its unit embedding [d]: the mean of theirs, renormalised."""
        pixels = normalize_frames(frames, self.mean, self.std, self.device)
        embeddings = torch.cat([self.model.encode_image(batch, normalize=True) for batch in pixels.split(BATCH_SIZE)])
        return normalize(embeddings.mean(dim=0), dim=0).cpu().numpy()

    @torch.inference_mode()
    def embed_texts(self, texts: Sequence[str]) -> np.ndarray:
        """Unit embeddings [n, d]."""
        encoded = self.tokenizer.encode_batch([canonicalize_text(basic_clean(text)) for text in texts])
        tokens = torch.tensor([text.ids for text in encoded], device=self.device)
        return (
            torch.cat([self.model.encode_text(batch, normalize=True) for batch in tokens.split(BATCH_SIZE)])
            .cpu()
            .numpy()
        )

    def score(self, examples: list[Example]) -> Columns:
        """Recall depends on other batches, so the caller computes it from `pairs`: [n, 2, d], text then clip."""
        texts = self.embed_texts([example.caption for example in examples])
        clips = np.stack([self.embed_frames(example.frames) for example in examples])
        return {"siglip_score": (texts * clips).sum(axis=1), "pairs": np.stack([texts, clips], axis=1)}
