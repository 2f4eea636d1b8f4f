"""Opens a run directory as an input, whose items are captioned again from their stored embeddings."""

import json
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from zsvc import schema
from zsvc.corpus.corpus import Corpus, SourceRow, spool_sources
from zsvc.corpus.listing import is_directory, is_pattern
from zsvc.corpus.opening import is_web, translate_read_errors
from zsvc.corpus.shard_item import split_uris
from zsvc.corpus.spool import Spool
from zsvc.errors import ZsvcError
from zsvc.store import files
from zsvc.store.parts import EMPTY_PART, conform_table, read_part
from zsvc.store.run import Run
from zsvc.store.threads import map_concurrently

_ITEM_COLUMNS = pa.schema([*map(schema.CAPTIONS.field, ("id", "uri", "metadata")), *schema.CONTENT])


class StoredVersion(NamedTuple):
    """The part that holds an item, and what the item was made from. Its encoding is the source's `fingerprint`."""

    part: str
    fingerprint: str | None
    digest: str | None

    def encode(self) -> str:
        return json.dumps(self)

    @classmethod
    def from_source(cls, source: SourceRow) -> StoredVersion:
        return cls(*json.loads(source.fingerprint or ""))


def find_source_run(input: str) -> Run | None:
    """The run that `input` names, or None for any other kind of input."""
    if not input.strip() or is_web(input) or is_pattern(input) or not is_directory(input):
        return None
    return Run.find(input)


def open_stored_run(run: Run) -> Corpus:
    """The sources name the original media, which is never read. Those of one part are adjacent."""
    display_url = files.redact(run.url)
    if not set(run.list_parts("embeddings")) - {EMPTY_PART}:
        raise ZsvcError(f"{display_url} is a run that holds no embeddings. Caption its input instead.")
    sources = spool_sources(_iterate_sources(run))
    references = Spool()
    if url := run.references_url:
        with translate_read_errors(url), files.open_read(url) as file:
            for batch in pq.ParquetFile(file).iter_batches(use_threads=False):
                references.add(batch)
    return Corpus(sources.__iter__, references, metadata_schema=run.metadata_schema)


def _iterate_sources(run: Run) -> Iterator[SourceRow]:
    for sources in map_concurrently(partial(_read_sources, run), run.list_parts("captions")):
        yield from sources


def _read_sources(run: Run, part: str) -> list[SourceRow]:
    table = conform_table(read_part(files.join(run.url, "captions", part), _ITEM_COLUMNS.names), _ITEM_COLUMNS)
    row_by_id = {row["id"]: row for row in table.to_pylist()}  # these columns are equal in an item's segments
    sources = []
    for id, row in row_by_id.items():
        start_text, _, end_text = (row["span"] or "").partition(",")
        source = SourceRow(
            id,
            split_uris(row["uri"]),
            start_s=float(start_text) if start_text else None,
            end_s=float(end_text) if end_text else None,
            fingerprint=StoredVersion(part, row["fingerprint"], row["digest"]).encode(),
            metadata=row["metadata"],
        )
        sources.append(source)
    return sources
