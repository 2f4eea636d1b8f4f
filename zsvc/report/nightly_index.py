"""The nightly's index page: the latest verdict, every run's trends, and links to the reports."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from zsvc.report.formatting import is_finite
from zsvc.report.nightly_trend import MAX_NIGHTS
from zsvc.report.rendering import render_page, write_page
from zsvc.store import files
from zsvc.store.threads import map_concurrently
from zsvc.studies.display import describe_regression
from zsvc.studies.history import HistoryRow, get_run_path, read_history
from zsvc.studies.regressions import get_series_key


@dataclass
class _RunSummary:
    path: str  # relative to the page
    rows: list[HistoryRow] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    has_report: bool = False  # old runs may have been deleted

    @property
    def name(self) -> str:
        return f"{self.rows[0]['dataset']}, {self.rows[0]['variant']}"

    @property
    def failures(self) -> list[str]:
        return self.problems + [describe_regression(row) for row in self.rows if row["status"] == "regressed"]


@dataclass(frozen=True)
class _NightSummary:
    name: str
    runs: list[_RunSummary]

    @property
    def verdict(self) -> str:
        if any(run.failures for run in self.runs):
            return "failed"
        return "accepted" if any(row["status"] == "accepted" for run in self.runs for row in run.rows) else "passed"


def write_nightly_index(output_directory: str, problems: Mapping[str, list[str]]) -> None:
    """Write OUTPUT/index.html. `problems` maps a run's path to its errors."""
    history = read_history(output_directory).drop_columns("settings").to_pylist()
    nights = _summarize_nights(history, problems)
    runs = [run for night in nights for run in night.runs]
    with files.translate_errors("read", output_directory):
        report_urls = [files.join(output_directory, run.path, "report.html") for run in runs]
        for run, has_report in zip(runs, map_concurrently(files.exists, report_urls, 16), strict=True):
            run.has_report = has_report
        plot_names = files.list_names(files.join(output_directory, "plots", nights[-1].name))

    points = {(row["night"], get_series_key(row)): row for row in history if is_finite(row["value"])}
    context = {
        "name": files.redact(output_directory).rpartition("/")[2],
        "nights": nights,
        "plot_names": sorted(name for name in plot_names if name.endswith(".png")),
        "get_series": lambda row: [points.get((night.name, get_series_key(row))) for night in nights],
    }
    write_page(files.join(output_directory, "index.html"), render_page("nightly_index.html", context))


def _summarize_nights(history: list[HistoryRow], problems: Mapping[str, list[str]]) -> list[_NightSummary]:
    """The last `MAX_NIGHTS` nights, oldest first."""
    runs_by_night: dict[str, dict[str, _RunSummary]] = {}
    for row in history:
        path = get_run_path(row)
        runs = runs_by_night.setdefault(row["night"], {})
        runs.setdefault(path, _RunSummary(path, problems=problems.get(path, []))).rows.append(row)
    return [_NightSummary(night, list(runs.values())) for night, runs in runs_by_night.items()][-MAX_NIGHTS:]
