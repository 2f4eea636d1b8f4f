"""An opened input: its sources, its own references and its metadata types."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import batched
from operator import attrgetter

import pyarrow as pa

from zsvc.corpus.ids import format_names, format_span_suffix
from zsvc.corpus.references import References
from zsvc.corpus.shard_item import join_uris
from zsvc.corpus.spool import Spool
from zsvc.corpus.tables import BATCH_ROWS

SOURCES = pa.schema(
    [
        ("id", pa.string()),
        ("uris", pa.list_(pa.string())),  # several for an image set. A shard's is for `read_shard`
        ("is_shard", pa.bool_()),
        ("start_s", pa.float64()),
        ("end_s", pa.float64()),
        ("fingerprint", pa.string()),  # `make_fingerprint` of the listing entry; null for manifest rows
        ("metadata", pa.string()),  # a JSON object of the row's other columns, redacted; null without any
        ("error", pa.string()),  # why the row cannot be read; its `uris` may then be a placeholder, but is never empty
    ]
)


@dataclass
class SourceRow:
    """A row of SOURCES."""

    id: str
    uris: list[str]
    is_shard: bool = False
    start_s: float | None = None
    end_s: float | None = None
    fingerprint: str | None = None
    metadata: str | None = None
    error: str | None = None


def spool_sources(rows: Iterable[SourceRow]) -> Spool:
    spool = Spool()
    for batch in batched(map(attrgetter(*SOURCES.names), rows), BATCH_ROWS, strict=False):
        spool.add(pa.record_batch(list(map(list, zip(*batch, strict=True))), schema=SOURCES))
    return spool


@dataclass
class Corpus:
    batches: Callable[[], Iterator[pa.RecordBatch]]  # of SOURCES; each call starts again
    captions: References | Iterable[pa.RecordBatch] = ()  # of REFERENCES; items in shards carry their own
    expected: int | None = None  # the number of items that a manifest or a dataset's split lists
    missing: list[str] = field(default_factory=list)  # the listed ids that have no file
    ignored: Counter[str] = field(default_factory=Counter)  # other files, by extension
    metadata_schema: pa.Schema = field(default_factory=lambda: pa.schema([]))  # of the `metadata` objects, where known

    def load_references(self) -> References | None:
        """The input's own references, in memory."""
        if isinstance(self.captions, References):
            return self.captions
        rows = (row for batch in self.captions for row in zip(*batch.to_pydict().values(), strict=True))
        return References(dict(rows)) or None

    def iterate_reference_tables(self, given: References | None = None) -> Iterator[pa.Table]:
        """`given`, or else the input's own references, as tables in which each id of this input finds its own."""
        if given:
            yield self.pair_references(given).to_table()
        elif isinstance(self.captions, References):
            yield self.captions.to_table()
        else:
            yield from map(pa.table, self.captions)

    def pair_references(self, given: References) -> References:
        """`given` without aliases, such that an item's id alone finds what its id and its location find in `given`."""
        ids = []
        locations = []
        has_shards = False
        for batch in self.batches():
            has_shards |= batch["is_shard"].true_count > 0
            for row in batch.select(["id", "uris", "is_shard", "start_s", "end_s"]).to_pylist():
                if not row["is_shard"]:
                    ids.append(row["id"])
                    locations.append(join_uris(row["uris"]) + format_span_suffix(row["start_s"], row["end_s"]))
        keys = given.match_keys(ids, locations)
        captions_by_id = {id: [] if key is None else given.listed[key] for id, key in zip(ids, keys, strict=True)}

        def name_by_path(entry_keys: Iterable[str]) -> dict[str, list[str]]:
            listed = {}
            for key in entry_keys:
                listed[given.paths.get(key, key)] = given.listed[key]
                if has_shards:  # their items are not listed yet, and may have either name
                    listed[key] = given.listed[key]
            return listed

        references = References(name_by_path(given.listed))
        if all((references.get(id) or []) == captions for id, captions in captions_by_id.items()):
            return references
        matched_keys = set(keys)
        return References(name_by_path(key for key in given.listed if key not in matched_keys) | captions_by_id)

    def get_notes(self) -> list[str]:
        """What to tell the user about the input."""
        notes = []
        if self.expected is not None:
            counts = f"Expected {self.expected:,} items and found {self.expected - len(self.missing):,}."
            notes.append(counts + (f" Missing: {format_names(self.missing, 3)}." if self.missing else ""))
        if self.ignored:
            kinds = format_names([f"{count:,} {kind}" for kind, count in self.ignored.most_common()], 5)
            notes.append(f"Ignored files that are not videos, images or shards: {kinds}.")
        return notes
