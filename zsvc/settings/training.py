"""Settings of `zsvc features` and `zsvc train`. Build them with `zsvc.settings.load.build_settings`."""

from dataclasses import dataclass
from typing import Any, Literal

from zsvc.settings import Settings
from zsvc.settings.field import setting


@dataclass(frozen=True, kw_only=True)
class FeatureSettings(Settings):
    """The input and media settings are those of `zsvc caption`.

    The encoder and the frame sampling have their own defaults, because stored features and checkpoints depend on them.
    """

    clip_model: str = setting(
        "timm/vit_base_patch32_clip_224.openai", "The open_clip model whose patch tokens are the grid.", min_length=1
    )
    fps: float = setting(3.0, "Frames sampled per second.", gt=0, le=60)
    frames_per_segment: int | None = setting(None, "Frames sampled from each segment, instead of at `fps`.", ge=1)
    keyframe_threshold: float = setting(
        0.9, "A frame is a keyframe when its cosine to the previous keyframe is at most this.", ge=-1, le=1
    )

    grid_side: int | None = setting(None, "Cells per side after average pooling; null keeps every patch.", ge=1)
    detector: str | None = setting("facebook/detr-resnet-50", "A DETR model, by name or path; null for no regions.")
    detector_size: int = setting(448, "The side, in pixels, of the detector's input.", ge=32, le=2048)
    detector_keyframes: int = setting(4, "The maximum number of evenly spaced keyframes to detect in.", ge=1)
    region_threshold: float = setting(0.7, "The minimum class probability of a region.", ge=0, le=1)


def get_feature_defaults(preset: str) -> dict[str, Any]:
    """The encoder and frame sampling of `zsvc features` and of captioning with a checkpoint, under `preset`."""
    names = ("clip_model", "fps", "frames_per_segment", "keyframe_threshold")
    defaults = {name: getattr(FeatureSettings, name) for name in names}
    if preset == "fast":
        defaults["fps"] = 1.0
    return defaults


@dataclass(frozen=True, kw_only=True)
class WorkerSettings:
    """These may differ when training resumes."""

    device: Literal["auto", "cpu", "cuda"] = setting("auto", "`auto` uses GPUs if there are any.")
    workers: int | None = setting(None, "Data-parallel processes; by default one per GPU, else one.", ge=1)
    save_interval_s: float = setting(300.0, "Seconds between saves for resuming, besides each validation.", ge=0)


@dataclass(frozen=True, kw_only=True)
class TrainingSettings(WorkerSettings):
    train_split: str | None = setting(
        None, "The training split; by default `train`, or all of a source without splits."
    )
    validation_split: str | None = setting(None, "The split that selects the checkpoint; by default `val`.")
    validation_share: float = setting(0.05, "The fraction of videos held out if there are no splits.", gt=0, le=0.5)
    seed: int = setting(0, "Seeds the initial weights, the data order and all sampling.", ge=0, lt=2**63)
    precision: Literal["float32", "bfloat16"] = setting("float32", "The dtype of matrix multiplications.")
    batch_size: int = setting(256, "Captions per step, across all workers.", ge=1)
    micro_batch: int = setting(32, "Captions per forward pass; it must divide `batch_size`.", ge=1)

    def __post_init__(self) -> None:
        if self.batch_size % self.micro_batch:
            raise ValueError(f"batch_size must be a multiple of micro_batch, which is {self.micro_batch}")


@dataclass(frozen=True, kw_only=True)
class CaptionerSettings(TrainingSettings):
    """The defaults are the paper's."""

    test_split: str | None = setting(None, "A split to caption when training ends, into predictions.json.")
    test_share: float | None = setting(None, "The same for the fraction that `zsvc splits` holds out.", gt=0, lt=1)
    skip_missing: bool = setting(False, "Skip items that have no features, instead of failing.")
    class_names: str | None = setting(None, "A file with the class names of an HDF5 file, one per line.")
    max_regions: int = setting(50, "The maximum number of regions read per item.", ge=1, le=1000)
    cache_gb: float = setting(2.0, "The size of each worker's in-memory feature cache.", ge=0)
    min_count: int = setting(5, "A word with fewer occurrences maps to the unknown token.", ge=1)
    max_words: int = setting(50, "A longer training caption is truncated.", ge=1, le=256)

    width: int = setting(512, "The width of both transformers.", ge=2, le=8192, multiple_of=2)
    heads: int = setting(6, "Attention heads.", ge=1, le=128)
    head_width: int = setting(64, "The width of a head.", ge=1, le=1024)
    layers: int = setting(3, "Layers in each encoder and each decoder.", ge=1, le=48)
    feed_forward: int = setting(2048, "The inner width of a feed-forward layer.", ge=1, le=65536)
    memory_slots: int = setting(10, "Learned keys and values in each of the captioner's encoder layers.", ge=1, le=1024)
    dropout: float = setting(0.1, "The dropout probability.", ge=0, lt=1)

    generator: Literal["none", "transformer", "gan"] = setting("transformer", "`none` trains the captioner alone.")
    switcher: Literal["none", "combination", "random", "neighbour"] = setting(
        "combination", "How a word is switched. Only `generator=transformer` has a switcher."
    )
    switch_candidates: int = setting(32, "Replacement nouns compared for each switch.", ge=1, le=4096)

    epochs: int = setting(100, "The maximum number of passes over the captions.", ge=1)
    patience: int = setting(5, "Early stopping: epochs without a better validation CIDEr.", ge=1)
    learning_rate: float = setting(512**-0.5 * 10_000**-0.5, "Adam's peak learning rate.", gt=0, le=1)
    warmup_steps: int = setting(10_000, "Steps of linear warm-up.", ge=1)
    decay: Literal["inverse_root", "linear"] = setting("inverse_root", "`linear` reaches 0 in the last epoch.")
    self_critical_epochs: int = setting(0, "The maximum number of epochs of self-critical tuning.", ge=0)
    self_critical_rate: float = setting(5e-6, "Adam's learning rate in self-critical tuning.", gt=0, le=1)
    beams: int = setting(5, "The width of beam search.", ge=1, le=64)
    max_tokens: int = setting(20, "The maximum caption length, including the end token.", ge=2, le=256)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.self_critical_epochs and self.beams < 2:
            raise ValueError(
                "self_critical_epochs needs beams of at least 2, because its baseline is their mean reward"
            )


@dataclass(frozen=True, kw_only=True)
class LanguageSettings(TrainingSettings):
    """The defaults are MAGIC's."""

    language_model: str = setting("openai-community/gpt2", "The initial model, by name or path.", min_length=1)
    batch_size: int = setting(128, "Captions per step, across all workers.", ge=1)
    steps: int = setting(20_000, "Steps of AdamW.", ge=1)
    learning_rate: float = setting(2e-5, "The peak learning rate.", gt=0, le=1)
    warmup_share: float = setting(0.1, "The fraction of steps in warm-up; linear decay follows.", ge=0, lt=1)
    margin: float = setting(0.5, "The contrastive margin; 0 disables the contrastive loss.", ge=0, le=2)
    max_tokens: int = setting(64, "A longer caption is truncated.", ge=1, le=512)
    validate_every: int = setting(500, "Steps between validations.", ge=1)
