"""Text decoding, word tokenization, prefixes, plurals and spelling suggestions."""

import difflib
import math
import re
from collections.abc import Iterable

ENCODING_SAMPLE_BYTES = 2**20
_ENCODINGS = ["utf_16", "utf_8", "cp1252"]  # in order of preference; UTF-16 requires its byte order mark
_MAX_CP1252_CHAOS = 0.2  # charset-normalizer's default. Above it the text is in another legacy encoding
NOT_TEXT_MESSAGE = "it is not UTF-8, UTF-16 or Windows-1252 text throughout; save it as UTF-8"


def split_words(text: str, *, keep_apostrophes: bool = False) -> list[str]:
    """Lowercase runs of letters and digits. With `keep_apostrophes`, "dog's" is one word."""
    pattern = r"\w+(?:'\w+)*" if keep_apostrophes else r"[^\W_]+"
    return re.findall(pattern, text.lower().replace("’", "'"))


def find_common_prefix[T: (str, tuple[int, ...])](a: T, b: T) -> T:
    return a[: next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), len(b))]


def format_count(count: int, noun: str = "item") -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def suggest_name(name: str, known_names: Iterable[str]) -> str:
    """' Did you mean ...?' for the nearest known name, or an empty string."""
    known_names = list(known_names)
    name = name.strip().lower().replace("-", "_")
    matches = difflib.get_close_matches(name, known_names, n=1)
    matches = matches or [known_name for known_name in known_names if name and name in known_name]
    return f" Did you mean {matches[0]!r}?" if matches else ""


def detect_encoding(data: bytes) -> str:
    """The codec for a file that begins with `data`. Raises `ValueError` if none of the supported ones fits."""
    from charset_normalizer import from_bytes

    end = min(len(data), ENCODING_SAMPLE_BYTES)
    if end == ENCODING_SAMPLE_BYTES:
        while end and not data[end - 2 : end].isascii():  # a sample must not end inside a character
            end -= 2
    matches = from_bytes(data[:end], threshold=math.inf, cp_isolation=_ENCODINGS, preemptive_behaviour=False)
    best_match = min(matches, key=lambda match: _ENCODINGS.index(match.encoding), default=None)
    if best_match is None or (best_match.encoding == "cp1252" and best_match.chaos > _MAX_CP1252_CHAOS):
        raise ValueError(NOT_TEXT_MESSAGE)
    return "utf_8_sig" if best_match.encoding == "utf_8" else best_match.encoding


def decode_text(data: bytes) -> str:
    return data.decode(detect_encoding(data))
