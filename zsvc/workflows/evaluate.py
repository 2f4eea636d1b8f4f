"""Scores a run, or a file of captions from any system."""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from zsvc.bank.stored import StoredBank
from zsvc.errors import ZsvcError
from zsvc.evaluation.breakdown import Breakdown, remove_frequency_files
from zsvc.evaluation.dataset import EvaluationDataset, open_evaluation_dataset
from zsvc.evaluation.metrics.models import METRIC_MODELS
from zsvc.evaluation.options import EvaluationOptions
from zsvc.evaluation.published import PublishedScores, find_published_scores
from zsvc.evaluation.scores import SUMMARY, Scores, ScoresDirectory, read_scores
from zsvc.evaluation.scoring import DatasetScorer, ScoringPlan, load_documents
from zsvc.settings import Settings
from zsvc.store import files
from zsvc.store.retry import RetryPolicy, use_retry_policy

MIN_COMPARABLE_DOCUMENTS = 500  # with fewer, CIDEr's document frequencies differ from those of a whole test set


@dataclass(frozen=True)
class Evaluation:
    directory: str
    scores: Scores
    summary: pa.Table
    errors: dict[str, str]  # the metrics that could not be scored, with the reasons
    warnings: list[str]
    published: PublishedScores | None

    @property
    def values(self) -> dict[str, float]:
        """Every metric over all the items. The subsets are in `summary`."""
        return {row["metric"]: row["value"] for row in self.summary.to_pylist() if row["subset"] == "all"}


def describe_errors(errors: Mapping[str, str]) -> list[str]:
    """One line per distinct reason in `errors`, which maps a metric to the reason why it was not scored."""
    names_by_reason: dict[str, list[str]] = {}
    for name, reason in errors.items():
        names_by_reason.setdefault(reason, []).append(name)
    return [f"Not scored: {', '.join(names)}. {reason}" for reason, names in names_by_reason.items()]


def evaluate_captions(
    source: str | os.PathLike[str],
    output: str | os.PathLike[str] | None = None,
    settings: Settings | None = None,
    **options: Any,
) -> Evaluation:
    """Score a run into RUN/scores, or a file of captions into ./scores, unless `output` names another directory.

    `options` are those of `zsvc evaluate`: metrics, references, idf_from, splits, media, training_captions,
    training_split, spice_jars, spice_java and judges. A metric that fails is in the result's `errors`, and the
    others are written.
    """
    parsed_options = EvaluationOptions.from_keywords(options)
    settings = settings or Settings()
    with use_retry_policy(RetryPolicy(settings.store_patience_s)):
        dataset = open_evaluation_dataset(os.fspath(source), parsed_options.references, settings.split)
        has_other_input = dataset.run or parsed_options.media or parsed_options.training_captions
        if parsed_options.metrics is None and not (dataset.has_references or has_other_input):
            raise ZsvcError("There is nothing to score the captions against. Give --references, or --media.")
        default_directory = files.join(dataset.run.url, "scores") if dataset.run else "scores"
        output_directory = ScoresDirectory(output or default_directory)
        with output_directory.lock():
            return _evaluate_dataset(dataset, parsed_options, settings, output_directory)


def _evaluate_dataset(
    dataset: EvaluationDataset, options: EvaluationOptions, settings: Settings, output_directory: ScoresDirectory
) -> Evaluation:
    directory = output_directory.url
    scorer = DatasetScorer(dataset, options, read_scores(directory), load_documents(options, dataset))
    scorer.warnings += check_dataset(dataset)
    if options.metrics is None and not dataset.has_references:
        scorer.warnings.append("There are no references, so the metrics that need them were left out.")
    plan = scorer.plan_scorers(options.select_metrics(dataset), settings.precision)
    breakdown = Breakdown.find(scorer, directory)

    summary = SUMMARY.empty_table()
    with ExitStack() as session_stack:
        for _ in run_scorers(scorer, plan, settings, session_stack):
            if scorer.scores.origins:  # written after every step, so that an interruption loses little
                output_directory.verify_lock()
                remove_frequency_files(directory)
                summary = scorer.scores.write(directory)
    if not len(summary):
        raise ZsvcError("\n".join(describe_errors(scorer.errors)))
    if breakdown:
        breakdown.score_captions(plan)
        output_directory.verify_lock()
        summary = breakdown.write(summary)

    if "cider" in plan and not options.idf_from and len(scorer.documents) < MIN_COMPARABLE_DOCUMENTS:
        scorer.warnings.append("CIDEr on so few items is comparable with published figures only under --idf-from.")
    published = None
    if run := dataset.run:
        published = find_published_scores(str(run.info.get("input")), run.settings.method, scorer.scores.label)
    return Evaluation(directory, scorer.scores, summary, scorer.errors, scorer.warnings, published)


def run_scorers(
    scorer: DatasetScorer, plan: ScoringPlan, settings: Settings, session_stack: ExitStack
) -> Iterator[None]:
    """Run `plan`, yielding after the text metrics and after every metric model. Ray starts in `session_stack`."""
    model_names = [name for name in METRIC_MODELS if name in plan]
    scorer.start_text_scorers(plan)
    if not model_names:  # otherwise METEOR runs while Ray and the first model start
        scorer.wait_for_meteor()
    yield
    for name in model_names:
        from zsvc.workflows.evaluate_models import score_with_model  # imports Ray

        scorer.run_scorer(plan[name], partial(score_with_model, scorer, name, plan[name], settings, session_stack))
        scorer.wait_for_meteor()
        yield


def check_dataset(dataset: EvaluationDataset) -> list[str]:
    """Raise if the scores would be invalid. Returns warnings."""
    warnings = []
    if dataset.run and dataset.run.settings.bank and dataset.has_references:
        warnings += _check_bank(dataset.run.settings.bank, dataset)
    caption_count = dataset.is_captioned.sum()
    rows_with_content = np.flatnonzero(dataset.is_captioned & ~dataset.is_blank)
    if empty_count := sum(not dataset.captions[row].strip() for row in rows_with_content):
        warnings.append(f"{empty_count:,} of {caption_count:,} captions are empty.")
    if blank_count := dataset.is_blank.sum():
        warnings.append(
            f"{blank_count:,} of {caption_count:,} rows are blank and are left out, "
            "except that a wholly blank item scores 0 against its references."
        )
    return warnings


def _check_bank(url: str, dataset: EvaluationDataset) -> list[str]:
    """Raise if the bank exposed an item's own references to its search. Returns a warning if it cannot be read."""
    try:
        leaked_ids = StoredBank(url).find_leaked_ids(zip(dataset.ids, dataset.references, strict=True))
    except ZsvcError as error:
        return [f"The run's bank could not be checked for these references: {error}"]
    if leaked_ids:
        raise ZsvcError(
            f"The run's bank holds the references of {len(leaked_ids):,} scored items, such as {leaked_ids[0]}, "
            "without their ids, so the search could copy them. Build the bank from annotations with ids, or from "
            "another split."
        )
    return []
