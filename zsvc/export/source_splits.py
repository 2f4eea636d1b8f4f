"""Assigns rows to the train, validation and test splits, so that no source video is in two of them."""

import hashlib
import logging
from array import array
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import pyarrow as pa

from zsvc.corpus.ids import parse_youtube_id
from zsvc.errors import ZsvcError
from zsvc.text import suggest_name

logger = logging.getLogger(__name__)

SPLIT_NAMES = ("train", "validation", "test")
# Metadata keys with which published corpora name the video that a clip was cut from.
SOURCE_KEYS = ("source_id", "source_url", "source_video", "url", "video_id", "videoid", "youtube_id")


def complete_fractions(fractions: Mapping[str, float]) -> dict[str, float]:
    """Validate `fractions`, and give `train` the remainder. No fractions means no splits."""
    if not fractions:
        return {}
    for name, fraction in fractions.items():
        if name not in SPLIT_NAMES:
            hint = suggest_name(name, SPLIT_NAMES)
            raise ZsvcError(f"there is no split {name!r}.{hint} The splits are {', '.join(SPLIT_NAMES)}.")
        if not isinstance(fraction, int | float) or not 0 < fraction < 1:
            raise ZsvcError(f"the fraction for the {name} split must be above 0 and below 1, not {fraction!r}")
    total = round(sum(fractions.values()), 9)
    if total > 1 or ("train" in fractions and total < 1):
        raise ZsvcError(f"the split fractions sum to {total:g}. Make them sum to 1, or omit train to give it the rest.")
    completed = {"train": round(1 - total, 9), **fractions}
    return {name: completed[name] for name in SPLIT_NAMES if completed.get(name)}


def find_source_columns(names: Sequence[str], keys: Sequence[str], split_by: str | None) -> list[str]:
    """The metadata columns that identify a row's source. `keys` are the input's names for the columns `names`."""
    if split_by is None:
        columns = [name for name, key in zip(names, keys, strict=True) if key.lower() in SOURCE_KEYS]
    elif split_by in names:
        columns = [split_by]
    else:
        raise ZsvcError(
            f"--split-by {split_by!r} is not a metadata column of this run.{suggest_name(split_by, names)} "
            f"It has {', '.join(names) or 'none'}."
        )
    logger.info("Rows stay in one split when they have the same %s.", " or ".join(["video file", *columns]))
    return columns


def assign_splits(parts: Iterable[tuple[pa.Table, Sequence[pa.Array]]], fractions: Mapping[str, float]) -> np.ndarray:
    """Each row's index in `fractions`. A part is its `id`, `uri` and `digest`, with the values of its source columns.

    Rows that have any key in common form one source. Its split follows from a hash, so it does not depend on the
    filters, on the order of the rows or on other sources.
    """
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    primary_hashes = array("Q")  # of each row's first key
    linked_hashes = array("Q")  # pairs of a row's first key and each of its keys
    for part, source_columns in parts:
        columns = [column.to_pylist() for column in (part["id"], part["uri"], part["digest"], *source_columns)]
        for item_id, uri, digest, *source_values in zip(*columns, strict=True):
            # `uri` is last because it changes when the corpus moves.
            keys = [f"{index}:{value}" for index, value in enumerate(source_values) if value not in (None, "")]
            keys += filter(None, [parse_youtube_id(item_id), digest, uri or item_id])
            hashes = list(map(_hash_key, keys))
            primary_hashes.append(hashes[0])
            for key_hash in hashes:
                linked_hashes.extend((hashes[0], key_hash))

    nodes, node_indices = np.unique(linked_hashes, return_inverse=True)
    edges = node_indices.reshape(-1, 2)
    graph = coo_array((np.ones(len(edges), dtype=bool), tuple(edges.T)), shape=(len(nodes), len(nodes)))
    source_count, node_sources = connected_components(graph, directed=False)
    row_hashes = np.asarray(primary_hashes)
    row_sources = node_sources[np.searchsorted(nodes, row_hashes)]
    source_hashes = np.full(source_count, np.iinfo(np.uint64).max, dtype=np.uint64)
    np.minimum.at(source_hashes, row_sources, row_hashes)
    # A minimum is biased towards 0, but its low 32 bits are uniform.
    positions = (source_hashes[row_sources] % 2**32) / 2**32
    return np.searchsorted(np.cumsum(list(fractions.values()))[:-1], positions, side="right")


def _hash_key(key: str) -> int:
    return int.from_bytes(hashlib.blake2b(key.encode(), digest_size=8).digest())
