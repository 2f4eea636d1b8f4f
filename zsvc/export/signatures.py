"""A clip's signature: a few small grey frames, which recompression and rescaling barely change."""

from collections.abc import Iterator
from functools import partial

import numpy as np
from PIL import Image

from zsvc.corpus.run_media import RunMedia
from zsvc.errors import ItemError
from zsvc.export.media import MediaOpener, MediaRow, RowMapper, iter_records, map_in_threads, read_media_rows
from zsvc.export.rows import ExportRows
from zsvc.export.vector_search import normalize
from zsvc.media import frames_at
from zsvc.settings import Settings

FRAME_POSITIONS = (0.25, 0.5, 0.75)  # fractions of the clip
FRAME_SIZE = 24
SIGNATURE_SHAPE = (len(FRAME_POSITIONS), FRAME_SIZE**2)
SEARCH_FRAME_SIZE = 8
SEARCH_VECTOR_WIDTH = len(FRAME_POSITIONS) * SEARCH_FRAME_SIZE**2
MAX_LOCAL_ROWS = 10_000  # more rows are decoded by workers


class SignatureReader:
    def __init__(self, run_media: RunMedia, settings: Settings) -> None:
        self._opener = MediaOpener(run_media)
        self._settings = settings

    def __call__(self, row: MediaRow) -> np.ndarray:
        start_s = row["start_s"] or 0.0
        duration_s = (row["end_s"] or 0.0) - start_s
        times_s = [start_s + position * duration_s for position in FRAME_POSITIONS]
        with self._opener.open_sources(row) as sources:
            frames = frames_at(sources, times_s, 4 * FRAME_SIZE, crop=False, settings=self._settings)
        # An image or an image set gives one frame for each image.
        frames = [frames[int(position * len(frames))] for position in FRAME_POSITIONS]
        images = [Image.fromarray(frame).convert("L") for frame in frames]
        size = (FRAME_SIZE, FRAME_SIZE)
        return np.stack([np.asarray(image.resize(size, Image.Resampling.BOX)).ravel() for image in images])


def read_signatures(
    rows: ExportRows, row_indices: np.ndarray, map_on_workers: RowMapper
) -> Iterator[tuple[int, np.ndarray]]:
    """The index and the signature of each row whose media can be read."""
    table = read_media_rows(rows.captions, row_indices)
    map_rows: RowMapper = map_in_threads if len(table) <= MAX_LOCAL_ROWS else map_on_workers
    results = map_rows(partial(SignatureReader, rows.media, rows.run.settings), iter_records(table))
    for result, row_index in zip(results, table["row_index"].to_pylist(), strict=True):
        if not isinstance(result, ItemError):
            yield row_index, result


def make_search_vector(signature: np.ndarray) -> np.ndarray:
    """A short unit vector whose cosine to another is the mean correlation of their frames at a lower resolution."""
    factor = FRAME_SIZE // SEARCH_FRAME_SIZE
    frames = signature.reshape(-1, SEARCH_FRAME_SIZE, factor, SEARCH_FRAME_SIZE, factor).mean(axis=(2, 4))
    return normalize(_standardize(frames.reshape(len(frames), -1)).ravel())


def compare_signatures(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The median over the frames of the pixels' correlation, so one frame may fall on the other side of a cut."""
    correlations = np.sum(_standardize(first) * _standardize(second), axis=-1)
    return np.median(correlations, axis=-1)


def _standardize(signatures: np.ndarray) -> np.ndarray:
    values = signatures.astype(np.float32)
    return normalize(values - values.mean(axis=-1, keepdims=True))
