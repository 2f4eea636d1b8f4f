"""Settings of the preset `vlm`."""

from dataclasses import dataclass
from typing import Literal

from zsvc.settings.field import setting


@dataclass(frozen=True, kw_only=True)
class VlmSettings:
    vlm_model: str = setting(
        "HuggingFaceTB/SmolVLM2-500M-Video-Instruct",
        "A transformers image-text-to-text model with a chat template, by name or directory.",
        min_length=1,
    )
    detail: Literal["short", "long"] = setting("short", "Whether `vlm` writes one sentence or a paragraph.")
    instruction: str | None = setting(
        None,
        "Replaces the instruction that `detail` selects. `{title}` inserts the item's metadata column `title`.",
        min_length=1,
        max_length=4000,
    )
    max_new_tokens: int = setting(32, "The token limit of each sample; 192 with `detail=long`.", ge=2, le=2048)
