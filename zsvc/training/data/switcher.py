"""The word switcher: (Y, R) -> (Y′, R′), with one noun changed and its regions replaced by the new noun's prototype."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from zsvc.settings.training import CaptionerSettings
from zsvc.splits.nouns import lemmatize_noun
from zsvc.training.data.vocabulary import FIRST_WORD, Vocabulary
from zsvc.training.features.extraction import Features


class TaggedCaption(NamedTuple):
    tokens: list[int]  # including the end token
    noun_positions: list[int]  # of the nouns that are in the vocabulary


class SwitchedExample(NamedTuple):
    tokens: list[int]
    regions: np.ndarray


class Switcher:
    """All its statistics come from the training items that are passed to the constructor."""

    def __init__(
        self,
        settings: CaptionerSettings,
        vocabulary: Vocabulary,
        items: Iterable[tuple[Features, Sequence[TaggedCaption]]],
    ) -> None:
        self._strategy = settings.switcher
        self._max_candidates = settings.switch_candidates
        self._vocabulary_size = len(vocabulary)
        cooccurring_nouns: dict[int, set[int]] = defaultdict(set)
        label_means = _RunningMeans[str]()
        token_means = _RunningMeans[int]()
        for features, captions in items:
            regions = features.generator_input
            for label, region in zip(features.labels or (), regions, strict=False):
                if label:
                    label_means.add_vector([label], region)
            if features.labels is None or self._strategy != "combination":
                item_tokens = {token for caption in captions for token in caption.tokens}
                token_means.add_vector(item_tokens, regions.mean(axis=0, dtype=np.float32))
            for caption in captions:
                nouns = {caption.tokens[position] for position in caption.noun_positions}
                for noun in nouns:
                    cooccurring_nouns[noun] |= nouns - {noun}

        labels_by_lemma = _group_labels_by_lemma(label_means.counts)
        self._lemmas = {token: lemmatize_noun(vocabulary.words[token]) for token in range(FIRST_WORD, len(vocabulary))}
        self._labels_by_token = {
            token: labels_by_lemma[lemma] for token, lemma in self._lemmas.items() if lemma in labels_by_lemma
        }
        self.prototypes = {token: token_means.get_mean([token]) for token in token_means.counts if token >= FIRST_WORD}
        self.prototypes |= {token: label_means.get_mean(labels) for token, labels in self._labels_by_token.items()}
        self.cooccurring_nouns = {
            noun: sorted(other_nouns & self.prototypes.keys()) for noun, other_nouns in cooccurring_nouns.items()
        }

    def switch_noun(
        self, caption: TaggedCaption, features: Features, embeddings: Tensor, rng: np.random.Generator
    ) -> SwitchedExample | None:
        """None when the caption has no noun pair, no noun with a region, or no replacement with a prototype."""
        tokens = caption.tokens
        for position in rng.permutation(caption.noun_positions).tolist():
            old_token = tokens[position]
            other_positions = [other for other in caption.noun_positions if tokens[other] != old_token]
            if not other_positions:
                continue
            region_indices = self._find_regions(old_token, features)
            if not region_indices:
                continue
            kept_position = other_positions[rng.integers(len(other_positions))]
            candidates = self._sample_candidates(tokens, old_token, kept_position, rng)
            if not candidates:
                continue
            new_token = _select_nearest_candidate(tokens, old_token, candidates, embeddings)
            regions = features.generator_input.astype(np.float32)
            regions[region_indices] = self.prototypes[new_token]
            return SwitchedExample([*tokens[:position], new_token, *tokens[position + 1 :]], regions)
        return None

    def _find_regions(self, noun: int, features: Features) -> list[int]:
        if features.labels is None:
            distances = np.linalg.norm(features.generator_input - self.prototypes[noun], axis=1)
            return [int(distances.argmin())]
        noun_labels = self._labels_by_token.get(noun, ())
        return [index for index, label in enumerate(features.labels) if label in noun_labels]

    def _sample_candidates(
        self, tokens: list[int], old_token: int, kept_position: int, rng: np.random.Generator
    ) -> list[int]:
        if self._strategy == "random":
            candidates = rng.integers(FIRST_WORD, self._vocabulary_size, self._max_candidates).tolist()
        elif self._strategy == "neighbour":
            candidates = [*tokens[:kept_position][-1:], tokens[kept_position + 1]]
        else:
            candidates = [noun for noun in self.cooccurring_nouns[tokens[kept_position]] if noun not in tokens]
        old_lemma = self._lemmas[old_token]
        candidates = [token for token in candidates if token in self.prototypes and self._lemmas[token] != old_lemma]
        max_count = self._max_candidates if self._strategy == "combination" else 1
        return rng.choice(candidates, min(max_count, len(candidates)), replace=False).tolist()


@torch.no_grad()
def _select_nearest_candidate(tokens: list[int], old_token: int, candidates: list[int], embeddings: Tensor) -> int:
    """Minimize distance + (1 − cosine) between the sentence's mean word embedding before and after the switch."""
    original = embeddings[tokens[:-1]].mean(dim=0)
    switched = original + (embeddings[candidates] - embeddings[old_token]) / (len(tokens) - 1)
    costs = (switched - original).norm(dim=1) + 1 - functional.cosine_similarity(switched, original[None])
    return candidates[int(costs.argmin())]


def _group_labels_by_lemma(labels: Iterable[str]) -> dict[str, list[str]]:
    """Group by the last word's lemma. A one-word label takes precedence: "dog" excludes "hot dog" if both exist."""
    one_word_labels: dict[str, list[str]] = defaultdict(list)
    compound_labels: dict[str, list[str]] = defaultdict(list)
    for label in sorted(labels):
        *modifiers, head = label.lower().split()
        group = compound_labels if modifiers else one_word_labels
        group[lemmatize_noun(head)].append(label)
    return compound_labels | one_word_labels


class _RunningMeans[K]:
    def __init__(self) -> None:
        self.counts: Counter[K] = Counter()
        self._sums: dict[K, np.ndarray] = {}

    def add_vector(self, keys: Iterable[K], vector: np.ndarray) -> None:
        vector = vector.astype(np.float64)
        for key in keys:
            self.counts[key] += 1
            self._sums[key] = self._sums.get(key, 0.0) + vector

    def get_mean(self, keys: Sequence[K]) -> np.ndarray:
        """The mean of the vectors that were added under any of `keys`."""
        total = np.sum([self._sums[key] for key in keys], axis=0)
        return (total / sum(self.counts[key] for key in keys)).astype(np.float32)
