"""Turns a ranking on the device into each item's caption and runners-up."""

from collections.abc import Sequence
from functools import partial
from itertools import starmap

import numpy as np
import torch

from zsvc.models.transfer import HostTransfer
from zsvc.search.clip_scorer import CLIP_SCORE_SCALE
from zsvc.search.events.index import EventIndex
from zsvc.search.events.lexicon import drop_auxiliary, format_sentence
from zsvc.search.events.ranking import Ranking
from zsvc.search.events.records import Choice, ExtraSentence, Item
from zsvc.settings import Settings


class PendingChoices:
    """Creating it does not wait for the device, so a GPU can embed later items while `wait` runs on the host."""

    def __init__(
        self,
        index: EventIndex,
        settings: Settings,
        items: Sequence[Item],
        extras: Sequence[Sequence[ExtraSentence]],
        ranking: Ranking,
    ) -> None:
        self._choose_caption = partial(_choose_caption, index.texts, settings)
        self._items = items
        self._extras = extras
        embeddings = torch.stack([item.embedding for item in items])
        clip_scores = CLIP_SCORE_SCALE * (ranking.vectors @ embeddings[:, :, None])[:, :, 0]
        self._pools = HostTransfer(ranking.pool)
        self._figures = HostTransfer(torch.stack([ranking.utility, clip_scores, ranking.confidence], dim=1))

    def wait(self) -> list[Choice]:
        rows = zip(self._items, self._extras, self._pools.wait(), self._figures.wait(), strict=True)
        return list(starmap(self._choose_caption, rows))


def _choose_caption(
    inventory_texts: Sequence[str],
    settings: Settings,
    item: Item,
    extras: Sequence[ExtraSentence],
    pool: np.ndarray,
    figures: np.ndarray,
) -> Choice:
    """The candidates are numbered as in `Ranking`: those of `pool`, then `extras`."""
    utility, clip_scores, confidence = figures
    keys = _make_sort_keys(settings, utility, clip_scores, extras, len(pool))
    columns = (-keys).argsort(kind="stable")[: settings.sentences]
    columns = columns[keys[columns] > -np.inf]
    records = []
    for column, clip_score in zip(columns.tolist(), clip_scores[columns].tolist(), strict=True):
        if column < len(pool):
            text = inventory_texts[pool[column]]
            text = format_sentence(text if item.is_video else drop_auxiliary(text))
            log_prob = None
        else:
            text = extras[column - len(pool)].text
            log_prob = extras[column - len(pool)].log_prob
        records.append({"text": text, "tokens": len(text.split()), "clip_score": clip_score, "log_prob": log_prob})
    best = int(columns[0])
    extra = extras[best - len(pool)] if best >= len(pool) else None
    return Choice(
        caption=extra.caption if extra else str(records[0]["text"]),
        origin="bank" if extra and extra.is_from_bank else "generated",
        clip_score=float(clip_scores[best]),
        confidence=float(confidence[best]),
        sentences=records,
    )


def _make_sort_keys(
    settings: Settings, utility: np.ndarray, clip_scores: np.ndarray, extras: Sequence[ExtraSentence], pool_size: int
) -> np.ndarray:
    """One item's candidates by the setting `choose_by`, with −inf for those that may not be its caption."""
    extra_columns = slice(pool_size, pool_size + len(extras))
    is_candidate = utility > -np.inf
    is_candidate[extra_columns] = [extra.is_candidate for extra in extras]
    if settings.must_generate:
        is_candidate[:pool_size] = False
    keys = np.maximum(clip_scores if settings.choose_by == "clip" else utility, -1e6)
    if settings.choose_by == "perplexity":
        keys[extra_columns] = [extra.mean_log_prob for extra in extras]
    return np.where(is_candidate, keys, -np.inf)
