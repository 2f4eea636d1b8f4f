"""Measures a segment, and sets its flags, from frames that are decoded anyway."""

from collections.abc import Sequence
from math import inf

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from zsvc.media.frame_index import Times
from zsvc.media.geometry import Pixels, ResizeMode
from zsvc.media.interfaces import Frame, Signals
from zsvc.media.shots import LUMA_WEIGHTS, FrameFeatures
from zsvc.media.text_detection import has_heavy_text

# Contrasts and changes are in 8-bit levels.
DETAIL_SIZE = 320  # the long side at which sharpness and text are measured
MAX_BLANK_CONTRAST = 4
MAX_BLANK_DETAIL_CONTRAST = 24  # allows noise, but not a small object
MAX_FADED_CONTRAST = 24
MIN_CELL_CHANGE = 8
MAX_STATIC_CELL_COUNT = 1

# Probes are the decoded frames whose miniatures are kept.
PROBE_INTERVAL_S = 0.3
MAX_PROBE_COUNT = 1024
MOTION_INTERVAL_S = 1.0
MIN_CUT_CHANGE = 0.44
MAX_CLOSE_INTERVAL_S = 1.0
MIN_DISTANT_CUT_CHANGE = 0.6  # between probes that are further apart, motion alone changes more
MAX_FADE_CONTRAST_RATIO = 0.85
MAX_BLEND_ERROR = 0.6


def measure_contrast(frame: Frame) -> int:
    """The largest range of a colour channel in the frame's miniature."""
    return _measure_range(frame.miniature)


def _measure_range(pixels: Pixels) -> int:
    channels = np.ascontiguousarray(pixels.transpose(2, 0, 1)).reshape(3, -1)
    return int(np.ptp(channels, axis=1).max())


def is_blank(frame: Frame) -> bool:
    """Whether the frame has one colour, apart from noise."""
    if measure_contrast(frame) > MAX_BLANK_CONTRAST:
        return False
    return _measure_range(frame.resize(DETAIL_SIZE, ResizeMode.FIT)) <= MAX_BLANK_DETAIL_CONTRAST


def find_informative(contrasts: Sequence[int]) -> NDArray[np.bool_]:
    """Mark the frames that are neither blank (contrast 0) nor faded almost to blank, compared with the others."""
    values = np.array(contrasts)
    return values > min(MAX_FADED_CONTRAST, values.max(initial=0) / 8)


class SignalCollector:
    """Receives the decoded frames of a segment in order. `duration_s` is None for images."""

    def __init__(self, sample_count: int, duration_s: float | None) -> None:
        self._is_video = duration_s is not None
        self._probe_interval_s = 0.0 if duration_s is None else max(PROBE_INTERVAL_S, duration_s / MAX_PROBE_COUNT)
        self._detail_positions = {sample_count // 6, sample_count // 2, 5 * sample_count // 6}
        self._detail_frames: list[Frame] = []
        self._sample_count = 0
        self._is_blank = True
        self._probe_times_s: list[float] = []
        self._probes: list[Pixels] = []

    def add_frame(self, time_s: float, frame: Frame, is_sample: bool) -> None:
        interval_s = time_s - self._probe_times_s[-1] if self._probes else inf
        if interval_s >= self._probe_interval_s:
            self._probe_times_s.append(time_s)
            self._probes.append(frame.miniature)
        if is_sample:
            if self._sample_count in self._detail_positions or not self._detail_frames:
                self._detail_frames = [*self._detail_frames[-2:], frame]
            self._sample_count += 1
            self._is_blank = self._is_blank and is_blank(frame)

    def has_cut(self) -> bool:
        """Whether two consecutive probes differ by much more than the motion before or after them."""
        miniatures = np.stack(self._probes)
        times_s = np.array(self._probe_times_s)
        features = FrameFeatures(miniatures)
        # A fade alone does not make a second shot. Without its blended probe, a dissolve is one large change.
        is_kept = ~(features.is_uniform | _find_blends(features, times_s))
        if is_kept.sum() < 2:
            return False
        if not is_kept.all():
            miniatures = miniatures[is_kept]
            times_s = times_s[is_kept]
            features = FrameFeatures(miniatures)
        changes = features.measure_consecutive_changes()
        if changes.max() <= MIN_CUT_CHANGE:
            return False
        for position in range(len(changes)):
            changes[position] = min(changes[position], _measure_change_without_fade(miniatures, features, position))
        padded_changes = np.pad(changes, 1, constant_values=np.nan)
        motion = np.nan_to_num(np.fmin(padded_changes[:-2], padded_changes[2:]))
        min_changes = np.where(np.diff(times_s) <= MAX_CLOSE_INTERVAL_S, MIN_CUT_CHANGE, MIN_DISTANT_CUT_CHANGE)
        return bool((changes - motion / 2 > min_changes).any())

    def compute_signals(self, fps: float | None = None, is_multi_shot: bool = False) -> Signals:
        luma = np.stack(self._probes) @ LUMA_WEIGHTS
        middle_frame = self._detail_frames[len(self._detail_frames) // 2]
        detail = _get_detail_luma(middle_frame)
        other_frames = [frame for frame in self._detail_frames if frame is not middle_frame]
        has_text = has_heavy_text(detail)
        if has_text and other_frames:  # a title at one moment does not count
            has_text = any(has_heavy_text(_get_detail_luma(frame)) for frame in other_frames)
        flags = {
            "blank": self._is_blank,
            "static": self._is_video and _is_static(luma),
            "text": has_text,
            "multi_shot": is_multi_shot,
        }
        width, height = middle_frame.get_display_size()
        return Signals(
            width=width,
            height=height,
            fps=fps,
            motion=_measure_motion(luma, np.array(self._probe_times_s)) if self._is_video else None,
            brightness=min(float(luma.mean()) / 255, 1.0),
            sharpness=_measure_sharpness(detail),
            flags=[flag for flag, is_set in flags.items() if is_set],
        )


def _find_blends(features: FrameFeatures, times_s: Times) -> NDArray[np.bool_]:
    """Mark the probes that are a mixture of their two neighbours, where those are close in time and unrelated."""
    is_blend = np.zeros(len(times_s), np.bool_)
    end_changes = features.measure_change(slice(None, -2), slice(2, None))
    is_close = times_s[2:] - times_s[:-2] <= MAX_CLOSE_INTERVAL_S
    for position in np.flatnonzero(is_close & (end_changes > MIN_CUT_CHANGE)) + 1:
        before, middle, after = features.luma[position - 1 : position + 2]
        direction = after - before
        weight = (middle - before) @ direction / (direction @ direction + 1)
        error = np.linalg.norm(middle - before - weight * direction) / (np.linalg.norm(direction) + 1)
        is_blend[position] = error < MAX_BLEND_ERROR * min(weight, 1 - weight)
    return is_blend


def _measure_change_without_fade(miniatures: Pixels, features: FrameFeatures, position: int) -> float:
    """Between frames `position` and `position + 1`, after giving the fainter one the other's brightness and contrast.

    A fade alters every colour, but within one shot this reverses it. Infinite if their contrasts are similar.
    """
    fainter, stronger = sorted((position, position + 1), key=lambda index: features.deviations[index])
    ratio = features.deviations[fainter] / features.deviations[stronger]
    if ratio > MAX_FADE_CONTRAST_RATIO:
        return inf
    restored = (miniatures[fainter] - features.means[fainter]) / ratio + features.means[stronger]
    pair = np.stack([restored.clip(0, 255).astype(np.uint8), miniatures[stronger]])
    return float(FrameFeatures(pair).measure_change(0, 1))


def _get_detail_luma(frame: Frame) -> Pixels:
    return np.asarray(Image.fromarray(frame.resize(DETAIL_SIZE, ResizeMode.FIT)).convert("L"))


def _is_static(luma: np.ndarray) -> bool:
    # luma [probes, size, size]
    return bool((np.ptp(luma, axis=0) > MIN_CELL_CHANGE).sum() <= MAX_STATIC_CELL_COUNT)


def _measure_motion(luma: np.ndarray, times_s: Times) -> float:
    """The mean absolute change in luma, from 0 to 1, between probes about `MOTION_INTERVAL_S` apart."""
    later = times_s.searchsorted(times_s + 0.9 * MOTION_INTERVAL_S)
    earlier = np.flatnonzero(later < len(times_s))
    differences = luma[later[earlier]] - luma[earlier] if len(earlier) else luma[-1] - luma[0]
    return float(np.abs(differences).mean()) / 255


def _measure_sharpness(luma: Pixels) -> float:
    """The root mean square of the Laplacian, with luma from 0 to 1."""
    values = luma.astype(np.float32)
    laplacian = values[:-2, 1:-1] + values[2:, 1:-1] + values[1:-1, :-2] + values[1:-1, 2:] - 4 * values[1:-1, 1:-1]
    return float(np.sqrt(np.square(laplacian).mean())) / 255 if laplacian.size else 0.0
