"""The method `plain`: retrieval proposes, pseudo-tokens write what the inventory lacks, and a claim check chooses."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor
from torch.nn.functional import normalize

from zsvc.errors import ZsvcError
from zsvc.models.encoder import ImageTextEncoder
from zsvc.models.language import LanguageModel
from zsvc.models.transfer import HostTransfer, to_device
from zsvc.search.bank import Bank
from zsvc.search.events.choice import PendingChoices
from zsvc.search.events.claims import ClaimChecker
from zsvc.search.events.embeddings import load_mean_frames
from zsvc.search.events.extras import BANK_FRACTION, stack_extras, weigh_neighbours
from zsvc.search.events.index import EventIndex
from zsvc.search.events.inventory import Topic
from zsvc.search.events.lexicon import (
    format_sentence,
    list_blocked_words,
    list_offensive_words,
    load_dictionary,
)
from zsvc.search.events.ranking import Neighbours, Ranking, gather_evidence, rank_sentences
from zsvc.search.events.records import Choice, ExtraSentence, Item
from zsvc.search.events.word_lists import FINAL_FUNCTION_WORDS, FUNCTION_WORDS, NAMES
from zsvc.search.events.word_prior import WordPrior, list_noun_words
from zsvc.search.events.word_table import MAX_WORDS
from zsvc.search.events.writer import SentenceWriter, list_style_words
from zsvc.settings import Settings
from zsvc.text import split_words


class EventMethod:
    def __init__(
        self,
        settings: Settings,
        encoder: ImageTextEncoder,
        topics: Sequence[Topic],
        nouns: Mapping[str, Sequence[str]],
        model: LanguageModel | None = None,
        bank: Bank | None = None,
    ) -> None:
        self.settings = settings
        self.encoder = encoder
        self._bank = bank
        extra_words = [*list_noun_words(nouns), *list_style_words(settings, topics)]
        extra_words += {word for text in (bank.texts if bank else ()) for word in split_words(text)}
        blocked_words = list_blocked_words(settings.blocked_words)
        self._ordinary_words: set[str] = set()
        if bank:
            inventory_words = {word for topic in topics for event in topic.events for word in event.text.split()}
            self._ordinary_words = (load_dictionary().keys() - NAMES) | inventory_words | FUNCTION_WORDS
            self._ordinary_words -= blocked_words | list_offensive_words()
        self.index = EventIndex(topics, encoder, extra_words, blocked_words)
        self.prior = WordPrior(nouns, encoder, self.index.table, self.index.is_blocked)
        self.writer = SentenceWriter(model, encoder, self.index, self.prior, settings) if model else None
        self._checker = ClaimChecker(self.index, settings.clip_weight, 1 - BANK_FRACTION if bank else 1.0)
        self._mean_frames = settings.typical_weight * load_mean_frames(encoder)
        self._is_blocked_sentence = self.index.is_blocked[self.index.words].any(dim=1)[None]
        if self._is_blocked_sentence.all():
            raise ZsvcError("blocked_words excludes every sentence of the inventory. Block fewer words.")

    def start_retrieval(self, items: Sequence[Item]) -> Callable[[], Sequence[Choice | None]]:
        """Queue the work on the device, and return a function that waits for each item's caption.

        That is None for an item that needs `caption_by_generation`.
        """
        if self.settings.must_generate:
            return lambda: [None] * len(items)
        extras = self._search_bank(items)
        neighbours = self.find_neighbours(items, extras)
        evidence = gather_evidence(self.index, neighbours)
        ranking = rank_sentences(self.index, self._checker, neighbours, evidence)
        choices = PendingChoices(self.index, self.settings, items, extras, ranking)
        if self.writer is None:
            return choices.wait
        _, is_offered = self.prior.find_missing_nouns(neighbours, evidence)
        has_gaps = HostTransfer(is_offered.any(dim=1))
        return lambda: [
            None if has_gap else choice for choice, has_gap in zip(choices.wait(), has_gaps.wait(), strict=True)
        ]

    def caption_by_generation(self, items: Sequence[Item]) -> list[Choice]:
        assert self.writer is not None
        extras = self._search_bank(items)
        generated = self.writer.write_sentences(items, self.find_neighbours(items, extras))
        extras = [[*from_bank, *sentences] for from_bank, sentences in zip(extras, generated, strict=True)]
        return PendingChoices(self.index, self.settings, items, extras, self.rank(items, extras)).wait()

    def rank(self, items: Sequence[Item], extras: Sequence[Sequence[ExtraSentence]]) -> Ranking:
        neighbours = self.find_neighbours(items, extras)
        return rank_sentences(self.index, self._checker, neighbours, gather_evidence(self.index, neighbours))

    def find_excluded_sentences(self, items: Sequence[Item]) -> Tensor:
        """bool [items or 1, inventory sentences]."""
        return self._is_blocked_sentence

    def find_neighbours(self, items: Sequence[Item], extras: Sequence[Sequence[ExtraSentence]]) -> Neighbours:
        queries, is_video = self._make_queries(items)
        is_excluded = self.find_excluded_sentences(items)
        scores, indices = self.index.retrieve(queries, is_video, is_excluded)
        extra_batch = stack_extras(extras, self.index)
        weights, extra_weights = weigh_neighbours(scores, queries, extra_batch)
        return Neighbours(queries, is_video, is_excluded, scores[:, 0], indices, weights, extra_batch, extra_weights)

    def _make_queries(self, items: Sequence[Item]) -> tuple[Tensor, Tensor]:
        """An encoder favours some texts for any frame, so part of the mean frame is subtracted."""
        is_video = to_device([item.is_video for item in items], self.encoder.device)
        embeddings = normalize(torch.stack([item.embedding for item in items]))
        return embeddings - self._mean_frames[is_video.long()], is_video

    def _search_bank(self, items: Sequence[Item]) -> list[list[ExtraSentence]]:
        if self._bank is None:
            return [[] for _ in items]
        queries, _ = self._make_queries(items)
        extras = []
        for item, query in zip(items, queries, strict=True):
            texts, vectors = self._bank.find_nearest(item.id, query, self.settings.bank_neighbours, item.uri)
            extras.append(list(map(self._make_bank_sentence, texts, vectors)))
        return extras

    def _make_bank_sentence(self, text: str, vector: Tensor) -> ExtraSentence:
        """Every one votes. It may be the caption only if it has ordinary words and no style was asked for."""
        words = split_words(text)
        is_ordinary = text.split() == words and self._ordinary_words.issuperset(words)
        is_complete = len(words) <= MAX_WORDS and words[-1] not in FUNCTION_WORDS - FINAL_FUNCTION_WORDS
        is_candidate = is_ordinary and is_complete and not self.settings.must_generate
        caption = format_sentence(text)
        return ExtraSentence(caption, caption, words, words, vector, is_from_bank=True, is_candidate=is_candidate)
