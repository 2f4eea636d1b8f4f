"""Samples the caption rows that the report shows as cards."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from zsvc.corpus import References
from zsvc.corpus.ids import make_match_key
from zsvc.errors import ZsvcError
from zsvc.export.run_tables import CaptionReader
from zsvc.store import files
from zsvc.store.run import Run

CARDS_PER_FLAG_EXAMPLE = 30  # of 300 cards, up to 10 are reserved for each flag

type Card = dict[str, Any]  # a caption row, with `group`, `scores` and `chosen_sentence`


def sample_rows(scores: np.ndarray, flag_masks: Iterable[np.ndarray], max_count: int) -> dict[int, str]:
    """Row indices and their groups: examples of each flag, then equally many best, worst and random rows."""
    if len(scores) <= max_count:
        return dict.fromkeys(range(len(scores)), "")
    rng = np.random.default_rng(0)
    is_available = np.ones(len(scores), dtype=bool)
    groups: dict[int, str] = {}

    def add_group(name: str, candidates: np.ndarray, count: int) -> None:
        indices = candidates[is_available[candidates]][:count]
        is_available[indices] = False
        groups.update(dict.fromkeys(indices.tolist(), name))

    shuffled = rng.permutation(len(scores))
    for flag_mask in flag_masks:
        add_group("flagged", shuffled[flag_mask[shuffled]], max_count // CARDS_PER_FLAG_EXAMPLE)
    ascending = np.argsort(scores, kind="stable")[: np.count_nonzero(~np.isnan(scores))]  # NaN sorts last
    group_size = (max_count - len(groups)) // 3
    add_group("best", ascending[::-1], group_size)
    add_group("worst", ascending, group_size)
    add_group("random", shuffled, max_count - len(groups))
    return groups


def read_cards(captions: CaptionReader, groups: Mapping[int, str], scores: Mapping[str, np.ndarray]) -> list[Card]:
    """The rows in `groups`, in the run's order. `scores` has one value for each row of the run."""
    row_indices = np.array(sorted(groups), dtype=np.intp)
    cards = [row for part in captions.iter_rows(row_indices, captions.schema.names) for row in part.to_pylist()]
    for index, card in zip(sorted(groups), cards, strict=True):
        card["group"] = groups[index]
        card["scores"] = {
            name: round(float(values[index]), 6) for name, values in scores.items() if np.isfinite(values[index])
        }
        card["caption"] = card["caption"] or ""
        card["flags"] = card["flags"] or []
        card["sentences"] = card["sentences"] or []
        card["chosen_sentence"] = _find_chosen_sentence(card)
    return cards


def _find_chosen_sentence(card: Card) -> int | None:
    """The index of the sentence that became the caption, which may lack its prompt and differ in punctuation."""
    caption = card["caption"].casefold().strip(" .")
    score_distances = {
        index: abs((sentence["clip_score"] or 0) - (card["clip_score"] or 0))
        for index, sentence in enumerate(card["sentences"])
        if caption and caption in (sentence["text"] or "").casefold()
    }
    return min(score_distances, key=score_distances.__getitem__, default=None)


def read_stored_references(run: Run, item_ids: Iterable[str]) -> References:
    """Only the references that could belong to `item_ids`: the run's file may cover millions of items."""
    references: dict[str, list[str]] = {}
    match_keys = set(map(make_match_key, item_ids))
    if match_keys and (url := run.references_url):
        try:
            with files.open_read(url) as stream:
                for batch in pq.ParquetFile(stream).iter_batches(8192, columns=["id", "references"]):
                    for index, item_id in enumerate(batch["id"].to_pylist()):
                        if make_match_key(item_id) in match_keys:
                            references[item_id] = batch["references"][index].as_py()
        except pa.ArrowException as error:
            raise ZsvcError(files.redact(f"cannot read {url}: {error}")) from None
    return References(references)
