"""Scores as lines of text."""

import io
from collections.abc import Sequence
from typing import Any

from rich.console import Console
from rich.table import Table

from zsvc.evaluation.breakdown import build_subset_tables
from zsvc.evaluation.comparison import RunComparison
from zsvc.evaluation.metrics import METRICS
from zsvc.evaluation.published import PublishedScores
from zsvc.evaluation.scores import SummaryRow
from zsvc.splits.table import SUBSETS

SCORE_HEADER = ("metric", "value", "95% interval", "scored", "published")


def format_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    """Aligned lines that are never wrapped. Columns with no value are omitted."""
    indices = [index for index in range(len(header)) if any(row[index] not in ("", "-") for row in rows)]
    table = Table(*(header[index] for index in indices), box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(row[index] for index in indices))
    output = io.StringIO()
    Console(file=output, width=10_000, color_system=None, markup=False, emoji=False, force_jupyter=False).print(table)
    return [line.rstrip() for line in output.getvalue().splitlines()]


def format_number(value: float | None, *, signed: bool = False) -> str:
    if value is None:
        return "-"
    sign = "+" if signed else ""
    is_count = abs(value) >= 1000 or (value >= 10 and value % 1 == 0)
    return f"{value:{sign},.0f}" if is_count else f"{value:{sign}.4f}"


def format_interval(interval: Sequence[float] | None, *, signed: bool = False) -> str:
    return " to ".join(format_number(bound, signed=signed) for bound in interval) if interval else "-"


def format_score_cells(row: SummaryRow, published_value: float | None = None) -> list[str]:
    """The cells under `SCORE_HEADER`."""
    counts = f"{row['items']:,} of {row['expected'] or 0:,}"
    value = format_number(row["value"])
    return [row["metric"], value, format_interval(row["interval"]), counts, format_number(published_value)]


def describe_scores(summary: list[SummaryRow], published: PublishedScores | None) -> list[str]:
    rows = [row for row in summary if row["subset"] == "all"]
    published_values = published.scores if published else {}
    cells = [[*format_score_cells(row, published_values.get(row["metric"])), str(row["failed"] or "")] for row in rows]
    lines = format_table([*SCORE_HEADER, "failed"], cells)
    if published:
        lines.append(f"Published: {published.label}.")
    if label := rows[0]["label"]:
        lines.append(f'This run is labelled "{label}": compare its scores only with those of runs labelled so.')
    scorers_with_failures = {METRICS[row["metric"]].scorer for row in rows if row["failed"]}
    if "bert" in scorers_with_failures:
        lines.append("Failed items count as 0; a perplexity leaves out those and empty ones.")
    elif scorers_with_failures:
        lines.append("Failed items count as 0.")
    if missing_count := max(row["expected"] - row["items"] - row["failed"] for row in rows):
        lines.append(
            f"{missing_count:,} expected items are missing a caption or references, and the scores leave them out."
        )
    for title, table in build_subset_tables(summary).items():
        cells = [[name, *(_format_subset_cell(row.get(subset)) for subset in SUBSETS)] for name, row in table.items()]
        lines += ["", title, *format_table(["metric", *SUBSETS], cells)]
    return lines


def _format_subset_cell(row: SummaryRow | None) -> str:
    if row is None:
        return "-"
    _, value, interval, counts, _ = format_score_cells(row)
    return f"{value} ({interval}), {counts}" if row["interval"] else f"{value}, {counts}"


def describe_comparison(comparison: RunComparison) -> list[str]:
    cells = [
        [
            row.metric,
            format_number(row.value_a),
            format_number(row.value_b),
            format_number(row.difference, signed=True),
            format_interval(row.interval, signed=True),
            f"{row.item_count:,}",
            row.verdict,
        ]
        for row in comparison.differences
    ]
    table = format_table(["metric", "A", "B", "B - A", "95% interval", "items", "B is"], cells)
    return [
        *table,
        f"{comparison.changed_count:,} of {comparison.paired_count:,} paired items have a different caption.",
    ]


def describe_splits(metadata: dict[str, Any]) -> list[str]:
    lines = []
    for name in ("train", "test"):
        partition = metadata[name]
        counts = f"{partition['captions']:,} captions of {partition['items']:,} items"
        lines.append(f"{name.capitalize()}: {counts} ({partition['split']}).")
    cells = []
    for unit, sizes in metadata["sizes"].items():
        total = max(1, sum(sizes.values()))
        cells.append([unit, *(f"{size:,} ({size / total:.1%})" for size in sizes.values())])
    return [*lines, *format_table(["test", *SUBSETS], cells)]
