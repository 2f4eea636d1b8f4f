"""Chart geometry. The macros in `templates/charts.html` draw it as SVG."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

# The edges of the plot area in a 320 × 150 view box.
LEFT = 44
RIGHT = 312
TOP = 8
BOTTOM = 128


@dataclass(frozen=True)
class Axis:
    """Maps values from `low` to `high` onto coordinates from `start` to `end`."""

    low: float
    high: float
    start: float
    end: float

    def __call__(self, value: float) -> float:
        fraction = (value - self.low) / (self.high - self.low) if self.high > self.low else 0.5
        return round(float(self.start + fraction * (self.end - self.start)), 1)

    def get_ticks(self, integers: bool = False) -> list[tuple[float, str]]:
        """Up to six round values, as (coordinate, label)."""
        min_step = max((self.high - self.low) / 5, 1 if integers else 1e-9)
        magnitude = 10 ** math.floor(math.log10(min_step))
        step = next(magnitude * factor for factor in (1, 2, 5, 10) if magnitude * factor >= min_step)
        decimals = max(0, -math.floor(math.log10(step)))
        ticks = []
        for multiple in range(math.ceil(self.low / step), math.floor(self.high / step) + 1):
            value = step * multiple
            label = f"{value / 1000:,g}k" if value and step >= 1000 else f"{value:,.{decimals}f}"
            ticks.append((self(value), label))
        return ticks


def make_value_axis(values: Iterable[float | None]) -> Axis:
    """A vertical axis with a margin above and below `values`."""
    finite_values = [value for value in values if value is not None and math.isfinite(value)] or [0.0]
    low = min(finite_values)
    high = max(finite_values)
    margin = max((high - low) * 0.15, abs(high) * 0.02, 1e-3)
    return Axis(max(low - margin, 0) if low >= 0 else low - margin, high + margin, BOTTOM, TOP)


def make_index_axis(count: int) -> Axis:
    """A horizontal axis for points numbered from 1 to `count`."""
    return Axis(1, count, LEFT + 10, RIGHT - 10)


def make_line_path(x: Axis, y: Axis, values: Iterable[float | None]) -> str:
    """SVG path data through `values`, numbered from 1, with a gap at each missing value."""
    commands = []
    command = "M"
    for number, value in enumerate(values, 1):
        if value is None or not math.isfinite(value):
            command = "M"
        else:
            commands.append(f"{command}{x(number)} {y(value)}")
            command = "L"
    return "".join(commands)


class Bin(NamedTuple):
    low: float
    high: float
    row_count: int


@dataclass(frozen=True)
class Histogram:
    label: str
    row_count: int
    median: float
    x: Axis
    y: Axis
    bins: list[Bin]
    is_clipped: bool  # the last bin also holds the outliers above it


def make_histogram(label: str, values: np.ndarray) -> Histogram | None:
    """None when `values` has no finite element."""
    values = values[np.isfinite(values)].astype(float)
    if not len(values):
        return None
    percentile_5, median, percentile_95 = np.quantile(values, [0.05, 0.5, 0.95])
    # Without a fence, a few huge perplexities would put all other values in one bin.
    fence = percentile_95 + 1.5 * (percentile_95 - percentile_5)
    is_clipped = bool(percentile_95 > percentile_5 and values.max() > fence)
    low = values.min()
    high = fence if is_clipped else values.max()
    if high - low <= 1e-6 * max(1, abs(high)):
        margin = 0.05 * max(1, abs(high))
        low -= margin
        high += margin
    bin_count = int(np.clip(2 * len(values) ** 0.5, 9, 40))
    counts, edges = np.histogram(values.clip(max=high), bin_count, (low, high))
    bins = list(map(Bin, edges[:-1].tolist(), edges[1:].tolist(), counts.tolist(), strict=True))
    x = Axis(low, high, LEFT, RIGHT)
    y = Axis(0, counts.max() * 1.05, BOTTOM, TOP)
    return Histogram(label, len(values), float(median), x, y, bins, is_clipped)
