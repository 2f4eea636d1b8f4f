"""Finds the rows that duplicate a better row: by their embeddings, and by their pixels for degraded copies.

Heavy compression moves an embedding as far as a different clip of the same kind does. So embeddings decide alone only
above a high cosine. Below it they only select the rows to decode, and the duration and small grey frames decide.
"""

import logging
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from zsvc.errors import ZsvcError
from zsvc.export.media import RowMapper
from zsvc.export.run_tables import CaptionReader, PartReader, find_row_indices
from zsvc.export.selection import Selection
from zsvc.export.signatures import (
    SEARCH_VECTOR_WIDTH,
    SIGNATURE_SHAPE,
    compare_signatures,
    make_search_vector,
    read_signatures,
)
from zsvc.export.vector_search import Indices, Vectors, find_duplicates, find_neighbour_pairs, normalize
from zsvc.store import files

logger = logging.getLogger(__name__)

DEFAULT_THRESHOLD = 0.98  # of two clips' mean embeddings; distinct clips reach 0.96 with both CLIP and SigLIP 2
MIN_CANDIDATE_COSINE = 0.6
CANDIDATES_PER_ROW = 3
MAX_DURATION_DIFFERENCE_S = 0.35  # a copy at another frame rate may be one frame longer
MIN_PIXEL_CORRELATION = 0.95


def drop_duplicates(selection: Selection, threshold: float, map_on_workers: RowMapper) -> pa.Table:
    """Remove the duplicates, and return their ids and segments with those of the kept rows that they duplicate."""
    captions = selection.rows.captions
    ranking = _rank_rows(captions, selection.is_kept & ~captions.get_flag_mask("blank"))
    with _open_clip_vectors(selection, ranking) as vectors:
        # Rounded to float16, a vector's product with itself can be just below 1.
        duplicate_of = find_duplicates(vectors, ranking, min(threshold, 0.999))
        selection.remove(f"near-duplicate (cosine ≥ {threshold:g})", duplicate_of >= 0, report_zero=True)
        ranking = ranking[duplicate_of[ranking] < 0]
        ranking = ranking[np.isin(ranking, _find_candidate_pairs(vectors, ranking, captions, neighbour_count=1))]

    copy_of = np.full(len(captions), -1, dtype=np.intp)
    for better, worse in _find_copies(selection, ranking, map_on_workers):
        if copy_of[better] < 0 and copy_of[worse] < 0:
            copy_of[worse] = better
    selection.remove("a copy (same duration and pixels)", copy_of >= 0)
    is_redirected = (duplicate_of >= 0) & (copy_of[duplicate_of] >= 0)  # the row that it duplicates is itself a copy
    duplicate_of[is_redirected] = copy_of[duplicate_of[is_redirected]]
    duplicate_of = np.maximum(duplicate_of, copy_of)

    keys = captions.index.select(["id", "segment"])
    duplicates = np.flatnonzero(duplicate_of >= 0)
    columns = [*keys.take(duplicates).columns, *keys.take(duplicate_of[duplicates]).columns]
    return pa.table(columns, ["id", "segment", "duplicate_of", "duplicate_of_segment"])


def _rank_rows(captions: CaptionReader, mask: np.ndarray) -> Indices:
    """The rows in `mask`, best first: the largest frames, then the best caption."""
    index = captions.index
    index = index.append_column("pixel_count", pc.multiply(index["width"].cast(pa.int64()), index["height"]))
    sort_keys = [(name, "descending") for name in ("pixel_count", "confidence", "clip_score")]
    order = pc.sort_indices(index, [*sort_keys, ("id", "ascending"), ("segment", "ascending")]).to_numpy()
    return order[mask[order]].astype(np.intp)


@contextmanager
def _open_temporary_array(shape: tuple[int, ...], dtype: type) -> Iterator[np.ndarray]:
    """Zeros in a memory-mapped file. They are written out first: a full disk would otherwise crash the process."""
    with tempfile.TemporaryFile() as file:
        row = np.zeros(shape[1:], dtype).tobytes()
        with files.translate_errors("write a temporary file in", tempfile.gettempdir()):
            file.writelines(row for _ in range(shape[0]))
            file.flush()
        yield np.asarray(np.memmap(file, dtype, "r+", shape=shape))


@contextmanager
def _open_clip_vectors(selection: Selection, required_rows: Indices) -> Iterator[Vectors]:
    """[rows, width]: the normalized mean of each row's keyframe embeddings; zeros for a row that has none."""
    captions = selection.rows.captions
    embeddings = PartReader(selection.rows.run.embeddings())
    keys = [captions.index.select(["id", "segment"])[:0], *embeddings.iter_parts(["id", "segment"])]
    row_indices = find_row_indices(captions.index, pa.concat_tables(keys)).fill_null(-1).to_numpy()
    has_vector = np.zeros(len(captions), dtype=bool)
    with ExitStack() as stack:
        vectors = None
        offset = 0
        for part in embeddings.iter_parts(["keyframe_embeddings"]):
            rows = row_indices[offset : offset + len(part)]
            offset += len(part)
            is_usable = (rows >= 0) & (pc.list_value_length(part[0]).fill_null(0).to_numpy() > 0)
            if not is_usable.any():
                continue
            means = _average_keyframes(part[0].filter(is_usable).combine_chunks())
            if vectors is None:
                vectors = stack.enter_context(_open_temporary_array((len(captions), means.shape[1]), np.float16))
            vectors[rows[is_usable]] = means
            has_vector[rows[is_usable]] = True
        if missing_count := np.count_nonzero(~has_vector[required_rows]):
            raise ZsvcError(f"duplicates cannot be found: embeddings/ lacks {missing_count:,} of the run's rows")
        yield np.zeros((len(captions), 1)) if vectors is None else vectors


def _average_keyframes(embeddings: pa.ListArray) -> Vectors:
    keyframes = embeddings.flatten()
    offsets = embeddings.offsets.to_numpy()[:-1]
    values = keyframes.flatten().to_numpy().reshape(len(keyframes), -1)
    return normalize(np.add.reduceat(values, offsets - offsets[0]))


def _find_candidate_pairs(vectors: Vectors, ranking: Indices, captions: CaptionReader, neighbour_count: int) -> Indices:
    """[pairs, 2]: a better and a worse row with similar vectors and durations, in the order of `ranking`."""
    durations_s = np.nan_to_num(captions.get_values("duration_s"), nan=-10.0)  # images are compared with images
    pair_groups = [np.empty((0, 2), dtype=np.intp)]
    for shift in (0, 0.5):  # two durations within the tolerance are in one bucket for at least one shift
        buckets = np.floor(durations_s[ranking] / (2 * MAX_DURATION_DIFFERENCE_S) + shift)
        order = np.argsort(buckets, kind="stable")
        for rows in np.split(ranking[order], np.flatnonzero(np.diff(buckets[order])) + 1):
            pair_groups.append(find_neighbour_pairs(vectors, rows, neighbour_count, MIN_CANDIDATE_COSINE))
    pairs = np.concatenate(pair_groups)
    pairs = pairs[np.abs(durations_s[pairs[:, 0]] - durations_s[pairs[:, 1]]) <= MAX_DURATION_DIFFERENCE_S]
    ranks = np.empty(len(vectors), dtype=np.intp)
    ranks[ranking] = np.arange(len(ranking))
    return ranking[np.unique(np.sort(ranks[pairs], axis=1), axis=0)]


def _find_copies(selection: Selection, ranking: Indices, map_on_workers: RowMapper) -> Indices:
    """[pairs, 2]: a better and a worse row whose frames match. Two segments of one item are never copies."""
    if not len(ranking):
        return np.empty((0, 2), dtype=np.intp)
    captions = selection.rows.captions
    logger.info("Comparing the frames of %s rows that may be copies.", f"{len(ranking):,}")
    with (
        _open_temporary_array((len(captions), *SIGNATURE_SHAPE), np.uint8) as signatures,
        _open_temporary_array((len(captions), SEARCH_VECTOR_WIDTH), np.float16) as vectors,
    ):
        is_read = np.zeros(len(captions), dtype=bool)
        for row_index, signature in read_signatures(selection.rows, np.sort(ranking), map_on_workers):
            signatures[row_index] = signature
            vectors[row_index] = make_search_vector(signature)
            is_read[row_index] = True
        if unread_count := np.count_nonzero(~is_read[ranking]):
            logger.warning(
                "The media of %s rows is missing, changed or unreadable, so only their embeddings were compared.",
                f"{unread_count:,}",
            )
        pairs = _find_candidate_pairs(vectors, ranking[is_read[ranking]], captions, CANDIDATES_PER_ROW)
        item_numbers = captions.index["id"].combine_chunks().dictionary_encode().indices.to_numpy()
        pairs = pairs[item_numbers[pairs[:, 0]] != item_numbers[pairs[:, 1]]]
        blocks = np.array_split(pairs, len(pairs) // 4096 + 1)
        correlations = [compare_signatures(signatures[block[:, 0]], signatures[block[:, 1]]) for block in blocks]
    return pairs[np.concatenate(correlations) >= MIN_PIXEL_CORRELATION]
