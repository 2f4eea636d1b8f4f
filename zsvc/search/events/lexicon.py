"""English words: their inflections and articles, and those that no caption may contain."""

import csv
import gzip
import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from functools import cache
from importlib.metadata import distribution

from zsvc.search.events.word_lists import OFFENSIVE
from zsvc.text import split_words

_TAKES_AN = re.compile(
    r"(?!uni(?![mnd])|us[aeiu]|ut[eiy]|ur[aei]|uk|eu|ewe|once|ones?$)[aeiou]|hour|hon(e?st|or|our)|heir|suv$|x$"
)


@cache
def load_dictionary() -> dict[str, dict[str, str]]:
    """{word: {part of speech: lemma}} from LemmInflect's table, without its capitalized entries, which are names."""
    entries: dict[str, dict[str, str]] = defaultdict(dict)
    path = distribution("lemminflect").locate_file("lemminflect/resources/lemma_lu.csv.gz")
    with gzip.open(str(path), "rt", encoding="utf-8") as lines:
        for word, part_of_speech, lemmas in csv.reader(lines):
            if word.isascii() and word.isalpha() and word.islower():
                entries[word][part_of_speech] = lemmas.split("/")[0]
    return dict(entries)


def list_verb_forms(participles: Iterable[str]) -> dict[str, str]:
    """Every other form of the verbs whose -ing forms are given, mapped to that -ing form."""
    dictionary = load_dictionary()
    by_lemma = {dictionary[word]["verb"]: word for word in participles if "verb" in dictionary.get(word, ())}
    return {word: by_lemma[lemmas["verb"]] for word, lemmas in dictionary.items() if lemmas.get("verb") in by_lemma}


@cache
def list_offensive_words() -> frozenset[str]:
    return frozenset(_add_inflections(OFFENSIVE))


def list_blocked_words(phrases: Iterable[str]) -> set[str]:
    """The words of the setting `blocked_words`, with their inflections."""
    words = {word for phrase in phrases for word in split_words(phrase)}
    return _add_inflections(words) if words else set()


def _add_inflections(words: Collection[str]) -> set[str]:
    dictionary = load_dictionary()
    forms = {word for word, lemmas in dictionary.items() if any(lemma in words for lemma in lemmas.values())}
    stems = {stem for word in words for stem in (word, word.removesuffix("e"), word + word[-1])}
    regular_forms = {stem + suffix for stem in stems for suffix in ("s", "es", "ed", "ing", "er", "ers", "y")}
    return {*words, *forms, *(regular_forms - dictionary.keys())}  # "butter" is not a form of "butt"


def correct_articles(text: str) -> str:
    """Choose between "a" and "an" by the next word."""
    return re.sub(r"(?<!\S)an? (?=([a-z]+))", lambda match: "an " if _TAKES_AN.match(match[1]) else "a ", text)


def drop_auxiliary(text: str) -> str:
    """The usual form of an image caption: "a dog running" for "a dog is running"."""
    return re.sub(r" (is|are) ", " ", text, count=1)


def format_sentence(text: str) -> str:
    return f"{text[:1].upper()}{text[1:]}."
