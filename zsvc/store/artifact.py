"""An output directory: its lock, its JSON manifest, its format version and its resume check."""

import json
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from os import PathLike, fspath
from pathlib import Path
from typing import IO, Any

from zsvc.errors import ZsvcError
from zsvc.store import files
from zsvc.store.lock import Lock
from zsvc.store.urls import strip_queries

_IGNORED_NAMES = ("Thumbs.db", "lost+found")  # besides hidden files


@dataclass(frozen=True)
class ArtifactFormat:
    kind: str  # for messages, such as "run" or "caption bank"
    manifest_name: str
    keys: Collection[str]  # every top-level key, besides format_version, that any release has stored in the manifest
    required_keys: Collection[str] = ()  # those that distinguish it from another program's file of the same name
    version: int = 1


def to_stored_json(value: Any) -> Any:
    """`value` as it is read back from a manifest: JSON types, with credentials redacted."""
    return json.loads(json.dumps(_redact_strings(value), default=str))


def _redact_strings(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {_redact_strings(key): _redact_strings(element) for key, element in value.items()}
    if isinstance(value, list | tuple):
        return [_redact_strings(element) for element in value]
    return files.redact(value) if isinstance(value, str) else value


def _is_same_value(stored: Any, current: Any) -> bool:
    return stored == current or (isinstance(current, str) and stored == strip_queries(current))


def check_known_keys(source: str, stored_keys: Collection[str], known_keys: Collection[str]) -> None:
    """Refuse stored data that this release would read only in part. `source` names it in the message."""
    if unknown_keys := sorted(set(stored_keys) - set(known_keys)):
        raise ZsvcError(
            f"{files.redact(source)} has keys that this version of zsvc does not know: {', '.join(unknown_keys)}. "
            "Upgrade zsvc, or remove them if they were added by hand."
        )


class OutputDirectory:
    """Inside `lock`, each file is published atomically, and only while this process still holds the lock."""

    def __init__(self, url: str | PathLike[str], artifact_format: ArtifactFormat) -> None:
        self.url = files.make_absolute(fspath(url))
        self.display_url = files.redact(self.url)
        self.format = artifact_format
        self._lock: Lock | None = None

    def read_manifest(self) -> dict[str, Any] | None:
        """None when the directory has no manifest of this format."""
        url = files.join(self.url, self.format.manifest_name)
        with files.translate_errors("read", self.url):
            try:
                manifest = json.loads(files.read_bytes(url))
            except FileNotFoundError, NotADirectoryError, ValueError:
                return None
        if not isinstance(manifest, dict) or not isinstance(manifest.get("format_version"), int):
            return None
        if manifest["format_version"] > self.format.version:
            raise ZsvcError(f"{self.display_url} was written by a newer zsvc: upgrade to read it")
        if not manifest.keys() >= set(self.format.required_keys):
            return None
        check_known_keys(url, manifest.keys() - {"format_version"}, self.format.keys)
        return manifest

    def write_manifest(self, manifest: Mapping[str, Any]) -> None:
        stored = {**to_stored_json(manifest), "format_version": self.format.version}
        self.write_bytes(self.format.manifest_name, json.dumps(stored, indent=2).encode() + b"\n")

    @contextmanager
    def lock(self) -> Iterator[dict[str, Any] | None]:
        """Lock a directory that is new, empty or of this format, and yield its manifest, if it has one.

        A new local directory in which nothing is written is removed again.
        """
        with ExitStack() as stack:
            with files.translate_errors("write", self.url):
                if self.read_manifest() is None:
                    self._check_is_empty()
                if files.is_local(self.url) and not Path(self.url).exists():
                    stack.callback(self._remove_if_empty)
                self._lock = stack.enter_context(Lock(self.url))
            yield self.read_manifest()
            self._lock = None  # after an error it stays, so that a write still under way on another thread is refused

    def check_resume(self, stored: Mapping[str, Any], current: Mapping[str, Any], ignore: Collection[str] = ()) -> None:
        """Refuse to continue work that was started with other values. Keys that `stored` lacks are not compared."""
        changes = [
            f"{key} was {stored[key]!r}, now {value!r}"
            for key, value in to_stored_json(current).items()
            if key not in ignore and not _is_same_value(stored.get(key, value), value)
        ]
        if changes:
            raise ZsvcError(
                f"{self.display_url} was made with different settings or input: {'; '.join(sorted(changes))}. "
                "Restore them to resume it, or choose a new directory."
            )

    def write_bytes(self, name: str, data: bytes) -> None:
        url = files.join(self.url, name)
        with files.translate_errors("write", url):
            files.write_bytes(url, data, self.verify_lock)

    @contextmanager
    def open_write(self, name: str) -> Iterator[IO[bytes]]:
        url = files.join(self.url, name)
        with files.translate_errors("write", url), files.open_write(url, self.verify_lock) as stream:
            yield stream

    def remove_file(self, name: str) -> None:
        with files.translate_errors("write", self.url):
            self.verify_lock()
            files.remove(files.join(self.url, name))

    def verify_lock(self) -> None:
        """Raise if another job has taken the lock. An instance that took no lock, as in a worker, checks nothing."""
        if self._lock:
            self._lock.verify()

    def _check_is_empty(self) -> None:
        kind = self.format.kind
        if files.exists(self.url) and files.get_info(self.url)["type"] == "file":
            raise ZsvcError(f"{self.display_url} is a file; a {kind} needs a new or empty directory")
        for name in files.list_names(self.url):
            if not name.startswith(".") and name not in _IGNORED_NAMES:
                raise ZsvcError(
                    f"{self.display_url} is not a {kind} directory and is not empty (it holds {name}). "
                    "Choose a new or empty directory."
                )

    def _remove_if_empty(self) -> None:
        with suppress(OSError):
            Path(self.url).rmdir()
