"""The nouns of English captions, with their positions and lemmas."""

from collections.abc import Sequence
from functools import cache, lru_cache
from importlib.metadata import distribution, version
from itertools import pairwise
from typing import NamedTuple

from HanTa.HanoverTagger import HanoverTagger

from zsvc.store import files
from zsvc.text import split_words

MAX_WORD_LENGTH = 30  # the tagger's time is quadratic in the length of an unknown word
_NOUN_TAGS = ("NN", "NP")  # common and proper nouns in the CLAWS5 tag set


class Noun(NamedTuple):
    position: int  # an index into the caption's tokens
    word: str
    lemma: str


def tokenize_caption(caption: str) -> list[str]:
    """`split_words`, except that the `'s` of "a man's hat" is one token, as the tagger expects.

    The tokens are stored, in vocabularies and noun pairs, so credentials are redacted first.
    """
    tokens = []
    for word in split_words(files.redact(caption), keep_apostrophes=True):
        for previous_part, part in pairwise(["", *word.split("'")]):
            if part == "s" and previous_part[-1:].isalnum():
                tokens.append("'s")
            else:
                tokens += split_words(part)
    return tokens


def find_nouns(caption: str | Sequence[str]) -> list[Noun]:
    """The nouns of a caption, or of its tokens, in order. A repeated noun is listed each time."""
    words = tokenize_caption(caption) if isinstance(caption, str) else caption
    # The tagger was trained on complete sentences, so the period is restored.
    sentence = [*(word[-MAX_WORD_LENGTH:] for word in words), "."]
    tags = _load_tagger().tag_sent(sentence, taglevel=0)
    return [
        Noun(position, word, lemmatize_noun(word))
        for position, (word, tag) in enumerate(zip(words, tags, strict=False))
        if tag.startswith(_NOUN_TAGS) and len(word) > 1 and word.isalpha()
    ]


@lru_cache(100_000)
def lemmatize_noun(noun: str) -> str:
    """The singular of a lowercase noun. It comes from lemminflect, because HanTa lemmatizes "skis" as "sky"."""
    from lemminflect import getLemma

    # The out-of-vocabulary model is reliable only for plurals in -s: it lemmatizes "fedora" as "fedorum".
    lemmas = getLemma(noun, upos="NOUN", lemmatize_oov=noun.endswith("s"))
    return next(iter(lemmas), "") or noun


def describe_tagger() -> dict[str, str]:
    return {"tagger": f"HanTa {version('hanta')}, English model", "lemmas": f"lemminflect {version('lemminflect')}"}


@cache
def _load_tagger() -> HanoverTagger:
    # The model is a pickle. Given only its name, HanTa would prefer a file in the working directory to its own.
    tagger = HanoverTagger(str(distribution("hanta").locate_file("HanTa/morphmodel_en.pgz")))
    tagger.analyze_forward = lru_cache(100_000)(tagger.analyze_forward)  # analyzing unknown words dominates its time
    return tagger
