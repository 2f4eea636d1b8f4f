"""The packets of a file's video stream, with their timestamps."""

import re
from array import array
from collections.abc import Iterator
from typing import cast

import av
import numpy as np
from av.format import Flags
from av.stream import Disposition

from zsvc.errors import ItemError
from zsvc.media.damage import (
    MAX_DAMAGED_FRACTION,
    HoleDetector,
    PacketValidator,
    check_damaged_frames,
    check_holes,
    is_zero_filled,
)
from zsvc.media.frame_index import FrameIndex
from zsvc.media.integrity import UNKNOWN_RIFF_SIZES, make_truncation_error
from zsvc.media.interfaces import Span, check_duration
from zsvc.media.source import MAX_IN_MEMORY_BYTES, MediaSource

# Only self-contained formats. Playlists and the like would make FFmpeg open other files and URLs.
VIDEO_FORMATS = "mov,matroska,avi,mpeg,mpegts,flv,asf,ogg,mxf,nut,dv,rm,ivf,yuv4mpegpipe,h264,hevc,m4v,mpegvideo,obu"
AUDIO_FORMATS = "mp3,wav,flac,aac"  # opened only to report that they have no video stream
OPEN_OPTIONS = {"format_whitelist": f"{VIDEO_FORMATS},{AUDIO_FORMATS}", "protocol_whitelist": "none"}
FORMATS_WITH_DURATION = ("matroska", "avi", "flv", "asf", "mxf", "rm")
FORMATS_ENDING_MID_FRAME = ("avi", "mpeg")  # complete files often end in a stub, as the parts of a DVD do
MAX_REORDERED_PACKETS = 32
MAX_RETAINED_PACKETS = 4096  # with `MAX_IN_MEMORY_BYTES`, limits the packets kept to avoid demuxing a file twice


class Container:
    """Times are seconds from the start of the video stream."""

    def __init__(self, source: MediaSource) -> None:
        self._source = source
        self._open_file()
        self.format_name = self._file.format.name.split(",")[0]
        self._may_be_discontinuous = bool(self._file.format.flags & cast(int, Flags.ts_discont.value))
        self.can_seek = not self._may_be_discontinuous and self.stream.start_time is not None
        self._tick_s = float(self.stream.time_base or 1)
        self._frame_duration_s = 1 / float(self.stream.guessed_rate or 25)
        self._origin_s = (self.stream.start_time or 0) * self._tick_s
        file_start_s = (self._file.start_time or 0) / av.time_base
        if self._file.start_time is not None and self._origin_s - file_start_s > 0.5:
            self._origin_s = file_start_s  # the audio starts well before the video, and players count from there
        # FFmpeg reports a placeholder as the duration of an AVI whose header was never completed.
        riff_size = int.from_bytes(source.read_at(4, 4), "little")
        self._has_placeholder_header = self.format_name == "avi" and riff_size in UNKNOWN_RIFF_SIZES
        self._check_sample_table()
        self.known_duration_s = self._read_declared_duration_s()  # exact once the last packet has been read
        self._holes: list[Span] = []  # of the latest pass over the packets

    def _open_file(self) -> None:
        self._source.seek(0)
        try:
            self._file = av.open(self._source, "r", container_options=OPEN_OPTIONS)
        except av.FFmpegError as error:
            message = f"not a video or image in a known format, or damaged ({error.strerror})"
            raise ItemError("decode", message) from None
        self._is_at_start = True
        self._retained_packets: list[av.Packet] = []  # from a keyframe to the end of the file
        streams = [stream for stream in self._file.streams.video if not stream.disposition & Disposition.attached_pic]
        if not streams:
            raise ItemError("decode", "the file has no video stream (cover art does not count)")
        best_stream = self._file.streams.best("video")
        self.stream = next((stream for stream in streams if stream is best_stream), streams[0])
        if self.stream.codec_context is None:
            raise ItemError("decode", "FFmpeg has no decoder for the video's codec")

    def close(self) -> None:
        self._file.close()

    def _check_sample_table(self) -> None:
        if self.format_name == "mov" and len(entries := self.stream.index_entries):
            last_entry = entries[len(entries) - 1]
            if last_entry.pos + last_entry.size > self._source.size:
                raise make_truncation_error("its index lists frames beyond its end")

    def _read_declared_duration_s(self) -> float | None:
        if self.format_name in ("mov", "avi") and self.stream.duration and not self._has_placeholder_header:
            return ((self.stream.start_time or 0) + self.stream.duration) * self._tick_s - self._origin_s
        tag = re.fullmatch(r"(\d+):(\d+):(\d+\.?\d*)", self.stream.metadata.get("DURATION", ""))
        if tag and self.format_name == "matroska" and self._file.duration:
            tagged_s = int(tag[1]) * 3600 + int(tag[2]) * 60 + float(tag[3])
            if self._origin_s < tagged_s <= self._file.duration / av.time_base + 1:  # editors copy stale tags
                return tagged_s - self._origin_s
        return None  # in other formats it is missing, an estimate, or the audio's

    def get_time_s(self, pts: int | None) -> float:
        return round((pts or 0) * self._tick_s - self._origin_s, 6)

    def measure_duration(self) -> None:
        """Set `known_duration_s` from the packets, unless it is known."""
        if self.known_duration_s is None:
            for _ in self.read_packets(0):
                pass

    def read_index(self, span: Span, max_duration_s: float) -> FrameIndex:
        """List the packets of `span`. Raise `ItemError` if it is too long, or too much of it is damaged."""
        check_duration(min(span.end_s, self.known_duration_s or 0) - span.start_s, max_duration_s)
        validator = PacketValidator(self.stream.codec_context)
        times_s = array("d")
        sizes = array("q")
        is_keyframe = array("b")
        is_discarded = array("b")
        packets = []
        malformed_count = 0
        is_malformed = False
        trailing_count = 0
        end_s = span.end_s
        for packet in self.read_packets(span.start_s):
            time_s = self.get_time_s(packet.pts)
            trailing_count += time_s >= span.end_s
            if trailing_count > MAX_REORDERED_PACKETS:
                break
            if time_s - span.start_s > max_duration_s:  # headers can be wrong
                check_duration(min(time_s, span.end_s) - span.start_s, max_duration_s)
            if len(times_s) < MAX_RETAINED_PACKETS and self._source.size <= MAX_IN_MEMORY_BYTES:
                packets.append(packet)
            times_s.append(time_s)
            sizes.append(packet.size)
            is_keyframe.append(packet.is_keyframe)
            is_discarded.append(packet.is_discard)
            is_malformed = span.start_s <= time_s < span.end_s and validator.is_malformed(packet)
            malformed_count += is_malformed
        else:
            end_s = self.known_duration_s or 0.0
            if len(packets) == len(times_s):
                self._retained_packets = packets
            if is_malformed and self.format_name not in FORMATS_ENDING_MID_FRAME:
                raise make_truncation_error("its last frame does not decode")
        check_damaged_frames(malformed_count, len(times_s))
        check_holes(self._holes, Span(span.start_s, min(span.end_s, end_s)))
        keyframe_mask = np.array(is_keyframe, np.bool_)
        is_displayed = ~np.array(is_discarded, np.bool_)
        if keyframe_mask.any():
            is_displayed &= np.array(times_s) >= times_s[keyframe_mask.argmax()]
        return FrameIndex(np.array(times_s), np.array(sizes), keyframe_mask, is_displayed, end_s)

    def read_packets(self, start_s: float) -> Iterator[av.Packet]:
        """In decoding order, from a keyframe at or before `start_s` if there is one. Every packet has a `pts`."""
        if self._retained_packets and self.get_time_s(self._retained_packets[0].pts) <= start_s:
            for packet in self._skip_to_keyframe(iter(self._retained_packets), start_s):
                self._source.progress.report_progress()
                yield packet
            return
        rewind_s = 0.0
        while self.can_seek and start_s >= rewind_s and not (self._is_at_start and start_s == 0):
            self._is_at_start = False
            try:
                self._file.seek(int((start_s - rewind_s + self._origin_s) / self._tick_s), stream=self.stream)
            except av.FFmpegError:
                break
            packets = self._demux_packets(is_from_start=False)
            keyframe = next((packet for packet in packets if packet.is_keyframe), None)
            if keyframe is not None and self.get_time_s(keyframe.pts) <= start_s:
                yield keyframe
                yield from packets
                return
            rewind_s = 4 * rewind_s + 1  # a file's index may be coarse, or hold decoding times
        if not self._is_at_start:
            self.close()
            self._open_file()
        self._is_at_start = False
        yield from self._skip_to_keyframe(self._demux_packets(is_from_start=True), start_s)

    def _skip_to_keyframe(self, packets: Iterator[av.Packet], start_s: float) -> Iterator[av.Packet]:
        """Drop the packets before the last keyframe that is at or before `start_s`."""
        group: list[av.Packet] = []
        for packet in packets:
            is_after_start = self.get_time_s(packet.pts) > start_s
            if packet.is_keyframe and not is_after_start:
                group.clear()
            group.append(packet)
            if is_after_start:
                break
        yield from group
        yield from packets

    def _demux_packets(self, is_from_start: bool) -> Iterator[av.Packet]:
        self._holes = []
        hole_detector = HoleDetector(self.format_name, self._source)
        stream_index = self.stream.index
        default_duration = round(self._frame_duration_s / self._tick_s)
        pts_shift = 0
        expected_dts: int | None = None
        end_pts: int | None = None
        last_packets: dict[int, av.Packet] = {}  # by stream index
        for packet in self._file.demux():
            self._source.progress.report_progress()
            if not packet.size:
                continue
            last_packets[packet.stream_index] = packet
            if packet.stream_index != stream_index:
                hole_detector.add_other_packet(packet)
                continue
            if is_from_start and expected_dts is None:
                self._check_start(packet)
            duration = packet.duration or default_duration
            dts = packet.dts
            if dts is None:
                dts = (expected_dts or 0) if packet.pts is None else packet.pts
            gap = 0 if expected_dts is None else dts - expected_dts
            gap_s = gap * self._tick_s
            is_discontinuity = self._may_be_discontinuous and self._is_discontinuity(gap_s, packet)
            if hole_detector.add_video_packet(packet, gap_s, is_discontinuity):
                hole_end_s = self.get_time_s(dts + pts_shift)
                self._holes.append(Span(hole_end_s - gap_s, hole_end_s))
            elif is_discontinuity:
                pts_shift -= gap  # concatenated recordings restart their timestamps
            pts = dts if packet.pts is None or self.format_name == "avi" else packet.pts  # AVI stores no pts
            pts += pts_shift
            packet.pts = pts
            expected_dts = dts + duration
            if not packet.is_discard and (end_pts is None or pts + duration > end_pts):
                end_pts = pts + duration
            yield packet
        if stream_index in last_packets and last_packets[stream_index].is_corrupt:
            raise make_truncation_error("its last frame is incomplete")
        has_skipped_data = hole_detector.max_skipped_bytes > max(4096, MAX_DAMAGED_FRACTION * self._source.size)
        self._check_end(list(last_packets.values()), end_pts, has_skipped_data)
        if end_pts is not None:
            self.known_duration_s = self.get_time_s(end_pts)

    def _is_discontinuity(self, gap_s: float, packet: av.Packet) -> bool:
        max_reversal_s = 1 if packet.dts is None else 0.3  # unlike a pts, a dts does not go back
        return not -max(max_reversal_s, 2 * self._frame_duration_s) < gap_s < 10 * max(self._frame_duration_s, 1)

    def _check_start(self, first_packet: av.Packet) -> None:
        starts_late = (first_packet.pts or 0) * self._tick_s > 0.5
        if starts_late and is_zero_filled(self._source, 0, first_packet.pos or 0):
            raise ItemError("decode", "the video is damaged: its first frames are overwritten with zeros")

    def _check_end(self, last_packets: list[av.Packet], video_end_pts: int | None, has_skipped_data: bool) -> None:
        """Detect truncation in formats that declare no size, and downloads whose end is filled with zeros."""
        declared_s = (self._file.duration or 0) / av.time_base
        if self.format_name in FORMATS_WITH_DURATION and declared_s and not self._has_placeholder_header:
            end_times_s = [
                ((packet.pts or 0) + (packet.duration or 0)) * float(packet.time_base or 0) for packet in last_packets
            ]
            end_s = max([(video_end_pts or 0) * self._tick_s, *end_times_s])
            # An AVI's timestamps count its packets, so a hole makes it shorter and leaves no gap.
            tolerance_s = MAX_DAMAGED_FRACTION * declared_s if has_skipped_data else max(1, 0.05 * declared_s)
            if 0 < end_s < declared_s - max(tolerance_s, 2 * self._frame_duration_s):
                raise make_truncation_error(f"it ends at {end_s:.1f} s of {declared_s:.1f} s")
        elif self.format_name in ("mpegts", "mpeg", "matroska", "flv"):
            end_offsets = [packet.pos + packet.size for packet in last_packets if packet.pos is not None]
            if end_offsets and is_zero_filled(self._source, max(end_offsets), self._source.size):
                raise make_truncation_error("its end is filled with zeros")
