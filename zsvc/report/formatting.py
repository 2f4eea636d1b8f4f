"""Numbers, durations and user text as a page shows them."""

import math

from zsvc.evaluation.metrics import METRICS
from zsvc.export.run_tables import EVALUATED_PREFIX
from zsvc.store import files
from zsvc.studies.history import COVERAGE, SPEED

_LABELS = {
    COVERAGE: "Coverage",
    SPEED: "Items a second",
    "confidence": "Confidence",
    "duration_s": "Duration (s)",
    "width": "Width",
    "height": "Height",
    "fps": "Frame rate",
    "motion": "Motion",
    "brightness": "Brightness",
    "sharpness": "Sharpness",
}


def get_label(name: str) -> str:
    """The display name of a metric or a numeric column."""
    metric = name.removeprefix(EVALUATED_PREFIX)
    return METRICS[metric].label if metric in METRICS else _LABELS.get(name, name)


def is_finite(value: float | None) -> bool:
    return value is not None and math.isfinite(value)


def format_number(value: float | None, signed: bool = False) -> str:
    if value is None or not math.isfinite(value):
        return "–"
    if abs(value) < 10:
        decimals = 3
    elif abs(value) >= 1000 or value == round(value):
        decimals = 0
    else:
        decimals = 1
    sign = "+" if signed else ""
    return f"{value:{sign},.{decimals}f}".replace("-", "−")


def format_duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.1f} s"
    if seconds < 7200:
        return f"{seconds / 60:.1f} min"
    return f"{seconds / 3600:,.1f} h"


def format_text(value: object, max_length: int = 500) -> str:
    """User text without credentials, truncated to `max_length` characters. The template escapes it."""
    text = files.redact(str(value or ""))
    return text if len(text) <= max_length else f"{text[:max_length]}…"
