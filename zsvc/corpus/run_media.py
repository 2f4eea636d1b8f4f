"""Finds the media of a run's caption rows, and verifies that it is what was captioned."""

import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from zsvc.corpus.shard_item import join_uris, split_uris
from zsvc.corpus.shards import get_shard_url, resolve_media
from zsvc.corpus.sources import open_corpus
from zsvc.errors import ItemError, ZsvcError
from zsvc.store import files
from zsvc.store.fingerprint import MAX_BUFFERED_BYTES, MediaContent
from zsvc.store.run import Run
from zsvc.store.urls import strip_queries

MEDIA_COLUMNS = ("id", "uri", "fingerprint", "digest")  # of `captions/`: what `RunMedia.resolve` needs in a row
_OBJECT_STORE = re.compile(r"(s3a?|gc?s)://")  # their URLs hold no credentials


class MediaChangedError(ItemError):
    """The media is readable, but is not what was captioned."""


def open_content(uris: Sequence[str]) -> MediaContent:
    """The files behind an item's URIs. Members of shards and other embedded media are read into memory."""
    return MediaContent([source for uri in uris for source in resolve_media(uri)])


class RunMedia:
    """A run stores URLs without their credentials, so their complete form comes from reading the input again.

    That happens once: on first use, or when the instance is pickled for workers. `input` replaces the recorded input,
    for a manifest that has moved or whose own URL is signed.
    """

    def __init__(self, run: Run, input: str | None = None) -> None:
        self._run = run
        self._input = input or run.info.get("input")

    def resolve(self, row: Mapping[str, Any]) -> list[str | bytes]:
        """The sources for `DecoderProcess`: URLs, or the bytes of embedded media and of small remote files.

        `row` has MEDIA_COLUMNS. Raises `MediaChangedError` if the content is not what was captioned, and another
        `ItemError` if it cannot be read, with the store's error as its cause. A row that records no content, as in a
        run from before content was recorded, is not verified.
        """
        try:
            content = open_content(self.get_uris(row))
            is_captioned_content = _has_captioned_content(content, row["fingerprint"], row["digest"])
        except ItemError as error:
            if files.is_local(row["uri"]) or not self._input_index.error:
                raise
            reason = f"{error}. If its URL is signed, the run's input is needed too: {self._input_index.error}"
            raise ItemError("read", reason) from error.__cause__
        if not is_captioned_content:
            reason = f"{row['uri']} has changed since it was captioned. Resume the run to caption it again."
            raise MediaChangedError("changed", reason)
        return content.sources

    def get_uris(self, row: Mapping[str, Any]) -> list[str]:
        """The complete URIs of a row's media. They may hold credentials, so they must not be stored or logged."""
        uris = split_uris(row["uri"])
        if not self._may_be_redacted(uris):
            return uris
        index = self._input_index
        listed_uris = index.uris_by_id.get(row["id"])
        if listed_uris:
            stored_uri = join_uris(listed_uris)
            if row["uri"] in (stored_uri, strip_queries(stored_uri)):
                return listed_uris
        return [index.complete_uri(uri) for uri in uris]

    def __getstate__(self) -> dict[str, Any]:
        """A worker may not see the input, so it is read here."""
        if self._run.info.get("has_redacted_uris", True):
            return {**vars(self), "_input_index": self._input_index}
        return vars(self)

    def _may_be_redacted(self, uris: Sequence[str]) -> bool:
        if "has_redacted_uris" in self._run.info:
            return self._run.info["has_redacted_uris"]
        return any("://" in uri and not _OBJECT_STORE.match(uri) for uri in uris)

    @cached_property
    def _input_index(self) -> _InputIndex:
        index = _InputIndex()
        if self._input and self._run.info.get("has_redacted_uris", True):
            try:
                with files.translate_errors("read", self._input):
                    for batch in open_corpus(self._input, self._run.settings).batches():
                        for id, uris in zip(batch["id"].to_pylist(), batch["uris"].to_pylist(), strict=True):
                            index.add_source(id, uris)
            except ZsvcError as error:  # URLs that need no credentials can still be read
                index.error = str(error)
        return index


class _InputIndex:
    """The input's URIs that differ from their stored form."""

    def __init__(self) -> None:
        self.uris_by_id: dict[str, list[str]] = {}
        self.error: str | None = None  # why the input could not be read
        self._uri_by_stored_form: dict[str, str] = {}

    def add_source(self, id: str, uris: list[str]) -> None:
        for uri in uris:
            if strip_queries(uri) != uri or files.redact(uri) != uri:
                self.uris_by_id[id] = uris
                self._uri_by_stored_form[files.redact(get_shard_url(uri))] = get_shard_url(uri)

    def complete_uri(self, uri: str) -> str:
        """Also for a member of a shard, SHARD#MEMBER."""
        shard, separator, member = uri.partition("#")
        if shard in self._uri_by_stored_form:
            return f"{self._uri_by_stored_form[shard]}{separator}{member}"
        return self._uri_by_stored_form.get(uri, uri)


def _has_captioned_content(content: MediaContent, fingerprint: str | None, digest: str | None) -> bool:
    if fingerprint is None and digest is None:
        return True
    if content.size > MAX_BUFFERED_BYTES and fingerprint and fingerprint == content.fingerprint:
        return True
    return content.has_content(fingerprint, digest)
