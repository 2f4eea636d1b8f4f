"""Every setting, as one frozen object.

These are plain dataclasses so that `models` and `search` import with only torch and transformers installed.
`zsvc.settings.load.load_settings` builds and validates them.
"""

from dataclasses import dataclass, fields

from zsvc.settings.baselines import BaselineSettings
from zsvc.settings.corpus import CorpusSettings
from zsvc.settings.job import JobSettings
from zsvc.settings.media import MediaSettings
from zsvc.settings.method import MethodSettings
from zsvc.settings.vlm import VlmSettings


@dataclass(frozen=True, kw_only=True)
class Settings(JobSettings, CorpusSettings, MediaSettings, BaselineSettings, VlmSettings, MethodSettings):
    """The keys are flat. Those of `JobSettings` change how a job runs but never its captions."""

    preset: str = "default"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.method == "vlm":
            if self.checkpoint:
                raise ValueError("checkpoint does not work with the preset vlm")
        else:
            for field in fields(VlmSettings):
                if getattr(self, field.name) != field.default:
                    raise ValueError(f"{field.name} works only with the preset vlm")
