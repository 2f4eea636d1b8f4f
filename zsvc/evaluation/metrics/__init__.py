"""Every metric: its name, the scorer that computes it, and how its items aggregate to one value."""

from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass
from functools import partial

import numpy as np

from zsvc.errors import ZsvcError
from zsvc.evaluation.metrics.formulas import (
    Formula,
    compute_bleu,
    compute_mean,
    compute_meteor,
    compute_pooled_perplexity,
)
from zsvc.text import suggest_name

type Columns = dict[str, np.ndarray]  # a scorer's output: scores [rows] and statistics [rows, k], by name


@dataclass(frozen=True)
class Metric:
    label: str
    scorer: str  # the metrics of one scorer come from one pass over the items
    _: KW_ONLY
    better: int = 1  # 1 if higher is better, -1 if lower is, 0 for a descriptive metric
    needs_references: bool = False
    statistics_column: str | None = None  # for a value that is not the mean of the items' scores
    formula: Formula = compute_mean

    def compute_value(self, totals: np.ndarray) -> np.ndarray:
        """The corpus value from summed `Scores.statistics`.

        It is scaled by the fraction of items that were scored, so in a mean a failed item counts as 0.
        """
        return self.formula(totals[..., :-2]) * compute_mean(totals[..., -2:])


METRICS = {
    **{
        f"bleu{order}": Metric(
            f"BLEU-{order}",
            "bleu",
            needs_references=True,
            statistics_column="bleu_counts",
            formula=partial(compute_bleu, order=order),
        )
        for order in (1, 2, 3, 4)
    },
    "meteor": Metric(
        "METEOR", "meteor", needs_references=True, statistics_column="meteor_counts", formula=compute_meteor
    ),
    "rouge_l": Metric("ROUGE-L", "rouge_l", needs_references=True),
    "cider": Metric("CIDEr-D", "cider", needs_references=True),
    "spice": Metric("SPICE", "spice", needs_references=True),
    "supported": Metric("Supported", "supported", needs_references=True),
    "content_words": Metric("Content words", "content_words", better=0),
    "clip_score": Metric("CLIP-S", "clip"),
    "ref_clip_score": Metric("RefCLIP-S", "clip", needs_references=True),
    "siglip_score": Metric("SigLIP similarity", "siglip"),
    "siglip_recall": Metric("SigLIP recall", "siglip"),
    "xclip_score": Metric("X-CLIP similarity", "xclip"),
    "blip_score": Metric("BLIP match", "blip"),
    "perplexity": Metric("BERT pseudo-perplexity", "bert", better=-1),
    "perplexity_pooled": Metric(
        "Pseudo-perplexity, pooled",
        "bert",
        better=-1,
        statistics_column="perplexity_counts",
        formula=compute_pooled_perplexity,
    ),
    "perplexity_median": Metric("Pseudo-perplexity, median", "bert", better=0),
    "vocabulary": Metric("Vocabulary", "vocabulary", better=0),
    "novel": Metric("Novel captions", "novel", better=0),
}

NGRAM = ("bleu1", "bleu2", "bleu3", "bleu4", "meteor", "rouge_l", "cider")
GROUPS = {
    "ngram": NGRAM,
    "bleu": NGRAM[:4],
    "supported": ("supported", "content_words"),
    "clip": ("clip_score", "ref_clip_score"),
    "siglip": ("siglip_score", "siglip_recall"),
    "perplexity": ("perplexity", "perplexity_pooled", "perplexity_median"),
}


def choose_metrics(names: str | Iterable[str]) -> list[str]:
    """Expand metric and group names, as a list or separated by commas, to metrics in the order of `METRICS`."""
    selected: set[str] = set()
    for raw_name in names.split(",") if isinstance(names, str) else names:
        name = raw_name.strip().lower()
        if name in GROUPS or name in METRICS:
            selected.update(GROUPS.get(name, [name]))
        elif name:
            known_names = list(METRICS | GROUPS)
            suggestion = suggest_name(name, known_names)
            raise ZsvcError(f"There is no metric {raw_name!r}.{suggestion} The names are {', '.join(known_names)}.")
    if not selected:
        raise ZsvcError("The list of metrics is empty. Name at least one, as in cider,clip_score.")
    return [name for name in METRICS if name in selected]
