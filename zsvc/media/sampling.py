"""Chooses the times at which a segment is sampled."""

from math import inf

import numpy as np

from zsvc.media.frame_index import FrameIndex, Times, slice_times
from zsvc.media.interfaces import TIME_TOLERANCE_S, Span

MAX_SHIFT_S = 2.0  # how far a sample may move from its slot's centre to save decoding
MAX_ANCHOR_SHIFT_S = 0.1  # and how far it may then move from a B-frame to an I-frame or a P-frame


def list_frame_times(index: FrameIndex, span: Span, max_delay_s: float) -> Times:
    """The frames that start in `span`, preceded by the one still displayed if none starts within `max_delay_s`."""
    first, last = index.frame_times_s.searchsorted([span.start_s - TIME_TOLERANCE_S, span.end_s])
    starts_late = first == last or index.frame_times_s[first] - span.start_s + TIME_TOLERANCE_S >= max_delay_s
    if starts_late and first > 0 and span.start_s < index.end_s:
        first -= 1
    return index.frame_times_s[first:last]


def select_by_rate(frame_times_s: Times, start_s: float, fps: float) -> Times:
    """Divide time from `start_s` into slots of 1/`fps` seconds, and select the first frame of each."""
    slots = np.floor((frame_times_s - start_s + TIME_TOLERANCE_S) * fps)
    return frame_times_s[np.diff(slots, prepend=-np.inf) > 0]


def limit_count(times_s: Times, max_count: int) -> Times:
    """Keep every 2nd, 4th... element, until at most `max_count` remain."""
    while len(times_s) > max_count:
        times_s = times_s[::2]
    return times_s


def select_evenly(times_s: Times, count: int) -> Times:
    """The centre elements of `count` equal parts of `times_s`, or all if there are fewer."""
    return np.unique(times_s[((np.arange(count) + 0.5) * len(times_s) / count).astype(int)])


def select_by_count(frame_times_s: Times, span: Span, count: int, index: FrameIndex) -> Times:
    """Divide `span` into `count` slots, and select the frame in each that needs the least decoding.

    A frame needs every reference frame since its keyframe. So a slot is sampled at a keyframe if it has one, at its
    centre if a later sample decodes that anyway, and otherwise early. Samples stay half a slot apart.
    """
    if len(frame_times_s) <= 2 * count:
        return select_evenly(frame_times_s, count)
    slot_s = (span.end_s - span.start_s) / count
    max_shift_s = min(slot_s / 2, MAX_SHIFT_S)
    centres_s = span.start_s + (np.arange(count) + 0.5) * slot_s
    centre_frames_s = frame_times_s[(frame_times_s.searchsorted(centres_s, side="right") - 1).clip(0)]

    times_s: list[float] = []
    for centre_s, centre_frame_s in zip(centres_s, centre_frames_s, strict=True):
        earliest_s = max(centre_s - max_shift_s, times_s[-1] + slot_s / 2) if times_s else centre_s - max_shift_s
        keyframes_s = slice_times(index.entry_times_s, earliest_s, centre_s + max_shift_s - TIME_TOLERANCE_S)
        candidates_s = slice_times(frame_times_s, earliest_s, centre_s)
        if len(keyframes_s):
            times_s.append(keyframes_s[np.abs(keyframes_s - centre_s).argmin()])
        elif len(candidates_s) and times_s:  # the very start of a segment is often unrepresentative
            times_s.append(candidates_s[0])
        else:
            times_s.append(centre_frame_s)

    sample_keyframes_s = index.find_keyframe_times(times_s)
    centre_keyframes_s = index.find_keyframe_times(centre_frames_s)
    for slot in range(count - 1):
        if centre_keyframes_s[slot] == sample_keyframes_s[slot + 1]:
            times_s[slot] = centre_frames_s[slot]
    return np.unique(_move_to_anchors(times_s, centres_s, slot_s, index))


def _move_to_anchors(times_s: list[float], centres_s: Times, slot_s: float, index: FrameIndex) -> list[float]:
    """A B-frame needs the anchors on both sides of it, so a nearby anchor in the same slot is cheaper."""
    moved_s = [-inf, *times_s, inf]
    for position, (time_s, centre_s) in enumerate(zip(times_s, centres_s, strict=True), 1):
        earliest_s = max(time_s - MAX_ANCHOR_SHIFT_S, centre_s - slot_s / 2, moved_s[position - 1] + slot_s / 2)
        latest_s = min(time_s + MAX_ANCHOR_SHIFT_S, centre_s + slot_s / 2, moved_s[position + 1] - slot_s / 2)
        anchors_s = slice_times(index.anchor_times_s, earliest_s, latest_s - TIME_TOLERANCE_S)
        if len(anchors_s) and not len(slice_times(index.anchor_times_s, time_s, time_s + TIME_TOLERANCE_S)):
            moved_s[position] = anchors_s[np.abs(anchors_s - time_s).argmin()]
    return moved_s[1:-1]


def select_cut_probes(frame_times_s: Times, sample_times_s: Times, index: FrameIndex) -> Times:
    """Frames to decode for the `multi_shot` flag, where packets hint at a cut before or after all of the samples."""
    end_s = frame_times_s[-1] + TIME_TOLERANCE_S
    hints_s = slice_times(index.cut_hint_times_s, frame_times_s[0] + TIME_TOLERANCE_S, end_s)
    late_hints_s = hints_s[hints_s > sample_times_s[-1]]
    if len(hints_s) and hints_s[0] <= sample_times_s[0]:
        return np.concatenate([frame_times_s[:1], late_hints_s[:1]])
    return late_hints_s[:1]
