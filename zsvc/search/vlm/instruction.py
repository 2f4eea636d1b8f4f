"""The text that the model is given with an item's frames."""

import json
import re

from zsvc.errors import ItemError
from zsvc.settings import Settings
from zsvc.text import suggest_name

MAX_VALUE_LENGTH = 1000  # characters of one metadata value; the rest is truncated

_SHORT = "What is happening? Answer in one very short sentence."
_LONG_VIDEO = (
    "These are frames of one video, in order. Describe the video in one paragraph: the main subject, "
    "what it does from start to end, the setting, and the camera's angle and movement."
)
_LONG_IMAGE = "Describe this in one paragraph: the main subject, what it is doing, the setting, and the camera's angle."
_PLACEHOLDER = re.compile(r"\{\{|\}\}|\{([^{}]+)\}")


def make_instruction(settings: Settings, is_video: bool, metadata: str | None) -> str:
    """`metadata` is the item's JSON object. Its values are inserted in one pass, and never evaluated."""
    if settings.instruction is None:
        if settings.detail == "short":
            return _SHORT
        return _LONG_VIDEO if is_video else _LONG_IMAGE
    values = json.loads(metadata or "{}")

    def format_value(match: re.Match[str]) -> str:
        column = match[1]
        if column is None:
            return match[0][0]
        if column not in values:
            raise ItemError(
                "search",
                f"instruction names the metadata column {column!r}, which this item lacks."
                f"{suggest_name(column, values)} Write a literal brace as {{{{ or }}}}.",
            )
        value = "" if values[column] is None else values[column]
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        return " ".join(text.split())[:MAX_VALUE_LENGTH]

    return _PLACEHOLDER.sub(format_value, settings.instruction)
