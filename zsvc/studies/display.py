"""A night's results as lines of text."""

from collections.abc import Sequence

from zsvc.evaluation.display import SCORE_HEADER, format_number, format_score_cells, format_table
from zsvc.studies.history import COVERAGE, SPEED, HistoryRow, is_below_floor


def describe_night(rows: Sequence[HistoryRow]) -> list[str]:
    """A table for every run."""
    cells_by_title: dict[str, list[list[str]]] = {}
    for row in rows:
        title = f"{row['dataset']}, {row['variant']}" + (f" ({row['label']})" if row["label"] else "")
        cells = [
            *format_score_cells(row, row["published"]),
            format_number(row["change"], signed=True),
            row["baseline_night"] or "-",
            format_number(row["p_value"]),
            _format_status(row),
        ]
        cells_by_title.setdefault(title, []).append(cells)
    header = [*SCORE_HEADER, "change", "since", "p", "status"]
    return [line for title, table in cells_by_title.items() for line in (title, *format_table(header, table), "")]


def _format_status(row: HistoryRow) -> str:
    if row["metric"] == SPEED and row["value"] is None:
        return "not measured: the run was resumed"
    if is_below_floor(row):
        return "BELOW FLOOR"
    return "REGRESSED" if row["status"] == "regressed" else row["status"]


def describe_regression(row: HistoryRow) -> str:
    """What is wrong with a regressed row, and the items that contributed most."""
    value = format_number(row["value"])
    if is_below_floor(row):
        description = f"{row['metric']} is {value}, below its floor of {row['floor']:g}."
        items_title = "Failed items" if row["metric"] == COVERAGE else "Lowest scores"
    elif row["baseline_night"]:
        change = format_number(row["change"], signed=True)
        description = f"{row['metric']} regressed to {value} ({change} since {row['baseline_night']})."
        items_title = "No longer scored" if row["metric"] == COVERAGE else "Largest losses"
    else:
        return f"the run failed after {row['items'] or 0:,} items."
    return f"{description} {items_title}: {', '.join(row['worst_items'])}" if row["worst_items"] else description
