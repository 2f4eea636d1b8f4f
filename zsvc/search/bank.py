"""Finds the captions in a bank that are nearest to an item, leaving out those written for its own source video."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from zsvc.models.transfer import to_device, to_host


class Bank:
    """A text that was written several times has that many rows, and one vector."""

    def __init__(
        self,
        texts: Sequence[str],
        vectors: Tensor,
        text_of_row: Tensor,
        find_hidden_rows: Callable[[str], Sequence[int]],
    ) -> None:
        """`find_hidden_rows` returns the rows that an item, named by its id or its location, must not see."""
        self.texts = texts
        self._vectors = vectors
        self._text_of_row = text_of_row
        self._find_hidden_rows = find_hidden_rows

    def find_nearest(self, id: str, query: Tensor, count: int, uri: str | None = None) -> tuple[list[str], Tensor]:
        """The texts of the nearest `count` rows, nearest first, and their vectors."""
        hidden = {row for name in (id, uri) if name for row in self._find_hidden_rows(name)}
        hidden_rows = to_device(np.array(list(hidden), np.int64), query.device)
        scores = (self._vectors @ query)[self._text_of_row].index_fill_(0, hidden_rows, -torch.inf)
        rows = scores.topk(min(count, len(scores) - len(hidden_rows))).indices
        text_indices = self._text_of_row[rows]
        return [self.texts[index] for index in to_host(text_indices)], self._vectors[text_indices]
