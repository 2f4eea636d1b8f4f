"""Reads a stored caption bank."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from itertools import batched
from os import PathLike
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from zsvc.corpus import get_source_video
from zsvc.corpus.ids import make_match_key, split_span_suffix
from zsvc.errors import ZsvcError
from zsvc.settings import Settings
from zsvc.store import files
from zsvc.store.artifact import ArtifactFormat, OutputDirectory
from zsvc.text import split_words

if TYPE_CHECKING:
    import torch

    from zsvc.models.encoder import ImageTextEncoder
    from zsvc.search.bank import Bank

BANK_FORMAT = ArtifactFormat(
    kind="caption bank",
    manifest_name="bank.json",
    keys=("identity", "clip", "made_from", "split", "captions", "left_out", "without_source"),
    required_keys=("made_from",),  # an unfinished bank has no other key
)
CAPTIONS_FILE = "captions.parquet"
ITEMS_FILE = "items.parquet"
MAX_CAPTIONS = 2_000_000
MAX_WORDS = 60
_EMBEDDING_BATCH_SIZE = 2048
# People write the same short captions for different clips, but not all the same long ones.
_MIN_DISTINCTIVE_WORDS = 6
_MIN_LEAKED_WORDS = 12
_MIN_LEAKED_FRACTION = 0.8


def embed_captions(
    encoder: ImageTextEncoder, texts: Sequence[str], report_progress: Callable[[int], None] = lambda _: None
) -> torch.Tensor:
    """float16 [texts, width] on the CPU. `report_progress` receives the number of texts embedded so far."""
    import torch

    embeddings = torch.empty(len(texts), encoder.width, dtype=torch.float16)
    start = 0
    for batch in batched(texts, _EMBEDDING_BATCH_SIZE, strict=False):
        embeddings[start : start + len(batch)] = encoder.embed_texts([f"{text}." for text in batch]).cpu()
        start += len(batch)
        report_progress(start)
    return embeddings


class StoredBank:
    """A row of the bank is one occurrence of a caption, with the source video that it was written for."""

    def __init__(self, url: str | PathLike[str]) -> None:
        directory = OutputDirectory(url, BANK_FORMAT)
        self.url = directory.url
        self.display_url = directory.display_url
        self.info: dict[str, Any] = directory.read_manifest() or {}
        if "identity" not in self.info:
            raise ZsvcError(
                f"{self.display_url} is not a caption bank, or is unfinished. Make one with `zsvc bank CAPTIONS BANK`."
            )

    def describe(self, settings: Settings) -> dict[str, str]:
        """Its entry among a run's models."""
        return {"name": self.display_url, "revision": self.info["identity"]}

    def load(self, encoder: ImageTextEncoder) -> Bank:
        """The bank on `encoder`'s device. Text that another encoder embedded is embedded again, and cached on disk."""
        import torch

        from zsvc.models.cache import load_or_compute
        from zsvc.search.bank import Bank

        texts = self._captions["text"].to_pylist()
        if self.info["clip"]["revision"] in encoder.identity.split():
            column = self._read_table(CAPTIONS_FILE, ["embedding"])[0].combine_chunks()
            embeddings = torch.from_numpy(column.flatten().to_numpy().astype(np.float32)).view(len(column), -1)
        else:
            cache_key = ["bank", self.info["identity"]]
            embeddings = load_or_compute(encoder.identity, cache_key, lambda: embed_captions(encoder, texts)).float()
        text_indices = torch.tensor(pc.list_parent_indices(self._captions["sources"].combine_chunks()).to_numpy())
        return Bank(texts, embeddings.to(encoder.device), text_indices.to(encoder.device), self._find_hidden_rows)

    def find_leaked_ids(self, items: Iterable[tuple[str, Sequence[str]]]) -> list[str]:
        """The ids whose references the bank holds under another source or none, so that the search could see them."""
        sources_by_text: dict[str, set[str | None]] = defaultdict(set)
        for row in self._captions.to_pylist():
            sources_by_text[" ".join(split_words(row["text"]))].update(row["sources"])
        leaked_ids = []
        for id, references in items:
            word_lists = map(split_words, references)
            texts = {" ".join(words) for words in word_lists if _MIN_DISTINCTIVE_WORDS <= len(words) <= MAX_WORDS}
            hidden_sources = self._find_hidden_sources(id)
            visible_count = sum(bool(sources_by_text.get(text, set()) - hidden_sources) for text in texts)
            word_count = sum(len(text.split()) for text in texts)
            if word_count >= _MIN_LEAKED_WORDS and visible_count > _MIN_LEAKED_FRACTION * len(texts):
                leaked_ids.append(id)
        return leaked_ids

    def _find_hidden_sources(self, id: str) -> set[str]:
        """Every source video that the item may come from: hiding too much is harmless, and too little is a leak."""
        file_name, _ = split_span_suffix(files.redact(id))
        sources = {get_source_video(id)}
        is_known_file = sources <= self._rows_by_source.keys()
        for name, source in self._items_by_stem.get(make_match_key(file_name), ()):
            is_row_number = is_known_file and name.isdecimal() and name != file_name  # the row 1 is not `1.jpg`
            if not is_row_number:
                sources.add(source)
        return sources

    def _find_hidden_rows(self, id: str) -> list[int]:
        return [row for source in self._find_hidden_sources(id) for row in self._rows_by_source.get(source, ())]

    @cached_property
    def _captions(self) -> pa.Table:
        return self._read_table(CAPTIONS_FILE, ["text", "sources"])

    @cached_property
    def _items_by_stem(self) -> dict[str, set[tuple[str, str]]]:
        """Match key -> (name without a span suffix, source video)."""
        items = defaultdict(set)
        for row in self._read_table(ITEMS_FILE, ["id", "source"]).to_pylist():
            file_name, _ = split_span_suffix(files.redact(row["id"]))
            items[make_match_key(file_name)].add((file_name, row["source"]))
        return items

    @cached_property
    def _rows_by_source(self) -> dict[str, list[int]]:
        rows = defaultdict(list)
        for row, source in enumerate(pc.list_flatten(self._captions["sources"]).to_pylist()):
            rows[source].append(row)
        return rows

    def _read_table(self, name: str, columns: list[str]) -> pa.Table:
        url = files.join(self.url, name)
        with files.translate_errors("read", url), files.open_read(url) as file:
            try:
                return pq.read_table(file, columns=columns)
            except pa.ArrowInvalid:
                raise ZsvcError(f"{files.redact(url)} is corrupt. Make the bank again.") from None
