"""Finds cuts, fades and dissolves by comparing the miniatures of consecutive frames."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from zsvc.media.frame_index import slice_times
from zsvc.media.geometry import Pixels
from zsvc.media.interfaces import TIME_TOLERANCE_S, Frame, Span

type Floats = NDArray[np.float32]

LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)
BLOCK_FRAMES = 1024  # frames are analysed in blocks, so that memory does not grow with the duration
CONTEXT_FRAMES = 192  # on either side of a block; longer than a transition
MOTION_WINDOW_FRAMES = 5
MAX_FLASH_FRAMES = 3
MAX_UNIFORM_DEVIATION = 2.0  # the standard deviation of luma in the frames where a fade ends
DISSOLVE_HALF_WIDTHS_S = (0.16, 0.32, 0.56, 1.0)
DISSOLVE_LIMITS = ((0.3, 0.75), (0.6, 0.65))  # (blend error, energy ratio): motion in the shots raises the error
MAX_END_CORRELATION = 0.5
DISSOLVE_MARGIN_FRAMES = 2


@dataclass(frozen=True)
class Scene:
    span: Span
    cut_times_s: list[float] | None  # transitions inside `span`, left by merging short shots; None if not analysed


class FrameFeatures:
    """Descriptors of a sequence of miniatures [frames, size, size, 3]."""

    def __init__(self, miniatures: Pixels) -> None:
        frame_count = len(miniatures)
        luma = miniatures @ LUMA_WEIGHTS
        self.luma = luma.reshape(frame_count, -1)
        self.means = self.luma.mean(axis=1)
        centred = self.luma - self.means[:, None]
        self.deviations = np.sqrt(np.einsum("fp,fp->f", centred, centred) / centred.shape[1])
        self.is_uniform = self.deviations <= MAX_UNIFORM_DEVIATION
        pixels = miniatures.reshape(frame_count, -1, 3)
        self._mean_colours = np.full(pixels.shape[1], 1 / pixels.shape[1], np.float32) @ pixels
        self._structure = centred / (self.deviations[:, None] + 1)  # invariant to brightness and contrast
        levels = pixels // 43
        bins = levels[..., 0] * 36 + levels[..., 1] * 6 + levels[..., 2] + 216 * np.arange(frame_count)[:, None]
        counts = np.bincount(bins.ravel(), minlength=216 * frame_count).reshape(frame_count, 216)
        self._histograms = counts.astype(np.float32) / bins.shape[1]

    def measure_change(self, first: slice | int, second: slice | int) -> Floats:
        """From 0 to 1: the geometric mean of the changes in colours and in layout between the selected frames."""
        colour_change = np.abs(self._histograms[first] - self._histograms[second]).sum(axis=-1) / 2
        # Dark frames share one histogram bin, so their relative change in luma counts too.
        luma_change = np.abs(self.luma[first] - self.luma[second]).mean(axis=-1)
        colour_change = np.maximum(colour_change, luma_change / (self.means[first] + self.means[second] + 10))
        layout_change = np.abs(self._structure[first] - self._structure[second]).mean(axis=-1)
        # Uniform frames have no structure, so the change in their mean colour replaces it.
        mean_colour_change = np.abs(self._mean_colours[first] - self._mean_colours[second]).mean(axis=-1) / 128
        are_uniform = self.is_uniform[first] & self.is_uniform[second]
        layout_change = np.where(are_uniform, mean_colour_change, layout_change).clip(max=1)
        return np.sqrt(colour_change * layout_change)

    def measure_consecutive_changes(self) -> Floats:
        """Element i compares frames i and i + 1."""
        return self.measure_change(slice(None, -1), slice(1, None))


def detect_scenes(
    frames: Iterable[tuple[float, Frame]], span: Span, threshold: float, min_scene_s: float
) -> list[Scene]:
    """Split `span` at its cuts, without the frames of fades and dissolves. Short shots are merged with the next."""
    transitions = [Span(span.start_s, span.start_s), Span(span.end_s, span.end_s)]
    for times_s, miniatures, core in _read_blocks(frames, span):
        features = FrameFeatures(miniatures)
        boundaries_s = [*times_s, span.end_s]
        if core.start == 0:
            boundaries_s[0] = span.start_s
        for first, last in _find_transitions(features, times_s, threshold, min_scene_s):
            if (first + last) // 2 in core:
                transitions.append(Span(boundaries_s[first], boundaries_s[last]))
    transitions = _merge_overlapping(transitions)
    if len(transitions) == 1:  # nothing would remain
        return [Scene(span, [])]
    return _build_scenes(transitions, min_scene_s)


def _read_blocks(frames: Iterable[tuple[float, Frame]], span: Span) -> Iterator[tuple[list[float], Pixels, range]]:
    """Yield (times_s, miniatures, core). Blocks overlap, and each frame is in the core of exactly one."""
    times_s: list[float] = []
    miniatures: list[Pixels] = []
    core_start = 0
    for time_s, frame in frames:
        if not span.start_s - TIME_TOLERANCE_S <= time_s < span.end_s:
            continue
        times_s.append(max(time_s, span.start_s))
        miniatures.append(frame.miniature.copy())  # a view would keep FFmpeg's padded buffer alive
        if len(times_s) == core_start + BLOCK_FRAMES + CONTEXT_FRAMES:
            yield times_s, np.stack(miniatures), range(core_start, core_start + BLOCK_FRAMES)
            times_s = times_s[-2 * CONTEXT_FRAMES :]
            miniatures = miniatures[-2 * CONTEXT_FRAMES :]
            core_start = CONTEXT_FRAMES
    if len(times_s) > 1:
        yield times_s, np.stack(miniatures), range(core_start, len(times_s) + 1)


def _find_transitions(
    features: FrameFeatures, times_s: list[float], threshold: float, min_scene_s: float
) -> list[tuple[int, int]]:
    """Each transition is a range of frames (first, last), without `last`. That of a hard cut is empty."""
    frame_duration_s = max(float(np.median(np.diff(times_s))), TIME_TOLERANCE_S)
    jumps = _find_jumps(features, threshold)
    cuts = [(jump, jump) for jump in jumps if _is_cut(features, jump, threshold)]
    is_excluded = features.is_uniform.copy()
    is_excluded[jumps] = True
    fades = _find_fades(features, min(min_scene_s / frame_duration_s, CONTEXT_FRAMES))
    return [*cuts, *fades, *_find_dissolves(features, is_excluded, frame_duration_s, threshold)]


def _find_jumps(features: FrameFeatures, threshold: float) -> list[int]:
    """The frames that differ from their predecessor by much more than the motion around them."""
    changes = features.measure_consecutive_changes()
    windows = sliding_window_view(np.pad(changes, MOTION_WINDOW_FRAMES), 2 * MOTION_WINDOW_FRAMES + 1)
    # The second largest neighbour: the largest may be another cut, and most are 0 where frames are repeated.
    motion = np.sort(np.delete(windows, MOTION_WINDOW_FRAMES, axis=1), axis=1)[:, -2]
    return (np.flatnonzero((changes - motion > 0.6 * threshold) & (changes > 1.5 * motion)) + 1).tolist()


def _is_cut(features: FrameFeatures, jump: int, threshold: float) -> bool:
    previous = jump - 1
    change = features.measure_change(previous, jump)
    if features.is_uniform[previous] or features.is_uniform[jump]:  # `_find_fades` finds the ends of a uniform run
        return bool(features.is_uniform[previous] and features.is_uniform[jump] and change > 2 * threshold)
    later_changes = features.measure_change(previous, slice(jump, jump + MAX_FLASH_FRAMES + 1))
    earlier_changes = features.measure_change(slice(max(previous - MAX_FLASH_FRAMES, 0), jump), jump)
    return bool(min(later_changes.min(), earlier_changes.min()) > 0.6 * change)  # after a flash, the image returns


def _find_fades(features: FrameFeatures, min_shot_frames: float) -> Iterator[tuple[int, int]]:
    """Yield the fade out before each run of uniform frames, the fade in after it, and the run if it is short."""
    runs = np.flatnonzero(np.diff(features.is_uniform, prepend=False, append=False)).reshape(-1, 2)
    for first, last in runs.tolist():
        yield first - _measure_ramp(features.deviations[:first][::-1]), first
        yield last, last + _measure_ramp(features.deviations[last:])
        if last - first < min_shot_frames:
            yield first, last


def _measure_ramp(deviations: Floats) -> int:
    """The number of leading frames that are not yet at full contrast."""
    deviations = deviations[:CONTEXT_FRAMES]
    length = 0
    # Two frames ahead, since a frame may be repeated. The ramp ends where the slope falls well below its mean.
    while length + 2 < len(deviations):
        mean_slope = deviations[length] / (length + 1)
        if deviations[length + 1 : length + 3].max() - deviations[length] < 0.4 * mean_slope:
            break
        length += 1
    return length


def _find_dissolves(
    features: FrameFeatures, is_excluded: NDArray[np.bool_], frame_duration_s: float, threshold: float
) -> Iterator[tuple[int, int]]:
    """In a dissolve, a frame is the mean of those equally far before and after it. Under motion it is not."""
    luma = features.luma
    side = int(np.sqrt(luma.shape[1]))
    images = luma.reshape(-1, side, side)
    # Gradients, because a smooth image that moves resembles a blend of its two positions.
    gradients = np.concatenate([np.diff(images, axis=axis).reshape(len(luma), -1) for axis in (1, 2)], axis=1)
    gram = gradients @ gradients.T  # [frames, frames]: every distance below is a sum of its elements
    excluded_counts = np.cumsum(is_excluded)
    candidates: list[tuple[float, int, int]] = []
    for half_width in {min(max(round(width_s / frame_duration_s), 2), 64) for width_s in DISSOLVE_HALF_WIDTHS_S}:
        centre = np.arange(half_width, len(luma) - half_width)
        before = centre - half_width
        after = centre + half_width
        end_energy = gram[before, before] + gram[after, after]
        distance = end_energy - 2 * gram[before, after]
        residual = (
            gram[centre, centre]
            - gram[centre, before]
            - gram[centre, after]
            + (end_energy + 2 * gram[before, after]) / 4
        )
        blend_errors = np.sqrt(residual.clip(0) / (distance + 1))
        correlations = gram[before, after] / (np.sqrt(gram[before, before] * gram[after, after]) + 1)
        # The mean of two unrelated images has half their energy, whereas a pan keeps it.
        energy_ratios = gram[centre, centre] / (end_energy / 2 + 1)
        is_candidate = np.zeros(len(centre), np.bool_)
        for max_blend_error, max_energy_ratio in DISSOLVE_LIMITS:
            is_candidate |= (blend_errors < max_blend_error) & (energy_ratios < max_energy_ratio)
        is_candidate &= correlations < MAX_END_CORRELATION
        is_candidate &= excluded_counts[after] == excluded_counts[before]
        for position in np.flatnonzero(is_candidate).tolist():
            if features.measure_change(position, position + 2 * half_width) > threshold:
                candidates.append((blend_errors[position], position + half_width, half_width))
    is_covered = np.zeros(len(luma), np.bool_)
    for _, centre_frame, half_width in sorted(candidates):
        if not is_covered[centre_frame]:
            first, last = _measure_dissolve(luma, centre_frame, half_width)
            is_covered[first:last] = True
            yield first, last


def _measure_dissolve(luma: Floats, centre: int, half_width: int) -> tuple[int, int]:
    """Extend from `centre` while the frames keep moving in the direction from one shot to the other."""
    direction = luma[centre + half_width] - luma[centre - half_width]
    progress = luma @ direction / (direction @ direction)
    min_slope = 0.4 / (2 * half_width)
    first = centre
    while first > max(2, centre - 3 * half_width) and (progress[first] - progress[first - 2]) / 2 > min_slope:
        first -= 1
    last = centre
    while last < min(len(luma) - 3, centre + 3 * half_width) and (progress[last + 2] - progress[last]) / 2 > min_slope:
        last += 1
    return max(first - DISSOLVE_MARGIN_FRAMES, 0), min(last + 1 + DISSOLVE_MARGIN_FRAMES, len(luma))


def _merge_overlapping(spans: list[Span]) -> list[Span]:
    merged: list[Span] = []
    for span in sorted(spans, key=lambda span: span.start_s):
        if merged and span.start_s <= merged[-1].end_s:
            merged[-1] = Span(merged[-1].start_s, max(merged[-1].end_s, span.end_s))
        else:
            merged.append(span)
    return merged


def _build_scenes(transitions: list[Span], min_scene_s: float) -> list[Scene]:
    """The scenes between `transitions`, whose first and last elements are at the ends of the video."""
    first, *inner, last = transitions
    boundaries = [first]
    for transition in inner:
        # A shot's duration includes its transitions, so that trimming them does not make it too short.
        shortest_s = min(transition.end_s - boundaries[-1].start_s, last.end_s - transition.start_s)
        if shortest_s + TIME_TOLERANCE_S >= min_scene_s:
            boundaries.append(transition)
    boundaries.append(last)
    cut_times_s = np.array([transition.start_s for transition in inner])
    return [
        Scene(Span(before.end_s, after.start_s), slice_times(cut_times_s, before.end_s, after.start_s).tolist())
        for before, after in pairwise(boundaries)
    ]
