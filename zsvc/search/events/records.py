"""What the method receives, the sentences that it considers besides the inventory's, and what it returns."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor


@dataclass(frozen=True, eq=False)
class Item:
    id: str
    segment: int
    is_video: bool
    embedding: Tensor  # [width]: the mean of its frames' unit embeddings
    uri: str | None = None


@dataclass(frozen=True)
class Choice:
    caption: str
    origin: str  # "bank", or "generated" for any sentence of zsvc's own
    clip_score: float
    confidence: float
    sentences: list[dict[str, Any]] = field(repr=False)  # the best candidates, best first, as zsvc.schema.SENTENCE


@dataclass(frozen=True, eq=False)
class ExtraSentence:
    """A generated sentence, or one from a bank."""

    text: str  # formatted, with its prompt
    caption: str  # the same, or without its prompt when keep_prompt is false
    words: list[str]  # those that it votes with and is checked on
    evidence_words: list[str]  # those that it is evidence for: a generated sentence cannot confirm the rest itself
    vector: Tensor
    is_from_bank: bool = False
    is_candidate: bool = True
    log_prob: float | None = None

    @property
    def mean_log_prob(self) -> float:
        """For each word and the full stop."""
        return (self.log_prob or 0.0) / (len(self.words) + 1)
