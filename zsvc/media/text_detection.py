"""Recognises slides and heavy text overlays by their edges, without a model."""

import numpy as np

from zsvc.media.geometry import Pixels

# Sizes are pixels of a frame whose long side is `signals.DETAIL_SIZE`, and steps are 8-bit levels.
COLUMN_WIDTH = 16
STRIP_COLUMNS = 4
MIN_ROW_EDGES = 7  # in one strip
MIN_LINE_HEIGHT = 3
MAX_LINE_HEIGHT = 36
LINE_SPACING_ROWS = 3

OVERLAY_EDGE_STEP = 56
SLIDE_EDGE_STEP = 24  # on a flat background, small print with weaker edges counts
MIN_SLIDE_FLAT_FRACTION = 0.7
MIN_TEXT_FRACTION = 0.05
MIN_TITLE_TEXT_FRACTION = 0.015  # a few words suffice when the frame holds nothing else
MIN_TITLE_FLAT_FRACTION = 0.85


def has_heavy_text(luma: Pixels) -> bool:
    """Whether lines of text cover much of the frame, or some of an otherwise flat one."""
    if min(luma.shape) < COLUMN_WIDTH * STRIP_COLUMNS + 2:
        return False
    values = luma.astype(np.int16)
    horizontal_steps = values[1:, 1:] - values[1:, :-1]
    vertical_steps = values[1:, 1:] - values[:-1, 1:]
    is_flat = np.abs(horizontal_steps) + np.abs(vertical_steps) <= 2
    flat_fraction = np.count_nonzero(is_flat) / is_flat.size
    min_step = SLIDE_EDGE_STEP if flat_fraction >= MIN_SLIDE_FLAT_FRACTION else OVERLAY_EDGE_STEP
    min_text_fraction = MIN_TITLE_TEXT_FRACTION if flat_fraction >= MIN_TITLE_FLAT_FRACTION else MIN_TEXT_FRACTION
    return _measure_text_fraction(horizontal_steps, vertical_steps, min_step) >= min_text_fraction


def _measure_text_fraction(horizontal_steps: np.ndarray, vertical_steps: np.ndarray, min_step: int) -> float:
    """The area of text lines: bands of rows with many edges in both directions, between rows with few."""
    signs = (horizontal_steps > min_step).astype(np.int8) - (horizontal_steps < -min_step)
    is_edge_start = (signs[:, 1:] != 0) & (signs[:, 1:] != signs[:, :-1])
    edge_counts = _count_by_strip(is_edge_start)  # [strips, rows]
    is_dense = np.pad(edge_counts >= MIN_ROW_EDGES, ((0, 0), (1, 1)))
    strips, boundaries = np.nonzero(np.diff(is_dense, axis=1))
    strips = strips[::2]
    tops = boundaries[::2]
    bottoms = boundaries[1::2]
    heights = bottoms - tops

    def average_over_bands(counts: np.ndarray) -> np.ndarray:
        totals = np.pad(counts.cumsum(axis=1), ((0, 0), (1, 0)))
        return (totals[strips, bottoms] - totals[strips, tops]) / heights

    band_edge_counts = average_over_bands(edge_counts)
    padded_counts = np.pad(edge_counts, ((0, 0), (LINE_SPACING_ROWS, LINE_SPACING_ROWS)))
    offsets = np.arange(LINE_SPACING_ROWS)[:, None]
    counts_above = padded_counts[strips, tops + offsets].min(axis=0)
    counts_below = padded_counts[strips, bottoms + LINE_SPACING_ROWS + offsets].min(axis=0)
    is_line = (heights >= MIN_LINE_HEIGHT) & (heights <= MAX_LINE_HEIGHT)
    is_line &= np.maximum(counts_above, counts_below) <= 0.3 * band_edge_counts
    # Fences and piano keys have edges in only one direction.
    is_line &= average_over_bands(_count_by_strip(np.abs(vertical_steps[:, 1:]) > min_step)) >= 0.3 * band_edge_counts
    return float(heights[is_line].sum() / edge_counts.size)


def _count_by_strip(mask: np.ndarray) -> np.ndarray:
    """For overlapping vertical strips, the number of set pixels in each row."""
    column_count = mask.shape[1] // COLUMN_WIDTH
    columns = mask[:, : column_count * COLUMN_WIDTH].reshape(len(mask), column_count, COLUMN_WIDTH)
    totals = np.pad(columns.sum(axis=2, dtype=np.int16).cumsum(axis=1), ((0, 0), (1, 0)))
    return (totals[:, STRIP_COLUMNS:] - totals[:, :-STRIP_COLUMNS]).T
