"""Decides whether the embeddings that a run stored can serve CLIP-S."""

from dataclasses import dataclass

from zsvc.evaluation.basis import INT8, PRECISION_SUFFIXES, RUN_FRAMES
from zsvc.evaluation.dataset import EvaluationDataset
from zsvc.evaluation.metrics.models import CLIP_NAMES, STANDARD_FRAMES
from zsvc.store import files

_VIDEO_SETTINGS = {"fps", "keyframe_threshold", "frames_per_segment"}  # they do not affect images


@dataclass(frozen=True)
class StoredEmbeddings:
    url: str
    precision: str
    has_standard_frames: bool

    def satisfies(self, requested_precision: str) -> bool:
        """Whether they can replace embedding the media, under the setting `precision`."""
        return self.has_standard_frames and requested_precision in ("auto", self.precision)

    @property
    def basis_suffix(self) -> str:
        if not self.has_standard_frames:
            return RUN_FRAMES
        return INT8 if self.precision == "int8" else PRECISION_SUFFIXES[self.precision]


def find_stored_embeddings(dataset: EvaluationDataset, clip_model: str) -> StoredEmbeddings | None:
    """The embeddings of the dataset's run, if `clip_model` computed them."""
    run = dataset.run
    if run is None or run.settings.clip_model not in (CLIP_NAMES if clip_model in CLIP_NAMES else [clip_model]):
        return None
    changed_keys = {key for key, value in STANDARD_FRAMES.items() if run.info["settings"].get(key, value) != value}
    if dataset.rows["end_s"].null_count == len(dataset.rows):
        changed_keys -= _VIDEO_SETTINGS
    precision = run.info.get("engine", {}).get("precision", "float32")
    return StoredEmbeddings(files.join(run.url, "embeddings"), precision, has_standard_frames=not changed_keys)
