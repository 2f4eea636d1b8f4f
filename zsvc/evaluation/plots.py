"""Panels of scores with their intervals, as PNG."""

import io
import math
from collections.abc import Mapping

from matplotlib.figure import Figure

from zsvc.evaluation.metrics import METRICS
from zsvc.evaluation.scores import SummaryRow
from zsvc.splits.table import FREQUENCIES

SECONDARY_METRICS = ("bleu1", "bleu2", "bleu3", "perplexity_pooled", "perplexity_median")  # not worth a panel

type Panels = Mapping[str, Mapping[int, SummaryRow]]  # a panel's title -> a tick's index -> its row


def render_png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=120)
    return buffer.getvalue()


def plot_panels(title: str, panels: Panels, ticks: list[str], *, draw_lines: bool) -> bytes | None:
    """Values with their 95% intervals. None when there are no panels."""
    if not panels:
        return None
    column_count = min(3, len(panels))
    row_count = math.ceil(len(panels) / column_count)
    figure = Figure(figsize=(4.2 * column_count, 3 * row_count), layout="constrained")
    figure.suptitle(title, parse_math=False)
    for number, (panel_title, points) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(row_count, column_count, number, title=panel_title, xlim=(-0.5, len(ticks) - 0.5))
        axes.plot(list(points), [row["value"] for row in points.values()], "o-" if draw_lines else "o")
        for index, row in points.items():
            if row["interval"]:
                axes.vlines(index, *row["interval"], alpha=0.5)
        axes.set_xticks(range(len(ticks)), ticks, parse_math=False)
        axes.grid(axis="y", alpha=0.3)
    return render_png(figure)


def plot_frequency(table: Mapping[str, Mapping[str, SummaryRow]]) -> bytes | None:
    """Every metric against the frequency band of the noun pair in training. `table` is metric -> band -> row."""
    panels = {}
    for name in [name for name in table if name not in SECONDARY_METRICS] or table:
        rows = table[name]
        first_row = next(iter(rows.values()))
        title = ", ".join(filter(None, [METRICS[name].label, f"over {first_row['unit']}", first_row["label"]]))
        panels[title] = {index: rows[band] for index, band in enumerate(FREQUENCIES) if band in rows}
    return plot_panels("Score by the noun pair's count in training", panels, list(FREQUENCIES), draw_lines=True)
