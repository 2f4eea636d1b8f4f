"""The report: one self-contained HTML page about a run."""

from collections.abc import Mapping
from os import PathLike, fspath
from typing import Any

import numpy as np
import pyarrow.compute as pc

from zsvc.corpus import References, load_references
from zsvc.errors import ZsvcError
from zsvc.evaluation.breakdown import build_subset_tables, read_frequency
from zsvc.evaluation.labels import get_run_label
from zsvc.evaluation.sentence_curve import compute_sentence_curve
from zsvc.export.run_tables import SIGNAL_COLUMNS, CaptionReader, read_item_scores
from zsvc.report import gallery
from zsvc.report.charts import Histogram, make_histogram
from zsvc.report.error_groups import group_errors
from zsvc.report.formatting import get_label
from zsvc.report.nightly_trend import read_nightly_trend
from zsvc.report.rendering import check_replaceable, render_page, write_page
from zsvc.report.score_summary import read_score_summary
from zsvc.report.thumbnails import load_previews
from zsvc.splits.table import FREQUENCIES, SUBSETS
from zsvc.store import files
from zsvc.store.artifact import to_stored_json
from zsvc.store.run import Run

MAX_CARDS = 10_000
THRESHOLD_STEPS = 100  # of the confidence slider, from 0 to 1

type Context = dict[str, Any]  # variables of the templates


def write_report(
    run: Run | str | PathLike[str],
    output: str | PathLike[str] | None = None,
    *,
    rows: int = 300,
    thumbnails: bool = True,
    references: str | PathLike[str] | None = None,
    input: str | PathLike[str] | None = None,
) -> str:
    """Write RUN/report.html, or `output`, and return its URL."""
    if not 0 <= rows <= MAX_CARDS:
        raise ZsvcError(f"a report shows from 0 to {MAX_CARDS:,} rows, not {rows:,}. `zsvc export` gives them all.")
    run = run if isinstance(run, Run) else Run.open(run)
    url = files.join(run.url, "report.html") if output is None else files.make_absolute(fspath(output))
    check_replaceable(url)
    given_references = None if references is None else load_references(fspath(references))
    with files.translate_errors("read", run.url):
        captions = CaptionReader(run)
        context = _describe_run(run, captions) | _describe_rows(run, captions, rows, given_references)
        if thumbnails:
            previews = load_previews(run, context["cards"], None if input is None else fspath(input))
            for card, preview in zip(context["cards"], previews, strict=True):
                card["preview"] = preview
    write_page(url, render_page("page.html", context, "page.js"))
    return files.redact(url)


def _describe_run(run: Run, captions: CaptionReader) -> Context:
    info = to_stored_json(run.info)
    trend = read_nightly_trend(run)
    summary = read_score_summary(run, trend)
    error_groups = group_errors(run)
    seconds = {stage: value for stage, value in info.get("seconds", {}).items() if isinstance(value, int | float)}
    wall_s = seconds.pop("wall", None)
    path_parts = files.redact(run.url).split("/")
    return {
        "name": "/".join(path_parts[-3:]) if trend else path_parts[-1],  # NIGHT/DATASET/VARIANT for a nightly run
        "info": info,
        "run_label": get_run_label(run),
        "item_count": pc.count_distinct(captions.index["id"]).as_py(),
        "row_count": len(captions),
        "failed_count": sum(group.count for group in error_groups),
        "error_groups": error_groups,
        "wall_s": wall_s,
        "stage_seconds": sorted(seconds.items(), key=lambda entry: -entry[1]),
        "trend": trend,
        "summary": [row for row in summary.rows if row["subset"] == "all"],
        "published": summary.published,
        "subset_tables": build_subset_tables(summary.rows),
        "subset_names": SUBSETS,
        "frequency_series": read_frequency(files.join(run.url, "scores")),
        "frequency_bands": list(FREQUENCIES),
        "sentence_curve": compute_sentence_curve(captions.iter_sentence_scores()),
    }


def _describe_rows(run: Run, captions: CaptionReader, max_cards: int, references: References | None) -> Context:
    evaluated = read_item_scores(run, captions.index)
    scores = _get_present_columns(captions, ("confidence", "clip_score")) | evaluated
    signals = _get_present_columns(captions, ("duration_s", *SIGNAL_COLUMNS))
    labels = {name: get_label(name) for name in scores | signals}
    if "evaluated_clip_score" in scores:
        labels["clip_score"] = "Run CLIP-S"
    flag_names = pc.unique(pc.list_flatten(captions.index["flags"])).to_pylist()
    flag_masks = {flag: captions.get_flag_mask(flag) for flag in sorted(flag_names)}

    ranking_column = "confidence" if "confidence" in scores else "clip_score"
    groups = gallery.sample_rows(captions.get_values(ranking_column), flag_masks.values(), max_cards)
    cards = gallery.read_cards(captions, groups, scores | signals)
    cards.sort(key=lambda card: -card["scores"].get(ranking_column, -np.inf))
    if references is None:
        references = gallery.read_stored_references(run, [card["id"] for card in cards])
    for card in cards:
        card["references"] = references.get(card["id"]) or []

    is_unscored = np.all([np.isnan(values) for values in evaluated.values()], axis=0)
    return {
        "cards": cards,
        "labels": labels,
        "ranking_column": ranking_column,
        "unscored_count": int(is_unscored.sum()) if evaluated else 0,
        "score_histograms": _make_histograms(scores, labels),
        "signal_histograms": _make_histograms(signals, labels),
        "has_flags": captions.index["flags"].null_count < len(captions),
        "flag_counts": {flag: int(mask.sum()) for flag, mask in flag_masks.items()},
        "kept_counts": _count_kept_rows(captions) if "confidence" in scores else None,
    }


def _get_present_columns(captions: CaptionReader, names: tuple[str, ...]) -> dict[str, np.ndarray]:
    columns = {name: captions.get_values(name) for name in names}
    return {name: values for name, values in columns.items() if np.isfinite(values).any()}


def _make_histograms(columns: Mapping[str, np.ndarray], labels: Mapping[str, str]) -> dict[str, Histogram]:
    return {name: histogram for name, values in columns.items() if (histogram := make_histogram(labels[name], values))}


def _count_kept_rows(captions: CaptionReader) -> list[int]:
    """For each step of the slider, the rows that an export with `confidence >= threshold` writes."""
    confidences = captions.get_values("confidence")[captions.get_values("words") > 0]
    thresholds = (np.arange(THRESHOLD_STEPS + 1) / THRESHOLD_STEPS).astype(confidences.dtype)
    return [int(np.count_nonzero(confidences >= threshold)) for threshold in thresholds]
