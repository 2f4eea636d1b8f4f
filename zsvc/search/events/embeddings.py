"""The embeddings of the inventory's texts: those shipped for the default encoder, or else computed once and cached."""

import hashlib
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import batched
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor
from torch.nn.functional import normalize

from zsvc.models.cache import load_or_compute
from zsvc.models.encoder import ImageTextEncoder
from zsvc.search.events.inventory import DATA_DIRECTORY

SHIPPED_PATH = Path(str(DATA_DIRECTORY / "embeddings.safetensors"))
_CHUNK_SIZE = 1024

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class InventoryEmbeddings:
    revision: str  # of the encoder
    text_hashes: Tensor  # int64 [texts]
    vectors: Tensor  # int8 [texts, width], each scaled to its own largest element
    mean_frames: Tensor  # [2, width]: the mean embedding of unlabelled images, then of videos

    @classmethod
    def read(cls, path: Path) -> "InventoryEmbeddings":
        with safe_open(path, "pt") as file:
            return cls(file.metadata()["revision"], *map(file.get_tensor, ("text_hashes", "vectors", "mean_frames")))

    @classmethod
    def from_vectors(
        cls, revision: str, texts: Sequence[str], vectors: Tensor, mean_frames: Tensor
    ) -> "InventoryEmbeddings":
        quantized = (127 * vectors / vectors.abs().amax(dim=1, keepdim=True)).round().to(torch.int8)
        return cls(revision, torch.tensor(list(map(hash_text, texts))), quantized, mean_frames)

    def write(self, path: Path) -> None:
        tensors = {"text_hashes": self.text_hashes, "vectors": self.vectors, "mean_frames": self.mean_frames}
        save_file(tensors, path, {"revision": self.revision})

    def find_rows(self, texts: Sequence[str]) -> list[int | None]:
        rows = {text_hash: row for row, text_hash in enumerate(self.text_hashes.tolist())}
        return [rows.get(hash_text(text)) for text in texts]


def hash_text(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:7])


@cache
def load_shipped_embeddings() -> InventoryEmbeddings:
    return InventoryEmbeddings.read(SHIPPED_PATH)


def _is_default_encoder(encoder: ImageTextEncoder) -> bool:
    return encoder.identity.partition(" ")[0] == load_shipped_embeddings().revision


def load_mean_frames(encoder: ImageTextEncoder) -> Tensor:
    """[2, width], for images and for videos. It is zero for an encoder whose means were never measured."""
    if not _is_default_encoder(encoder):
        return torch.zeros(2, encoder.width, device=encoder.device)
    return load_shipped_embeddings().mean_frames.to(encoder.device)


def load_text_embeddings(encoder: ImageTextEncoder, texts: Sequence[str]) -> Tensor:
    """Unit vectors [texts, width] on the CPU. Only the texts that are not shipped are embedded."""
    vectors = torch.empty(len(texts), encoder.width)
    missing = list(range(len(texts)))
    if _is_default_encoder(encoder):
        shipped = load_shipped_embeddings()
        rows = shipped.find_rows(texts)
        missing = [index for index, row in enumerate(rows) if row is None]
        vectors = normalize(shipped.vectors[[row or 0 for row in rows]].float())
    if missing:
        missing_texts = [texts[index] for index in missing]
        computed = load_or_compute(encoder.identity, missing_texts, lambda: _embed_texts(encoder, missing_texts))
        vectors[missing] = computed.float()
    return vectors


def _embed_texts(encoder: ImageTextEncoder, texts: Sequence[str]) -> Tensor:
    logger.info("Embedding %d inventory texts with this encoder. They are cached for later jobs.", len(texts))
    return torch.cat([encoder.embed_texts(chunk).half().cpu() for chunk in batched(texts, _CHUNK_SIZE)])
