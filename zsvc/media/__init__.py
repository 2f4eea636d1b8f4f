"""Decodes videos and images, from bytes or a URL, into sampled frames."""

from zsvc.media.decoding import decode, frames_at
from zsvc.media.images import thumbnail
from zsvc.media.interfaces import DecodedSegment, Signals
from zsvc.media.process import DecoderProcess

__all__ = ["DecodedSegment", "DecoderProcess", "Signals", "decode", "frames_at", "thumbnail"]
