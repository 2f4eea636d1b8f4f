"""Turns an item's samples into its caption, with the image-text encoder and the event inventory as evidence."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from zsvc.errors import ItemError
from zsvc.models.transfer import to_host
from zsvc.search.clip_scorer import CLIP_SCORE_SCALE
from zsvc.search.events.method import EventMethod
from zsvc.search.events.records import Choice, ExtraSentence, Item
from zsvc.search.events.word_lists import FUNCTION_WORDS
from zsvc.search.events.word_table import MAX_WORDS
from zsvc.search.vlm.sentences import Sample
from zsvc.text import split_words

MAX_CANDIDATES = 8  # the likeliest distinct sentences of an item; each costs a pass of the encoder's text tower
LIKELIHOOD_WEIGHT = 0.1  # utility for each unit of a sample's log-probability
UNCHECKED_WORD_LOG_PROB = -1.0  # for a content word that the claim check cannot score
MIN_SUPPORT = 2.0  # standard deviations above the mean cosine of the inventory's sentences to a frame


@dataclass(frozen=True, eq=False)
class SampledItem:
    item: Item
    frame_embeddings: Tensor  # [frames, width]
    samples: Sequence[Sample]


@dataclass(frozen=True)
class _Candidate:
    text: str
    sample: Sample


@dataclass(frozen=True)
class _Scores:
    """Each array has an entry for each of one item's candidates."""

    utility: np.ndarray
    clip_scores: np.ndarray
    confidence: np.ndarray
    word_probabilities: np.ndarray  # the geometric mean, over content words, of the probability that one is true
    support: np.ndarray  # in the unit of MIN_SUPPORT, for the best frame


class CaptionSelector:
    def __init__(self, method: EventMethod) -> None:
        self._method = method
        self._settings = method.settings
        self._is_short = method.settings.detail == "short"

    def select_captions(self, items: Sequence[SampledItem]) -> list[Choice | ItemError]:
        candidates = [self._list_candidates(item.samples) for item in items]
        scored_items = list(compress(items, candidates))
        scores = iter(self._score_candidates(scored_items, list(filter(None, candidates))) if scored_items else ())
        select = self._select_sentence if self._is_short else self._select_paragraph
        message = (
            f"The model wrote no complete sentence without a blocked word in {self._settings.max_new_tokens} tokens. "
            "Raise max_new_tokens or sentences, or change instruction."
        )
        return [
            select(item_candidates, next(scores)) if item_candidates else ItemError("search", message)
            for item_candidates in candidates
        ]

    def _list_candidates(self, samples: Sequence[Sample]) -> list[_Candidate]:
        if not self._is_short:
            return [_Candidate(text, sample) for sample in samples for text in sample.sentences]
        candidates: dict[str, _Candidate] = {}
        for sample in sorted(samples, key=lambda sample: -sample.log_prob):
            for text in sample.sentences[:1]:
                candidates.setdefault(text, _Candidate(text, sample))
        return list(candidates.values())[:MAX_CANDIDATES]

    def _score_candidates(
        self, items: Sequence[SampledItem], candidates: Sequence[Sequence[_Candidate]]
    ) -> list[_Scores]:
        texts = [candidate.text for item_candidates in candidates for candidate in item_candidates]
        vectors = self._method.encoder.embed_texts(texts).split(list(map(len, candidates)))
        extras = [
            list(map(self._make_extra_sentence, item_candidates, item_vectors))
            for item_candidates, item_vectors in zip(candidates, vectors, strict=True)
        ]
        ranking = self._method.rank([item.item for item in items], extras)
        pool_size = ranking.pool.shape[1]
        all_scores = []
        for row, item in enumerate(items):
            columns = slice(pool_size, pool_size + len(extras[row]))
            inventory_cosines = self._method.index.vectors @ item.frame_embeddings.T
            cosines = vectors[row] @ item.frame_embeddings.T
            support = ((cosines - inventory_cosines.mean(dim=0)) / inventory_cosines.std(dim=0)).amax(dim=1)
            tensors = [
                ranking.utility[row, columns],
                ranking.claim_log_probs[row, columns],
                cosines.mean(dim=1),
                support,
            ]
            utility, claim_log_probs, mean_cosines, host_support = to_host(torch.stack(tensors))
            content_counts, unchecked_counts = np.array([self._count_words(c.text) for c in candidates[row]]).T
            penalties = UNCHECKED_WORD_LOG_PROB * unchecked_counts
            log_probs = np.array([candidate.sample.log_prob for candidate in candidates[row]])
            claim_log_probs = claim_log_probs + penalties
            scores = _Scores(
                utility=utility + penalties + LIKELIHOOD_WEIGHT * log_probs,
                clip_scores=CLIP_SCORE_SCALE * mean_cosines,
                confidence=to_host(ranking.confidence[row, columns]) * np.exp(penalties),
                word_probabilities=np.exp(claim_log_probs / content_counts.clip(min=1)),
                support=host_support,
            )
            all_scores.append(scores)
        return all_scores

    def _make_extra_sentence(self, candidate: _Candidate, vector: Tensor) -> ExtraSentence:
        """Short samples vote for one another, as a bank's captions do. A paragraph's sentences are no evidence."""
        words = split_words(candidate.text)[:MAX_WORDS]
        evidence_words = words if self._is_short else []
        return ExtraSentence(candidate.text, candidate.text, words, evidence_words, vector, is_from_bank=self._is_short)

    def _count_words(self, text: str) -> tuple[int, int]:
        """The distinct content words, and those of them that are outside the word table or past MAX_WORDS."""
        words = split_words(text)
        content_words = set(words) - FUNCTION_WORDS
        checked_words = {word for word in words[:MAX_WORDS] if word in self._method.index.table.indices}
        return len(content_words), len(content_words - checked_words)

    def _select_sentence(self, candidates: Sequence[_Candidate], scores: _Scores) -> Choice:
        mean_log_probs = np.array([c.sample.log_prob / (c.sample.token_count + 1) for c in candidates])
        keys = {"consensus": scores.utility, "clip": scores.clip_scores, "perplexity": mean_log_probs}
        order = np.argsort(-keys[self._settings.choose_by], kind="stable")
        records = [_make_record(candidates[index], scores.clip_scores[index]) for index in order]
        best = order[0]
        return Choice(
            candidates[best].text, "generated", float(scores.clip_scores[best]), float(scores.confidence[best]), records
        )

    def _select_paragraph(self, candidates: Sequence[_Candidate], scores: _Scores) -> Choice | ItemError:
        """The supported sentences of the sample whose supported sentences have the most support in total."""
        indices_by_sample: dict[Sample, list[int]] = {}
        for index in np.flatnonzero(scores.support >= MIN_SUPPORT).tolist():
            indices_by_sample.setdefault(candidates[index].sample, []).append(index)
        if not indices_by_sample:
            return ItemError(
                "search",
                "The encoder supports no sentence of the model's paragraph. Raise sentences, or use detail=short.",
            )
        paragraphs = sorted(indices_by_sample.values(), key=lambda indices: -scores.support[indices].sum())
        records = []
        for indices in paragraphs:
            text = " ".join(candidates[index].text for index in indices)
            records.append(
                _make_record(_Candidate(text, candidates[indices[0]].sample), scores.clip_scores[indices].mean())
            )
        confidence = float(scores.word_probabilities[paragraphs[0]].mean())
        return Choice(records[0]["text"], "generated", records[0]["clip_score"], confidence, records)


def _make_record(candidate: _Candidate, clip_score: float) -> dict[str, Any]:
    sample = candidate.sample
    return {
        "text": candidate.text,
        "tokens": sample.token_count,
        "clip_score": float(clip_score),
        "log_prob": sample.log_prob,
    }
