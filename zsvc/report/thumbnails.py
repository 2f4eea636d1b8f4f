"""Decodes keyframes of caption rows into images that a page can embed."""

import base64
import io
import multiprocessing
import os
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.pool import ThreadPool
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from zsvc.corpus.run_media import RunMedia
from zsvc.errors import ZsvcError
from zsvc.media import DecoderProcess
from zsvc.store import files
from zsvc.store.retry import get_retry_policy, set_thread_retry_policy
from zsvc.store.run import Run

MAX_THUMBNAILS = 4  # for one row
CARD_WIDTH = 352  # pixels, of a single thumbnail; several are each half as wide
STALL_TIMEOUT_S = 60.0  # the remaining rows are skipped when no row has finished for this long


class Thumbnail(NamedTuple):
    data_url: str
    time_s: float | None  # None for an image


@dataclass(frozen=True)
class Preview:
    """The thumbnails of one row, or the reason why it has none."""

    thumbnails: list[Thumbnail] = field(default_factory=list)
    keyframe_count: int = 0
    error: str | None = None


def load_previews(run: Run, rows: Sequence[Mapping[str, Any]], input: str | None = None) -> list[Preview]:
    """One preview for each caption row. Missing or changed media and a stalled store give previews with `error` set."""
    previews = [Preview(error=f"the media did not arrive within {STALL_TIMEOUT_S:g} s")] * len(rows)
    media = RunMedia(run, input)
    is_abandoned = threading.Event()

    def load_preview(index: int) -> tuple[int, Preview]:
        try:
            sources = media.resolve(rows[index])
            if is_abandoned.is_set():  # the decoder is closed, and would start a process that nothing ends
                return index, Preview()
            return index, _decode_preview(decoder, sources, rows[index])
        except (ZsvcError, OSError) as error:
            return index, Preview(error=files.redact(str(error)))

    thread_count = max(1, min(len(rows) // 8, os.process_cpu_count() or 1, 8))
    with (
        DecoderProcess(run.settings) as decoder,
        # Unlike an executor's threads, these are daemons: one that waits on a store does not delay the exit.
        ThreadPool(thread_count, set_thread_retry_policy, (get_retry_policy(),)) as pool,
    ):
        results = pool.imap_unordered(load_preview, range(len(rows)))
        with suppress(multiprocessing.TimeoutError):
            for _ in rows:
                index, preview = results.next(STALL_TIMEOUT_S)
                previews[index] = preview
        is_abandoned.set()
    return previews


def _decode_preview(decoder: DecoderProcess, sources: Sequence[str | bytes], row: Mapping[str, Any]) -> Preview:
    is_video = row["start_s"] is not None
    keyframe_times_s = row["keyframe_times_s"] or [row["start_s"] or 0.0]
    keyframe_count = len(keyframe_times_s) if is_video else len(sources)
    indices = np.linspace(0, keyframe_count - 1, min(keyframe_count, MAX_THUMBNAILS)).round().astype(int)
    width = CARD_WIDTH if keyframe_count == 1 else CARD_WIDTH // 2
    if is_video:
        times_s = [keyframe_times_s[index] for index in indices]
        frames = decoder.frames_at(sources, times_s, width, crop=False)
    else:
        frames = decoder.frames_at([sources[index] for index in indices], [0.0], width, crop=False)
        times_s = [None] * len(frames)
    return Preview(list(map(Thumbnail, map(_encode_data_url, frames), times_s, strict=True)), keyframe_count)


def _encode_data_url(frame: np.ndarray) -> str:
    encoded = io.BytesIO()
    Image.fromarray(frame).save(encoded, "WEBP", quality=55)
    return f"data:image/webp;base64,{base64.b64encode(encoded.getvalue()).decode()}"
