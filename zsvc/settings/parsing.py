"""Parses YAML and JSON configuration text, within limits on its depth and its expanded size.

Each function raises `ValueError` or `yaml.YAMLError` for text that it refuses.
"""

import json
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import yaml

MAX_CONFIG_BYTES = 2**20
MAX_DEPTH = 32  # levels of nested lists and mappings
MAX_YAML_NODES = 20_000  # keys, values, lists and mappings, with every alias expanded

_TOO_DEEP = f"it is nested more than {MAX_DEPTH} levels deep"


def parse_json(text: str) -> Any:
    try:
        document = json.loads(text, object_pairs_hook=_build_json_object)
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    _check_json_depth(document, depth=0)
    return document


def parse_yaml(text: str) -> Any:
    """Parse YAML, keeping every scalar but null as text until the type of its setting is known.

    YAML 1.1 would read `1e-4` as text, `010` as 8 and `off` as false, whatever the setting.
    """
    _check_yaml_limits(text)
    return yaml.load(text, _TextLoader)


def _check_unique_keys(keys: Iterable[str]) -> None:
    for key, count in Counter(keys).items():
        if count > 1:
            raise ValueError(f"{key!r} is given twice; keep one")


def _build_json_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    _check_unique_keys(key for key, _ in pairs)
    return dict(pairs)


def _check_json_depth(value: Any, depth: int) -> None:
    if not isinstance(value, dict | list):
        return
    if depth == MAX_DEPTH:
        raise ValueError(_TOO_DEEP)
    for child in value.values() if isinstance(value, dict) else value:
        _check_json_depth(child, depth + 1)


@dataclass
class _ExpandedSize:
    """The size of a YAML node with its aliases expanded."""

    anchor: str | None = None
    node_count: int = 1
    character_count: int = 0
    height: int = 0  # levels of collections, its own included

    def add_child(self, child: "_ExpandedSize") -> None:
        self.node_count += child.node_count
        self.character_count += child.character_count
        self.height = max(self.height, child.height + 1)
        if self.node_count > MAX_YAML_NODES:
            raise ValueError(f"it has more than {MAX_YAML_NODES:,} keys and values, with its aliases expanded")
        if self.character_count > MAX_CONFIG_BYTES:
            raise ValueError(f"it has more than {MAX_CONFIG_BYTES:,} characters, with its aliases expanded")


def _check_yaml_limits(text: str) -> None:
    """Measure the document from the parser's events, which needs neither recursion nor the expansion itself."""
    anchored_sizes: dict[str, _ExpandedSize] = {}
    open_collections: list[_ExpandedSize] = []
    for event in yaml.parse(text, yaml.SafeLoader):
        match event:
            case yaml.CollectionStartEvent():
                open_collections.append(_ExpandedSize(event.anchor, height=1))
                if len(open_collections) > MAX_DEPTH:
                    raise ValueError(_TOO_DEEP)
                continue
            case yaml.CollectionEndEvent():
                size = open_collections.pop()
            case yaml.ScalarEvent():
                size = _ExpandedSize(event.anchor, character_count=len(event.value))
            case yaml.AliasEvent() if event.anchor in anchored_sizes:
                size = anchored_sizes[event.anchor]
            case yaml.AliasEvent():
                raise ValueError(f"the alias *{event.anchor} is undefined, or is inside the value that it names")
            case _:
                continue
        if len(open_collections) + size.height > MAX_DEPTH:
            raise ValueError(_TOO_DEEP)
        if size.anchor:
            anchored_sizes[size.anchor] = size
        if open_collections:
            open_collections[-1].add_child(size)


class _TextLoader(yaml.SafeLoader):
    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        _check_unique_keys(key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode))
        return node

    def construct_text(self, node: Any) -> str:
        return str(self.construct_scalar(node))


for _tag in ("bool", "int", "float", "timestamp", "value", "yaml"):
    _TextLoader.add_constructor(f"tag:yaml.org,2002:{_tag}", _TextLoader.construct_text)
