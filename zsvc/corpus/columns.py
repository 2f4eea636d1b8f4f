"""The column names that tables use for each role."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Self

from zsvc.settings import Settings

# For each role, its names in order of preference. Case, spaces and punctuation are ignored.
ROLE_NAMES = {
    "id": "id clip_id item_id key uid uuid",
    "item": "clip_id video_id image_id img_id youtube_id yt_id vid",  # beside these, `id` may number the captions
    "uri": "uri uris path paths file_path video_path image_path image_paths clip_path file files file_name file_names "
    "video videos image images image_name video_name video_file image_file img img_path clip clip_name frames "
    "frame_dir frames_dir frame_path frames_path frame_paths media media_path video_file_name image_file_name "
    "url urls video_url image_url content_url media_url video_loc",
    "start_s": "start_s start start_time start_sec start_seconds start_time_s time_start",
    "end_s": "end_s end end_time end_sec end_seconds end_time_s time_end",
    "references": "references reference refs captions caption sentences sentence en_cap caption_en cap text txt "
    "description comment",
    "caption": "prediction predicted_caption generated_caption pred hypothesis candidate caption sentence text",
    "segment": "segment",
    "split": "split subset",
    "language": "language",
    "name": "name",
}
LIST_ROLES = ("uri", "references")  # read as list<string>; every other role is read as a string

type ColumnOverrides = Mapping[str, str | None]  # a role -> the column that the user named for it


@dataclass(frozen=True)
class TableOptions:
    """The settings that affect how a table is read."""

    overrides: ColumnOverrides = field(default_factory=dict)
    use_times: bool | None = None
    refuse_unclear_times: bool = True  # false where the user has no setting to resolve them, as for --references

    @classmethod
    def from_settings(cls, settings: Settings) -> Self:
        overrides = {
            "id": settings.id_column,
            "uri": settings.uri_column,
            "references": settings.caption_column,
            "start_s": settings.start_column,
            "end_s": settings.end_column,
        }
        return cls({role: name for role, name in overrides.items() if name}, settings.use_times)


@lru_cache(maxsize=4096)
def normalize_name(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


_NORMALIZED_NAMES = {role: [normalize_name(name) for name in names.split()] for role, names in ROLE_NAMES.items()}
KNOWN_NAMES = frozenset(name for names in _NORMALIZED_NAMES.values() for name in names)


def find_column_groups(header: Iterable[str], role: str, override: str | None = None) -> list[list[str]]:
    """The candidates for `role`, best first. A group is one column, or numbered ones (`image_1`, `image_2`)."""
    header = list(header)
    if override in header:
        return [[str(override)]]
    groups: dict[str, list[str]] = {}
    for column in header:
        name = normalize_name(column)
        if role in LIST_ROLES and not (override and name == normalize_name(override)):
            name = name.rstrip("0123456789")
        groups.setdefault(name, []).append(column)
    names = [normalize_name(override)] if override else _NORMALIZED_NAMES[role]
    return [groups[name] for name in dict.fromkeys(names) if name in groups]


def find_columns(header: Iterable[str], role: str, override: str | None = None) -> list[str]:
    """The best group of `find_column_groups`, or an empty list."""
    return next(iter(find_column_groups(header, role, override)), [])
