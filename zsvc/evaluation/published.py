"""The scores in Tewel et al., "Zero-Shot Video Captioning with Evolving Pseudo-Tokens" (2022).

Its BLIP, VideoCLIP and perplexity figures are left out: they come from recipes that it does not give, so none
of zsvc's metrics is comparable with them.
"""

import re
from dataclasses import dataclass

SOURCE = "Tewel et al. 2022"
TEST_SETS = {"msrvtt": ("MSR-VTT", 2990), "msvd": ("MSVD", 670), "coco": ("COCO Karpathy", 5000)}
METHODS = {"paper": "Evolving pseudo-tokens", "zerocap": "ZeroCap", "magic": "MAGIC"}

_COLUMNS = ("bleu4", "meteor", "rouge_l", "cider", "spice", "ref_clip_score", "clip_score", "vocabulary")
_ROWS = {
    ("msrvtt", "paper"): (0.030, 0.146, 0.277, 0.113, None, 0.785, 0.775, 4372),
    ("msrvtt", "zerocap"): (0.023, 0.129, None, 0.058, None, 0.739, 0.710, None),
    ("msrvtt", "magic"): (0.055, 0.133, None, 0.074, None, 0.628, 0.566, None),
    ("msvd", "paper"): (0.030, 0.178, 0.314, 0.174, None, 0.805, 0.822, None),
    ("msvd", "zerocap"): (0.029, 0.163, None, 0.096, None, 0.762, 0.765, None),
    ("msvd", "magic"): (0.066, 0.161, None, 0.140, None, 0.670, 0.623, None),
    ("coco", "paper"): (0.022, 0.127, 0.228, 0.172, 0.073, 0.798, 0.885, None),
    ("coco", "zerocap"): (0.029, 0.120, None, 0.131, None, 0.778, 0.870, None),
    ("coco", "magic"): (0.129, 0.174, None, 0.493, None, 0.763, 0.737, None),
}


@dataclass(frozen=True)
class PublishedScores:
    dataset: str
    method: str
    scores: dict[str, float]

    @property
    def label(self) -> str:
        title, item_count = TEST_SETS[self.dataset]
        return f"{METHODS[self.method]}, {title} test set, {item_count:,} items ({SOURCE})"


def find_published_scores(name: str, method: str, label: str = "") -> PublishedScores | None:
    """The scores to show beside a run. `name` is a dataset's name, or an input path with exactly one as a word.

    Methods that are not a baseline get the main method's row. A labelled run gets none: no row was made that way.
    """
    words = re.findall(r"(?<![a-z])(?:ms)?(msr[-_ ]?vtt|msvd|coco)(?![a-z])", name.lower())
    datasets = {re.sub(r"[-_ ]", "", word) for word in words}
    if label or len(datasets) != 1:
        return None
    dataset = datasets.pop()
    method = method if method in METHODS else "paper"
    scores = {
        metric: value for metric, value in zip(_COLUMNS, _ROWS[dataset, method], strict=True) if value is not None
    }
    return PublishedScores(dataset, method, scores)
