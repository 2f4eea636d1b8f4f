"""Settings and presets of the baselines, ZeroCap and MAGIC."""

from dataclasses import dataclass
from typing import Any, Literal

from zsvc.settings.field import setting

MAGIC_START = "<-start_of_text->"  # the token that MAGIC's fine-tuning adds to a language model


@dataclass(frozen=True, kw_only=True)
class BaselineSettings:
    zerocap_steps: int = setting(5, "ZeroCap's gradient steps per token.", ge=1, le=100)
    zerocap_step_size: float = setting(0.3, "ZeroCap's step size; 0 leaves the cache unshifted.", ge=0, le=100)
    zerocap_norm_power: float = setting(0.9, "A step divides the gradient by its norm to this power.", ge=0, le=1)
    zerocap_fusion: float = setting(0.99, "The shifted distribution's weight in ZeroCap's mixture.", ge=0, le=1)
    zerocap_end_factor: float = setting(1.01, "Above 1, ZeroCap ends its sentences sooner.", ge=0.01, le=100)
    zerocap_repetition_penalty: float = setting(1.0, "Above 1, ZeroCap avoids its last four tokens.", ge=1, le=100)
    zerocap_frames: Literal["sum", "mean"] = setting("sum", "How ZeroCap combines the keyframes' CLIP losses.")
    magic_alpha: float = setting(0.1, "The weight of MAGIC's penalty on tokens that resemble earlier ones.", ge=0, le=1)
    magic_beta: float = setting(2.0, "The weight of CLIP's preference in MAGIC.", ge=0, le=1000)


# A baseline sets every shared key that it reads, so that a change of the defaults does not affect it.
_COMMON_SETTINGS: dict[str, Any] = {
    "clip_model": "timm/vit_base_patch32_clip_224.openai",
    "fps": 3.0,
    "keyframe_threshold": 0.9,
    "max_tokens": 15,
    "choose_by": "clip",
}

BASELINE_PRESETS: dict[str, dict[str, Any]] = {
    "zerocap": {
        **_COMMON_SETTINGS,
        "method": "zerocap",
        "language_model": "openai-community/gpt2-medium",
        "sentences": 5,  # the beam width
        "candidates": 512,
        "prompts": ("Image of a",),
        "keep_prompt": True,
        "language_weight": 0.2,
    },
    "magic": {
        **_COMMON_SETTINGS,
        "method": "magic",
        "language_model": "openai-community/gpt2",
        "sentences": 1,
        "candidates": 45,
    },
}
