"""The `supported` metric: every content word of a caption, stemmed, occurs in some reference of its item.

It approximates "the caption invents nothing". A short caption passes more easily, so it is always reported
with the number of content words.
"""

from collections.abc import Iterable
from functools import lru_cache

from zsvc.text import split_words

_ARTICLES_AND_QUANTIFIERS = (
    "a an the this that these those some any each every all both either neither another other such same own "
    "few many much more most several"
)
_PRONOUNS = (
    "i me my mine we us our ours you your yours he him his she her hers it its they them their theirs myself "
    "ourselves yourself himself herself itself themselves who whom whose which what someone somebody something"
)
_AUXILIARIES = "am is are was were be been being has have had having do does did can could will would may might should"
_PREPOSITIONS = (
    "about above across after against along among around as at before behind below beside between by down during "
    "for from in inside into near of off on onto out outside over through to toward towards under up upon with "
    "within without"
)
_CONJUNCTIONS_AND_PARTICLES = (
    "and or but nor so if than then because while when where how why there here not no very too also just s"
)
FUNCTION_WORDS = frozenset(
    f"{_ARTICLES_AND_QUANTIFIERS} {_PRONOUNS} {_AUXILIARIES} {_PREPOSITIONS} {_CONJUNCTIONS_AND_PARTICLES}".split()
)


@lru_cache(maxsize=1 << 16)
def get_stems(word: str) -> frozenset[str]:
    """The word and its noun and verb lemmas. "leaves" has both "leaf" and "leave", as no part of speech is known."""
    from lemminflect import getAllLemmas

    lemmas = getAllLemmas(word)
    return frozenset([word, *lemmas.get("NOUN", ()), *lemmas.get("VERB", ())])


def extract_content_words(text: str) -> list[str]:
    """The lowercase words of `text` that are not in `FUNCTION_WORDS`, in order."""
    return [word for word in split_words(text) if word not in FUNCTION_WORDS]


def count_content_words(caption: str) -> int:
    return len(extract_content_words(caption))


def is_supported(caption: str, references: Iterable[str]) -> bool:
    """Whether every content word's stem is in some reference. A caption with no content word is not supported."""
    content_words = extract_content_words(caption)
    reference_words = {word for reference in references for word in split_words(reference)}
    reference_stems = {stem for word in reference_words for stem in get_stems(word)}
    return bool(content_words) and all(get_stems(word) & reference_stems for word in content_words)
