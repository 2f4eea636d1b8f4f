"""An export's directory. Files are staged, then swapped in; only unedited files of an earlier export are replaced."""

import logging
import os
import shutil
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from zsvc.errors import ZsvcError
from zsvc.store import files
from zsvc.store.artifact import ArtifactFormat, OutputDirectory
from zsvc.store.fingerprint import compute_digest, make_fingerprint
from zsvc.store.threads import map_concurrently

logger = logging.getLogger(__name__)

# `files` maps a file's name to the digests that the export may have left there: two during a swap, otherwise one.
# Version 1 has its size instead, or null during a swap.
EXPORT_FORMAT = ArtifactFormat(
    kind="zsvc export",
    manifest_name=".zsvc-export.json",
    keys=("complete", "files", "format", "rows", "removed", "staging"),
    required_keys=("files",),
    version=2,
)
CARD_NAME = "README.md"
_STAGING_PREFIX = ".zsvc-staging-"
_BACKUP_PREFIX = ".zsvc-replaced-"
_CLIP_CACHE = ".zsvc-clips"
_THREAD_COUNT = 16
# The card during a swap. `datasets` refuses to load it, because the file that it names is missing.
_UNFINISHED_CARD = b"""---
configs:
- config_name: default
  data_files: this-export-is-unfinished
---
# Unfinished export

Files are missing from this directory. Run the same `zsvc export` again.
"""


@contextmanager
def open_export_directory(url: str) -> Iterator[ExportDirectory]:
    """Lock a directory that is new, empty or an earlier export. That export stays complete until `commit`."""
    output = OutputDirectory(url, EXPORT_FORMAT)
    with output.lock() as manifest, files.translate_errors("write", url):
        directory = ExportDirectory(output, manifest["files"] if manifest else {})
        directory.check_unedited()
        directory.remove_staging()  # of an export that was killed
        try:
            yield directory
        finally:
            with suppress(OSError, ZsvcError):  # the next export removes it
                directory.remove_staging()


class ExportDirectory:
    def __init__(self, output: OutputDirectory, earlier_files: Mapping[str, list[str] | int | None]) -> None:
        self._output = output
        self._filesystem, self._path = files.resolve_filesystem(output.url)
        self._is_local = files.is_local(output.url)
        self._earlier_files = earlier_files
        self._verified: dict[str, tuple[str | None, str]] = {}  # an earlier file's fingerprint and digest
        self._staged: dict[str, str] = {}  # a file's final name, and its name until `commit`
        self._known_digests: dict[str, str] = {}  # of staged files, by URL. The others are read back
        self._staging = _STAGING_PREFIX + uuid.uuid4().hex
        self.clip_cache_url = self._get_url(_CLIP_CACHE)  # survives a failure, so that the next export resumes

    def stage_file(self, name: str) -> str:
        """The URL at which to write the file that `commit` publishes as `name`."""
        self._staged[name] = f"{self._staging}/{name}"
        return self._get_url(self._staged[name])

    def stage_cached_clip(self, name: str, cached_name: str) -> None:
        self._staged[name] = f"{_CLIP_CACHE}/{cached_name}"

    def record_digest(self, url: str, digest: str) -> None:
        """For a file that was written at a URL from `stage_file`, or in the cache."""
        self._known_digests[url] = digest

    def list_cached_clips(self) -> set[str]:
        return {name.removeprefix(f"{_CLIP_CACHE}/") for name in self._list_files(_CLIP_CACHE)}

    def remove_staging(self) -> None:
        self._output.verify_lock()
        for name in files.list_names(self._output.url):
            if name.startswith(_STAGING_PREFIX):
                self._remove_tree(name)

    def check_unedited(self) -> dict[str, dict[str, Any]]:
        """Raise if a file of the earlier export was edited. Return the directory's listing."""
        listing = self._list_files()

        def check_file(name: str) -> None:
            fingerprint = make_fingerprint(listing[name])
            if fingerprint is None or name not in self._verified or self._verified[name][0] != fingerprint:
                self._verified[name] = (fingerprint, compute_digest(self._get_url(name)))
            recorded = self._earlier_files[name]
            if isinstance(recorded, list):
                is_unedited = self._verified[name][1] in recorded
            else:
                is_unedited = recorded in (None, listing[name]["size"])
            if not is_unedited:
                raise ZsvcError(
                    f"{name} in {self._output.display_url} was edited after its export. Move it, or export elsewhere."
                )

        _run_concurrently(check_file, self._earlier_files.keys() & listing.keys())
        return listing

    def commit(self, card: str, summary: Mapping[str, Any]) -> None:
        """Replace the earlier export by the staged files and the card."""
        self._output.verify_lock()
        staged_digests = map_concurrently(self._get_staged_digest, self._staged.values(), _THREAD_COUNT)
        digests = dict(zip(self._staged, staged_digests, strict=True))
        digests[CARD_NAME] = compute_digest(card.encode())
        listing = self.check_unedited()
        earlier_names = self._earlier_files.keys() & listing.keys()
        if user_names := (digests.keys() & listing.keys()) - earlier_names:
            raise ZsvcError(
                f"{min(user_names)} in {self._output.display_url} is not part of an export. "
                "Move it, or export elsewhere."
            )
        self._back_up([name for name in earlier_names if not isinstance(self._earlier_files[name], list)])

        allowed_digests = {name: [digest] for name, digest in digests.items()}
        allowed_digests[CARD_NAME].append(compute_digest(_UNFINISHED_CARD))
        for name in earlier_names:
            allowed_digests.setdefault(name, []).append(self._verified[name][1])
        self._output.write_manifest({"complete": False, "files": allowed_digests})
        self._output.write_bytes(CARD_NAME, _UNFINISHED_CARD)
        self._remove_files(earlier_names - {CARD_NAME})
        _run_concurrently(lambda name: self._move_file(self._staged[name], name), self._staged)
        self._output.write_bytes(CARD_NAME, card.encode())
        final_digests = {name: [digest] for name, digest in digests.items()}
        self._output.write_manifest({"complete": True, **summary, "files": final_digests})
        self._remove_tree(_CLIP_CACHE)

    def _get_staged_digest(self, staged_name: str) -> str:
        url = self._get_url(staged_name)
        return self._known_digests.pop(url, None) or compute_digest(url)

    def _back_up(self, names: list[str]) -> None:
        """Keep files whose manifest has no digest, since an edit of the same length cannot be ruled out."""
        if not names:
            return
        backup = _BACKUP_PREFIX + uuid.uuid4().hex[:8]
        _run_concurrently(lambda name: self._move_file(name, f"{backup}/{name}"), names)
        logger.warning(
            "The earlier export recorded no digests, so its files were moved to %s. Delete them if you edited none.",
            files.redact(self._get_url(backup)),
        )

    def _get_url(self, name: str) -> str:
        return files.join(self._output.url, name)

    def _list_files(self, directory: str = "") -> dict[str, dict[str, Any]]:
        """fsspec's entries for all files under `directory`, by their path relative to the export."""
        path = f"{self._path}/{directory}".rstrip("/")
        entries = files.call_with_retry(self._output.url, lambda: self._filesystem.find(path, detail=True))
        return {path.removeprefix(self._path).lstrip("/"): entry for path, entry in entries.items()}

    def _move_file(self, source: str, target: str) -> None:
        """On a remote store this is a copy, and the caller removes the source."""
        source_path = f"{self._path}/{source}"
        target_path = f"{self._path}/{target}"
        if self._is_local:
            Path(target_path).parent.mkdir(parents=True, exist_ok=True)
            Path(source_path).rename(target_path)
        else:
            files.call_with_retry(self._output.url, lambda: self._filesystem.cp_file(source_path, target_path))

    def _remove_files(self, names: Collection[str]) -> None:
        _run_concurrently(lambda name: files.remove(self._get_url(name)), names)
        if self._is_local:
            for directory in {name.rpartition("/")[0] for name in names} - {""}:
                with suppress(OSError):  # it stops at the first directory that is not empty
                    os.removedirs(f"{self._path}/{directory}")

    def _remove_tree(self, name: str) -> None:
        # fsspec's `rm(recursive=True)` would treat brackets in the path as a glob pattern.
        if not self._is_local:
            self._remove_files(self._list_files(name))
        elif Path(self._path, name).exists():
            shutil.rmtree(Path(self._path, name))


def _run_concurrently(function: Callable[[str], None], names: Iterable[str]) -> None:
    for _ in map_concurrently(function, names, _THREAD_COUNT):
        pass
