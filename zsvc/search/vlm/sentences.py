"""Splits a model's output into complete sentences."""

import re
from collections.abc import Set
from dataclasses import dataclass

from zsvc.text import split_words

_ABBREVIATIONS = ("Mr", "Mrs", "Ms", "Dr", "St", "vs", "e.g", "i.e", "U.S")
_NOT_ABBREVIATION = "".join(rf"(?<!\b{re.escape(word)})" for word in _ABBREVIATIONS)
_SENTENCE_END = re.compile(rf"""{_NOT_ABBREVIATION}[.!?]+["'”’)]*(?=\s+[^\sa-z]|\s*$)|[。！？]""")
_MARKUP = re.compile(r"^\s*(?:#+ .*|[-*•] |\d+[.)] )|\*\*", re.MULTILINE)  # Markdown headings, list markers and bold


@dataclass(frozen=True, eq=False)
class Sample:
    """One output of the model."""

    sentences: list[str]
    token_count: int
    log_prob: float


def split_sentences(text: str, is_finished: bool) -> list[str]:
    """Text after the last full stop is a sentence only if the model finished there, not at the token limit."""
    text = " ".join(_MARKUP.sub("", text).split())
    sentences = []
    start = 0
    for match in _SENTENCE_END.finditer(text):
        sentences.append(text[start : match.end()].strip())
        start = match.end()
    if is_finished:
        sentences.append(text[start:].strip(" ,;:") + ".")
    return [sentence[0].upper() + sentence[1:] for sentence in sentences if split_words(sentence)]


def filter_sentences(sentences: list[str], blocked_words: Set[str]) -> list[str]:
    """Without repeats, and without those that contain a blocked word."""
    return [sentence for sentence in dict.fromkeys(sentences) if blocked_words.isdisjoint(split_words(sentence))]
