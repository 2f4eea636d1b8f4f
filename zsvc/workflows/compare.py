"""Compares two runs on the items that both have. Neither run's stored scores are changed."""

import os
from contextlib import ExitStack
from typing import Any

from zsvc.errors import ZsvcError
from zsvc.evaluation import comparison
from zsvc.evaluation.comparison import UNPAIRED_METRICS, RunComparison
from zsvc.evaluation.dataset import EvaluationDataset, open_evaluation_dataset
from zsvc.evaluation.metrics import METRICS
from zsvc.evaluation.options import EvaluationOptions
from zsvc.evaluation.pairing import PairedScores
from zsvc.evaluation.scores import read_scores
from zsvc.evaluation.scoring import DatasetScorer, load_documents
from zsvc.report.comparison import write_comparison_page
from zsvc.report.rendering import check_replaceable
from zsvc.settings import Settings
from zsvc.store import files
from zsvc.store.retry import RetryPolicy, use_retry_policy
from zsvc.store.run import Run
from zsvc.text import format_count
from zsvc.workflows.evaluate import check_dataset, describe_errors, run_scorers

MAX_PAGE_ITEMS = 10_000


def compare_runs(
    run_a: Run | str | os.PathLike[str],
    run_b: Run | str | os.PathLike[str],
    output: str | os.PathLike[str] | None = None,
    settings: Settings | None = None,
    *,
    rows: int = 60,
    thumbnails: bool = True,
    **options: Any,
) -> RunComparison:
    """Compute B minus A for every metric, and write RUN_B/comparison.html, or `output`.

    The page shows the `rows` items whose captions changed most. `options` are those of `evaluate_captions`, except
    `splits`. A metric that cannot be compared is in the result's `errors`.
    """
    parsed_options = EvaluationOptions.from_keywords(options)
    if parsed_options.splits:
        raise ZsvcError("A comparison has no subsets. `zsvc evaluate --splits` gives them for one run.")
    if not 0 <= rows <= MAX_PAGE_ITEMS:
        raise ZsvcError(f"--rows must be from 0 to {MAX_PAGE_ITEMS:,}, not {rows:,}.")
    settings = settings or Settings()
    with use_retry_policy(RetryPolicy(settings.store_patience_s)):
        runs = [run if isinstance(run, Run) else Run.open(run) for run in (run_a, run_b)]
        page_url = files.make_absolute(os.fspath(output)) if output else files.join(runs[1].url, "comparison.html")
        check_replaceable(page_url)
        references_url = parsed_options.references or runs[1].references_url or runs[0].references_url
        dataset_a, dataset_b = (open_evaluation_dataset(run.url, references_url) for run in runs)
        result = _compare_datasets(dataset_a, dataset_b, parsed_options, settings, rows, files.redact(page_url))
        write_comparison_page(result, runs[0], runs[1], page_url, thumbnails)
    return result


def _compare_datasets(
    dataset_a: EvaluationDataset,
    dataset_b: EvaluationDataset,
    options: EvaluationOptions,
    settings: Settings,
    max_changes: int,
    page_url: str,
) -> RunComparison:
    paired_ids, warnings = _pair_items(dataset_a, dataset_b)
    documents = load_documents(options, dataset_a, dataset_b)
    scorer_a = DatasetScorer(dataset_a, options, read_scores(f"{dataset_a.url}/scores"), documents)
    scorer_b = DatasetScorer(dataset_b, options, read_scores(f"{dataset_b.url}/scores"), documents, scorer_a.tokenizer)
    names = _select_metrics(options, scorer_a, scorer_b, settings.precision)
    scorers = {"A": scorer_a, "B": scorer_b}
    _score_runs(scorers, names, settings)
    errors: dict[str, str] = {}
    for letter, scorer in scorers.items():
        errors |= scorer.errors
        warnings += [f"{letter}: {warning}" for warning in scorer.warnings]
        if scorer.scores.label:
            warnings.append(f'{letter} is labelled "{scorer.scores.label}".')

    pairs = {}
    for name in (name for name in names if name not in errors):
        paired = PairedScores.from_scores(name, scorer_a.scores, scorer_b.scores, paired_ids)
        if mismatch := comparison.describe_basis_mismatch(name, scorer_a.scores, scorer_b.scores):
            errors[name] = mismatch
        elif not len(paired.ids):
            errors[name] = "No item has this score in both runs."
        else:
            pairs[name] = paired
    if not pairs:
        raise ZsvcError("\n".join(describe_errors(errors)))
    ranking_metric = comparison.choose_ranking_metric(pairs)
    changed_ids = comparison.find_changed_ids(dataset_a, dataset_b, paired_ids)
    return RunComparison(
        dataset_a=dataset_a,
        dataset_b=dataset_b,
        differences=[comparison.compute_metric_difference(name, paired) for name, paired in pairs.items()],
        ranking_metric=ranking_metric,
        changes=comparison.select_largest_changes(pairs[ranking_metric], changed_ids, max_changes),
        paired_count=len(paired_ids),
        changed_count=len(changed_ids),
        errors=errors,
        warnings=warnings,
        page_url=page_url,
    )


def _pair_items(dataset_a: EvaluationDataset, dataset_b: EvaluationDataset) -> tuple[set[str], list[str]]:
    """The ids of the items that both runs have, and warnings about the other items."""
    ids_a = set(dataset_a.ids)
    ids_b = set(dataset_b.ids)
    mismatched_ids = comparison.find_mismatched_ids(dataset_a, dataset_b)
    excluded = {
        "only in A": ids_a - ids_b,
        "only in B": ids_b - ids_a,
        "with the same id in both runs but different media": mismatched_ids,
    }
    warnings = [
        f"Left out: {format_count(len(ids))} {reason}, such as {min(ids)}." for reason, ids in excluded.items() if ids
    ]
    paired_ids = (ids_a & ids_b) - mismatched_ids
    if not paired_ids:
        raise ZsvcError(" ".join(["The runs have no item in common.", *warnings, "Compare runs of one input."]))
    return paired_ids, warnings


def _select_metrics(
    options: EvaluationOptions, scorer_a: DatasetScorer, scorer_b: DatasetScorer, precision: str
) -> list[str]:
    """By default, the text metrics of `zsvc evaluate`, and the model metrics that both runs have stored.

    A metric model runs by default only when there are no references.
    """
    names = set(options.select_metrics(scorer_b.dataset))
    if options.metrics is None:
        if scorer_b.dataset.has_references:
            names -= {"clip_score", "ref_clip_score"}
        names |= {
            name
            for name in METRICS
            if scorer_a.is_reusable(name, precision)
            and scorer_b.is_reusable(name, precision)
            and (scorer_b.dataset.has_references or not METRICS[name].needs_references)
        }
    names -= set(UNPAIRED_METRICS)
    if not names:
        raise ZsvcError(f"{' and '.join(UNPAIRED_METRICS)} have no paired difference. Name another metric.")
    return [name for name in METRICS if name in names]


def _score_runs(scorers: dict[str, DatasetScorer], names: list[str], settings: Settings) -> None:
    for scorer in scorers.values():
        scorer.warnings += check_dataset(scorer.dataset)
    with ExitStack() as session_stack:
        for scorer in scorers.values():
            for _ in run_scorers(scorer, scorer.plan_scorers(names, settings.precision), settings, session_stack):
                pass
