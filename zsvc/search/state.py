"""A search's request, its state on the host, and its result."""

import hashlib
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor


@dataclass(frozen=True, eq=False)
class SearchRequest:
    id: str
    keyframes: Tensor  # unit CLIP embeddings [keyframes, width]
    is_video: bool = True
    segment: int = 0


@dataclass(slots=True)
class Sentence:
    """A finished or partial sentence."""

    prompt: str
    context: list[int]  # the language model's tokens: the start token, the prompt, then the generated tokens
    text: str  # including the prompt
    token_count: int = 0  # generated tokens
    log_prob: float = 0.0  # of the generated tokens, under the unconditioned language model

    def append(self, token: int, text: str, log_prob: float) -> None:
        self.context.append(token)
        self.text += text
        self.token_count += 1
        self.log_prob += log_prob


@dataclass(eq=False, slots=True)
class SearchState:
    """One item in the batch. The last of its sentences is the one being generated."""

    request: SearchRequest
    generator: np.random.Generator
    sentences: list[Sentence] = field(default_factory=list)
    finished: bool = False

    @classmethod
    def from_request(cls, request: SearchRequest, seed: int) -> "SearchState":
        return cls(request, make_item_generator(seed, request.id, request.segment))


def make_item_generator(seed: int, id: str, segment: int) -> np.random.Generator:
    """It depends only on `seed` and the item, so a caption does not depend on scheduling."""
    digest = hashlib.sha256(f"{seed}/{segment}/{id}".encode(errors="surrogatepass")).digest()
    return np.random.default_rng(int.from_bytes(digest))


@dataclass(frozen=True)
class SearchResult:
    caption: str
    origin: str  # "generated" or "bank"
    clip_score: float
    sentences: list[dict[str, str | int | float]]  # as zsvc.schema.SENTENCE
