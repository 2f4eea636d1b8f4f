"""Reference captions, and the rules that pair them with items."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property

import pyarrow as pa

from zsvc.corpus.ids import (
    get_extension,
    is_media,
    make_match_key,
    parse_youtube_id,
    split_span_suffix,
    strip_extension,
)
from zsvc.store.files import redact

REFERENCES = pa.schema([("id", pa.string()), ("references", pa.list_(pa.string()))])
_EMBEDDED_URI = re.compile(r"^zip://|^\[\"|#\d+/")  # its directories are a container's, and say nothing of the item


class References:
    """The captions that people wrote for each item.

    `listed` has every item that the annotations name, also those without a caption; `aliases` maps an item's other
    names (S2VT's `vid12`, a manifest's path) to its id; `sources` maps an id to the video that it was cut from.
    """

    def __init__(
        self,
        listed: Mapping[str, list[str]],
        aliases: Mapping[str, str] | None = None,
        sources: Mapping[str, str] | None = None,
    ) -> None:
        self.listed = listed
        self.aliases = {name: id for name, id in (aliases or {}).items() if id in listed}
        self.sources = sources or {}

    def find_key(self, id: str, uri: str | None = None) -> str | None:
        """The annotations' own id for an item, or None. `uri` is the item's location, with its span suffix, if known.

        An equal name matches, except that a row number yields to the path. Otherwise the stems must be equal and the
        directories must agree.
        """
        if "://" in id and id not in self.listed:
            id = redact(id)
        uri = None if uri is None or _EMBEDDED_URI.search(uri) else redact(uri)
        exact_key = self._find_exact(id)
        if exact_key is not None and not (uri and id in self._row_numbers):
            return exact_key
        if uri is None:
            return self._find_by_stem(id)
        id_is_file_name = make_match_key(id) == make_match_key(uri)
        path_key = self._find_exact(uri) or self._find_by_stem(uri, id if id_is_file_name else None)
        if exact_key is not None:  # a row number: the entry must name the same file, or its whole video
            return path_key or (exact_key if self._find_by_stem(split_span_suffix(uri)[0]) == exact_key else None)
        if id_is_file_name:
            return path_key
        is_number = make_match_key(uri).isdigit() and path_key is not None and path_key.isdigit()
        if path_key is not None and (not is_number or path_key in self.paths):  # else it may be another item's id
            return path_key
        return None if id.isdigit() else self._find_by_stem(id)

    def match_keys(self, ids: Sequence[str], uris: Sequence[str | None] | None = None) -> list[str | None]:
        """`key` for a whole corpus. An entry that fits files in several directories goes only to its own directory."""
        locations = uris or [None] * len(ids)
        keys = [self.find_key(id, uri) for id, uri in zip(ids, locations, strict=True)]
        directories: dict[str | None, set[tuple[str, ...]]] = defaultdict(set)
        for id, key in zip(ids, keys, strict=True):
            directories[key].add(_split_directories(id))
        for index, (id, key) in enumerate(zip(ids, keys, strict=True)):
            if key is not None and len(directories[key]) > 1:
                names = (key, self.paths.get(key, key))
                if _split_directories(id) not in map(_split_directories, names):
                    keys[index] = None
        return keys

    def get(self, id: str, uri: str | None = None) -> list[str] | None:
        key = self.find_key(id, uri)
        return None if key is None else self.listed[key] or None

    def source_video(self, id: str) -> str:
        """Like `get_source_video`, but it also knows a row's file, MSR-VTT's YouTube ids and S2VT's names."""
        key = self.find_key(id) or id
        return self.sources.get(key) or get_source_video(self.paths.get(key, key))

    def items(self) -> Iterator[tuple[str, list[str]]]:
        return ((id, captions) for id, captions in self.listed.items() if captions)

    def values(self) -> Iterator[list[str]]:
        return (captions for _, captions in self.items())

    def to_table(self) -> pa.Table:
        """An item without captions keeps its row, or it would match another item with its stem."""
        return pa.table([list(self.listed), list(self.listed.values())], schema=REFERENCES)

    def __len__(self) -> int:
        return sum(1 for _ in self.items())

    def __bool__(self) -> bool:
        return any(self.listed.values())

    @cached_property
    def paths(self) -> dict[str, str]:
        """The path of each entry that has one besides its id."""
        return {id: name for name, id in self.aliases.items() if _is_path(name)}

    @cached_property
    def _row_numbers(self) -> set[str]:
        """Numeric names of entries whose file has another name. The file `1.jpg` must not match the row 1."""
        numbers = set()
        for name, key in self._keys_by_name() if self.aliases else ():
            path = self.paths.get(key, key)
            if name.isdecimal() and _is_path(path) and not _contains_number(path, name):
                numbers.add(name)
        return numbers

    @cached_property
    def _names_by_stem(self) -> dict[str, dict[str, list[str]]]:
        """Match key -> innermost directory, or an empty string -> names."""
        index: dict[str, dict[str, list[str]]] = {}
        for name, _ in self._keys_by_name():
            if name not in self._row_numbers:
                directory = "".join(_split_directories(name)[-1:])
                index.setdefault(make_match_key(name), {}).setdefault(directory, []).append(name)
        return index

    def _keys_by_name(self) -> Iterator[tuple[str, str]]:
        yield from zip(self.listed, self.listed, strict=True)
        yield from self.aliases.items()

    def _find_exact(self, id: str) -> str | None:
        for name in (id, strip_extension(id)):
            if name == id or name not in self._row_numbers:
                if name in self.listed:
                    return name
                if name in self.aliases:
                    return self.aliases[name]
        return None

    def _find_by_stem(self, path: str, copy_name: str | None = None) -> str | None:
        """The one entry that agrees best with `path`. `copy_name` replaces it between a URL and a local copy."""
        names_by_directory = self._names_by_stem.get(make_match_key(path), {})
        directories = _split_directories(path)
        if directories and len(names_by_directory) > 2:
            groups = [names_by_directory.get(directory, []) for directory in (directories[-1], "")]
        else:
            groups = list(names_by_directory.values())
        keys_by_rank = defaultdict(set)
        for names in groups:
            for name in names:
                is_copy = copy_name is not None and ("://" in name) != ("://" in path) and _is_absolute(name)
                if rank := _rank_agreement(name, copy_name if is_copy and copy_name else path):
                    keys_by_rank[rank].add(name if name in self.listed else self.aliases[name])
        best_keys = keys_by_rank[max(keys_by_rank)] if keys_by_rank else set()
        return best_keys.pop() if len(best_keys) == 1 else None


def _is_absolute(name: str) -> bool:
    return name.startswith("/") or "://" in name


def _get_name(path: str) -> str:
    return strip_extension(split_span_suffix(path)[0].rpartition("/")[2])


def _contains_number(path: str, number: str) -> bool:
    """A URL may have the item's number in a directory, as WebVid's do."""
    text = path.split("/", 3)[-1] if "://" in path else _get_name(path)
    return number.lstrip("0") in (digits.lstrip("0") for digits in re.findall(r"\d+", strip_extension(text)))


def _is_path(name: str) -> bool:
    return "/" in name or is_media(split_span_suffix(name)[0])


def _split_directories(name: str) -> tuple[str, ...]:
    parts = unicodedata.normalize("NFC", name).replace("\\", "/").rpartition("://")[2].split("/")[:-1]
    return tuple(part for part in parts if part not in ("", ".", ".."))


def _rank_agreement(first: str, second: str) -> tuple[int, bool, bool] | None:
    """For names with equal stems: higher for a closer match, and None if their directories disagree."""
    first_directories = _split_directories(first)
    second_directories = _split_directories(second)
    pairs = list(zip(reversed(first_directories), reversed(second_directories), strict=False))
    if any(left != right for left, right in pairs):
        is_coco = any(_get_name(name).startswith("COCO_") for name in (first, second))  # unique in any directory
        return (-1, False, False) if is_coco else None
    return len(pairs), get_extension(first) == get_extension(second), first_directories == second_directories


def get_source_video(id: str) -> str:
    """Equal for items cut from one video: the first 11 characters of an MSVD name, otherwise the file's stem."""
    file_name, _ = split_span_suffix(redact(id))
    return parse_youtube_id(file_name) or make_match_key(file_name)
