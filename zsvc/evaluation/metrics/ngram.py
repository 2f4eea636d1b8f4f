"""BLEU, METEOR, ROUGE-L and CIDEr-D for each item, from pycocoevalcap.

The functions take tokenised text: one caption and one list of references per item.
"""

import math
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np
from pycocoevalcap.bleu import bleu_scorer
from pycocoevalcap.cider import cider_scorer
from pycocoevalcap.meteor.meteor import METEOR_JAR
from pycocoevalcap.rouge.rouge import Rouge

from zsvc.errors import ZsvcError
from zsvc.evaluation.metrics import METRICS, Columns
from zsvc.evaluation.metrics.java import JARS, Tokenizer, run_java

_METEOR_JAVA_OPTIONS = ("-Xms2G", "-Xmx2G", "-XX:+UseParallelGC")  # the fastest at loading its paraphrase table

type ReferenceLists = Sequence[Sequence[str]]


def _add_item_scores(column: str, counts: np.ndarray) -> Columns:
    scores = {name: metric.formula(counts) for name, metric in METRICS.items() if metric.statistics_column == column}
    return {**scores, column: counts}


def compute_bleu_scores(captions: Sequence[str], references: ReferenceLists) -> Columns:
    counts = np.zeros((len(captions), 10))
    for row, caption, texts in zip(counts, captions, references, strict=True):
        cooked = bleu_scorer.cook_test(caption, bleu_scorer.cook_refs(texts), eff="closest")
        row[:] = cooked["testlen"], cooked["reflen"], *cooked["guess"], *cooked["correct"]
    return _add_item_scores("bleu_counts", counts)


def compute_meteor_scores(captions: Sequence[str], references: ReferenceLists) -> Columns:
    requests = [
        " ||| ".join(text.replace("|||", "") for text in ("SCORE", *texts, caption))
        for caption, texts in zip(captions, references, strict=True)
    ]
    jar = JARS / "meteor" / METEOR_JAR
    lines = run_java([*_METEOR_JAVA_OPTIONS, "-jar", jar, "-", "-", "-stdio", "-l", "en", "-norm"], requests)
    if len(lines) != len(requests):
        raise ZsvcError(f"METEOR returned statistics for {len(lines)} of {len(requests)} items.")
    counts = np.loadtxt(lines, ndmin=2)
    # METEOR does not count the one chunk of a perfect match, alone or in a corpus.
    perfect = (counts[:, 21:] == counts[:, :2]).all(axis=1) & (counts[:, 20] == 1)
    counts[perfect, 20] = 0
    return _add_item_scores("meteor_counts", counts)


def compute_rouge_scores(captions: Sequence[str], references: ReferenceLists) -> Columns:
    rouge = Rouge()
    pairs = zip(captions, references, strict=True)
    return {"rouge_l": np.array([rouge.calc_score([caption], texts) if caption else 0.0 for caption, texts in pairs])}


class DocumentFrequencies(cider_scorer.CiderScorer):
    """pycocoevalcap's CIDEr-D, with its document frequencies fixed in advance. A document is one item's references."""

    def __init__(self, documents: Iterable[Sequence[str]]) -> None:
        super().__init__()
        self.document_frequency: Counter[tuple[str, ...]] = Counter()
        self.document_count = 0
        for texts in documents:
            self.document_frequency.update(set().union(*cider_scorer.cook_refs(texts)))
            self.document_count += 1

    # `compute_cider` would set this from the number of items that it scores.
    ref_len = property(lambda self: math.log(self.document_count), lambda self, _: None)

    def compute_scores(self, captions: Sequence[str], references: ReferenceLists) -> Columns:
        scores: list[float] = []
        for caption, texts in zip(captions, references, strict=True):
            self.ctest = [cider_scorer.cook_test(caption)]
            self.crefs = [cider_scorer.cook_refs(texts)]
            scores += self.compute_cider()
        return {"cider": np.array(scores)}


class Cider:
    """Per-item CIDEr-D of raw text, for scoring many sets of captions against the same document frequencies.

    cider = Cider(all_test_references)
    scores = cider(captions, references)
    """

    def __init__(self, documents: ReferenceLists) -> None:
        self.tokenizer = Tokenizer()
        self.frequencies = DocumentFrequencies(self.tokenizer.tokenize_groups(documents))

    def __call__(self, captions: Sequence[str], references: ReferenceLists) -> np.ndarray:
        *tokenized_references, tokenized_captions = self.tokenizer.tokenize_groups([*references, captions])
        return self.frequencies.compute_scores(tokenized_captions, tokenized_references)["cider"]
