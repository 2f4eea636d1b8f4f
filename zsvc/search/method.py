"""The interface between the engine and a decoding method."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from zsvc.search.clip_scorer import ClipScorer
from zsvc.search.state import SearchState


class Method(Protocol):
    """Generates sentences for a batch of rows. Row i of a step is stored in slot i of the method's state."""

    scorer: ClipScorer
    row_bytes: int  # the approximate memory of one slot

    def allocate(self, capacity: int) -> None:
        """Allocate `capacity` slots, discarding any earlier state."""

    def admit(self, slot: int, row: SearchState) -> None:
        """Initialize `slot` for a new row."""

    def move(self, source: int, target: int) -> None:
        """Copy slot `source` over slot `target`."""

    def step(self, rows: Sequence[SearchState]) -> None:
        """Advance every row by one token, and set `finished` on the rows that are complete."""

    def list_scored_texts(self, row: SearchState) -> list[str]:
        """The texts of a finished row that need a CLIP score: its sentences and every possible caption."""

    def choose_caption(self, row: SearchState, clip_scores: Mapping[str, float]) -> str: ...
