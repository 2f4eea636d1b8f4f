"""The captioner's word-level vocabulary."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Self

PAD, START, END, UNKNOWN = range(4)
_SPECIAL_TOKENS = ("<pad>", "<start>", "<end>", "<unknown>")
FIRST_WORD = len(_SPECIAL_TOKENS)


class Vocabulary:
    def __init__(self, words: Sequence[str]) -> None:
        self.words = list(words)  # indexed by token, so the special tokens come first
        self.word_count = len(self.words) - FIRST_WORD  # without the special tokens
        self._tokens = {word: token for token, word in enumerate(self.words)}

    @classmethod
    def from_captions(cls, captions: Iterable[Sequence[str]], min_count: int) -> Self:
        counts = Counter(word for words in captions for word in words)
        return cls([*_SPECIAL_TOKENS, *sorted(word for word, count in counts.items() if count >= min_count)])

    def __len__(self) -> int:
        return len(self.words)

    def encode(self, words: Sequence[str]) -> list[int]:
        return [*(self._tokens.get(word, UNKNOWN) for word in words), END]

    def decode(self, tokens: Iterable[int]) -> str:
        return " ".join(self.words[token] for token in tokens if token >= FIRST_WORD).replace(" 's", "'s")
