"""Which word may follow which two, as in the inventory. It keeps a small language model's sentences plausible."""

import torch
from torch import Tensor
from torch.nn import functional

from zsvc.search.events.index import EventIndex
from zsvc.search.events.word_prior import WordPrior
from zsvc.search.events.word_table import PADDING


class TrigramFilter:
    """Nouns of one class are interchangeable in it, and so are "a" and "an"."""

    def __init__(self, index: EventIndex, prior: WordPrior) -> None:
        word_count = len(index.table)
        self._base = word_count + len(prior.class_members)
        is_noun, classes = prior.class_members.max(dim=0)
        self._symbols = torch.where(is_noun, word_count + classes, torch.arange(word_count, device=classes.device))
        self._symbols[index.table.indices["an"]] = index.table.indices["a"]
        symbols = self._symbols[functional.pad(index.words, (2, 1), value=PADDING)]
        self._keys = self._make_keys(symbols[:, :-2], symbols[:, 1:-1], symbols[:, 2:]).unique()

    def find_allowed_words(self, last_words: Tensor) -> Tensor:
        """The last two words [..., 2] -> bool [..., words]. PADDING stands for the start and the end of a sentence."""
        symbols = self._symbols[last_words]
        keys = self._make_keys(symbols[..., :1], symbols[..., 1:], self._symbols)
        return self._keys[torch.searchsorted(self._keys, keys).clamp_max(len(self._keys) - 1)] == keys

    def _make_keys(self, first: Tensor, second: Tensor, third: Tensor) -> Tensor:
        return (first * self._base + second) * self._base + third
