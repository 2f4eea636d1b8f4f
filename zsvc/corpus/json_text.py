"""Parses JSON within limits on its size and nesting depth."""

import json
from collections import Counter
from typing import Any

import numpy as np

from zsvc.corpus.opening import get_outer_url, open_file, translate_read_errors
from zsvc.store.files import get_info
from zsvc.text import decode_text

MAX_JSON_BYTES = 2**30
MAX_JSON_DEPTH = 64
_READ_BYTES = 2**24
_NON_STRUCTURAL_BYTES = bytes(set(range(256)) - set(b'"[]{}'))


def parse_json(text: str, **options: Any) -> Any:
    """`json.loads`, after a check of the depth."""
    _check_depth(text)
    return json.loads(text, **options)


def _check_depth(text: str) -> None:
    depth = 0
    quote_count = 0
    data = text.encode(errors="surrogatepass").replace(b"\\\\", b"").replace(b'\\"', b"")
    structure = data.translate(None, _NON_STRUCTURAL_BYTES).replace(b'""', b"")
    for offset in range(0, len(structure), 2**16):
        symbols = np.frombuffer(structure[offset : offset + 2**16], np.uint8)
        quote_counts = quote_count + np.cumsum(symbols == ord('"'))
        is_opening = (symbols == ord("[")) | (symbols == ord("{"))
        is_closing = (symbols == ord("]")) | (symbols == ord("}"))
        steps = np.where(quote_counts % 2, 0, is_opening.astype(np.int8) - is_closing)  # 0 inside strings
        depths = depth + np.cumsum(steps)
        if depths.max() > MAX_JSON_DEPTH:
            raise ValueError(f"its JSON is nested deeper than the limit of {MAX_JSON_DEPTH} levels")
        depth = int(depths[-1])
        quote_count = int(quote_counts[-1])


def read_json(url: str) -> Any:
    """A JSON document, or None for JSON Lines."""
    with translate_read_errors(url):
        text = decode_text(_read_within_limit(url))
        if not text.strip():
            raise ValueError("it is empty")
        _check_depth(text)
        text = text.strip()
        try:
            document, end = json.JSONDecoder(object_pairs_hook=_make_object).raw_decode(text)
        except json.JSONDecodeError as error:
            excerpt = text[max(0, error.pos - 20) : error.pos + 20]
            raise ValueError(f"it is not valid JSON near {excerpt!r} ({error})") from None
        if end == len(text):
            return document
        if text[end : end + 100].lstrip().startswith("{"):
            return None
        raise ValueError(f"it is not valid JSON: the document is followed by {text[end : end + 20]!r}")


def _read_within_limit(url: str) -> bytes:
    too_large = ValueError(f"it is above the limit of {MAX_JSON_BYTES:,} bytes for JSON; write a large table as JSONL")
    if get_outer_url(url) == url and (get_info(url).get("size") or 0) > MAX_JSON_BYTES:
        raise too_large
    blocks = []
    with open_file(url) as file:
        while block := file.read(_READ_BYTES):
            blocks.append(block)
            if sum(map(len, blocks)) > MAX_JSON_BYTES:
                raise too_large
    return b"".join(blocks)


def _make_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values = dict(pairs)
    if len(values) < len(pairs):
        ((duplicate_key, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {duplicate_key!r} appears twice in one object")
    return values
