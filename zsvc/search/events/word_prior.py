"""Finds the nouns that the encoder sees in an item and that the retrieved sentences lack."""

import re
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from zsvc.models.encoder import ImageTextEncoder
from zsvc.search.events.claims import Evidence
from zsvc.search.events.embeddings import load_text_embeddings
from zsvc.search.events.ranking import Neighbours
from zsvc.search.events.word_table import WordTable

NOUN_COUNT = 2  # offered to the language model for each item
MIN_Z_SCORE = 3.0  # among all the nouns, for the best one
MAX_SENTENCE_GAP = 0.035  # in cosine; a sentence that beats the best noun by more already explains the item
MAX_NOUN_GAP = 0.4  # in standard deviations, from the best noun to another that is offered
MAX_STATED_MASS = 0.05  # a noun with more of the neighbours' weight is not missing


def strip_article(phrase: str) -> str:
    return re.sub(r"^an? ", "", phrase)


def list_noun_phrases(nouns: Mapping[str, Sequence[str]]) -> list[str]:
    return [phrase for phrases in nouns.values() for phrase in phrases]


def list_noun_words(nouns: Mapping[str, Sequence[str]]) -> list[str]:
    """For the word table. A noun of several words is one entry, and each of its words is another."""
    bare_nouns = map(strip_article, [*nouns, *list_noun_phrases(nouns)])
    return [word for noun in bare_nouns for word in (noun, *noun.split())]


class WordPrior:
    def __init__(
        self, nouns: Mapping[str, Sequence[str]], encoder: ImageTextEncoder, table: WordTable, is_blocked: Tensor
    ) -> None:
        self.phrases = list_noun_phrases(nouns)
        bare_nouns = list(map(strip_article, self.phrases))
        device = encoder.device
        self.vectors = load_text_embeddings(encoder, self.phrases).to(device)
        self.entries = torch.tensor([table.indices[noun] for noun in bare_nouns], device=device)
        self._words = torch.tensor(table.encode([noun.split() for noun in bare_nouns], 3), device=device)
        self._head_words = torch.tensor([table.indices[noun.split()[-1]] for noun in bare_nouns], device=device)
        self._is_blocked = is_blocked[self._words].any(dim=1)
        class_masks = [table.make_mask(map(strip_article, (general, *phrases))) for general, phrases in nouns.items()]
        classes = [index for index, phrases in enumerate(nouns.values()) for _ in phrases]
        self.class_members = torch.stack(list(map(torch.tensor, class_masks))).to(device)  # [classes, words]
        self.classes = torch.tensor(classes, device=device)  # [nouns]

    def find_missing_nouns(self, neighbours: Neighbours, evidence: Evidence) -> tuple[Tensor, Tensor]:
        """The best nouns [items, NOUN_COUNT], and which of them to offer. Most items have none to offer."""
        scores = neighbours.queries @ self.vectors.T
        z_scores = (scores - scores.mean(dim=1, keepdim=True)) / scores.std(dim=1, keepdim=True).clamp_min(1e-9)
        best_z_scores, nouns = z_scores.masked_fill(self._is_blocked, -torch.inf).topk(NOUN_COUNT)
        is_missing = evidence.stated.gather(1, self._head_words[nouns]) < MAX_STATED_MASS
        is_competitive = scores.gather(1, nouns[:, :1]) > neighbours.best_scores[:, None] - MAX_SENTENCE_GAP
        has_gap = is_missing[:, :1] & is_competitive & (best_z_scores[:, :1] > MIN_Z_SCORE)
        return nouns, has_gap & is_missing & (best_z_scores > best_z_scores[:, :1] - MAX_NOUN_GAP)
