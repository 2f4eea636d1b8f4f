"""The metrics that need a model. A metric model scores a batch of examples, independent of Ray and storage."""

from dataclasses import dataclass, field
from importlib import import_module
from typing import Any, Protocol

import numpy as np

from zsvc.evaluation.metrics import Columns

CLIP_NAMES = ("timm/vit_base_patch32_clip_224.openai", "ViT-B-32-quickgelu/openai")  # both are OpenAI's ViT-B/32
# Every system's CLIP-S is taken on the frames that these settings keep, whatever frames it searched on.
STANDARD_FRAMES: dict[str, Any] = {
    "fps": 3.0,
    "keyframe_threshold": 0.9,
    "pixel_aspect": True,
    "max_frames": 512,
    "frames_per_segment": None,
}


@dataclass(frozen=True)
class Example:
    caption: str
    references: list[str]
    frames: np.ndarray = field(default_factory=lambda: np.empty(0))  # uint8 [n, size, size, 3]
    is_video: bool = False
    keyframe_embeddings: np.ndarray | None = None  # from a run, instead of frames


class MetricModel(Protocol):
    def score(self, examples: list[Example]) -> Columns: ...


@dataclass(frozen=True)
class MetricModelSpec:
    loader: str  # module:Class, imported on use so that only the model's own process imports torch
    model: str
    frames: int | None  # evenly spaced frames of a video; None for all that the method samples
    size: int = 224
    crop: bool = True  # crop the centre, or else resize the whole frame
    precision: str | None = None  # the `precision` setting, for the one model that has a choice: CLIP

    def load(self, device: str) -> MetricModel:
        module_name, class_name = self.loader.split(":")
        model_class = getattr(import_module(f"{__package__}.{module_name}"), class_name)
        options = {"precision": self.precision} if self.precision else {}
        return model_class(self.model, device, **options)


METRIC_MODELS = {
    "clip": MetricModelSpec("clip:ClipScore", CLIP_NAMES[0], frames=None),
    "siglip": MetricModelSpec("siglip:Siglip", "timm/ViT-B-16-SigLIP", frames=4, crop=False),
    "xclip": MetricModelSpec("xclip:XClip", "microsoft/xclip-base-patch32", frames=8),
    "blip": MetricModelSpec("blip:Blip", "Salesforce/blip-itm-base-coco", frames=4, size=384, crop=False),
    "bert": MetricModelSpec("bert:PseudoPerplexity", "google-bert/bert-base-uncased", frames=0),
}
