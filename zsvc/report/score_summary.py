"""A run's summary scores, with the published scores and the nightly changes that belong beside them."""

from dataclasses import dataclass
from typing import Any

from zsvc.evaluation.labels import get_run_label
from zsvc.evaluation.metrics import METRICS
from zsvc.evaluation.published import PublishedScores, find_published_scores
from zsvc.evaluation.scores import read_summary
from zsvc.report.formatting import is_finite
from zsvc.report.nightly_trend import NightlyTrend
from zsvc.store import files
from zsvc.store.run import Run


@dataclass(frozen=True)
class ScoreSummary:
    rows: list[dict[str, Any]]  # of `summary.parquet`, with `published`, `night`, `better` and `axis_max`
    published: PublishedScores | None  # None unless a row has a published score


def read_score_summary(run: Run, trend: NightlyTrend | None) -> ScoreSummary:
    table = read_summary(files.join(run.url, "scores"))
    rows = [] if table is None else table.to_pylist()
    latest = trend.latest if trend else {}
    published = _find_published(run, [row["dataset"] for row in latest.values()])
    for row in rows:
        metric = row["metric"]
        is_overall = row["subset"] == "all"
        row["published"] = published.scores.get(metric) if published and is_overall else None
        row["night"] = latest.get(metric) if is_overall else None
        row["better"] = METRICS[metric].better if metric in METRICS else 0
        plotted_values = [row["value"], row["published"], *(row["interval"] or []), 1e-9]
        row["axis_max"] = 1.08 * max(filter(is_finite, plotted_values))
    return ScoreSummary(rows, published if any(row["published"] for row in rows) else None)


def _find_published(run: Run, dataset_names: list[str]) -> PublishedScores | None:
    for name in [*dataset_names, str(run.info.get("input", ""))]:
        if published := find_published_scores(name, run.settings.method, get_run_label(run)):
            return published
    return None
