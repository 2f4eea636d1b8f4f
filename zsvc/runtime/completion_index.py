"""Which items are complete, kept on local disk so that the driver's memory does not grow with the corpus."""

import json
import sqlite3
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import batched, groupby
from operator import itemgetter
from typing import Any, Self

import pyarrow as pa

from zsvc import schema
from zsvc.corpus import SOURCES, get_shard_url, join_uris
from zsvc.errors import ZsvcError
from zsvc.runtime.messages import Item, Source, format_span
from zsvc.store.files import redact
from zsvc.store.parts import MEMBERS, ItemWriter, Row

_TABLES = """
    PRAGMA journal_mode = OFF;
    PRAGMA cache_size = -32000;
    CREATE TABLE sources (id TEXT, uris TEXT, is_shard INT, start_s REAL, end_s REAL, fingerprint TEXT, metadata TEXT,
                          error TEXT, uri TEXT, span TEXT);
    -- Stored by any job, or failed in this one (row_count = 0).
    CREATE TABLE items (id TEXT PRIMARY KEY, uri TEXT, span TEXT, fingerprint TEXT, digest TEXT, metadata TEXT,
                        part TEXT, start_s REAL, is_legacy INT DEFAULT 0, is_foreign INT DEFAULT 0,
                        row_count INT, is_missing INT DEFAULT 0) WITHOUT ROWID;
    CREATE TABLE members (id TEXT PRIMARY KEY, refs TEXT, shard TEXT);
    CREATE INDEX members_by_shard ON members (shard);
    CREATE TABLE complete_shards (id TEXT PRIMARY KEY) WITHOUT ROWID;  -- they need not be read again in this job
    CREATE TABLE edits (id TEXT PRIMARY KEY, changes TEXT);  -- not yet applied to stored items; null removes one
"""
_SOURCE = "sources.id, uris, is_shard, sources.start_s, end_s, sources.fingerprint, sources.metadata, error"
_ITEM = (
    "items.id, items.uri, items.span, items.fingerprint, digest, items.metadata, "
    "part, items.start_s, is_legacy, is_foreign"
)
_PENDING = """
    CASE WHEN is_shard THEN id NOT IN (SELECT id FROM complete_shards) ELSE id NOT IN (SELECT id FROM items) END
"""


@dataclass
class StoredItem(Item):
    """An item that an earlier job stored."""

    part: str = ""
    start_s: float | None = None  # of its first segment
    is_legacy: bool = False  # stored without its span, fingerprint and digest
    is_foreign: bool = False  # from another input


def _iterate_rows(table: pa.Table | pa.RecordBatch, *names: str) -> Iterator[tuple[Any, ...]]:
    return zip(*(table[name].to_pylist() for name in names), strict=True)


def _make_source(row: tuple[Any, ...]) -> Source:
    id, uris, is_shard, *other_fields = row
    return Source(id, json.loads(uris), bool(is_shard), *other_fields)


class CompletionIndex:
    """An item is complete once it is stored, or has failed in this job."""

    def __init__(self) -> None:
        self._db = sqlite3.connect("")  # a temporary file that is deleted with the process
        self._db.executescript(_TABLES)
        self.stored_count = 0
        self.new_count = 0  # stored by this job
        self.failed_count = 0
        self.row_count = 0
        self.missing_count = 0
        self.has_redacted_uris = False
        self._source_counts: dict[str, tuple[int, int, int]] = {}  # by query: `total_changes` then, and the result

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self._db.close()
        if isinstance(error, sqlite3.OperationalError):
            raise ZsvcError(f"cannot keep the list of items in the temporary directory (TMPDIR): {error}") from None

    # The input.

    def add_sources(self, batches: Iterable[pa.RecordBatch]) -> None:
        def make_rows() -> Iterator[tuple[Any, ...]]:
            for batch in batches:
                for id, uris, is_shard, start_s, end_s, *other_fields in _iterate_rows(batch, *SOURCES.names):
                    uri = join_uris(uris)
                    if uri != uris[0] and not self.has_redacted_uris:
                        self.has_redacted_uris = uris != list(map(redact, uris))
                    span = format_span(start_s, end_s)
                    yield id, json.dumps(uris), is_shard, start_s, end_s, *other_fields, uri, span

        self._db.executemany("INSERT INTO sources VALUES (?,?,?,?,?,?,?,?,?,?)", make_rows())

    def count_sources(self, *, pending: bool = False) -> tuple[int, int]:
        """The number of single items and the number of shards."""
        query = f"SELECT total(NOT is_shard), total(is_shard) FROM sources WHERE {_PENDING if pending else 1}"
        cached = self._source_counts.get(query)
        if cached is None or cached[0] != self._db.total_changes:  # a million rows take seconds
            item_count, shard_count = self._db.execute(query).fetchone()
            cached = (self._db.total_changes, int(item_count), int(shard_count))
            self._source_counts[query] = cached
        return cached[1:]

    def iterate_pending(self) -> Iterator[Source]:
        for source in self._select_sources(_PENDING):
            if source.is_shard:
                query = "SELECT id FROM members JOIN items USING (id) WHERE shard = ? AND NOT is_missing"
                source.complete_ids = {id for (id,) in self._db.execute(query, (source.id,))}
            yield source

    def iterate_shards(self) -> Iterator[Source]:
        return self._select_sources("is_shard")

    def sample_uris(self, count: int) -> list[str]:
        """Spread evenly over the input."""
        step = max(1, sum(self.count_sources()) // count)
        query = "SELECT uris FROM sources WHERE rowid % ? = 0 AND error IS NULL LIMIT ?"
        return [get_shard_url(json.loads(uris)[0]) for (uris,) in self._db.execute(query, (step, count))]

    # Completion.

    def mark_complete(self, item: Item, row_count: int) -> None:
        """Record an item as stored in `row_count` rows, or with none as failed."""
        values = (item.id, item.uri, item.fingerprint, row_count)
        self._db.execute("INSERT INTO items (id, uri, fingerprint, row_count) VALUES (?,?,?,?)", values)
        if row_count:
            self.stored_count += 1
            self.new_count += 1
            self.row_count += row_count
        else:
            self.failed_count += 1

    def get_complete_uri(self, id: str) -> str | None:
        """None unless the item is complete. A missing one is not: another item may take its id."""
        return self._select_value("SELECT uri FROM items WHERE id = ? AND NOT is_missing", id)

    def remove_item(self, id: str) -> str | None:
        """Forget a stored item, if there is one, and return the name of its part."""
        row = self._db.execute("DELETE FROM items WHERE id = ? RETURNING part, row_count, is_missing", (id,)).fetchone()
        if row is None:
            return None
        part, row_count, is_missing = row
        self.stored_count -= 1
        self.row_count -= row_count
        self.missing_count -= is_missing
        return part

    # Shards.

    def add_member(self, member: Row) -> None:
        """`member` is a row of `schema.MEMBERS`."""
        references = json.dumps(member["references"]) if member["references"] else None
        self._db.execute("INSERT OR REPLACE INTO members VALUES (?,?,?)", (member["id"], references, member["shard"]))

    def mark_shard_complete(self, id: str) -> None:
        self._db.execute("INSERT OR IGNORE INTO complete_shards VALUES (?)", (id,))

    def is_shard_stored(self, id: str, fingerprint: str) -> bool:
        """Whether no item of the shard has failed or was read from another version of it."""
        query = """
            SELECT 1 FROM members JOIN items USING (id)
            WHERE shard = ? AND NOT is_missing AND NOT is_legacy AND (row_count = 0 OR fingerprint IS NOT ?)
        """
        return not self._select_value(query, id, fingerprint)

    def get_shard_id(self, item_id: str) -> str | None:
        return self._select_value("SELECT shard FROM members WHERE id = ?", item_id)

    def count_members(self) -> int:
        return self._select_value("SELECT count(*) FROM members")

    def iterate_member_references(self) -> Iterator[pa.Table]:
        cursor = self._db.execute("SELECT id, refs FROM members WHERE refs IS NOT NULL")
        for rows in batched(cursor, 50_000, strict=False):
            ids = [id for id, _ in rows]
            references = [json.loads(references) for _, references in rows]
            yield pa.table([ids, references], schema=schema.REFERENCES)

    # What earlier jobs stored, for `reconcile`.

    def add_stored_items(self, writer: ItemWriter) -> None:
        insert = """
            INSERT INTO items VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9 IS NULL, coalesce(?10, 0), 1, 0)
            ON CONFLICT DO UPDATE SET row_count = row_count + 1, start_s = min(start_s, excluded.start_s)
        """
        names = ("id", "uri", "span", "fingerprint", "digest", "metadata", "part", "start_s", "job_id", "is_foreign")
        for part, table in writer.read_stored_rows():
            table = table.append_column("part", pa.repeat(part, len(table)))
            self._db.executemany(insert, _iterate_rows(table, *names))
            self.row_count += len(table)
            members = table.filter(table["shard"].is_valid())
            self._db.executemany(
                "INSERT OR REPLACE INTO members VALUES (?,NULL,?)", _iterate_rows(members, "id", "shard")
            )
        self.stored_count = self._select_value("SELECT count(*) FROM items")
        for member in writer.read_rows(MEMBERS, schema.MEMBERS):
            self.add_member(member)

    def count_legacy_items(self) -> int:
        return self._select_value("SELECT count(*) FROM items WHERE is_legacy")

    def iterate_unconfirmed_items(self) -> Iterator[tuple[Source, StoredItem]]:
        """Single items that are stored, unless the listing alone shows that they are unchanged. Sorted by URI."""
        query = f"""
            SELECT {_SOURCE}, {_ITEM} FROM sources CROSS JOIN items USING (id)
            WHERE NOT is_shard AND NOT (
                error IS NULL AND sources.uri = items.uri AND sources.metadata IS items.metadata AND CASE
                    WHEN is_legacy THEN sources.span IS NULL AND coalesce(items.start_s, 0) = 0
                    ELSE sources.span IS items.span AND coalesce(sources.fingerprint = items.fingerprint, 0)
                END
            )
            ORDER BY sources.uri
        """
        field_count = len(SOURCES)
        for row in self._db.execute(query):
            yield _make_source(row[:field_count]), StoredItem(*row[field_count:])

    def get_stored_members(self, shard_id: str) -> list[StoredItem]:
        query = f"SELECT {_ITEM} FROM members JOIN items USING (id) WHERE shard = ?"
        return [StoredItem(*row) for row in self._db.execute(query, (shard_id,))]

    def forget_members_listed_singly(self) -> None:
        """An item that the input now lists by itself no longer belongs to the shard from which it was read."""
        if self.count_members():
            self._db.execute("DELETE FROM members WHERE id IN (SELECT id FROM sources WHERE NOT is_shard)")

    def mark_missing(self, id: str) -> None:
        self.missing_count += self._db.execute("UPDATE items SET is_missing = 1 WHERE id = ?", (id,)).rowcount

    def mark_unlisted_missing(self) -> None:
        """For the stored items of which the input lists neither the id nor the shard."""
        self.missing_count += self._db.execute("""
            UPDATE items SET is_missing = 1
            WHERE NOT is_foreign AND NOT is_missing AND id NOT IN (SELECT id FROM sources WHERE NOT is_shard)
                AND id NOT IN (SELECT id FROM members WHERE shard IN (SELECT id FROM sources WHERE is_shard))
        """).rowcount

    def iterate_missing(self) -> Iterator[StoredItem]:
        return (StoredItem(*row) for row in self._db.execute(f"SELECT {_ITEM} FROM items WHERE is_missing"))

    def get_missing_item(self, id: str) -> StoredItem | None:
        row = self._db.execute(f"SELECT {_ITEM} FROM items WHERE id = ? AND is_missing", (id,)).fetchone()
        return row and StoredItem(*row)

    def iterate_moved_ids(self) -> Iterator[str]:
        """Missing items whose file and span the input lists under another id, as after renumbering."""
        query = """
            SELECT DISTINCT items.id FROM items JOIN sources USING (uri)
            WHERE is_missing AND NOT is_shard AND items.id NOT IN (SELECT id FROM sources) AND CASE
                WHEN is_legacy THEN abs(coalesce(sources.start_s, 0) - coalesce(items.start_s, 0)) < 0.001
                ELSE sources.span IS items.span
            END
        """
        return (id for (id,) in self._db.execute(query))

    def add_edit(self, id: str, changes: Row | None) -> None:
        """The first edit of an item is kept."""
        self._db.execute("INSERT OR IGNORE INTO edits VALUES (?,?)", (id, changes and json.dumps(changes)))

    def has_edits(self) -> bool:
        return bool(self._select_value("SELECT 1 FROM edits"))

    def pop_edits(self) -> Iterator[tuple[str, dict[str, Row | None]]]:
        """Each part's edits. They are applied to this index once the consumer asks for the next part."""
        self._db.execute("CREATE TEMP TABLE sorted_edits AS SELECT part, id, changes FROM edits JOIN items USING (id)")
        cursor = self._db.execute("SELECT part, id, changes FROM sorted_edits ORDER BY part")
        for part, rows in groupby(cursor, key=itemgetter(0)):
            edits = {id: changes and json.loads(changes) for _, id, changes in rows}
            yield part, edits
            for id, changes in edits.items():
                if changes is None:
                    self.remove_item(id)
                else:
                    self._update_item(id, changes)
        self._db.executescript("DROP TABLE sorted_edits; DELETE FROM edits")

    def _update_item(self, id: str, changes: Row) -> None:
        self.missing_count -= self._select_value("SELECT is_missing FROM items WHERE id = ?", id)
        assignments = ", ".join(f"{column} = ?" for column in changes)
        self._db.execute(f"UPDATE items SET {assignments}, is_missing = 0 WHERE id = ?", (*changes.values(), id))

    def _select_sources(self, condition: str) -> Iterator[Source]:
        return map(_make_source, self._db.execute(f"SELECT {_SOURCE} FROM sources WHERE {condition}"))

    def _select_value(self, query: str, *arguments: object) -> Any:
        row = self._db.execute(query, arguments).fetchone()
        return row[0] if row else None
