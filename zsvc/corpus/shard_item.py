"""An item of a shard, and the `uri` of a caption row."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from zsvc.store.files import redact

MAX_ITEM_BYTES = 2**31 - 2**20  # an item is held in memory, in one Arrow value


@dataclass
class ShardItem:
    id: str
    uri: str  # SHARD#POSITION/MEMBER, joined for an image set
    media: list[bytes] = field(default_factory=list)
    references: list[str] = field(default_factory=list)
    start_s: float | None = None
    end_s: float | None = None
    error: str | None = None  # why there is no media
    metadata: dict[str, Any] | None = None  # the sample's other fields, redacted


def check_item_size(size: int, max_bytes: int | None) -> str | None:
    """The error for an item of `size` bytes, if it is too large."""
    limit = min(max_bytes or MAX_ITEM_BYTES, MAX_ITEM_BYTES)
    return f"it has {size:,} bytes, above the limit of {limit:,} for an item in a shard" if size > limit else None


def join_uris(uris: Sequence[str]) -> str:
    """The `uri` of a caption row, without credentials. For an image set it is a JSON list."""
    return redact(uris[0]) if len(uris) == 1 else json.dumps([redact(uri) for uri in uris], ensure_ascii=False)


def split_uris(uri: str) -> list[str]:
    return json.loads(uri) if uri.startswith('["') else [uri]
