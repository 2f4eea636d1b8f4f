"""Builds a caption bank, in one process and without Ray."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterable
from os import PathLike

import pyarrow as pa
import pyarrow.parquet as pq

from zsvc.bank.stored import BANK_FORMAT, CAPTIONS_FILE, ITEMS_FILE, MAX_CAPTIONS, MAX_WORDS, StoredBank, embed_captions
from zsvc.corpus import References
from zsvc.corpus.captions import load_captions_or_references, pair_with_sources
from zsvc.corpus.columns import TableOptions
from zsvc.errors import ZsvcError
from zsvc.models.catalog import fetch_clip_files
from zsvc.runtime.progress import Progress
from zsvc.settings import Settings
from zsvc.settings.load import load_settings
from zsvc.store import files
from zsvc.store.artifact import OutputDirectory
from zsvc.store.retry import RetryPolicy, use_retry_policy
from zsvc.text import split_words

_ITEMS = pa.schema({"id": pa.string(), "source": pa.string()})


def build_bank(
    captions: str | PathLike[str], bank: str | PathLike[str], settings: Settings | None = None
) -> StoredBank:
    """Embed the captions of any annotations, table or text file into the new directory `bank`."""
    settings = settings or load_settings()
    with use_retry_policy(RetryPolicy(settings.store_patience_s)):
        directory = OutputDirectory(bank, BANK_FORMAT)
        with directory.lock() as stored_manifest:
            if stored_manifest and "identity" in stored_manifest:
                raise ZsvcError(f"{directory.display_url} is not empty: it holds a bank. Choose a new directory.")
            _write_bank(directory, str(captions), settings)
        return StoredBank(directory.url)


def _write_bank(directory: OutputDirectory, url: str, settings: Settings) -> None:
    captions = load_captions_or_references(url, settings.split, TableOptions.from_settings(settings))
    pairs = pair_with_sources(captions)
    if len(pairs) > MAX_CAPTIONS:
        raise ZsvcError(f"A bank holds up to {MAX_CAPTIONS:,} captions, and {files.redact(url)} has {len(pairs):,}.")
    sources_by_text = _group_usable_captions(pairs)
    if not sources_by_text:
        raise ZsvcError(f"{files.redact(url)} holds no caption of 2 to {MAX_WORDS} words without blocked words.")
    sources_by_id = _map_ids_to_sources(captions) if isinstance(captions, References) else {}
    captions_table = pa.table(
        {
            "text": list(sources_by_text),
            "sources": pa.array(sources_by_text.values(), pa.list_(pa.string())),
            "embedding": _embed_texts(list(sources_by_text), settings),
        }
    )
    items_table = pa.table([list(sources_by_id), list(sources_by_id.values())], schema=_ITEMS)

    # This manifest marks the files as zsvc's, so that a second attempt may overwrite them. It does not open as a bank.
    manifest = {"made_from": files.make_absolute(url)}
    directory.write_manifest(manifest)
    for name, table in ((ITEMS_FILE, items_table), (CAPTIONS_FILE, captions_table)):
        with directory.open_write(name) as stream:
            pq.write_table(table, stream)

    encoder_files = fetch_clip_files(settings.clip_model)
    contents = json.dumps([encoder_files.revision, sources_by_text, sources_by_id])
    caption_count = sum(map(len, sources_by_text.values()))
    directory.write_manifest(
        {
            **manifest,
            "identity": f"sha256:{hashlib.sha256(contents.encode()).hexdigest()[:40]}",
            "clip": {"name": encoder_files.name, "revision": encoder_files.revision},
            "split": settings.split,
            "captions": caption_count,
            "left_out": len(pairs) - caption_count,
            "without_source": sum(sources.count(None) for sources in sources_by_text.values()),
        }
    )


def _group_usable_captions(pairs: Iterable[tuple[str, str | None]]) -> dict[str, list[str | None]]:
    """Each distinct caption, in lower case and without its full stop, with the source of each occurrence."""
    from zsvc.search.events.lexicon import list_offensive_words

    blocked_words = list_offensive_words()
    sources_by_text = defaultdict(list)
    for text, source in pairs:
        words = split_words(text)
        if 2 <= len(words) <= MAX_WORDS and blocked_words.isdisjoint(words):
            sources_by_text[" ".join(text.lower().split()).rstrip(". ")].append(source)
    return dict(sorted(sources_by_text.items()))


def _map_ids_to_sources(references: References) -> dict[str, str]:
    names = sorted({*references.listed, *references.aliases, *references.sources})
    return {name: references.source_video(name) for name in names}


def _embed_texts(texts: list[str], settings: Settings) -> pa.Array:
    from zsvc.models.encoders import load_encoder
    from zsvc.models.transfer import choose_device

    encoder = load_encoder(settings.clip_model, choose_device(settings.device), settings.precision)
    with Progress("Embedded") as progress:
        embeddings = embed_captions(encoder, texts, lambda count: progress.update(count, len(texts)))
    return pa.FixedSizeListArray.from_arrays(embeddings.numpy().ravel(), encoder.width)
