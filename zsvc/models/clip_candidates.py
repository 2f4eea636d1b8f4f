"""Embeds each row's text followed by each of its candidate tokens, mostly without the host seeing the candidates."""

import string
import unicodedata
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from zsvc.models.clip import FastClipEncoder
from zsvc.models.cuda_graphs import GraphedFunction, GraphMemoryPool
from zsvc.models.shared_prefix import enumerate_runs
from zsvc.models.transfer import to_device

_NOT_IN_TABLE = -1
_PREFIX_LENGTH_MULTIPLE = 8  # limits the number of shapes
_CACHE_SIZE = 1 << 18
_TOKEN_BYTES = 8  # token sequences are bytes of int64, which concatenate and convert to arrays without a Python loop
_ACTIVATION_BYTES_PER_CHANNEL = 48  # at the peak of one block, for one token
_ASCII_NON_LETTERS = frozenset(string.punctuation + string.digits + " \n")


@dataclass(frozen=True)
class _Prefixes:
    """The CLIP tokens of each row's text so far."""

    tokens: np.ndarray  # [rows, padded length], with the start token
    lengths: np.ndarray  # [rows]
    head_lengths: np.ndarray  # [rows]: the length without the last word
    last_words: np.ndarray  # [rows] of str
    ends_with_letters: np.ndarray  # [rows]: whether the last word consists of ASCII letters


class TableCandidateEncoder:
    """Maps language-model tokens to CLIP tokens through a table on the device.

    Most candidates are a new word that is one CLIP token. `start` embeds every candidate as such, in one pass of
    fixed shape. While the device runs it, the host tokenizes the exceptions (word pieces, and words of several CLIP
    tokens), and `finish` overwrites their embeddings with a second, ragged pass.
    """

    def __init__(
        self, clip: FastClipEncoder, token_texts: Sequence[str], candidate_count: int, use_graphs: bool = False
    ) -> None:
        self._clip = clip
        self._use_graphs = use_graphs
        self._candidate_count = candidate_count
        self._token_texts = np.array(token_texts, dtype=object)
        self._starts_with_space = np.array([text.startswith(" ") for text in token_texts])
        self._starts_with_non_letter = np.array([_starts_with_non_letter(text) for text in token_texts])
        table = np.array([self._look_up_single_token(text) for text in token_texts])
        self._is_in_table = table != _NOT_IN_TABLE
        self._table = to_device(table.clip(min=0), clip.device)
        self._tokenize = lru_cache(_CACHE_SIZE)(self._tokenize_to_bytes)
        self._start_bytes = array("q", [clip.start_token]).tobytes()
        self._previous_tokens: dict[str, bytes] = {}  # by the last step's texts, most of which gain one word
        token_count = 2 * candidate_count + 4 * _PREFIX_LENGTH_MULTIPLE
        self.row_bytes = token_count * clip.text_tower.width * _ACTIVATION_BYTES_PER_CHANNEL

    def allocate(self, capacity: int) -> None:
        device = self._clip.device
        self._embeddings = torch.empty(capacity, self._candidate_count, self._clip.width, device=device)
        pool = GraphMemoryPool(capacity * self.row_bytes)
        self._run_table_pass = GraphedFunction(self._embed_from_table, device, pool, self._use_graphs)

    def start(self, texts: Sequence[str], candidates: Tensor) -> None:
        """Queue the table pass. `candidates` [rows, candidates] may have padding rows beyond `texts`."""
        self._prefixes = self._tokenize_prefixes([*texts, *[""] * (len(candidates) - len(texts))])
        tokens = to_device(self._prefixes.tokens, self._clip.device)
        self._run_table_pass(tokens, to_device(self._prefixes.lengths, self._clip.device), candidates)

    @torch.no_grad()
    def finish(self, texts: Sequence[str], candidates: np.ndarray) -> Tensor:
        """The unit embeddings [len(texts), candidates, width], given the host's copy of the candidates."""
        prefixes = self._prefixes
        row_count = len(texts)
        # CLIP splits a word where letters end, so such a candidate leaves the tokens before it unchanged.
        is_independent = self._starts_with_space[candidates]
        is_independent |= self._starts_with_non_letter[candidates] & prefixes.ends_with_letters[:row_count, None]
        has_room = prefixes.lengths[:row_count, None] < self._clip.max_text_length
        rows, columns = np.nonzero(~(is_independent & has_room & self._is_in_table[candidates]))
        if len(rows):
            embeddings = self._embed_exceptions(rows, candidates[rows, columns], is_independent[rows, columns])
            flat_indices = to_device(rows * self._candidate_count + columns, self._clip.device)
            self._embeddings.flatten(0, 1).index_copy_(0, flat_indices, embeddings)
        return self._embeddings[:row_count]

    @torch.no_grad()
    def _embed_from_table(self, prefixes: Tensor, prefix_lengths: Tensor, candidates: Tensor) -> None:
        clip = self._clip
        suffixes = functional.pad(self._table[candidates][:, :, None], (0, 1), value=clip.end_token)
        layout = clip.layout_builder.pack_dense(prefixes, prefix_lengths.clamp_max(clip.max_text_length - 1), suffixes)
        functional.normalize(clip.text_tower(layout), out=self._embeddings[: len(candidates)].flatten(0, 1))

    def _embed_exceptions(self, rows: np.ndarray, tokens: np.ndarray, is_independent: np.ndarray) -> Tensor:
        """Embed the text of each of `rows`, which are sorted, followed by its language-model token."""
        clip = self._clip
        prefixes = self._prefixes
        words = np.where(is_independent, "", prefixes.last_words[rows]) + self._token_texts[tokens]
        word_tokens, word_lengths = _concatenate(list(map(self._tokenize, words.tolist())))
        shared_lengths = np.where(is_independent, prefixes.lengths[rows], prefixes.head_lengths[rows])
        kept_lengths = np.minimum(word_lengths, clip.max_text_length - shared_lengths)
        word_tokens = word_tokens[enumerate_runs(word_lengths) < kept_lengths.repeat(word_lengths)]

        group_rows, suffix_counts = np.unique(rows, return_counts=True)
        prefix_lengths = prefixes.lengths[group_rows]
        layout = clip.layout_builder.pack_arrays(
            prefix_tokens=prefixes.tokens[group_rows.repeat(prefix_lengths), enumerate_runs(prefix_lengths)],
            prefix_lengths=prefix_lengths,
            suffix_tokens=np.insert(word_tokens, kept_lengths.cumsum(), clip.end_token),
            suffix_lengths=kept_lengths + 1,
            shared_lengths=shared_lengths,
            suffix_counts=suffix_counts,
        )
        return functional.normalize(clip.text_tower(layout))

    def _tokenize_prefixes(self, texts: Sequence[str]) -> _Prefixes:
        max_length = self._clip.max_text_length
        heads, _, last_words = zip(*(text.rpartition(" ") for text in texts), strict=True)
        head_tokens = [self._previous_tokens.get(head) or self._tokenize_words(head) for head in heads]
        text_tokens = [head + self._tokenize(word) for head, word in zip(head_tokens, last_words, strict=True)]
        self._previous_tokens = dict(zip(texts, text_tokens, strict=True))
        tokens, lengths = _concatenate(text_tokens)
        _, head_lengths = _concatenate(head_tokens)
        padded_length = -(-lengths.max() // _PREFIX_LENGTH_MULTIPLE) * _PREFIX_LENGTH_MULTIPLE
        padded_tokens = np.zeros((len(texts), padded_length), np.int64)
        padded_tokens[np.arange(padded_length) < lengths[:, None]] = tokens
        return _Prefixes(
            tokens=padded_tokens[:, :max_length],
            lengths=lengths.clip(max=max_length),
            head_lengths=head_lengths.clip(max=max_length),
            last_words=np.array(last_words, dtype=object),
            ends_with_letters=np.array([word.isascii() and word.isalpha() for word in last_words]),
        )

    def _tokenize_words(self, text: str) -> bytes:
        return self._start_bytes + b"".join(map(self._tokenize, text.split(" ")))

    def _tokenize_to_bytes(self, text: str) -> bytes:
        return array("q", self._clip.tokenize(text)).tobytes()

    def _look_up_single_token(self, text: str) -> int:
        """The one CLIP token of `text`, if it can start a word. Non-ASCII text is left to the host."""
        if not (text.isascii() and text.isprintable() and _starts_with_non_letter(text)):
            return _NOT_IN_TABLE
        tokens = self._clip.tokenize(text)
        return tokens[0] if len(tokens) == 1 else _NOT_IN_TABLE


def _starts_with_non_letter(text: str) -> bool:
    """Also true for an empty text. A combining mark or a control character could join the letters around it."""
    return text[:1] in _ASCII_NON_LETTERS or all(unicodedata.category(character)[0] in "PS" for character in text)


def _concatenate(sequences: list[bytes]) -> tuple[np.ndarray, np.ndarray]:
    """All the tokens, and each sequence's length."""
    lengths = np.fromiter(map(len, sequences), np.int64, len(sequences)) // _TOKEN_BYTES
    return np.frombuffer(b"".join(sequences), np.int64), lengths
