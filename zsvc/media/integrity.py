"""Detects a truncated file from the sizes that it declares, before anything is decoded.

Most decoders return the frames that are present without an error.
"""

import re
import struct

from zsvc.errors import ItemError
from zsvc.media.source import MediaSource

MP4_BOX_TYPES = {b"ftyp", b"moov", b"moof", b"mdat", b"wide", b"free", b"skip", b"styp", b"sidx", b"meta"}
MATROSKA_SEGMENT_ID = b"\x18\x53\x80\x67"
MPEG_PACK_START_CODE = b"\0\0\1\xba"
UNKNOWN_RIFF_SIZES = (0, 0xFFFFFFFF)  # left by a writer that could not seek back, as to a pipe
TAIL_BYTES = 66_000  # more than an Ogg page or an MPEG packet


def make_truncation_error(evidence: str) -> ItemError:
    return ItemError("decode", f"the file is truncated: {evidence}")


def check_declared_size(source: MediaSource) -> None:
    head = source.read_at(0, 1024)
    if head[4:8] in MP4_BOX_TYPES:
        declared_size = _read_mp4_size(source)
    elif head.startswith(b"\x1a\x45\xdf\xa3"):
        declared_size = _read_matroska_size(source)
    elif head.startswith(b"RIFF"):
        declared_size = _read_riff_size(source)
    elif head.startswith(b"FLV"):
        declared_size = _read_flv_size(head)
    elif head.startswith(b"GIF8"):
        declared_size = _read_gif_size(source)
    elif head.startswith(b"OggS"):
        declared_size = _read_ogg_size(source)
    elif head.startswith(MPEG_PACK_START_CODE):
        declared_size = _read_program_stream_size(source)
    else:
        declared_size = _read_transport_stream_size(source, head)
    if declared_size > source.size:
        raise make_truncation_error(f"it has {source.size:,} bytes and needs at least {declared_size:,}")


def _read_mp4_size(source: MediaSource) -> int:
    offset = 0
    while offset + 8 <= source.size:
        header = source.read_at(offset, 16)
        box_size = int.from_bytes(header[:4])
        if box_size == 1:
            box_size = int.from_bytes(header[8:])
        # A box of size 0 extends to the end of the file, and phones append data that is not a box.
        if box_size < 8 or (offset + box_size > source.size and header[4:8] not in MP4_BOX_TYPES):
            break
        offset += box_size
    return offset


def _read_matroska_size(source: MediaSource) -> int:
    """A finished file declares its size. A live recording does not, so its clusters or blocks are traversed."""
    offset = 0
    while offset < source.size:
        header = source.read_at(offset, 12)
        id_length = 9 - header[0].bit_length()  # a variable-length integer's leading zeros give its length
        if id_length > 4:
            break
        if len(header) <= id_length:
            return offset + id_length + 1
        size_length = 9 - header[id_length].bit_length()
        unknown_size = (1 << 7 * size_length) - 1
        element_size = int.from_bytes(header[id_length : id_length + size_length]) & unknown_size
        offset += id_length + size_length
        if element_size != unknown_size:
            offset += element_size
            if header.startswith(MATROSKA_SEGMENT_ID):
                break
    return offset


def _read_riff_size(source: MediaSource) -> int:
    """AVI and WebP. An AVI over 1 GB is a series of RIFF chunks, each aligned to 2 bytes."""
    offset = 0
    while offset < source.size and (header := source.read_at(offset + offset % 2, 8)).startswith(b"RIFF"):
        chunk_size = int.from_bytes(header[4:], "little")
        if chunk_size in UNKNOWN_RIFF_SIZES:
            break
        offset += offset % 2 + 8 + chunk_size
    return offset


def _read_flv_size(head: bytes) -> int:
    """The `filesize` number of the onMetaData tag, which is optional."""
    match = re.search(rb"(?s)\x00\x08filesize\x00([\x40-\x42].{7})", head)  # a double from 2 to 2**49
    return int(struct.unpack(">d", match[1])[0]) if match else 0


def _read_gif_size(source: MediaSource) -> int:
    """The size without the trailer byte, which players do not require."""

    def read_byte(offset: int) -> int:
        return int.from_bytes(source.read_at(offset, 1))

    def get_palette_size(flags: int) -> int:
        return 3 << (flags & 7) + 1 if flags & 0x80 else 0

    offset = 13 + get_palette_size(read_byte(10))
    while offset < source.size and (block_type := read_byte(offset)) != ord(";"):
        if block_type not in b",!":
            offset += 1
            continue
        offset += 11 + get_palette_size(read_byte(offset + 9)) if block_type == ord(",") else 2
        while sub_block_size := read_byte(offset):
            offset += 1 + sub_block_size
        offset += 1
        source.progress.report_progress()
    return offset


def _read_ogg_size(source: MediaSource) -> int:
    tail_offset = max(source.size - TAIL_BYTES, 0)
    tail = source.read_at(tail_offset, TAIL_BYTES)
    page_offset = tail.rfind(b"OggS\0")
    if page_offset < 0 or len(tail) < page_offset + 27 or not tail[page_offset + 5] & 4:  # no end-of-stream page
        return source.size + 1
    body_offset = page_offset + 27 + tail[page_offset + 26]
    return tail_offset + body_offset + sum(tail[page_offset + 27 : body_offset])


def _read_program_stream_size(source: MediaSource) -> int:
    tail_offset = max(source.size - TAIL_BYTES, 0)
    tail = source.read_at(tail_offset, TAIL_BYTES) + bytes(14)
    offset = tail.rfind(MPEG_PACK_START_CODE)
    if offset < 0:
        return 0
    is_mpeg2 = tail[offset + 4] & 0x40
    offset += 14 + (tail[offset + 13] & 7) if is_mpeg2 else 12
    while tail[offset : offset + 3] == MPEG_PACK_START_CODE[:3] and tail[offset + 3] > MPEG_PACK_START_CODE[3]:
        offset += 6 + int.from_bytes(tail[offset + 4 : offset + 6])
    size = tail_offset + offset
    ends_in_start_code = 0 < source.size - size < 4
    return size + 4 if ends_in_start_code else size


def _read_transport_stream_size(source: MediaSource, head: bytes) -> int:
    for timestamp_size in (0, 4):  # camcorders put a timestamp before each packet
        if re.match(rb"(?s)(.{%d}G.{187}){4}" % timestamp_size, head):
            return source.size + -source.size % (188 + timestamp_size)
    return 0
