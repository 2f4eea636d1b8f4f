"""Detects lost parts of a video from its packets, without decoding them.

Demuxers skip unreadable bytes without an error, and sparse decoding never sees most packets.
"""

import re
from collections import deque
from typing import NamedTuple

import av

from zsvc.errors import ItemError
from zsvc.media.interfaces import Span
from zsvc.media.source import MediaSource

MAX_DAMAGED_FRACTION = 0.02
MIN_HOLE_S = 0.1
EVIDENCE_WINDOW_PACKETS = 6
MAX_PACKET_HEADER_BYTES = 100
ZERO_PROBE_BYTES = 512


class SyncPattern(NamedTuple):
    regex: bytes
    min_probe_bytes: int  # an intact range of this size contains a match


SYNC_PATTERNS = {
    "mpegts": SyncPattern(rb"(?s)G.{187}G.{187}G.{187}G|G.{191}G.{191}G.{191}G", 800),
    "mpeg": SyncPattern(rb"\x00\x00\x01[\xba-\xef]", 2400),
}


def check_damaged_frames(damaged_count: int, frame_count: int) -> None:
    if damaged_count > MAX_DAMAGED_FRACTION * frame_count:
        raise ItemError(
            "decode", f"the video is damaged or truncated: {damaged_count} of {frame_count} frames do not decode"
        )


def check_holes(holes: list[Span], span: Span) -> None:
    lost_s = sum(max(min(hole.end_s, span.end_s) - max(hole.start_s, span.start_s), 0) for hole in holes)
    duration_s = span.end_s - span.start_s
    if lost_s > MAX_DAMAGED_FRACTION * duration_s > 0:
        raise ItemError("decode", f"the video is damaged: {lost_s:.1f} s of {duration_s:.1f} s are missing")


def is_zero_filled(source: MediaSource, start: int, end: int) -> bool:
    """Whether the byte range is a significant part of the file, and holds zeros as an incomplete download does."""
    if end - start < max(2 * ZERO_PROBE_BYTES, 0.05 * source.size):
        return False
    offsets = [start + (end - start - ZERO_PROBE_BYTES) * quarter // 4 for quarter in (1, 2, 3)]
    return any(source.read_at(offset, ZERO_PROBE_BYTES) == bytes(ZERO_PROBE_BYTES) for offset in offsets)


class PacketValidator:
    """Checks the first bytes of a packet against its codec's syntax."""

    def __init__(self, codec: av.VideoCodecContext) -> None:
        self._length_size = 0  # of the field before each NAL unit, from the avcC or hvcC record
        extradata = codec.extradata or b""
        offset = {"h264": 4, "hevc": 21}.get(codec.name)
        if offset is not None and len(extradata) > offset and extradata[0] == 1:
            self._length_size = (extradata[offset] & 3) + 1
        self._is_vp9 = codec.name == "vp9"
        # Other intra-only codecs include uncompressed ones, whose frames may be all zeros.
        self._has_header = not codec.codec.intra_only or codec.name in ("mjpeg", "prores", "dnxhd", "png")

    def is_malformed(self, packet: av.Packet) -> bool:
        head = bytes(memoryview(packet)[:32])
        if self._length_size and not head.startswith((b"\0\0\1", b"\0\0\0\1")):  # some muxers keep start codes
            return not 0 < int.from_bytes(head[: self._length_size]) <= packet.size - self._length_size
        if self._is_vp9:
            return head[0] >> 6 != 2  # frame_marker
        return self._has_header and head == bytes(32)


class HoleDetector:
    """A hole is a gap in the timestamps where the demuxer also lost data. A gap alone is a variable frame rate."""

    def __init__(self, format_name: str, source: MediaSource) -> None:
        self._source = source
        self._sync_pattern = SYNC_PATTERNS.get(format_name)
        self._previous_offset: int | None = None
        self._demuxed_bytes = 0  # since `_previous_offset`, with an allowance for the container's headers
        # Evidence may precede its gap: decoding times lag by the reorder delay, and a transport stream's continuity
        # error is reported on an earlier packet.
        self._skipped_ranges: deque[range] = deque(maxlen=EVIDENCE_WINDOW_PACKETS)
        self._corruptions: deque[bool] = deque(maxlen=EVIDENCE_WINDOW_PACKETS)
        self.max_skipped_bytes = 0

    def add_other_packet(self, packet: av.Packet) -> None:
        """Account for a packet of another stream, such as audio."""
        self._demuxed_bytes += packet.size + MAX_PACKET_HEADER_BYTES

    def add_video_packet(self, packet: av.Packet, gap_s: float, is_discontinuity: bool) -> bool:
        """Return whether the `gap_s` seconds before `packet` are a hole."""
        offset = packet.pos
        if offset is not None:
            if self._previous_offset is not None:
                skipped_range = range(self._previous_offset + self._demuxed_bytes, offset)
                self._skipped_ranges.append(skipped_range)
                self.max_skipped_bytes = max(self.max_skipped_bytes, len(skipped_range))
            self._previous_offset = offset
            self._demuxed_bytes = 0
        self._demuxed_bytes += packet.size + MAX_PACKET_HEADER_BYTES
        self._corruptions.append(packet.is_corrupt)
        if gap_s < MIN_HOLE_S:
            return False
        if any(self._corruptions) and not is_discontinuity:  # concatenated recordings have a continuity error too
            return True
        return any(self._is_unreadable(skipped_range) for skipped_range in self._skipped_ranges)

    def _is_unreadable(self, skipped_range: range) -> bool:
        """In MPEG streams, padding and tables are also skipped, but they keep the stream's sync pattern."""
        if self._sync_pattern is None:
            return len(skipped_range) > 0
        if len(skipped_range) < 2 * self._sync_pattern.min_probe_bytes:
            return False
        probe_size = min(len(skipped_range) // 2, 2 * self._sync_pattern.min_probe_bytes)
        probe = self._source.read_at(skipped_range.start + (len(skipped_range) - probe_size) // 2, probe_size)
        return re.search(self._sync_pattern.regex, probe) is None
