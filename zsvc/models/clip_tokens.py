"""CLIP's tokenizer, with the same token ids as open_clip's and many times faster on ASCII text."""

import gzip
import re
from collections.abc import Callable
from functools import cache
from importlib.metadata import distribution
from itertools import islice

from tokenizers import pre_tokenizers
from tokenizers.models import BPE

_MERGE_COUNT = 48_894  # CLIP uses only the first merges of the file
_END_OF_WORD = "</w>"
# Printable ASCII, except where an HTML entity or a special token could start.
_NEEDS_NO_CLEANING = re.compile(r"(?:[ -%'-;=-~\n]|[&<](?![#\w]))*")
_WORD_PATTERN = re.compile(r"'s|'t|'re|'ve|'m|'ll|'d|[a-z]+|[0-9]|[^ \na-z0-9]+")


def encode(text: str) -> list[int]:
    """The token ids of `text`, without the start and end tokens."""
    if text.isascii() and text.isalpha():  # the search's usual case: one word joined from word pieces
        return [token.id for token in _load_bpe().tokenize(text.lower())]
    if not _NEEDS_NO_CLEANING.fullmatch(text):
        return _load_open_clip_tokenizer()(text)
    return [token.id for word in _WORD_PATTERN.findall(text.lower()) for token in _load_bpe().tokenize(word)]


@cache
def _load_merges() -> list[tuple[str, str]]:
    path = distribution("open_clip_torch").locate_file("open_clip/bpe_simple_vocab_16e6.txt.gz")
    with gzip.open(str(path), "rt", encoding="utf-8") as lines:
        return [(left, right) for left, right in map(str.split, islice(lines, 1, 1 + _MERGE_COUNT))]


@cache
def _load_bpe() -> BPE:
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokens = [*alphabet, *(symbol + _END_OF_WORD for symbol in alphabet), *map("".join, _load_merges())]
    vocabulary = {token: token_id for token_id, token in enumerate(tokens)}
    return BPE(vocabulary, _load_merges(), end_of_word_suffix=_END_OF_WORD)


class _ReadOnlyCache(dict[str, str]):
    """Ignores writes. open_clip's tokenizer would otherwise cache every word without a limit."""

    def __setitem__(self, key: str, value: str) -> None:
        pass


@cache
def _load_open_clip_tokenizer() -> Callable[[str], list[int]]:
    from open_clip import SimpleTokenizer

    tokenizer = SimpleTokenizer()
    tokenizer.cache = _ReadOnlyCache(tokenizer.cache)
    return tokenizer.encode
