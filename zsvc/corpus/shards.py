"""Reads shards of either kind, fetches embedded media by its URI, and writes WebDataset shards."""

import hashlib
import io
import json
import os
import re
import shutil
import tarfile
import weakref
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from functools import lru_cache
from typing import IO, Any
from urllib.parse import quote, unquote

from zsvc.corpus.columns import TableOptions
from zsvc.corpus.ids import get_extension, is_media, strip_extension
from zsvc.corpus.opening import get_file_type, split_zip_url, translate_read_errors
from zsvc.corpus.parquet_shards import read_parquet_member, read_parquet_shard
from zsvc.corpus.shard_item import ShardItem, check_item_size, split_uris
from zsvc.corpus.tables import PARQUET_TYPES
from zsvc.corpus.tar_shards import SAMPLE_FORMAT_VERSION, read_tar_member, read_tar_shard
from zsvc.errors import ItemError, ZsvcError
from zsvc.store.artifact import ArtifactFormat
from zsvc.store.files import get_info, open_read, open_write, redact, translate_errors
from zsvc.store.fingerprint import make_fingerprint
from zsvc.store.retry import StoreUnavailableError

PACK_FORMAT = ArtifactFormat(
    kind="pack",
    manifest_name="pack.json",
    keys=("split", "input", "annotations", "references", "metadata_schema"),
    required_keys=("input",),
)
_OPTIONS_MARKER = "#zsvc-options:"
_TAR_MEMBER = re.compile(r"(.*?\.(?:tgz|tar(?:\.\w+)?)(?:\?[^#]*)?)#(\d+)/(.*)", re.IGNORECASE | re.DOTALL)
_PARQUET_MEMBER = re.compile(r"(.*?\.(?:parquet|pq)(?:\?[^#]*)?)#(\d+)/(.*)/(\d+)\.\w+", re.IGNORECASE | re.DOTALL)

type Sample = tuple[str, Mapping[str, bytes | IO[bytes]]]  # a key, and a file for each suffix


@dataclass(frozen=True)
class ShardOptions:
    """What the listing decided about a shard. It is a fragment of the source's URI, so every reader agrees."""

    id_prefix: str = ""  # where keys repeat between shards
    split: str | None = None  # this and the following are for Parquet
    overrides: Mapping[str, str | None] = field(default_factory=dict)
    use_times: bool | None = None

    def add_to_url(self, url: str) -> str:
        return url if self == ShardOptions() else url + _OPTIONS_MARKER + quote(json.dumps(asdict(self)), safe="")


def get_shard_url(uri: str) -> str:
    """The file of a shard source: `uri` without its `ShardOptions`."""
    return uri.partition(_OPTIONS_MARKER)[0]


def is_tar(url: str) -> bool:
    return get_file_type(url) == "tar"


def read_shard(uri: str, max_bytes: int | None = None) -> Iterator[ShardItem]:
    """A shard's items, one in memory at a time. A damaged shard raises ItemError after its intact items."""
    url, _, encoded_options = uri.partition(_OPTIONS_MARKER)
    options = ShardOptions(**json.loads(unquote(encoded_options) or "{}"))
    with _translate_to_item_error(url):
        if get_file_type(url) in PARQUET_TYPES:
            table_options = TableOptions(options.overrides, options.use_times)
            items = read_parquet_shard(url, max_bytes, table_options, options.split)
        else:
            items = read_tar_shard(url, max_bytes)
        for item in items:
            item.id = options.id_prefix + item.id
            yield item


def resolve_media(uri: str) -> list[str | bytes]:
    """What to decode for a caption row's `uri`: the URLs of files and directories, and the bytes of embedded media."""
    return [_resolve_file(file_uri) for file_uri in split_uris(uri)]


def open_media_file(uri: str) -> IO[bytes]:
    """A seekable stream for one element of a source's `uris`."""
    source = _resolve_file(uri)
    return io.BytesIO(source) if isinstance(source, bytes) else open_read(source)


def _resolve_file(uri: str) -> str | bytes:
    if match := _TAR_MEMBER.fullmatch(uri):
        with _translate_to_item_error(match[1]):
            return read_tar_member(match[1], int(match[2]), match[3])
    if match := _PARQUET_MEMBER.fullmatch(uri):
        with _translate_to_item_error(match[1]):
            return read_parquet_member(match[1], int(match[2]), match[3], int(match[4]))
    if zip_parts := split_zip_url(uri):
        with _translate_to_item_error(uri):
            return _read_zip_member(*zip_parts)
    return uri


def _read_zip_member(name: str, url: str) -> bytes:
    archive = _open_archive(url, make_fingerprint(get_info(url)))
    try:
        member = archive.getinfo(name)
    except KeyError:
        raise FileNotFoundError(name) from None
    if size_error := check_item_size(member.file_size, None):
        raise ValueError(size_error)
    try:
        return archive.read(member)
    except RuntimeError as error:  # encrypted, or an unsupported compression method
        raise ValueError(f"{error}; extract the archive first") from None


@lru_cache(maxsize=4)
def _open_archive(url: str, fingerprint: str | None) -> zipfile.ZipFile:
    """Cached, because opening parses the list of all members. `fingerprint` is part of the cache key."""
    file = open_read(url, block_size=2**20)
    try:
        archive = zipfile.ZipFile(file)
    except BaseException:
        file.close()
        raise
    weakref.finalize(archive, file.close)
    return archive


@contextmanager
def _translate_to_item_error(url: str) -> Iterator[None]:
    try:
        with translate_read_errors(url):
            yield
    except ItemError, StoreUnavailableError:
        raise
    except ZsvcError as error:
        raise ItemError("read", str(error)) from None


def make_sample(
    id: str, uris: Sequence[str], media: Sequence[bytes | IO[bytes]], references: Sequence[str] = (), **fields: Any
) -> tuple[str, dict[str, bytes | IO[bytes]]]:
    """An item as a sample. WebDataset ends a key at its first dot, so the key is sanitized and the JSON has the id."""
    key = re.sub(r"[^A-Za-z0-9_-]", "_", strip_extension(id)).replace("__", "-")[-60:]
    if key != id:
        key += "-" + hashlib.sha256(id.encode()).hexdigest()[:12]
    names = [zip_parts[0] if (zip_parts := split_zip_url(uri)) else redact(uri) for uri in uris]
    suffixes = [get_extension(name) if is_media(name) else "bin" for name in names]
    if len(suffixes) > 1:
        suffixes = [f"{index}.{extension}" for index, extension in enumerate(suffixes)]
    references = list(references or ())
    fields |= {"zsvc_format": SAMPLE_FORMAT_VERSION, "id": id, "media": suffixes, "references": references}
    files: dict[str, bytes | IO[bytes]] = {"json": json.dumps(fields, ensure_ascii=False).encode()}
    files["txt"] = (fields.get("caption") or next(iter(references), "")).encode()
    return key, files | dict(zip(suffixes, media, strict=True))


def write_shard(url: str, samples: Iterable[Sample], guard: Callable[[], None] = lambda: None) -> None:
    """Write a complete shard or nothing; `guard` is `open_write`'s. The same samples give the same bytes."""
    with (
        translate_errors("write", url),
        open_write(url, guard) as stream,
        tarfile.open(fileobj=stream, mode="w") as tar,
    ):
        tar.copybufsize = shutil.COPY_BUFSIZE  # type: ignore[attr-defined]
        for key, files in samples:
            for suffix, contents in files.items():
                file = io.BytesIO(contents) if isinstance(contents, bytes) else contents
                member = tarfile.TarInfo(f"{key}.{suffix}")
                member.size = file.seek(0, os.SEEK_END)
                file.seek(0)
                tar.addfile(member, file)
