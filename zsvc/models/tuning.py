"""Detects whether a language model was fine-tuned on captions, as MAGIC requires."""

import json

from zsvc.models.catalog import fetch_language_files
from zsvc.settings.baselines import MAGIC_START


def get_untuned_label(language_model: str) -> str | None:
    """The stored label of a MAGIC run whose model lacks the start token that fine-tuning adds, or else None."""
    directory = fetch_language_files(language_model).directory
    if any(MAGIC_START.encode() in path.read_bytes() for path in directory.glob("*token*.json")):
        return None
    is_gpt2 = json.loads((directory / "config.json").read_bytes()).get("model_type") == "gpt2"
    return "MAGIC on plain GPT-2" if is_gpt2 else "MAGIC on a plain language model"
