"""The page of `zsvc compare`: paired differences, and the captions that changed most."""

from collections.abc import Sequence
from typing import Any

import pyarrow.compute as pc

from zsvc.evaluation.comparison import RunComparison
from zsvc.evaluation.metrics import METRICS
from zsvc.report.rendering import render_page, write_page
from zsvc.report.thumbnails import Preview, load_previews
from zsvc.store import files
from zsvc.store.run import Run

type RowsById = dict[str, list[dict[str, Any]]]


def write_comparison_page(comparison: RunComparison, run_a: Run, run_b: Run, url: str, thumbnails: bool) -> None:
    ids = [change.id for change in comparison.changes]
    rows_a = _read_rows(run_a, ids)
    rows_b = _read_rows(run_b, ids)
    dataset = comparison.dataset_b
    context = {
        "comparison": comparison,
        "has_direction": bool(METRICS[comparison.ranking_metric].better),
        "runs": {"A": run_a, "B": run_b},
        "rows": {"A": rows_a, "B": rows_b},
        "references": dict(zip(dataset.ids, dataset.references, strict=True)),
        "previews": _load_item_previews([(run_b, rows_b), (run_a, rows_a)]) if thumbnails else {},
    }
    write_page(url, render_page("comparison.html", context))


def _read_rows(run: Run, ids: list[str]) -> RowsById:
    """The caption rows of the items `ids`, in segment order. An item that failed has none."""
    rows_by_id: RowsById = {}
    if ids:
        with files.translate_errors("read", run.url):
            table = run.captions().to_table(filter=pc.field("id").isin(ids))
        for row in table.sort_by("segment").to_pylist():
            rows_by_id.setdefault(row["id"], []).append(row)
    return rows_by_id


def _load_item_previews(sources: Sequence[tuple[Run, RowsById]]) -> dict[str, Preview]:
    """A preview of every item's first segment, from the first run whose media can still be read."""
    previews: dict[str, Preview] = {}
    for run, rows_by_id in sources:
        ids = [item_id for item_id in rows_by_id if item_id not in previews or previews[item_id].error]
        if ids:
            previews.update(zip(ids, load_previews(run, [rows_by_id[item_id][0] for item_id in ids]), strict=True))
    return previews
