"""Streams the files of a directory, a zip archive, a glob or a brace pattern."""

import os
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from braceexpand import braceexpand
from fsspec.utils import glob_translate

from zsvc.corpus.ids import is_hidden
from zsvc.corpus.opening import is_web, split_zip_url, translate_read_errors
from zsvc.corpus.s3_listing import walk_s3
from zsvc.store.files import exists, get_info, is_local, join, list_names, open_read, resolve_filesystem
from zsvc.store.fingerprint import make_fingerprint
from zsvc.store.retry import call_with_retry

_WILDCARD = re.compile(r"[*?\[]")
_WILDCARD_OR_BRACE = re.compile(r"[*?\[{]")
ANY_DEPTH = 10_000


class FileEntry(NamedTuple):
    path: str  # relative to the directory that was listed
    url: str
    fingerprint: str | None = None


def is_directory(url: str) -> bool:
    if is_web(url):
        return url.endswith("/")
    with translate_read_errors(url):
        return not split_zip_url(url) and exists(url) and get_info(url)["type"] == "directory"


def is_pattern(url: str) -> bool:
    """A name that exists is never a pattern, whatever characters it holds."""
    if is_web(url):
        return "{" in url
    with translate_read_errors(url):
        return not split_zip_url(url) and bool(_WILDCARD_OR_BRACE.search(split_pattern(url)[1])) and not exists(url)


def walk_directory(directory: str, max_depth: int = ANY_DEPTH) -> Iterator[FileEntry]:
    """The files under `directory` that are not hidden."""
    with translate_read_errors(directory):
        if is_local(directory):
            files = _walk_local(Path(resolve_filesystem(directory)[1]), "", max_depth, frozenset())
        elif directory.startswith(("s3://", "s3a://")):
            files = _walk_s3(directory, max_depth)
        else:
            files = _walk_fsspec(directory, "", max_depth)
        for path, fingerprint in files:
            yield FileEntry(path, join(directory, path), fingerprint)


def walk_archive(url: str, prefix: str = "") -> Iterator[FileEntry]:
    """The members of a zip archive that are not hidden, with `prefix` before their paths."""
    with translate_read_errors(url), open_read(url) as file:
        members = zipfile.ZipFile(file).infolist()
    for member in sorted(members, key=lambda member: member.filename):
        path = member.filename.removeprefix("./")
        if not member.is_dir() and not is_hidden(path):
            fingerprint = make_fingerprint({"size": member.file_size, "etag": f"{member.CRC:08x}"})
            yield FileEntry(prefix + path, f"zip://{member.filename}::{url}", fingerprint)


def _walk_local(
    directory: Path, prefix: str, max_depth: int, ancestors: frozenset[tuple[int, int]]
) -> Iterator[tuple[str, str | None]]:
    status = directory.stat()
    identity = (status.st_dev, status.st_ino)
    if identity in ancestors:  # a cycle of symbolic links
        return
    with os.scandir(directory) as entries:
        names = sorted(f"{entry.name}/" if entry.is_dir() else entry.name for entry in entries)
    for name in names:
        if is_hidden(name) or name == "lost+found/":
            continue
        if not name.endswith("/"):
            path = (prefix + name).encode(errors="backslashreplace").decode()  # a non-UTF-8 name becomes an error row
            yield path, _get_local_fingerprint(f"{directory}/{name}")
        elif max_depth > 1:
            yield from _walk_local(directory / name, prefix + name, max_depth - 1, ancestors | {identity})


def _get_local_fingerprint(path: str) -> str | None:
    try:
        status = os.stat(path)  # noqa: PTH116 (a Path for each file would double the time)
    except OSError:  # a broken link fails when it is read
        return None
    return make_fingerprint({"size": status.st_size, "mtime": status.st_mtime})


def _walk_s3(directory: str, max_depth: int) -> Iterator[tuple[str, str | None]]:
    for path, fingerprint in walk_s3(directory, is_recursive=max_depth > 1):
        if path and not path.endswith("/") and path.count("/") < max_depth and not is_hidden(path):
            yield path, fingerprint


def _walk_fsspec(directory: str, prefix: str, max_depth: int) -> Iterator[tuple[str, str | None]]:
    filesystem, root = resolve_filesystem(join(directory, prefix) if prefix or is_web(directory) else directory)
    entries = call_with_retry(directory, lambda: filesystem.ls(root, detail=True))
    for entry in sorted(entries, key=lambda entry: entry["name"]):
        name = entry["name"].rstrip("/").rpartition("/")[2]
        if entry["name"].rstrip("/") == root.rstrip("/") or is_hidden(name):
            continue
        if entry["type"] != "directory":
            yield prefix + name, make_fingerprint(entry)
        elif max_depth > 1:
            yield from _walk_fsspec(directory, f"{prefix}{name}/", max_depth - 1)


def split_pattern(pattern: str) -> tuple[str, str]:
    """The directory above the first wildcard, to which ids are relative, and the rest of `pattern`."""
    parts = pattern.split("/")
    index = 0
    while index < len(parts) - 1:
        if _WILDCARD_OR_BRACE.search(parts[index]) and not is_directory("/".join(parts[: index + 1])):
            break
        index += 1
    return "/".join(parts[:index]) or ("/" if index else "."), "/".join(parts[index:])


def expand_pattern(directory: str, pattern: str) -> Iterator[FileEntry]:
    """Braces are expanded without a listing, so that a missing shard is reported. Wildcards ignore case."""
    try:
        patterns = list(dict.fromkeys(braceexpand(pattern, escape=False)))
    except ValueError:  # unbalanced braces
        patterns = [pattern]
    if is_web(directory):
        return (FileEntry(name.partition("?")[0], join(directory, name)) for name in patterns)
    if not _WILDCARD.search(pattern):
        return (FileEntry(name, join(directory, name)) for name in patterns)
    globs = [re.sub(r"\*\*(?=[^/])", "**/*", re.sub(r"(?<=[^/])\*\*+", "*", glob)) for glob in patterns]
    path_pattern = re.compile("|".join(map(glob_translate, globs)), re.IGNORECASE)
    max_depth = ANY_DEPTH if "**" in pattern else max(glob.count("/") for glob in globs) + 1
    return (entry for entry in walk_directory(directory, max_depth) if path_pattern.match(entry.path))


def list_directory(directory: str, descend_into: re.Pattern[str] | None = None) -> list[str]:
    """The URLs directly in `directory`, and in its subdirectories and archives whose names match `descend_into`."""
    if zip_parts := split_zip_url(directory):
        return list_archive(zip_parts[1])
    with translate_read_errors(directory):
        names = [name for name in list_names(directory) if not is_hidden(name)]
    urls = [join(directory, name) for name in names]
    for name in filter(descend_into.fullmatch, names) if descend_into else ():
        url = join(directory, name)
        urls += list_archive(url) if name.endswith(".zip") else list_directory(url)
    return urls


def list_archive(url: str) -> list[str]:
    return [entry.url for entry in walk_archive(url)]
