"""Before a resume does any work, brings the stored items in line with the input as it is now.

A changed item is removed from its part, and is then pending like any new item. Replacing a part is atomic on every
store, so whenever the job is killed, each item is stored whole or not at all, and never twice.
"""

import hashlib
import logging
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import batched, chain

from zsvc import schema
from zsvc.corpus import join_uris, read_shard
from zsvc.corpus.ids import is_media
from zsvc.corpus.run_media import open_content
from zsvc.corpus.s3_listing import FINGERPRINT_BATCH_SIZE, add_listed_fingerprints
from zsvc.errors import ItemError, ZsvcError
from zsvc.runtime.actors import describe_shard_item, get_shard_fingerprint
from zsvc.runtime.completion_index import CompletionIndex, StoredItem
from zsvc.runtime.messages import Item, Source, format_span
from zsvc.settings import Settings
from zsvc.store import files
from zsvc.store.parts import MEMBERS, SHARDS, ItemWriter, Row, apply_edits
from zsvc.store.threads import map_concurrently
from zsvc.store.urls import strip_queries

logger = logging.getLogger(__name__)

CHECK_THREAD_COUNT = 32  # a check is mostly one request's latency
ITEMS_PER_CHECK = 16
SHARD_THREAD_COUNT = 4
TIME_TOLERANCE_S = 1e-3


class Difference(Enum):
    CHANGED = auto()
    MISSING = auto()


type SourceComparison = Callable[[Source, StoredItem], Difference | Row]


@dataclass
class _ShardState:
    source: Source
    members: list[StoredItem]
    fingerprint: str | None = None
    is_readable: bool = True
    items: list[tuple[Item, list[str]]] | None = None  # with their references; None unless the shard had to be read
    is_whole: bool = True


@dataclass
class Reconciler:
    writer: ItemWriter
    index: CompletionIndex
    settings: Settings
    compare_source: SourceComparison
    reads_media: bool
    changed_count: int = 0
    _finished_shards: dict[str, str | None] = field(default_factory=dict)  # id: fingerprint
    _confirmed_shard_ids: set[str] = field(default_factory=set)  # those whose record is still true
    _new_finished_shards: list[Row] = field(default_factory=list)

    def run(self) -> None:
        records = self.writer.read_rows(SHARDS, schema.FINISHED_SHARDS)
        self._finished_shards = {record["id"]: record["fingerprint"] for record in records}
        if self.index.stored_count:
            self.index.forget_members_listed_singly()
            self._check_single_items()
            self._check_shards()
            self.index.mark_unlisted_missing()
            if self.index.missing_count:
                self._find_moved_items()

        # A shard's record goes before any of its items does, and is written after the last of them.
        self._remove_outdated_shard_records()
        if self.index.has_edits() or any(self.index.count_sources(pending=True)):
            self.writer.upgrade_parts()
        for part, edits in self.index.pop_edits():
            self.writer.edit_items(part, edits)
        self.writer.write_rows(SHARDS, self._new_finished_shards, schema.FINISHED_SHARDS)

    def _record_difference(self, stored: StoredItem, uri: str, difference: Difference | Row) -> None:
        if stored.is_foreign:
            if difference is Difference.CHANGED:
                raise ZsvcError(
                    f"duplicate id {stored.id!r}: {self.writer.directory.display_url} holds it for {stored.uri}, "
                    f"from another input, and {uri} is different media. Give each item its own id, or choose a new "
                    "directory."
                )
        elif difference is Difference.MISSING:
            self.index.mark_missing(stored.id)
        elif difference is Difference.CHANGED:
            logger.debug("%s has changed", stored.id)
            self.changed_count += 1
            self.index.add_edit(stored.id, None)
        elif difference:
            self.index.add_edit(stored.id, difference)

    def _check_single_items(self) -> None:
        def compare_batch(
            pairs: tuple[tuple[Source, StoredItem], ...],
        ) -> list[tuple[StoredItem, str, Difference | Row]]:
            return [(stored, join_uris(source.uris), self.compare_source(source, stored)) for source, stored in pairs]

        batches = batched(self._iterate_unconfirmed_items(), ITEMS_PER_CHECK, strict=False)
        for result in chain.from_iterable(map_concurrently(compare_batch, batches, CHECK_THREAD_COUNT)):
            self._record_difference(*result)

    def _iterate_unconfirmed_items(self) -> Iterator[tuple[Source, StoredItem]]:
        """A manifest has no fingerprints. Where a listing gives them, an unchanged file needs no request of its own."""
        for pairs in batched(self.index.iterate_unconfirmed_items(), FINGERPRINT_BATCH_SIZE, strict=False):
            if self.reads_media:
                add_listed_fingerprints(source for source, _ in pairs)
            yield from pairs

    def _check_shards(self) -> None:
        def iterate_started_shards() -> Iterator[_ShardState]:
            for source in self.index.iterate_shards():
                if members := self.index.get_stored_members(source.id):
                    yield _ShardState(source, members)

        for shard in map_concurrently(self._inspect_shard, iterate_started_shards(), SHARD_THREAD_COUNT):
            if shard.items is not None:
                self._compare_shard_items(shard, shard.items)
                continue
            if shard.source.id in self._finished_shards and self._is_record_current(shard):
                self._confirmed_shard_ids.add(shard.source.id)
                self.index.mark_shard_complete(shard.source.id)
            for stored in shard.members:
                if not shard.is_readable or not (stored.is_legacy or stored.fingerprint == shard.fingerprint):
                    self._record_difference(stored, stored.uri, Difference.MISSING)

    def _is_record_current(self, shard: _ShardState) -> bool:
        """A record from before fingerprints has None, and is trusted."""
        recorded = self._finished_shards.get(shard.source.id, "")
        return shard.is_readable and recorded in (None, shard.fingerprint)

    def _inspect_shard(self, shard: _ShardState) -> _ShardState:
        """Read the shard if its stored items may come from another version of it."""
        try:
            shard.fingerprint = get_shard_fingerprint(shard.source)
        except ItemError as error:
            _raise_if_store_is_down(error, shard.source)
            shard.is_readable = False
            return shard
        recorded = {stored.fingerprint for stored in shard.members}
        if self._is_record_current(shard) or (shard.fingerprint and recorded == {shard.fingerprint}):
            return shard
        shard.items = []
        try:
            for shard_item in read_shard(shard.source.uris[0], self.settings.max_bytes):
                references = list(map(files.redact, shard_item.references))
                shard.items.append((describe_shard_item(shard_item, shard.fingerprint), references))
        except ItemError:
            shard.is_whole = False
        return shard

    def _compare_shard_items(self, shard: _ShardState, items: list[tuple[Item, list[str]]]) -> None:
        unmatched = {stored.id: stored for stored in shard.members}
        unchanged_members = []
        for item, references in items:
            stored = unmatched.pop(item.id, None)
            if stored is None:
                continue
            if not stored.is_legacy:
                is_same = (item.digest, item.span) == (stored.digest, stored.span)
                self._record_difference(stored, item.uri, get_updates(stored, item) if is_same else Difference.CHANGED)
                if not is_same:
                    continue
            unchanged_members.append({"id": item.id, "references": references, "shard": shard.source.id})
            self.index.add_member(unchanged_members[-1])
        listed_contents = {(item.digest, item.span) for item, _ in items if item.digest}
        listed_uris = {item.uri for item, _ in items}
        for stored in unmatched.values():
            has_new_id = (
                stored.uri in listed_uris if stored.is_legacy else (stored.digest, stored.span) in listed_contents
            )
            if has_new_id and not stored.is_foreign:
                self.index.add_edit(stored.id, None)
            else:
                self._record_difference(stored, stored.uri, Difference.MISSING)
        self.writer.write_rows(MEMBERS, unchanged_members, schema.MEMBERS)  # their references may have changed
        if shard.is_whole and len(unchanged_members) == len(items):
            self.index.mark_shard_complete(shard.source.id)
            if shard.fingerprint:
                self._new_finished_shards.append({"id": shard.source.id, "fingerprint": shard.fingerprint})

    def _find_moved_items(self) -> None:
        """An item whose id has changed must not be stored under both ids."""
        if self.index.count_legacy_items():
            renamed = [
                (legacy_id, source)
                for source in self.index.iterate_pending()
                if (legacy_id := _get_legacy_id(source)) != source.id and self.index.get_missing_item(legacy_id)
            ]
            candidate_counts = Counter(legacy_id for legacy_id, _ in renamed)
            for legacy_id, source in renamed:
                changes = {"id": source.id, "uri": join_uris(source.uris), "metadata": source.metadata}
                self.index.add_edit(legacy_id, changes if candidate_counts[legacy_id] == 1 else None)
        for id in self.index.iterate_moved_ids():
            self.index.add_edit(id, None)

    def _remove_outdated_shard_records(self) -> None:
        outdated = dict.fromkeys(self._finished_shards.keys() - self._confirmed_shard_ids)
        for name in self.writer.list_parts(SHARDS) if outdated else ():
            records = self.writer.read_part(SHARDS, name, schema.FINISHED_SHARDS)
            remaining = apply_edits(records, outdated)
            if not len(remaining):
                self.writer.remove_part(SHARDS, name)
            elif len(remaining) < len(records):
                self.writer.write_part(SHARDS, name, remaining)


def compare_with_media(source: Source, stored: StoredItem) -> Difference | Row:
    """How a single item differs from its stored rows: in its content, or in the returned columns."""
    span = format_span(source.start_s, source.end_s)
    current = Item(source.id, join_uris(source.uris), span, source.fingerprint, stored.digest, source.metadata)
    if source.error:
        return Difference.CHANGED
    if stored.is_legacy:
        is_same_file = strip_queries(current.uri) == strip_queries(stored.uri)
        is_same_start = stored.start_s is None or abs((source.start_s or 0) - stored.start_s) < TIME_TOLERANCE_S
        if not (is_same_file and is_same_start):
            return Difference.CHANGED
        return get_updates(stored, Item(stored.id, stored.uri, metadata=source.metadata))
    if current.span != stored.span:
        return Difference.CHANGED

    def has_same_fingerprint() -> bool:
        return (
            current.uri == stored.uri and current.fingerprint is not None and current.fingerprint == stored.fingerprint
        )

    if not has_same_fingerprint():
        try:
            content = open_content(source.uris)
            current.fingerprint = content.fingerprint or source.fingerprint
            if not has_same_fingerprint() and not content.has_content(stored.fingerprint, stored.digest):
                return Difference.CHANGED
        except ZsvcError as error:
            _raise_if_store_is_down(error, source)
            return Difference.MISSING if current.uri == stored.uri else Difference.CHANGED
    return get_updates(stored, current)


def get_updates(stored: Item, current: Item) -> Row:
    names = ("uri", "fingerprint", "metadata")
    return {name: getattr(current, name) for name in names if getattr(current, name) != getattr(stored, name)}


def _raise_if_store_is_down(error: ZsvcError, source: Source) -> None:
    """An object store's outage says nothing about an item. Each web URL may have a server of its own."""
    is_outage = any(isinstance(cause, files.StoreUnavailableError) for cause in (error, error.__cause__))
    if is_outage and not source.uris[0].startswith("http"):
        raise ZsvcError(str(error))


def _get_legacy_id(source: Source) -> str:
    """The id under which an output without content digests holds a source whose id is made from its URL."""
    id = source.id
    for uri in source.uris:
        path = strip_queries(uri)
        query = "" if "?" in path or is_media(path) else uri.partition("?")[2]
        suffix = f"#{hashlib.sha256(query.encode()).hexdigest()[:12]}" if query else ""
        id = id.replace(files.redact(uri), path + suffix)
    return id
