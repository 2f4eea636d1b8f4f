"""How far each sentence agrees with a weighted set of sentences, in the manner of CIDEr."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from zsvc.search.events.word_table import PADDING

MAX_ORDER = 4
_HASH_MULTIPLIER = 1_000_003


def hash_ngrams(words: Tensor) -> Tensor:
    """Word indices [..., length] -> a key for each n-gram [..., order, length], or 0 where none starts."""
    keys = [words]
    for order in range(1, MAX_ORDER):
        last_words = functional.pad(words[..., order:], (0, order), value=PADDING)
        keys.append((keys[-1] * _HASH_MULTIPLIER + last_words) * (last_words != PADDING))
    return torch.stack(keys, dim=-2)


def sum_by_key(keys: Tensor, values: Tensor) -> Tensor:
    """For each entry of [rows, entries], the sum of the values in its row that have its key."""
    sorted_keys, order = keys.sort(dim=1, stable=True)
    is_first = functional.pad(sorted_keys[:, 1:] != sorted_keys[:, :-1], (1, 0))
    groups = torch.empty_like(order).scatter_(1, order, is_first.cumsum(dim=1))
    return torch.zeros_like(values).scatter_add_(1, groups, values).gather(1, groups)


class Consensus:
    """An n-gram's weight is its inverse document frequency, with each topic of the inventory as one document."""

    def __init__(self, words: Tensor, topics: Tensor, device: torch.device) -> None:
        """`words` [sentences, length] and `topics` [sentences] are the inventory's, on the CPU."""
        topic_count = int(topics.max()) + 1
        keys = hash_ngrams(words).flatten(1)
        is_ngram = keys != 0
        distinct_keys, key_indices = keys[is_ngram].unique(return_inverse=True)
        pairs = (key_indices * topic_count + topics[:, None].expand_as(keys)[is_ngram]).unique()
        self._unseen_weight = math.log(2 * topic_count)
        self._keys = distinct_keys.to(device)
        self._weights = (self._unseen_weight - (pairs // topic_count).bincount().log()).to(device)

    def compute_agreement(self, words: Tensor, votes: Tensor) -> Tensor:
        """words [items, sentences, length] and votes [items, sentences] -> the mean cosine to the voters, 0 to 1."""
        keys = hash_ngrams(words)
        positions = torch.searchsorted(self._keys, keys).clamp_max(len(self._keys) - 1)
        weights = torch.where(self._keys[positions] == keys, self._weights[positions], self._unseen_weight)
        weights = functional.normalize(weights * (keys != 0), dim=-1)
        totals = sum_by_key(keys.flatten(1), (weights * votes[:, :, None, None]).flatten(1))
        return (weights * totals.view_as(weights)).sum(dim=(2, 3)) / MAX_ORDER
