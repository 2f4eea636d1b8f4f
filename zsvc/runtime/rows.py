"""The columns of a caption row that come from the decoder and from the model. It does not import Ray or torch."""

from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from zsvc.media import DecodedSegment
    from zsvc.search.service import CaptionResult

_SIGNAL_COLUMNS = ("flags", "width", "height", "fps", "motion", "brightness", "sharpness")
SEGMENT_COLUMNS = ("segment", "start_s", "end_s", *_SIGNAL_COLUMNS)
_RESULT_COLUMNS = ("caption", "origin", "clip_score", "confidence", "keyframe_times_s", "sentences")


def get_segment_columns(segment: DecodedSegment) -> dict[str, Any]:
    signals = {name: getattr(segment.signals, name) for name in _SIGNAL_COLUMNS}
    return {"segment": segment.segment, "start_s": segment.start_s, "end_s": segment.end_s, **signals}


def is_blank(segment_columns: dict[str, Any]) -> bool:
    return "blank" in (segment_columns["flags"] or ())  # null in rows that were stored without signals


def get_result_columns(result: CaptionResult) -> dict[str, Any]:
    return {name: getattr(result, name) for name in (*_RESULT_COLUMNS, "keyframe_embeddings")}


def make_blank_columns() -> dict[str, Any]:
    """In place of `get_result_columns`, for a segment that shows nothing. The other columns are null."""
    embeddings = np.empty((0, 0), np.float32)
    return {"caption": "", "keyframe_times_s": [], "sentences": [], "keyframe_embeddings": embeddings}
