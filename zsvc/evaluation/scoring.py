"""Scores a dataset one scorer at a time, so that a scorer's failure does not affect the others."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain

import numpy as np

from zsvc.corpus import load_caption_text, load_references
from zsvc.errors import ZsvcError
from zsvc.evaluation.basis import get_accepted_bases, normalize_basis
from zsvc.evaluation.dataset import EvaluationDataset
from zsvc.evaluation.labels import get_run_label
from zsvc.evaluation.metrics import METRICS, Columns, ngram
from zsvc.evaluation.metrics.java import Tokenizer
from zsvc.evaluation.metrics.models import METRIC_MODELS
from zsvc.evaluation.metrics.spice import compute_spice_scores
from zsvc.evaluation.metrics.supported import count_content_words, is_supported
from zsvc.evaluation.options import EvaluationOptions
from zsvc.evaluation.scores import MetricProvenance, Scores
from zsvc.store.files import redact
from zsvc.store.fingerprint import compute_json_digest
from zsvc.store.threads import call_in_background
from zsvc.text import split_words

NGRAM_SCORERS = ("bleu", "rouge_l", "cider", "spice", "meteor")  # they need Java's tokeniser
WORD_SCORERS = ("supported", "content_words", "vocabulary", "novel")

type ScoringPlan = Mapping[str, list[str]]  # a scorer -> the metrics that it must compute


@dataclass(frozen=True)
class ScorerResult:
    rows: np.ndarray  # the indices of the rows that were scored; every other row has failed
    columns: Columns  # for those rows
    basis_suffix: str = ""


def count_distinct_words(captions: Iterable[str]) -> int:
    return len({word for caption in captions for word in split_words(caption, keep_apostrophes=True)})


def _normalize_caption(caption: str) -> str:
    return " ".join(split_words(caption, keep_apostrophes=True))


def load_documents(options: EvaluationOptions, *datasets: EvaluationDataset) -> list[list[str]]:
    """The reference lists from which CIDEr takes its document frequencies.

    A failed item's references remain a document, so that its failure changes no other item's CIDEr.
    """
    if options.idf_from:
        return list(load_references(options.idf_from).values())
    references_by_id = {
        item_id: references
        for dataset in datasets
        for item_id, references in zip(dataset.ids, dataset.references, strict=True)
        if references
    }
    return list(references_by_id.values())


class DatasetScorer:
    """Accumulates a dataset's `scores`, starting from those of `stored_scores` that are still valid."""

    def __init__(
        self,
        dataset: EvaluationDataset,
        options: EvaluationOptions,
        stored_scores: Scores | None,
        documents: list[list[str]],
        tokenizer: Tokenizer | None = None,
    ) -> None:
        self.dataset = dataset
        self.options = options
        self.documents = documents
        self.tokenizer = tokenizer or Tokenizer()
        ids, segments = (dataset.rows[name].combine_chunks() for name in ("id", "segment"))
        self.scores = Scores(ids, segments, get_run_label(dataset.run))
        self.errors: dict[str, str] = {}  # by metric
        self.warnings: list[str] = []
        self._pending_meteor: Future[ScorerResult] | None = None
        if stored_scores:
            self._copy_valid_scores(stored_scores)

    def plan_scorers(self, names: Sequence[str], precision: str) -> ScoringPlan:
        """The scorers that must run for the metrics `names`. `precision` is the setting of that name."""
        plan: dict[str, list[str]] = {}
        for name in names:
            if METRICS[name].needs_references and not self.dataset.has_references:
                self.errors[name] = "There are no reference captions. Give them with --references."
            elif not self.is_reusable(name, precision):
                plan.setdefault(METRICS[name].scorer, []).append(name)
        return plan

    def is_reusable(self, name: str, precision: str) -> bool:
        """Whether `scores` has a metric model's complete scores of a run's own media. Other metrics are recomputed."""
        scorer = METRICS[name].scorer
        origin = self.scores.origins.get(name)
        if origin is None or scorer not in METRIC_MODELS or not self.dataset.run or self.options.media:
            return False
        has_failures = (self.scores.failed[name] & self.dataset.is_captioned).any()
        accepted_bases = get_accepted_bases(redact(self.options.get_model_spec(scorer).model), precision)
        return normalize_basis(origin.basis) in accepted_bases and not has_failures

    def run_scorer(self, names: Sequence[str], compute_result: Callable[[], ScorerResult]) -> None:
        """Record the metrics `names` in `scores`, or the reason for their failure in `errors`."""
        try:
            result = compute_result()
            for name in names:
                self._record_metric(name, result)
        except Exception as error:
            reason = str(error) if isinstance(error, ZsvcError) else f"{type(error).__name__}: {error}"
            self.errors |= dict.fromkeys(names, redact(reason))

    def score_texts(self, plan: ScoringPlan) -> None:
        """Run every scorer in `plan` that needs no model."""
        self.start_text_scorers(plan)
        self.wait_for_meteor()

    def start_text_scorers(self, plan: ScoringPlan) -> None:
        """As `score_texts`, but METEOR's Java process, which takes seconds to start, is left running."""
        for scorer in WORD_SCORERS:
            if scorer in plan:
                self.run_scorer(plan[scorer], partial(self._score_words, scorer))
        ngram_plan = {scorer: plan[scorer] for scorer in NGRAM_SCORERS if scorer in plan}
        if ngram_plan:
            self._score_ngrams(ngram_plan)

    def wait_for_meteor(self) -> None:
        if self._pending_meteor:
            self.run_scorer(["meteor"], self._pending_meteor.result)
            self._pending_meteor = None

    def _copy_valid_scores(self, stored_scores: Scores) -> None:
        dataset = self.dataset
        for name, origin in stored_scores.origins.items():
            if origin.captions != dataset.captions_digest:
                continue
            uses_references = METRICS[name].needs_references and dataset.has_references
            if uses_references and origin.references != dataset.references_digest:
                continue
            self.scores.copy_metric(stored_scores, name)
            self.scores.origins[name] = replace(origin, expected=max(origin.expected, self._count_expected(name)))

    def _count_expected(self, name: str) -> int:
        if METRICS[name].needs_references:
            return self.dataset.expected_count
        return self.dataset.expected_count - len(self.dataset.blank_ids)

    def _describe_basis(self, scorer: str) -> str:
        if scorer == "cider" and self.options.idf_from:
            digest = compute_json_digest(sorted(self.documents))
            return f"document frequencies from {len(self.documents):,} items ({digest[:8]})"
        if scorer == "novel":
            digest = compute_json_digest(sorted(self._training_captions))
            return f"{len(self._training_captions):,} training captions ({digest[:8]})"
        return redact(self.options.get_model_spec(scorer).model) if scorer in METRIC_MODELS else ""

    def _record_metric(self, name: str, result: ScorerResult) -> None:
        metric = METRICS[name]
        dataset = self.dataset
        row_count = len(dataset.rows)
        is_applicable = dataset.is_compared if metric.needs_references else ~dataset.is_blank
        values = np.full(row_count, np.nan if metric.scorer == "bert" else 0.0)  # a perplexity has no worst value
        values[result.rows] = result.columns[name]
        values[~is_applicable] = np.nan
        is_scored = dataset.is_blank.copy()  # a blank row that no scorer was given scores 0, and has not failed
        is_scored[result.rows] = ~np.isnan(result.columns[name])
        if not (is_applicable & is_scored).any():
            raise ZsvcError("No item could be scored.")
        if column := metric.statistics_column:
            self.scores.columns[column] = np.zeros((row_count, result.columns[column].shape[1]))
            self.scores.columns[column][result.rows] = result.columns[column]
        self.scores.columns[name] = values
        self.scores.failed[name] = is_applicable & ~is_scored
        self.scores.origins[name] = MetricProvenance(
            expected=self._count_expected(name),
            basis=self._describe_basis(metric.scorer) + result.basis_suffix,
            captions=dataset.captions_digest,
            references=dataset.references_digest if metric.needs_references else "",
            value=count_distinct_words(dataset.captions) if name == "vocabulary" else None,
        )

    def _score_ngrams(self, plan: ScoringPlan) -> None:
        dataset = self.dataset
        rows = np.flatnonzero(dataset.is_captioned & dataset.is_compared)
        documents = self.documents if "cider" in plan else []
        try:
            self.tokenizer.fill_cache(chain(dataset.captions, *dataset.references, *documents))
        except ZsvcError as error:
            self.errors |= dict.fromkeys(chain(*plan.values()), str(error))
            return
        captions = self.tokenizer([dataset.captions[row] for row in rows])
        references = self.tokenizer.tokenize_groups([dataset.references[row] for row in rows])
        functions: dict[str, Callable[..., Columns]] = {
            "bleu": ngram.compute_bleu_scores,
            "rouge_l": ngram.compute_rouge_scores,
            "cider": self._compute_cider_scores,
            "spice": partial(compute_spice_scores, jars=self.options.spice_jars, java=self.options.spice_java),
            "meteor": ngram.compute_meteor_scores,
        }

        def compute_result(scorer: str) -> ScorerResult:
            return ScorerResult(rows, functions[scorer](captions, references))

        if "meteor" in plan:
            self._pending_meteor = call_in_background(partial(compute_result, "meteor"))
        for scorer, names in plan.items():
            if scorer != "meteor":
                self.run_scorer(names, partial(compute_result, scorer))

    def _compute_cider_scores(self, captions: list[str], references: list[list[str]]) -> Columns:
        frequencies = ngram.DocumentFrequencies(self.tokenizer.tokenize_groups(self.documents))
        return frequencies.compute_scores(captions, references)

    def _score_words(self, scorer: str) -> ScorerResult:
        rows = np.flatnonzero(self.dataset.is_captioned)
        captions = self.dataset.captions
        functions: dict[str, Callable[[int], float]] = {
            "supported": lambda row: is_supported(captions[row], self.dataset.references[row]),
            "content_words": lambda row: count_content_words(captions[row]),
            "vocabulary": lambda row: count_distinct_words([captions[row]]),
            "novel": lambda row: self._is_novel(captions[row]),
        }
        return ScorerResult(rows, {scorer: np.fromiter(map(functions[scorer], rows.tolist()), float)})

    def _is_novel(self, caption: str) -> bool:
        normalized = _normalize_caption(caption)
        return normalized not in self._training_captions and bool(normalized)

    @cached_property
    def _training_captions(self) -> set[str]:
        if not self.options.training_captions:
            raise ZsvcError("A caption is novel when no training caption equals it. Give --training-captions.")
        captions = load_caption_text(self.options.training_captions, self.options.training_split)
        return {_normalize_caption(text) for text, _ in captions}
