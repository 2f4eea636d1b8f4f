"""Noun pairs in captions, and the subset that a pair's training count implies."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import combinations

import pyarrow as pa

from zsvc.errors import ZsvcError
from zsvc.splits.nouns import find_nouns
from zsvc.splits.table import FEW_SHOT, NORMAL, ZERO_SHOT

Pair = tuple[str, str]
COUNTS = pa.schema([("first", pa.string()), ("second", pa.string()), ("count", pa.int64())])


@dataclass(frozen=True, kw_only=True)
class PairOptions:
    """The choices that Zhang et al. leave unspecified. The defaults best reproduce their subset sizes on COCO."""

    k: int = 2  # a pair in at most this many training captions is few-shot
    unit: str = "caption"  # or "image": an item's captions are classified together
    rule: str = "any"  # one rare pair is sufficient; or "all": every pair must be rare
    lemmas: bool = False  # whether "dogs" is counted as "dog"
    ordered: bool = True  # whether (dog, ball) differs from (ball, dog)
    few_includes_zero: bool = False  # whether the few-shot scores include the zero-shot captions

    def __post_init__(self) -> None:
        if self.k < 1:
            raise ZsvcError(f"k, the maximum training count of a few-shot pair, must be at least 1, not {self.k}.")
        for name, choices in {"unit": ("caption", "image"), "rule": ("any", "all")}.items():
            if getattr(self, name) not in choices:
                raise ZsvcError(f"{name} must be {' or '.join(choices)}, not {getattr(self, name)!r}.")

    def find_pairs(self, caption: str) -> list[Pair]:
        """Every pair of distinct nouns. A repeated noun has the position of its first occurrence."""
        nouns = dict.fromkeys(noun.lemma if self.lemmas else noun.word for noun in find_nouns(caption))
        return list(combinations(nouns if self.ordered else sorted(nouns), 2))

    def select_deciding_pair(self, pairs: Iterable[Pair], counts: Mapping[Pair, int]) -> Pair | None:
        """The least frequent pair under the rule `any`, and the most frequent under `all`."""
        select = min if self.rule == "any" else max
        return select(pairs, key=counts.__getitem__, default=None)

    def get_subset(self, count: int | None) -> str:
        """`count` is the deciding pair's training count, or None when there is no pair."""
        if count is None or count > self.k:
            return NORMAL
        return FEW_SHOT if count else ZERO_SHOT


def count_pairs(caption_pairs: Iterable[list[Pair]]) -> pa.Table:
    """Count the captions that contain each pair. The result has the schema COUNTS."""
    counts = Counter(pair for pairs in caption_pairs for pair in pairs)
    first_nouns = [first for first, _ in counts]
    second_nouns = [second for _, second in counts]
    return pa.table([first_nouns, second_nouns, list(counts.values())], schema=COUNTS)


def add_counts(tables: Iterable[pa.Table]) -> pa.Table:
    totals = pa.concat_tables(tables).group_by(["first", "second"]).aggregate([("count", "sum")])
    return pa.table([totals["first"], totals["second"], totals["count_sum"]], schema=COUNTS)
