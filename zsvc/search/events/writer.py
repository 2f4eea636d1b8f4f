"""Prepares the generator's input from an item's neighbours, and turns its samples into embedded sentences."""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from zsvc.models.encoder import ImageTextEncoder
from zsvc.models.language import LanguageModel
from zsvc.models.transfer import to_host
from zsvc.search.events.generation import TARGET_COUNT, GenerationBatch, Generator, Sample
from zsvc.search.events.index import EventIndex
from zsvc.search.events.inventory import Topic
from zsvc.search.events.lexicon import (
    correct_articles,
    drop_auxiliary,
    format_sentence,
    list_offensive_words,
    list_verb_forms,
)
from zsvc.search.events.ranking import Neighbours, gather_evidence
from zsvc.search.events.records import ExtraSentence, Item
from zsvc.search.events.vocabulary import STOP
from zsvc.search.events.word_lists import FUNCTION_WORDS
from zsvc.search.events.word_prior import WordPrior, strip_article
from zsvc.search.events.word_table import PADDING
from zsvc.search.state import make_item_generator
from zsvc.settings import Settings
from zsvc.text import split_words

MASS_EXPONENT = 0.5  # times prior_weight: the power of a word's evidence that multiplies its probability
REPLACED_TARGET_GAIN = 30.0
NOUN_BIAS = 0.0  # as for a word that every neighbour contains
EXAMPLE_WORD_MASS = 0.003  # the evidence that a word has merely by being in the user's examples
_PREPOSITIONS = FUNCTION_WORDS - {"a", "an", "the", "some", "another", "his", "her", "its", "their", "this", "of"}


def list_style_words(settings: Settings, topics: Sequence[Topic]) -> list[str]:
    """What the user's examples add to the word table: their own words, and every form of the inventory's verbs."""
    if settings.examples is None:
        return []
    participles = {word for topic in topics for event in topic.events for word in event.anchor.split()}
    verb_forms = list_verb_forms(word for word in participles if word.endswith("ing"))
    return [word for word in (*_list_example_words(settings), *verb_forms) if word not in list_offensive_words()]


def _list_example_words(settings: Settings) -> list[str]:
    text = " ".join(settings.examples or ())
    words = [word for word in split_words(text) if word.isalpha()]
    return [*words, ","] if "," in text else words


class SentenceWriter:
    def __init__(
        self, model: LanguageModel, encoder: ImageTextEncoder, index: EventIndex, prior: WordPrior, settings: Settings
    ) -> None:
        self.generator = Generator(model, index, prior, settings)
        self._encoder = encoder
        self._index = index
        self._prior = prior
        self._settings = settings
        table = index.table
        self._noun_phrases = {strip_article(phrase): phrase for phrase in reversed(prior.phrases)}
        self._noun_classes = dict(zip(prior.entries.tolist(), prior.classes.tolist(), strict=True))
        self._inventory_words = {word for text in index.texts for word in text.split()}
        # "waters" is supported by the evidence for "watering".
        self._participles: dict[str, str] = {}
        if settings.examples is not None:
            verb_forms = list_verb_forms(word for word in self._inventory_words if word.endswith("ing"))
            self._participles = {word: form for word, form in verb_forms.items() if word not in FUNCTION_WORDS}
        sources = [table.indices[self._participles.get(word, word)] for word in table.words]
        self._evidence_sources = torch.tensor(sources, device=model.device)
        base_mass = EXAMPLE_WORD_MASS * table.make_mask(_list_example_words(settings))
        base_mass[table.make_mask([table.words[STOP], ",", *FUNCTION_WORDS])] = 1
        self._base_mass = torch.tensor(base_mass, dtype=torch.float32, device=model.device)

    def write_sentences(self, items: Sequence[Item], neighbours: Neighbours) -> list[list[ExtraSentence]]:
        batch, offered_nouns = self.make_batch(items, neighbours)
        all_samples = self.generator.generate(batch)
        drafts = [
            self._select_samples(samples, nouns, targets[0][0])
            for samples, nouns, targets in zip(all_samples, offered_nouns, batch.targets, strict=True)
        ]
        # Embedded in the inventory's form, so that the scores are comparable.
        vectors = iter(self._encoder.embed_texts([text for item_drafts in drafts for text in item_drafts]))
        all_sentences = []
        for item, prompt, nouns, item_drafts in zip(items, batch.prompts, offered_nouns, drafts, strict=True):
            noun_words = {word for noun in nouns for word in self._index.table.words[noun].split()}
            sentences = []
            for text, log_prob in item_drafts.items():
                forms = self._format(text, self._settings.prompts[prompt], item.is_video)
                words = self._list_claim_words(text)
                evidence_words = [word for word in words if word in noun_words]
                sentences.append(ExtraSentence(*forms, words, evidence_words, next(vectors), log_prob=log_prob))
            all_sentences.append(sentences)
        return all_sentences

    def make_batch(self, items: Sequence[Item], neighbours: Neighbours) -> tuple[GenerationBatch, list[set[int]]]:
        """The batch, and the word indices of the nouns that are offered to each item."""
        settings = self._settings
        evidence = gather_evidence(self._index, neighbours)
        nouns, is_offered = self._prior.find_missing_nouns(neighbours, evidence)
        noun_entries = self._prior.entries[nouns]
        noun_classes = self._prior.class_members[self._prior.classes[nouns]] & is_offered[:, :, None]

        targets = self._make_targets(neighbours, noun_entries[:, 0], noun_classes[:, 0])
        generators = [make_item_generator(settings.seed, item.id, item.segment) for item in items]
        prompts = [int(generator.integers(len(settings.prompts))) for generator in generators]
        shape = (settings.sentences, self.generator.step_count)
        uniforms = np.stack([generator.random(shape, np.float32) for generator in generators])
        uniforms[:, 0] = 0  # the first sample is greedy
        word_bias = self._compute_word_bias(evidence.implied)
        word_bias.scatter_reduce_(1, noun_entries, torch.where(is_offered, NOUN_BIAS, -math.inf), "amax")
        batch = GenerationBatch(prompts, targets, word_bias, noun_entries, noun_classes, uniforms)
        return batch, [set(row) - {PADDING} for row in to_host(noun_entries * is_offered).tolist()]

    def _make_targets(
        self, neighbours: Neighbours, nouns: Tensor, noun_classes: Tensor
    ) -> list[list[tuple[list[int], float]]]:
        """Each item's top neighbours, with its missing noun replacing the last word of that noun's class."""
        words = self._index.words[neighbours.indices]  # [items, neighbours, length]
        is_replaceable = noun_classes.gather(1, words.flatten(1)).view_as(words)
        is_replaced = is_replaceable & (is_replaceable.cumsum(dim=2) == is_replaceable.sum(dim=2, keepdim=True))
        words = torch.where(is_replaced, nouns[:, None, None], words)
        weights = neighbours.weights * torch.where(is_replaced.any(dim=2), REPLACED_TARGET_GAIN, 1.0)
        weights, columns = weights.topk(min(4 * TARGET_COUNT, weights.shape[1]))
        words = words.gather(1, columns[:, :, None].expand(-1, -1, words.shape[2]))
        targets = []
        for sentences, sentence_weights in zip(to_host(words).tolist(), to_host(weights).tolist(), strict=True):
            totals: dict[tuple[int, ...], float] = defaultdict(float)  # replacing makes duplicates
            for sentence, weight in zip(sentences, sentence_weights, strict=True):
                totals[tuple(filter(None, sentence))] += weight
            best = sorted(totals, key=lambda sentence: -totals[sentence])[:TARGET_COUNT]
            total = sum(totals[sentence] for sentence in best)
            targets.append([(list(sentence), totals[sentence] / total) for sentence in best])
        return targets

    def _compute_word_bias(self, mass: Tensor) -> Tensor:
        """Of the content words, only the `candidates` with the most evidence and the examples' may be written."""
        top_mass, top_words = mass.topk(min(self._settings.candidates, mass.shape[1]))
        mass = torch.zeros_like(mass).scatter_(1, top_words, top_mass)
        mass = torch.maximum(torch.maximum(mass, mass[:, self._evidence_sources]), self._base_mass)
        bias = MASS_EXPONENT * self._settings.prior_weight * mass.clamp_min(1e-9).log()
        return bias.masked_fill((mass == 0) | self._index.is_blocked, -math.inf)

    def _select_samples(self, samples: Sequence[Sample], nouns: set[int], nearest: list[int]) -> dict[str, float]:
        """The distinct texts that are worth embedding, with their log-probabilities."""
        samples = [sample for sample in samples if sample.is_well_formed]
        if self._settings.must_generate:
            samples = samples or [Sample(nearest, 0.0)]
        else:
            samples = [sample for sample in samples if self._uses_noun_once(sample.words, nouns)]
        return {self._join_words(sample.words, nouns): sample.log_prob for sample in samples}

    def _uses_noun_once(self, words: Sequence[int], nouns: set[int]) -> bool:
        """An offered noun replaces one of its class. With both, the sentence is like "a pony is riding a horse"."""
        classes = [self._noun_classes[word] for word in words if word in nouns]
        return len(classes) == 1 and sum(self._noun_classes.get(word) == classes[0] for word in words) == 1

    def _join_words(self, word_indices: Sequence[int], nouns: set[int]) -> str:
        """A noun of the word prior brings its own article: "an onion", but "garlic"."""
        words: list[str] = []
        for word_index in word_indices:
            word = self._index.table.words[word_index]
            if word_index in nouns:
                if words[-1:] in (["a"], ["an"]):
                    words.pop()
                if not words or words[-1] in _PREPOSITIONS or words[-1].endswith("ing"):
                    word = self._noun_phrases[word]
            words.append(word)
        return correct_articles(" ".join(words)).replace(" ,", ",")

    def _format(self, text: str, prompt: str, is_video: bool) -> tuple[str, str]:
        """The sentence with its prompt, and the caption."""
        if self._settings.examples is None and (prompt.endswith(" of") or not is_video):
            text = drop_auxiliary(text)
        with_prompt = format_sentence(correct_articles(f"{prompt} {text}").strip())
        return with_prompt, with_prompt if self._settings.keep_prompt else format_sentence(text)

    def _list_claim_words(self, text: str) -> list[str]:
        return [
            word if word in self._inventory_words else self._participles.get(word, word) for word in split_words(text)
        ]
