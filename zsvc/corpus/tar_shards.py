"""Reads WebDataset shards."""

import os
import re
import tarfile
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from typing import IO

from zsvc.corpus.cells import extract_captions
from zsvc.corpus.ids import AUDIO_EXTENSIONS, VIDEO_EXTENSIONS, get_extension, is_hidden, is_media
from zsvc.corpus.opening import CORRUPTION_ERRORS, is_compressed, open_file
from zsvc.corpus.shard_item import ShardItem, check_item_size, join_uris
from zsvc.corpus.sidecars import SIDECAR_TYPES, Sidecars
from zsvc.errors import ItemError
from zsvc.store.files import is_local, open_read, redact

SAMPLE_FORMAT_VERSION = 1  # `zsvc_format` in the JSON of a sample that zsvc wrote
_RESERVED_FIELDS = ("zsvc_format", "id", "media", "start_s", "end_s", "metadata")
_PRIMARY_FIELDS = ("input", "image", "img", "video", "rgb")  # KEY.input.jpg is the media of the sample KEY
_HEADER_BLOCK_BYTES = 2**16
_SAMPLED_MEMBERS = 64
_SAMPLED_COMPRESSED_BYTES = 2**26

type _ItemMembers = tuple[ShardItem, list[tarfile.TarInfo]]


def read_tar_shard(url: str, max_bytes: int | None) -> Iterator[ShardItem]:
    with _open_seekable(url) as (file, is_complete):
        members, damage = _index_members(file)
        file_size = file.seek(0, os.SEEK_END)
        item_count = 0
        for item, media_members in _SampleParser(url, file, members).parse_items():
            item.error = item.error or check_item_size(sum(member.size for member in media_members), max_bytes)
            if any(member.offset_data + member.size > file_size for member in media_members):
                item.error = "the shard is truncated inside this item"
            if not item.error:
                item.media = [_read_contents(file, member) for member in media_members]
            item_count += 1
            yield item
        if damage or not is_complete:
            raise ItemError("read", f"the shard {damage or 'is truncated'}; any items after that point are lost")
        if members and not item_count:
            raise ItemError("read", "the shard holds no video or image")


def read_tar_member(url: str, offset: int, name: str) -> bytes:
    if not is_compressed(url):
        with open_read(url, block_size=_HEADER_BLOCK_BYTES) as file, suppress(tarfile.TarError):
            file.seek(offset)
            member = tarfile.open(fileobj=file, mode="r:").next()  # noqa: SIM115 (closed with the file)
            if member and member.isfile() and member.name.removeprefix("./") == name:
                return _read_contents(file, member)
    with _open_seekable(url) as (file, _):  # compressed, or rewritten since the run
        for member in _index_members(file)[0]:
            if member.name == name:
                return _read_contents(file, member)
    raise ItemError("read", f"{name} is no longer in {redact(url)}")


def sample_tar_keys(url: str) -> set[str]:
    """The keys of the first media members, read without downloading the shard."""
    keys = set()
    is_stream = is_compressed(url)
    opened_file = open_file(url) if is_stream else open_read(url, block_size=_HEADER_BLOCK_BYTES)
    with (
        opened_file as file,
        suppress(tarfile.TarError, *CORRUPTION_ERRORS),  # reported when the shard is read
        tarfile.open(fileobj=file, mode="r|" if is_stream else "r:") as tar,
    ):
        for member in islice(tar, None if is_local(url) and not is_stream else _SAMPLED_MEMBERS):
            name = _normalize_member_name(member.name)
            if is_media(name) and not is_hidden(name):
                keys.add(name.rpartition(".")[0])
            if is_stream and member.offset_data + member.size > _SAMPLED_COMPRESSED_BYTES:
                break
    return keys


@contextmanager
def _open_seekable(url: str) -> Iterator[tuple[IO[bytes], bool]]:
    """The uncompressed tar, and whether it is complete. Members come in any order, so a stream is copied to disk."""
    with open_file(url) as source:
        if is_local(url) and not is_compressed(url):
            yield source, True
            return
        with tempfile.TemporaryFile() as copy:
            is_complete = False
            with suppress(*CORRUPTION_ERRORS):
                while block := source.read1(2**23):  # type: ignore[attr-defined]
                    copy.write(block)
                is_complete = True
            copy.seek(0)
            yield copy, is_complete


def _normalize_member_name(name: str) -> str:
    return re.sub(r"^(\.{0,2}/)+", "", name)


def _index_members(file: IO[bytes]) -> tuple[list[tarfile.TarInfo], str | None]:
    """The files in a tar, and a description of any damage. tarfile stops silently at a missing or invalid header."""
    members: list[tarfile.TarInfo] = []
    members_by_name: dict[str, tarfile.TarInfo] = {}
    end_offset = 0
    with suppress(tarfile.TarError), tarfile.open(fileobj=file, mode="r:", errors="replace") as tar:
        for member in tar:
            end_offset = tar.offset
            members_by_name[member.name] = member
            member.name = _normalize_member_name(member.name)
            if member.islnk():  # `tar` stores a file's second name as a link to the first
                target = members_by_name.get(member.linkname, member)
                member.offset_data = target.offset_data
                member.size = target.size
            if not member.isdir() and not is_hidden(member.name):
                members.append(member)
    file.seek(end_offset)
    if file.read(tarfile.BLOCKSIZE) == bytes(tarfile.BLOCKSIZE):
        return members, None
    return members, "is truncated" if end_offset else "is empty, or is not a tar file"


def _read_contents(file: IO[bytes], member: tarfile.TarInfo) -> bytes:
    file.seek(member.offset_data)
    return file.read(member.size)


def _split_field(key: str) -> tuple[str, str]:
    """WebDataset's key, which ends at the first dot of the file name, and the rest of `key`."""
    directory, slash, name = key.rpartition("/")
    base_name, _, field = name.partition(".")
    return directory + slash + base_name, field


class _SampleParser:
    """Groups a shard's members into items. A member's key is its name without the last extension."""

    def __init__(self, url: str, file: IO[bytes], members: list[tarfile.TarInfo]) -> None:
        self._url = url
        self._members_by_key: dict[str, list[tarfile.TarInfo]] = defaultdict(list)
        self._keys_by_base: dict[str, list[str]] = defaultdict(list)
        self._sidecars: dict[str, Sidecars] = {}
        for member in members:
            key = member.name.rpartition(".")[0]
            if key not in self._members_by_key:
                self._keys_by_base[_split_field(key)[0]].append(key)
            self._members_by_key[key].append(member)
            if get_extension(member.name) in SIDECAR_TYPES:
                file.seek(member.offset_data)
                self._sidecars.setdefault(key, Sidecars()).add_file(member.name, file, member.size)
        self._members_by_name = {member.name: member for member in members}

    def parse_items(self) -> Iterator[_ItemMembers]:
        packed_keys = {key for key, sidecars in self._sidecars.items() if "zsvc_format" in sidecars.fields}
        packed_names: set[str] = set()
        for key in packed_keys:
            fields = self._sidecars[key].fields
            if fields["zsvc_format"] != SAMPLE_FORMAT_VERSION or not {"id", "media"} <= fields.keys():
                raise ItemError("read", "the shard was written by a newer zsvc, or its JSON files were changed")
            packed_names.update(f"{key}.{suffix}" for suffix in fields["media"])
        for key, members in self._members_by_key.items():
            if key in packed_keys:
                yield self._parse_packed_item(key)
            else:
                yield from self._parse_items(key, [member for member in members if member.name not in packed_names])

    def _parse_packed_item(self, key: str) -> _ItemMembers:
        fields = self._sidecars[key].fields
        names = [f"{key}.{suffix}" for suffix in fields["media"]]
        members = [self._members_by_name[name] for name in names if name in self._members_by_name]
        metadata = self._sidecars[key].get_metadata() or {}
        other_fields = {name: value for name, value in metadata.items() if name not in _RESERVED_FIELDS}
        stored_metadata = metadata.get("metadata")
        item = ShardItem(
            id=redact(fields["id"]),
            uri=self._make_uri(members),
            references=extract_captions(fields.get("references")),
            start_s=fields.get("start_s"),
            end_s=fields.get("end_s"),
            error=None if len(members) == len(names) else "the shard lacks a file of this item",
            metadata=other_fields | (stored_metadata if isinstance(stored_metadata, dict) else {}) or None,
        )
        return item, members

    def _parse_items(self, key: str, members: list[tarfile.TarInfo]) -> Iterator[_ItemMembers]:
        visual_members = [member for member in members if is_media(member.name)]
        videos = [member for member in visual_members if get_extension(member.name) in VIDEO_EXTENSIONS]
        for member in videos or visual_members:  # an image beside a video is its thumbnail
            id, sidecars = self._find_sample(key)
            item = ShardItem(id, self._make_uri([member]), references=sidecars.get_references())
            item.metadata = sidecars.get_metadata()
            yield item, [member]
        sounds = [member for member in members if get_extension(member.name) in AUDIO_EXTENSIONS]
        if sounds and not any(map(self._has_media, self._keys_by_base[_split_field(key)[0]])):
            yield ShardItem(key, self._make_uri(sounds[:1]), error="the sample has sound but no video or image"), []

    def _find_sample(self, key: str) -> tuple[str, Sidecars]:
        """The id and sidecars for the media `key`, in which a dot may be part of the name or begin a field's name."""
        base_key, field = _split_field(key)
        own_sidecars = self._sidecars.get(key, Sidecars())
        if not field or self._has_media(base_key):
            return key, own_sidecars
        related_keys = self._keys_by_base[base_key]
        media_keys = [related_key for related_key in related_keys if self._has_media(related_key)]
        sidecars = Sidecars(own_sidecars.text, own_sidecars.fields)
        shared_keys = [name for name in sorted(related_keys) if name in self._sidecars and name not in media_keys]
        for shared_key in shared_keys:
            sidecars.text = sidecars.text or self._sidecars[shared_key].text
            sidecars.fields = sidecars.fields or self._sidecars[shared_key].fields
        primary_keys = [media_key for media_key in media_keys if _split_field(media_key)[1] in _PRIMARY_FIELDS]
        if primary_keys:
            return (base_key, sidecars) if key == primary_keys[0] else (key, own_sidecars)
        if len(media_keys) == 1 and shared_keys and key not in self._sidecars:
            return base_key, sidecars
        return key, sidecars if shared_keys == [base_key] else own_sidecars

    def _has_media(self, key: str) -> bool:
        return any(is_media(member.name) for member in self._members_by_key.get(key, ()))

    def _make_uri(self, members: list[tarfile.TarInfo]) -> str:
        return join_uris([f"{self._url}#{member.offset}/{member.name}" for member in members] or [self._url])
