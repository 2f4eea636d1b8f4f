"""Decodes a video with PyAV, skipping the frames that are neither requested nor referenced."""

import heapq
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, pairwise
from math import inf
from typing import NamedTuple, cast

import av
from av.codec.context import ThreadType
from av.video.codeccontext import VideoCodecContext

from zsvc.media.container import FORMATS_ENDING_MID_FRAME, MAX_REORDERED_PACKETS, Container
from zsvc.media.damage import check_damaged_frames
from zsvc.media.frame_converter import FrameConverter, VideoFrame
from zsvc.media.frame_index import FrameIndex
from zsvc.media.geometry import check_pixel_count
from zsvc.media.h264 import BFrameFilter, uses_single_reference
from zsvc.media.integrity import make_truncation_error
from zsvc.media.interfaces import Span, TimedFrames, VideoReader
from zsvc.settings.media import MediaSettings

# HEVC is absent: a higher temporal layer may refer to its "non-reference" frames.
SKIPPABLE_CODECS = ("h264", "mpeg1video", "mpeg2video")
ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}  # FFmpeg's own decoders drop WebM's transparency
FORMATS_WITH_PTS = ("mov", "matroska", "flv", "mpegts")
FORMATS_WITH_FRAME_SIZES = ("mov", "matroska", "flv", "ogg")  # an incomplete last frame shows without decoding
PROGRESSIVE_FIELD_ORDERS = (0, 1)  # AV_FIELD_UNKNOWN and AV_FIELD_PROGRESSIVE
REORDER_MARGIN_PACKETS = 8
MIN_APPROXIMATE_DOWNSCALE = 3

type PacketRun = tuple[float, float]  # the times of the first and last packet of a range in decoding order


class _TimedPacket(NamedTuple):
    packet: av.Packet
    time_s: float
    is_last: bool  # in the file


class PyavReader(VideoReader):
    def __init__(self, container: Container, settings: MediaSettings, sample_size: int | None = None) -> None:
        """With `sample_size`, frames are only needed at that size, so large ones may be decoded approximately."""
        self._container = container
        self._settings = settings
        self._converter = FrameConverter()
        self._indexed_packet_count = 0
        self._failed_times_s: set[float] = set()
        self._is_interlaced = False
        self.can_seek = container.can_seek

        stream = container.stream
        codec = stream.codec_context
        check_pixel_count(codec.width, codec.height, settings.max_pixels)
        self._pixel_aspect = float(stream.sample_aspect_ratio or 1) if settings.pixel_aspect else 1.0
        # The container's pixel aspect overrides the bitstream's. Only the bitstream's can change in mid-stream.
        self._has_fixed_pixel_aspect = (
            not settings.pixel_aspect or float(codec.sample_aspect_ratio or 1) != self._pixel_aspect
        )
        self.long_side = max(round(codec.width * self._pixel_aspect), codec.height)
        self._has_alpha = {key.lower(): value for key, value in stream.metadata.items()}.get("alpha_mode") == "1"
        self._may_approximate = (
            sample_size is not None
            and codec.name == "h264"
            and uses_single_reference(codec.extradata or b"")
            and min(codec.width, codec.height) >= MIN_APPROXIMATE_DOWNSCALE * max(sample_size, 224)
        )

    @property
    def duration_s(self) -> float:
        self._container.measure_duration()
        return self._container.known_duration_s or 0.0

    def read_index(self, span: Span) -> FrameIndex:
        index = self._container.read_index(span, self._settings.max_duration_s)
        self._indexed_packet_count = len(index.packet_times_s)
        return index

    def read_frames(self, start_s: float, end_s: float = inf) -> TimedFrames:
        self._container.measure_duration()  # a caller that read `duration_s` while iterating would move the demuxer
        return self._read_range(start_s, end_s, None)

    def read_frames_at(self, times_s: Sequence[float], end_s: float) -> TimedFrames:
        return self._read_range(times_s[0], end_s, set(times_s))

    def _read_range(self, start_s: float, end_s: float, requested_times_s: set[float] | None) -> TimedFrames:
        frame_count = 0
        for time_s, frame in self._decode_run(self._read_packets(start_s), start_s, requested_times_s):
            if time_s >= end_s:
                break
            frame_count += 1
            yield time_s, frame
        failed_count = len(self._failed_times_s)
        check_damaged_frames(failed_count, max(self._indexed_packet_count, frame_count + failed_count))

    def read_sparse_frames(self, times_s: Sequence[float], index: FrameIndex) -> TimedFrames:
        requested_times_s = set(times_s)
        failed_count = len(self._failed_times_s)
        packets = self._read_packets(times_s[0])
        for run in self._plan_runs(times_s, index):
            # Dropped references may mark a frame as corrupt, which in the last frame would suggest truncation.
            is_approximate = self._may_approximate and run[1] != index.packet_times_s[-1]
            run_packets = self._select_run(packets, run)
            b_frame_filter = BFrameFilter(times_s) if is_approximate else None
            for time_s, frame in self._decode_run(run_packets, run[0], requested_times_s, b_frame_filter):
                if len(self._failed_times_s) > failed_count and time_s <= times_s[-1]:
                    return
                yield time_s, frame

    def _plan_runs(self, times_s: Sequence[float], index: FrameIndex) -> list[PacketRun]:
        """The disjoint ranges of packets, each from a keyframe, that the frames at `times_s` depend on."""
        codec = self._container.stream.codec_context
        margin = 0
        if self._needs_reordering(codec):
            margin = REORDER_MARGIN_PACKETS
        elif codec.field_order not in PROGRESSIVE_FIELD_ORDERS:
            margin = 1  # the second field may be a packet of its own
        required_times_s = list(times_s)
        reaches_end = index.end_s == self._container.known_duration_s
        if reaches_end and self._container.format_name not in FORMATS_WITH_FRAME_SIZES + FORMATS_ENDING_MID_FRAME:
            required_times_s.append(index.packet_times_s[-1])  # only decoding shows whether it is complete
        first_positions = index.find_packet_positions(index.find_keyframe_times(required_times_s))
        last_positions = (index.find_packet_positions(required_times_s) + margin).clip(max=len(index.packet_sizes) - 1)
        ranges: list[list[int]] = []
        for first, last in sorted(zip(first_positions.tolist(), last_positions.tolist(), strict=True)):
            if ranges and first <= ranges[-1][1]:
                ranges[-1][1] = max(ranges[-1][1], last)
            else:
                ranges.append([first, last])
        return [(index.packet_times_s[first], index.packet_times_s[last]) for first, last in ranges]

    def _read_packets(self, start_s: float) -> Iterator[_TimedPacket]:
        for packet, next_packet in pairwise(chain(self._container.read_packets(start_s), [None])):
            assert packet is not None
            yield _TimedPacket(packet, self._container.get_time_s(packet.pts), next_packet is None)

    @staticmethod
    def _select_run(packets: Iterator[_TimedPacket], run: PacketRun) -> Iterator[_TimedPacket]:
        first_time_s, last_time_s = run
        has_started = False
        for packet in packets:
            has_started = has_started or packet.time_s == first_time_s
            if has_started:
                yield packet
                if packet.time_s == last_time_s:
                    return

    def _needs_reordering(self, codec: VideoCodecContext) -> bool:
        """Whether packets are timed in decoding order (AVI, raw streams) while frames are displayed in another."""
        return self._container.format_name not in FORMATS_WITH_PTS and codec.has_b_frames

    def _open_codec(self) -> VideoCodecContext:
        codec = self._container.stream.codec_context
        if self._has_alpha and codec.name in ALPHA_DECODERS:
            codec = cast(VideoCodecContext, av.CodecContext.create(ALPHA_DECODERS[codec.name], "r"))
        if codec.is_open:
            codec.flush_buffers()
            return codec
        codec.thread_type = "AUTO"
        codec.thread_count = self._settings.decode_threads
        codec.open()
        return codec

    def _decode_run(
        self,
        packets: Iterable[_TimedPacket],
        start_s: float,
        requested_times_s: set[float] | None,
        b_frame_filter: BFrameFilter | None = None,
    ) -> TimedFrames:
        """Decode consecutive packets and drain the decoder. Failures from `start_s` on are recorded."""
        packets = iter(packets)
        first_packet = next(packets, None)
        if first_packet is None:
            return
        codec = self._open_codec()  # only now, since reading the first packet may reopen the file
        timeline = _Timeline(codec, starts_mid_stream=first_packet.time_s > 0)
        has_keyframe = False
        for packet, time_s, is_last in chain([first_packet], packets):
            has_keyframe = has_keyframe or packet.is_keyframe
            needs_reordering = self._needs_reordering(codec)
            is_requested = requested_times_s is None or time_s in requested_times_s
            is_skippable = not (is_requested or needs_reordering or self._is_interlaced or is_last)
            if is_skippable and codec.codec.intra_only:
                continue
            if b_frame_filter is not None and b_frame_filter.add_packet(time_s) and is_skippable:
                codec.skip_frame = "BIDIR"
            elif codec.name in SKIPPABLE_CODECS:
                codec.skip_frame = "NONREF" if is_skippable else "DEFAULT"
            try:
                frames = codec.decode(packet)
                timeline.add_packet(packet.pts or 0, needs_reordering, self._get_pixel_aspect(codec))
                if is_last:
                    frames += codec.decode(None)
                is_damaged = is_last and any(frame.is_corrupt and frame.pts == packet.pts for frame in frames)
            except av.FFmpegError:
                frames = []
                is_damaged = True
                if has_keyframe and time_s >= start_s:  # players also skip what precedes the first keyframe
                    self._failed_times_s.add(time_s)
            if is_damaged and is_last and self._container.format_name not in FORMATS_ENDING_MID_FRAME:
                raise make_truncation_error("its last frame does not decode")
            yield from self._wrap_frames(frames, timeline, is_drained=is_last)
            if is_last:
                return
        with suppress(av.InvalidDataError):  # reported late by frame threads; the caller notices the missing frames
            yield from self._wrap_frames(codec.decode(None), timeline, is_drained=True)

    def _get_pixel_aspect(self, codec: VideoCodecContext) -> float:
        if self._has_fixed_pixel_aspect or self._has_alpha:
            return self._pixel_aspect
        return float(codec.sample_aspect_ratio or 1)

    def _wrap_frames(self, frames: list[av.VideoFrame], timeline: _Timeline, is_drained: bool) -> TimedFrames:
        if frames and not timeline.has_output:
            self._converter.read_orientation(frames[0])
            timeline.start_output(len(frames), is_drained)
        for frame in frames:
            check_pixel_count(frame.width, frame.height, self._settings.max_pixels)
            if frame.interlaced_frame:
                self._is_interlaced = True  # its fields may be two packets, so none can be skipped
            pts, pixel_aspect = timeline.pop_frame(frame)
            if pts is not None:
                yield self._container.get_time_s(pts), VideoFrame(frame, pixel_aspect, self._converter)


class _Timeline:
    """Gives each frame of a run its display time and pixel aspect, although the decoder delays and reorders frames."""

    def __init__(self, codec: VideoCodecContext, starts_mid_stream: bool) -> None:
        self.has_output = False
        self._codec = codec
        self._starts_mid_stream = starts_mid_stream
        # Frame threads report on a packet this many packets late.
        self._thread_delay = codec.thread_count - 1 if codec.active_thread_type & ThreadType.FRAME else 0
        self._pending_pts: list[int] = []  # a heap: where packets have no display time, a frame takes the earliest
        self._in_flight_pts: deque[int] = deque(maxlen=self._thread_delay + 1)
        self._pixel_aspects: dict[int | None, float] = {}  # by pts, since PyAV does not expose a frame's own
        self._latest_pixel_aspect = 1.0

    def add_packet(self, pts: int, needs_reordering: bool, pixel_aspect: float) -> None:
        """Record a packet after which the decoder reports `pixel_aspect`."""
        self._in_flight_pts.append(pts)
        self._pixel_aspects[self._in_flight_pts[0]] = pixel_aspect
        self._latest_pixel_aspect = pixel_aspect
        if len(self._pixel_aspects) > 2 * MAX_REORDERED_PACKETS:  # skipped packets have no frame to remove them
            del self._pixel_aspects[next(iter(self._pixel_aspects))]
        if needs_reordering:
            heapq.heappush(self._pending_pts, pts)
            self._drop_earliest_pts(MAX_REORDERED_PACKETS + self._thread_delay)

    def start_output(self, frame_count: int, is_drained: bool) -> None:
        """After a seek, the decoder drops the B-frames that refer to a frame before the keyframe. Drop their times."""
        self.has_output = True
        if self._starts_mid_stream:
            buffered_count = 0 if is_drained else self._codec.reorder_depth + self._thread_delay
            self._drop_earliest_pts(frame_count + buffered_count)

    def _drop_earliest_pts(self, max_count: int) -> None:
        while len(self._pending_pts) > max_count:
            heapq.heappop(self._pending_pts)

    def pop_frame(self, frame: av.VideoFrame) -> tuple[int | None, float]:
        """Return the pts and the pixel aspect of the decoder's next frame."""
        pts = heapq.heappop(self._pending_pts) if self._pending_pts else frame.pts
        return pts, self._pixel_aspects.pop(frame.pts, self._latest_pixel_aspect)
