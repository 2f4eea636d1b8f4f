"""Numbers the words that the method can read or write, so that sentences are tensors of fixed shape."""

from collections.abc import Iterable, Sequence

import numpy as np

MAX_WORDS = 20  # in a sentence; a longer caption in a bank is truncated, and only votes
PADDING = 0


class WordTable:
    def __init__(self, words: Iterable[str]) -> None:
        self.words = ["", *sorted(set(words))]
        self.indices = {word: index for index, word in enumerate(self.words)}

    def __len__(self) -> int:
        return len(self.words)

    def encode(self, sentences: Sequence[Iterable[str]], length: int = MAX_WORDS) -> np.ndarray:
        """Word indices [sentences, length], padded on the right. Words that are not in the table are left out."""
        encoded = np.full((len(sentences), length), PADDING)
        for row, words in zip(encoded, sentences, strict=True):
            indices = [self.indices[word] for word in words if word in self.indices][:length]
            row[: len(indices)] = indices
        return encoded

    def make_mask(self, words: Iterable[str]) -> np.ndarray:
        """bool [words of the table], true for the given ones."""
        mask = np.zeros(len(self), bool)
        mask[[self.indices[word] for word in words if word in self.indices]] = True
        return mask
