"""Turns the stages' messages, which may repeat and arrive in any order, into each item exactly once."""

from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field, fields
from datetime import UTC, datetime
from functools import partial

from zsvc import schema
from zsvc.errors import ZsvcError
from zsvc.runtime.completion_index import CompletionIndex
from zsvc.runtime.messages import Failure, Item, ItemEnd, SegmentKey, SegmentResult, ShardEnd, Source
from zsvc.store.parts import MEMBERS, SEGMENTS, SHARDS, ItemWriter, Row, make_part_name
from zsvc.store.threads import call_in_background


@dataclass
class _OpenItem:
    uri: str | None = None  # as this job read it
    rows: dict[SegmentKey, Row] = field(default_factory=dict)
    saved_keys: set[SegmentKey] = field(default_factory=set)  # those in `_resume/segments`
    end: ItemEnd | None = None
    failure: Failure | None = None


@dataclass
class _Commit:
    """The changes of one commit. The order of the fields is the order of writing."""

    segments: list[Row] = field(default_factory=list)
    obsolete_error_parts: list[str] = field(default_factory=list)
    replaced_ids: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))  # by part
    members: list[Row] = field(default_factory=list)
    rows: list[Row] = field(default_factory=list)
    errors: list[Row] = field(default_factory=list)
    finished_shards: list[Row] = field(default_factory=list)
    obsolete_segment_parts: list[str] = field(default_factory=list)


class Committer:
    """An item's rows are stored together, in one part. Until then its segments wait in `_resume/segments`.

    One commit at a time is written, on another thread, so that messages are accepted during an upload.
    """

    def __init__(self, writer: ItemWriter, index: CompletionIndex, job_id: str) -> None:
        self._writer = writer
        self._index = index
        self._job_id = job_id
        self._open_items: dict[str, _OpenItem] = {}
        self._open_shards: dict[str, tuple[ShardEnd, set[str]]] = {}  # with the ids that it still waits for
        self._next_commit = _Commit(obsolete_error_parts=writer.list_parts(writer.errors_table))  # they are retried
        self._upload: Future[None] | None = None
        self._segment_parts: dict[str, set[str]] = {}  # the ids in each
        self.has_changes = False  # since the last commit started
        self.progress_count = 0  # grows with every new segment and every completed shard
        self._load_segments()

    @property
    def buffered_row_count(self) -> int:
        return len(self._next_commit.rows) + len(self._next_commit.errors)

    def get_finished_segments(self, source: Source) -> dict[str, set[SegmentKey]]:
        """Of one source's items. The shard of an unfinished item is not recorded, so a shard gets them all."""
        ids = self._open_items if source.is_shard else [source.id]
        return {id: set(self._open_items[id].rows) for id in ids if id in self._open_items}

    def accept(self, message: SegmentResult | Failure | ItemEnd | ShardEnd) -> None:
        self.has_changes = True
        if isinstance(message, ShardEnd):
            awaited_ids = {id for id in message.item_ids if self._index.get_complete_uri(id) is None}
            self._open_shards[message.id] = (message, awaited_ids)
            self._close_shard_if_complete(message.id)
            return
        item = message.item
        open_item = self._open_items.get(item.id)
        first_uri = open_item.uri if open_item else self._index.get_complete_uri(item.id)
        if first_uri not in (None, item.uri):
            raise ZsvcError(f"duplicate id {item.id!r}: it names both {first_uri} and {item.uri}. Ids must be unique.")
        if open_item is None:
            if first_uri is not None:
                return  # Ray ran a task again
            open_item = self._open_items[item.id] = _OpenItem()
        open_item.uri = item.uri

        if isinstance(message, SegmentResult):
            key = (item.content_key, message.row["segment"])
            if key not in open_item.rows:
                open_item.rows[key] = message.row | vars(item)
                self.progress_count += 1
        elif isinstance(message, Failure):
            open_item.failure = message
        else:
            open_item.end = message
        if open_item.end:
            self._close_item_if_complete(open_item, open_item.end)

    def discard_segments(self) -> None:
        """At the end of a job, those that remain belong to items that have left the input."""
        self._open_items.clear()

    def is_uploading(self) -> bool:
        """Raises the error of a commit that has failed."""
        if self._upload is None:
            return False
        if self._upload.done():
            self._upload.result()
            return False
        return True

    def wait_for_upload(self) -> None:
        """Raises the error of a commit that has failed, and does so again on every later call."""
        if self._upload:
            self._upload.result()

    def start_commit(self, on_written: Callable[[], None] = lambda: None) -> None:
        """Start to write what is ready, and then to call `on_written`, once the previous commit has been written.

        None follows one that failed: it could record a shard as finished whose rows were in the failed one.
        """
        self.wait_for_upload()
        commit = self._next_commit
        part_name = make_part_name()
        for open_item in self._open_items.values():
            commit.segments += [row for key, row in open_item.rows.items() if key not in open_item.saved_keys]
            open_item.saved_keys = set(open_item.rows)
        for name, ids in list(self._segment_parts.items()):
            if ids.isdisjoint(self._open_items):
                commit.obsolete_segment_parts.append(name)
                del self._segment_parts[name]
        if commit.segments:
            self._segment_parts[part_name] = {row["id"] for row in commit.segments}
        self._next_commit = _Commit()
        self.has_changes = False
        self._upload = call_in_background(partial(self._write_commit, commit, part_name, on_written))

    def commit(self) -> None:
        self.start_commit()
        self.wait_for_upload()

    def _load_segments(self) -> None:
        self._segment_parts = {name: set() for name in self._writer.list_parts(SEGMENTS)}  # the next commit merges them
        for row in self._writer.read_rows(SEGMENTS, schema.SEGMENTS):
            item = Item(**{item_field.name: row[item_field.name] for item_field in fields(Item)})
            if (item.digest or item.fingerprint) and self._index.get_complete_uri(item.id) is None:
                self._open_items.setdefault(item.id, _OpenItem()).rows[item.content_key, row["segment"]] = row

    def _close_item_if_complete(self, open_item: _OpenItem, end: ItemEnd) -> None:
        item = end.item
        if failure := end.failure or open_item.failure:
            self._add_failure(failure)
        else:
            if len(open_item.rows) < end.segment_count:
                return
            keys = [(item.content_key, segment) for segment in range(end.segment_count)]
            if not all(key in open_item.rows for key in keys):
                return
            columns = {**vars(item), "shard": end.shard_id, "job_id": self._job_id, "captioned_at": datetime.now(UTC)}
            self._next_commit.rows += [open_item.rows[key] | columns for key in keys]
            self._mark_complete(item, end.segment_count)
        del self._open_items[item.id]
        if end.shard_id is not None:
            member = {"id": item.id, "references": end.references, "shard": end.shard_id}
            self._next_commit.members.append(member)
            self._index.add_member(member)
            if end.shard_id in self._open_shards:
                self._open_shards[end.shard_id][1].discard(item.id)
                self._close_shard_if_complete(end.shard_id)

    def _add_failure(self, failure: Failure) -> None:
        item = failure.item
        error = {"id": item.id, "uri": item.uri, "stage": failure.stage, "message": failure.message}
        self._next_commit.errors.append(error)
        self._mark_complete(item, row_count=0)

    def _mark_complete(self, item: Item, row_count: int) -> None:
        if self._index.missing_count and (part := self._index.remove_item(item.id)):  # it has moved to another shard
            self._next_commit.replaced_ids[part].append(item.id)
        self._index.mark_complete(item, row_count)

    def _close_shard_if_complete(self, id: str) -> None:
        end, awaited_ids = self._open_shards[id]
        if awaited_ids:
            return
        del self._open_shards[id]
        # An item that another shard completed is a duplicate, whose message is still on its way.
        if any(self._index.get_shard_id(item_id) != id for item_id in end.item_ids):
            return
        self._index.mark_shard_complete(id)
        self.progress_count += 1
        if end.failure:
            if self._index.get_complete_uri(id) is None:
                self._add_failure(end.failure)
        elif end.fingerprint and self._index.is_shard_stored(id, end.fingerprint):
            self._next_commit.finished_shards.append({"id": id, "fingerprint": end.fingerprint})

    def _write_commit(self, commit: _Commit, part_name: str, on_written: Callable[[], None]) -> None:
        """The order is such that a kill between any two writes leaves a consistent directory."""
        writer = self._writer
        if commit.segments:
            writer.write_segments(part_name, commit.segments)
        for name in commit.obsolete_error_parts:
            writer.remove_part(writer.errors_table, name)
        for name, ids in commit.replaced_ids.items():
            writer.edit_items(name, dict.fromkeys(ids))
        writer.write_rows(MEMBERS, commit.members, schema.MEMBERS)
        if commit.rows:
            writer.write_items(part_name, commit.rows)
        writer.write_rows(writer.errors_table, commit.errors, schema.ERRORS)
        writer.write_rows(SHARDS, commit.finished_shards, schema.FINISHED_SHARDS)
        for name in commit.obsolete_segment_parts:
            writer.remove_part(SEGMENTS, name)
        writer.keep_tables_readable()
        on_written()
