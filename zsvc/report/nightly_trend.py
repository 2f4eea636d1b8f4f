"""A nightly run's history, by metric."""

from collections import defaultdict
from dataclasses import dataclass

import pyarrow.compute as pc

from zsvc.report.formatting import is_finite
from zsvc.store.run import Run
from zsvc.studies.history import HistoryRow, read_history, read_trend

MAX_NIGHTS = 60


@dataclass(frozen=True)
class NightlyTrend:
    nights: list[str]  # oldest first; the last is the run's own
    latest: dict[str, HistoryRow]  # by metric
    series: dict[str, list[HistoryRow | None]]  # by metric, one element a night; None if missing or not comparable
    other_regressions: dict[tuple[str, str], list[str]]  # the night's regressed metrics, by other dataset and variant

    def get_rows_with_status(self, status: str) -> list[HistoryRow]:
        return [row for row in self.latest.values() if row["status"] == status]


def read_nightly_trend(run: Run) -> NightlyTrend | None:
    """None for a run outside a nightly output directory."""
    history = read_trend(run.url)
    if history is None:
        return None
    rows = {(row["night"], row["metric"]): row for row in history.drop_columns("settings").to_pylist()}
    nights = list(dict.fromkeys(night for night, _ in rows))[-MAX_NIGHTS:]
    latest = {metric: row for (night, metric), row in rows.items() if night == nights[-1]}
    series = {}
    for metric in sorted(latest, key=lambda metric: latest[metric]["status"] != "regressed"):
        basis = latest[metric]["basis"]
        points = [rows.get((night, metric)) for night in nights]
        series[metric] = [row if row and row["basis"] == basis and is_finite(row["value"]) else None for row in points]
    return NightlyTrend(nights, latest, series, _read_other_regressions(run, next(iter(latest.values()))))


def _read_other_regressions(run: Run, own_row: HistoryRow) -> dict[tuple[str, str], list[str]]:
    output_directory = run.url.rsplit("/", 4)[0]  # the run is at OUTPUT/runs/NIGHT/DATASET/VARIANT
    is_regression = (pc.field("night") == own_row["night"]) & (pc.field("status") == "regressed")
    regressions = defaultdict(list)
    for row in read_history(output_directory).filter(is_regression).to_pylist():
        regressions[row["dataset"], row["variant"]].append(row["metric"])
    regressions.pop((own_row["dataset"], own_row["variant"]), None)
    return regressions
