"""What a video's packets reveal about its frames without being decoded."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import ArrayLike, NDArray

type Times = NDArray[np.float64]

SIZE_HISTORY_PACKETS = 6  # more than a usual run of B-frames


@dataclass(frozen=True, eq=False)
class FrameIndex:
    """The arrays have one element for each packet, in decoding order."""

    packet_times_s: Times
    packet_sizes: NDArray[np.int64]
    is_keyframe: NDArray[np.bool_]
    is_displayed: NDArray[np.bool_]  # False if an edit list trims the frame, or it precedes the first keyframe
    end_s: float  # of the last frame that is listed

    @classmethod
    def from_times(cls, times_s: ArrayLike, end_s: float) -> Self:
        """The index of frames that do not depend on one another."""
        times_s = np.asarray(times_s, np.float64)
        all_frames = np.ones(len(times_s), np.bool_)
        return cls(times_s, np.ones(len(times_s), np.int64), all_frames, all_frames, end_s)

    @cached_property
    def frame_times_s(self) -> Times:
        """Ascending."""
        return np.unique(self.packet_times_s[self.is_displayed])

    @cached_property
    def entry_times_s(self) -> Times:
        """The keyframes that are worth sampling. A very small one is usually the black start of a fade."""
        is_large = self.packet_sizes >= np.percentile(self.packet_sizes, 98) / 3
        return np.unique(self.packet_times_s[self.is_keyframe & is_large])

    @cached_property
    def keyframe_times_s(self) -> Times:
        return np.unique(self.packet_times_s[self.is_keyframe])

    @cached_property
    def anchor_times_s(self) -> Times:
        """The I-frames and P-frames: no packet before them is displayed later. Ascending."""
        is_anchor = self.packet_times_s == np.maximum.accumulate(self.packet_times_s)
        return self.packet_times_s[is_anchor & self.is_displayed]

    @cached_property
    def cut_hint_times_s(self) -> Times:
        """Where the encoder may have met a cut: irregular keyframes and sudden large packets."""
        if self.is_keyframe.all() or not self.is_keyframe.any():
            return np.empty(0)
        keyframe_positions = np.flatnonzero(self.is_keyframe)
        intervals = np.diff(keyframe_positions)
        is_longest = intervals == intervals.max(initial=0)
        is_periodic = is_longest & (is_longest.sum() > 1)

        inter_sizes = np.where(self.is_keyframe, 0, self.packet_sizes)
        history = sliding_window_view(np.pad(inter_sizes, (SIZE_HISTORY_PACKETS, 0)), SIZE_HISTORY_PACKETS)[:-1]
        is_hint = inter_sizes > np.maximum(1.5 * history.max(axis=1), self.packet_sizes[keyframe_positions].min() / 2)
        is_hint[:SIZE_HISTORY_PACKETS] = False
        is_hint[keyframe_positions[1:][~is_periodic]] = True
        return np.unique(self.packet_times_s[is_hint & self.is_displayed])

    @cached_property
    def _display_order(self) -> NDArray[np.intp]:
        return np.argsort(self.packet_times_s, kind="stable")

    def find_packet_positions(self, times_s: ArrayLike) -> NDArray[np.intp]:
        """The positions in decoding order of the packets whose times are exactly `times_s`."""
        return self._display_order[np.searchsorted(self.packet_times_s, times_s, sorter=self._display_order)]

    def find_keyframe_times(self, times_s: ArrayLike) -> Times:
        """For each time, the keyframe from which its frame is decoded, or the first packet if there is none."""
        start_times_s = np.concatenate([self.packet_times_s[:1], self.keyframe_times_s])
        return start_times_s[np.searchsorted(self.keyframe_times_s, times_s, side="right")]


def slice_times(times_s: Times, start_s: float, end_s: float) -> Times:
    """The elements of the ascending `times_s` from `start_s` up to, but not including, `end_s`."""
    return times_s[times_s.searchsorted(start_s) : times_s.searchsorted(end_s)]
