"""Named sets of settings."""

from collections.abc import Mapping
from typing import Any

from zsvc.settings.baselines import BASELINE_PRESETS

_DEFAULT: dict[str, Any] = {
    "clip_model": "timm/ViT-B-16-SigLIP2",
    "frames_per_segment": 6,
    "sentences": 8,
    "learning_rate": 0.08,
    "typical_weight": 0.35,
}

_PAPER: dict[str, Any] = {
    "method": "published",
    "language_model": "openai-community/gpt2-medium",
    "sentences": 16,
    "candidates": 100,
    "sample_top_k": 3,
    "max_tokens": 20,
    "prompts": tuple(f"{a} {b}" for a in ("Image", "Picture", "Photo", "Video") for b in ("of", "shows", "showing")),
    "keep_prompt": False,
    "choose_by": "clip",
    "learning_rate": 0.006,
    "final_learning_rate": 1e-4,
}

_VLM: dict[str, Any] = {
    "method": "vlm",
    "clip_model": _DEFAULT["clip_model"],
    "frames_per_segment": 3,
    "sentences": 16,
}
_VLM_LONG: dict[str, Any] = {"frames_per_segment": 6, "sentences": 1, "max_new_tokens": 192}

PRESETS: dict[str, dict[str, Any]] = {
    "default": _DEFAULT,
    "fast": {**_DEFAULT, "frames_per_segment": 3, "extend_inventory": False},
    "vlm": _VLM,
    "paper": _PAPER,
    "released": {**_PAPER, "candidates": 512, "sentences": 30, "capital_penalty": 2.0, "keep_prompt": True},
    **BASELINE_PRESETS,
}
# What `default` and `fast` mean with a checkpoint or another method, which use CLIP and frames sampled at `fps`.
_FOR_OTHER_METHODS: dict[str, dict[str, Any]] = {
    "default": {},
    "fast": {"fps": 1.0, "sentences": 4, "generations": 1, "candidates": 16},
}


def apply_preset(name: str, values: Mapping[str, Any]) -> dict[str, Any]:
    """`values` over the preset `name`, less the parts of the preset that `values` make inapplicable."""
    preset = dict(PRESETS[name])
    method = str(values.get("method", "plain")).strip().lower()
    if method != "plain" or values.get("checkpoint"):
        preset = dict(_FOR_OTHER_METHODS.get(name, preset))
    if method == "vlm" or ("method" not in values and preset.get("method") == "vlm"):
        preset = dict(PRESETS["vlm"])
        if str(values.get("detail")).strip().lower() == "long":
            preset |= _VLM_LONG
    if "fps" in values:  # it would have no effect
        preset.pop("frames_per_segment", None)
    return {**preset, **values, "preset": name}
