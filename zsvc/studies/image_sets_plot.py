"""The image-set study's figure."""

from collections.abc import Mapping

import pyarrow as pa
import pyarrow.compute as pc
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogFormatter

from zsvc.evaluation.metrics import METRICS
from zsvc.studies.image_sets import MEASURES, SET_SIZES


def plot_curves(curves: pa.Table, results: pa.Table, legends: Mapping[str, str]) -> Figure:
    """A row of panels per measure and a column per set size. `legends` maps a method to its legend entry."""
    figure = Figure(figsize=(13, 6.5), layout="constrained")
    grid = figure.subplots(len(MEASURES), len(SET_SIZES), sharex="col", sharey="row")
    colors = {method: f"C{index}" for index, method in enumerate(legends)}
    for metric, row in zip(MEASURES, grid, strict=True):
        result_column = metric.removesuffix("_pooled")
        row[0].set_ylabel(METRICS[metric].label)
        if result_column == "perplexity":
            row[0].set_yscale("log")
            row[0].yaxis.set(major_formatter=LogFormatter(), minor_formatter=LogFormatter(minor_thresholds=(2, 0.5)))
        for set_size, axes in zip(SET_SIZES, row, strict=True):
            axes.grid(alpha=0.3)
            axes.locator_params(axis="x", nbins=5)
            for method, color in colors.items():
                condition = (pc.field("method") == method) & (pc.field("size") == set_size)
                sets = results.filter(condition).to_pydict()
                axes.scatter(sets["homogeneity"], sets[result_column], s=8, color=color, alpha=0.3)
                _draw_curve(axes, curves.filter(condition & (pc.field("metric") == metric)), color)
    for set_size, top, bottom in zip(SET_SIZES, grid[0], grid[-1], strict=True):
        top.set_title(f"{set_size} images" if set_size > 1 else "1 image")
        bottom.set_xlabel("Homogeneity" if set_size > 1 else "Its own references' CLIP score")
    handles = [Line2D([], [], marker="o", color=color) for color in colors.values()]
    for text in figure.legend(handles, list(legends.values()), loc="outside upper center", ncols=3).get_texts():
        text.set_parse_math(False)
    return figure


def _draw_curve(axes: Axes, points: pa.Table, color: str) -> None:
    axes.plot(points["homogeneity"].to_pylist(), points["value"].to_pylist(), "o-", color=color)
    for point in points.to_pylist():
        if point["interval"]:
            axes.vlines(point["homogeneity"], *point["interval"], color=color, alpha=0.4)
