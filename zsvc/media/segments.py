"""Splits a video into segments and decodes their samples, holding one segment's frames at a time."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import count
from math import inf

import numpy as np

from zsvc.errors import ItemError
from zsvc.media import sampling
from zsvc.media.frame_index import FrameIndex, Times, slice_times
from zsvc.media.geometry import Pixels, ResizeMode
from zsvc.media.interfaces import (
    TIME_TOLERANCE_S,
    DecodedSegment,
    Frame,
    Span,
    TimedFrames,
    VideoReader,
    check_duration,
)
from zsvc.media.shots import Scene, detect_scenes
from zsvc.media.signals import SignalCollector, find_informative, is_blank, measure_contrast
from zsvc.settings.media import MediaSettings

MAX_FIRST_FRAME_DELAY_S = 0.1


@dataclass(frozen=True, eq=False)
class SegmentPlan:
    span: Span
    frame_times_s: Times  # the frames that may be sampled; the first may have started before `span`
    sample_times_s: Times
    cut_times_s: list[float] | None  # inside `span`; None unless shot detection ran

    def contains_time(self, time_s: float) -> bool:
        return self.frame_times_s[0] <= time_s < self.span.end_s


class SampleCollector:
    """Receives the decoded frames of one segment in order, and keeps the first at or after each planned time."""

    def __init__(self, plan: SegmentPlan, size: int, mode: ResizeMode, checks_contrast: bool) -> None:
        self.plan = plan
        self.frames: list[Pixels] = []
        self.times_s: list[float] = []
        self.signals = SignalCollector(len(plan.sample_times_s), plan.span.end_s - plan.span.start_s)
        self._size = size
        self._mode = mode
        self._checks_contrast = checks_contrast
        self._pending_times_s = plan.sample_times_s[::-1].tolist()
        self._contrasts: list[int] = []

    def add_frame(self, time_s: float, frame: Frame) -> None:
        if not self.plan.contains_time(time_s):
            return
        is_sample = False
        while self._pending_times_s and self._pending_times_s[-1] <= time_s:
            self._pending_times_s.pop()
            is_sample = True
        self.signals.add_frame(time_s, frame, is_sample)
        if is_sample:
            self.frames.append(np.ascontiguousarray(frame.resize(self._size, self._mode)))
            self.times_s.append(max(time_s, self.plan.span.start_s))
            if self._checks_contrast:
                self._contrasts.append(_measure_sample_contrast(frame))

    def is_acceptable(self) -> bool:
        """Whether every planned sample was decoded, and none is blank or nearly so."""
        return len(self.frames) == len(self.plan.sample_times_s) and bool(find_informative(self._contrasts).all())


class VideoSplitter:
    def __init__(self, reader: VideoReader, settings: MediaSettings, size: int, mode: ResizeMode, span: Span) -> None:
        self._reader = reader
        self._settings = settings
        self._size = size
        self._mode = mode
        self._requested_span = span
        self._index = reader.read_index(span)
        self._span = Span(span.start_s, min(span.end_s, self._index.end_s))
        self._min_segment_s = min(settings.min_segment_s, settings.segment_s / 2)
        check_duration(self._span.end_s - self._span.start_s, settings.max_duration_s)

    def decode_segments(self) -> Iterator[DecodedSegment]:
        plans = list(self._plan_segments())
        is_sparse = self._settings.frames_per_segment is not None
        segment_numbers = count()
        for samples in self._sample_sparsely(plans) if is_sparse else self._sample_densely(plans):
            if samples.frames:
                yield self._make_segment(next(segment_numbers), samples)
        if next(segment_numbers) > 0:
            return
        if self._requested_span == Span(0, inf):
            raise ItemError("decode", "the video has no frame that decodes")
        duration_s = self._reader.duration_s
        raise ItemError("decode", f"no frames from start_s={self._span.start_s:g}: the video lasts {duration_s:.1f} s")

    def _plan_segments(self) -> Iterator[SegmentPlan]:
        settings = self._settings
        method = settings.segment_by
        if method == "auto":
            method = "scene" if self._span.end_s - self._span.start_s > settings.whole_s else "none"
        scenes = [Scene(self._span, None)]
        if method == "scene" and self._span.start_s < self._span.end_s:
            frames = self._reader.read_frames(self._span.start_s, self._requested_span.end_s)
            scenes = detect_scenes(frames, self._span, settings.scene_threshold, self._min_segment_s)
        for scene in scenes:
            if settings.frames_per_segment is None:
                times_s = sampling.list_frame_times(self._index, scene.span, 1 / settings.fps)
                times_s = sampling.select_by_rate(times_s, scene.span.start_s, settings.fps)
            else:
                times_s = sampling.list_frame_times(self._index, scene.span, MAX_FIRST_FRAME_DELAY_S)
            if len(times_s):
                windows = [scene.span] if method == "none" else self._split_into_windows(scene.span, times_s)
                for window in windows:
                    first_s = -inf if window.start_s == scene.span.start_s else window.start_s
                    yield self._plan_segment(window, slice_times(times_s, first_s, window.end_s), scene)

    def _split_into_windows(self, span: Span, frame_times_s: Times) -> Iterator[Span]:
        """Windows of `segment_s`. One without a frame, or a short last one, extends the previous window."""
        window_s = self._settings.segment_s
        start_s = span.start_s
        for time_s in frame_times_s[1:].tolist():
            window_count = (time_s - start_s + TIME_TOLERANCE_S) // window_s
            boundary_s = min(start_s + window_count * window_s, time_s)
            has_frame = frame_times_s[0] < boundary_s
            if window_count > 0 and has_frame and boundary_s <= span.end_s - self._min_segment_s + TIME_TOLERANCE_S:
                yield Span(start_s, boundary_s)
                start_s = boundary_s
        yield Span(start_s, span.end_s)

    def _plan_segment(self, span: Span, frame_times_s: Times, scene: Scene) -> SegmentPlan:
        if self._settings.frames_per_segment is None:
            sample_times_s = sampling.limit_count(frame_times_s, self._settings.max_frames)
        else:
            sample_times_s = sampling.select_by_count(frame_times_s, span, self._get_sample_count(), self._index)
        cut_times_s = None
        if scene.cut_times_s is not None:
            cut_times_s = [time_s for time_s in scene.cut_times_s if span.start_s < time_s < span.end_s]
        return SegmentPlan(span, frame_times_s, sample_times_s, cut_times_s)

    def _get_sample_count(self) -> int:
        return min(self._settings.frames_per_segment or self._settings.max_frames, self._settings.max_frames)

    def _sample_densely(self, plans: list[SegmentPlan]) -> Iterator[SampleCollector]:
        if plans:
            times_s = np.concatenate([plan.sample_times_s for plan in plans]).tolist()
            end_s = self._get_read_end_s(plans[-1])
            yield from self._collect_samples(plans, self._reader.read_frames_at(times_s, end_s), checks_contrast=False)

    def _sample_sparsely(self, plans: list[SegmentPlan]) -> Iterator[SampleCollector]:
        """Decode only what the samples need. A segment with a blank or missing sample is then decoded in full."""
        requests = [self._list_sparse_times(plan) for plan in plans]
        position = 0
        while position < len(plans):
            frames = self._reader.read_sparse_frames(np.concatenate(requests[position:]).tolist(), self._index)
            with closing(frames):
                for samples in self._collect_samples(plans[position:], frames, checks_contrast=True):
                    position += 1
                    if not samples.is_acceptable():
                        break
                    yield samples
                else:
                    return
            yield from self._resample_segment(plans[position - 1])

    def _list_sparse_times(self, plan: SegmentPlan) -> Times:
        if plan.cut_times_s is not None:
            return plan.sample_times_s
        probe_times_s = sampling.select_cut_probes(plan.frame_times_s, plan.sample_times_s, self._index)
        return np.union1d(plan.sample_times_s, probe_times_s)

    def _resample_segment(self, plan: SegmentPlan) -> Iterator[SampleCollector]:
        """Examine every frame, and sample evenly among the informative ones, or among all if there is none."""
        times_s = []
        contrasts = []
        for time_s, frame in self._reader.read_frames(plan.frame_times_s[0], self._get_read_end_s(plan)):
            if plan.contains_time(time_s):
                times_s.append(time_s)
                contrasts.append(_measure_sample_contrast(frame))
        if not times_s:
            return
        is_informative = find_informative(contrasts)
        candidates_s = np.array(times_s)[is_informative] if is_informative.any() else np.array(times_s)
        sample_times_s = sampling.select_evenly(candidates_s, self._get_sample_count())
        yield from self._sample_densely([replace(plan, sample_times_s=sample_times_s)])

    def _get_read_end_s(self, plan: SegmentPlan) -> float:
        """The last segment reads to the end of the request, so that the reader checks the end of the file."""
        return self._requested_span.end_s if plan.span.end_s == self._span.end_s else plan.span.end_s

    def _collect_samples(
        self, plans: list[SegmentPlan], frames: TimedFrames, checks_contrast: bool
    ) -> Iterator[SampleCollector]:
        """Yield one collector for each plan. The last comes only after `frames` has ended without an error."""
        timed_frame = next(frames, None)
        for plan in plans:
            samples = SampleCollector(plan, self._size, self._mode, checks_contrast)
            while timed_frame is not None and (timed_frame[0] < plan.span.end_s or plan is plans[-1]):
                samples.add_frame(*timed_frame)
                timed_frame = next(frames, None)
            yield samples

    def _make_segment(self, number: int, samples: SampleCollector) -> DecodedSegment:
        plan = samples.plan
        is_multi_shot = samples.signals.has_cut() if plan.cut_times_s is None else bool(plan.cut_times_s)
        signals = samples.signals.compute_signals(_measure_fps(self._index, plan.span), is_multi_shot)
        frames = np.stack(samples.frames)
        return DecodedSegment(number, plan.span.start_s, plan.span.end_s, frames, samples.times_s, True, signals)


def _measure_sample_contrast(frame: Frame) -> int:
    """0 for a blank frame only."""
    return 0 if is_blank(frame) else max(measure_contrast(frame), 1)


def _measure_fps(index: FrameIndex, span: Span) -> float:
    """The mean rate of the frames in `span`."""
    times_s = slice_times(index.frame_times_s, span.start_s - TIME_TOLERANCE_S, span.end_s)
    if len(times_s) < 2:
        return round(len(index.frame_times_s) / (index.end_s - float(index.frame_times_s[0])), 3)
    return round((len(times_s) - 1) / float(times_s[-1] - times_s[0]), 3)
