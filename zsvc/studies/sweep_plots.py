"""The plots of a nightly sweep."""

import textwrap
from collections.abc import Mapping, Sequence

from matplotlib.figure import Figure

from zsvc.evaluation.labels import get_run_label
from zsvc.evaluation.metrics import METRICS
from zsvc.evaluation.plots import SECONDARY_METRICS, plot_panels, render_png
from zsvc.evaluation.sentence_curve import read_sentence_curve
from zsvc.store.files import redact
from zsvc.store.run import Run
from zsvc.studies.history import SPEED, HistoryRow
from zsvc.studies.nightly_config import Sweep


def _format_tick(value: object) -> str:
    if not isinstance(value, tuple):
        return f"{value:g}" if isinstance(value, float) else redact(str(value))[-42:]
    if not value:
        return "none"
    return _format_tick(value[0]) + (f" and {len(value) - 1} more" if len(value) > 1 else "")


def plot_sweep(sweep: Sweep, rows: Sequence[HistoryRow]) -> bytes | None:
    """Every measure against the swept setting, with its 95% interval. None when no run of the sweep was scored."""
    values = {run.variant: getattr(run.settings, sweep.key) for run in sweep.runs}
    is_numeric = all(isinstance(value, int | float) and not isinstance(value, bool) for value in values.values())
    variants = sorted(values, key=values.__getitem__) if is_numeric else list(values)
    points = {
        (row["label"], row["metric"], row["variant"]): row
        for row in rows
        if row["dataset"] == sweep.dataset and row["variant"] in values and row["value"] is not None
    }
    titles = {name: metric.label for name, metric in METRICS.items() if name not in SECONDARY_METRICS}
    titles[SPEED] = "Items a second"
    panels = {}
    for label in sorted({label for label, _, _ in points}):  # runs with different labels never share a panel
        for name, title in titles.items():
            keys = enumerate((label, name, variant) for variant in variants)
            if panel := {index: points[key] for index, key in keys if key in points}:
                panels[f"{title}, {label}" if label else title] = panel
    ticks = [textwrap.fill(_format_tick(values[variant]), 14) for variant in variants]
    return plot_panels(f"{sweep.dataset}, {sweep.variant}: {sweep.key}", panels, ticks, draw_lines=is_numeric)


def plot_sentence_curves(title: str, runs: Mapping[str, Run]) -> bytes:
    """CLIP-S by sentence number, with a line per run and a panel per label."""
    labels = sorted({get_run_label(run) for run in runs.values()})
    figure = Figure(figsize=(8, 4.5 * len(labels)), layout="constrained")
    for number, label in enumerate(labels, 1):
        axes = figure.add_subplot(len(labels), 1, number, xlabel="Sentence", ylabel="Mean CLIP score")
        for name, run in runs.items():
            if get_run_label(run) == label:
                scores = read_sentence_curve(run).mean_scores
                axes.plot(range(1, len(scores) + 1), scores, ".-", label=name)
        axes.set_title(f"{title}, {label}" if label else title, parse_math=False)
        axes.locator_params(axis="x", integer=True)
        axes.grid(alpha=0.3)
        axes.legend(fontsize="small")
    return render_png(figure)
