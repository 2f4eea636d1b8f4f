"""Finds the H.264 reference B-frames that sparse decoding can drop."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from math import inf


def uses_single_reference(extradata: bytes) -> bool:
    """Whether an avcC record's only picture parameter set gives P-frames one reference: the previous I- or P-frame."""
    if len(extradata) < 6 or extradata[0] != 1:
        return False
    offset = 6
    for _ in range(extradata[5] & 31):  # sequence parameter sets, each after its size
        offset += 2 + int.from_bytes(extradata[offset : offset + 2])
    if extradata[offset : offset + 1] != b"\x01" or len(extradata) < offset + 5:
        return False
    # After the count, the size and the NAL header (H.264, 7.3.2.2): two ids, two flags, num_slice_groups_minus1 and
    # num_ref_idx_l0_default_active_minus1. An Exp-Golomb 0 is the bit 1.
    return extradata[offset + 4] & 0b11001100 == 0b11001100


class BFrameFilter:
    """Finds the groups of B-frames that hold no requested frame. No P-frame needs them in a single-reference stream.

    FFmpeg fills in a dropped reference with its neighbour, which may change a requested B-frame slightly.
    """

    def __init__(self, requested_times_s: Sequence[float]) -> None:
        self._requested_times_s = requested_times_s
        self._anchor_time_s = -inf  # of the latest I-frame or P-frame
        self._is_group_requested = True

    def add_packet(self, time_s: float) -> bool:
        """Return whether the next packet in decoding order may be dropped."""
        if time_s < self._anchor_time_s:
            return not self._is_group_requested
        first = bisect_right(self._requested_times_s, self._anchor_time_s)
        self._is_group_requested = first < bisect_left(self._requested_times_s, time_s)
        self._anchor_time_s = time_s
        return False
