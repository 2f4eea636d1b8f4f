"""Expands the JSON in a run's `metadata` column into typed columns whose names collide with no other."""

import json
import logging
from collections.abc import Iterable, Sequence
from typing import Any

import pyarrow as pa

from zsvc.corpus.metadata import MetadataEncoder
from zsvc.export.run_tables import CaptionReader
from zsvc.store.run import Run

logger = logging.getLogger(__name__)

COLLISION_PREFIX = "metadata_"
# The names that some format adds to a row. They are avoided in all formats, so that a column has one name.
_FORMAT_NAMES = (
    *("file_name", "video", "image_id", "source_id", "source_start_s", "source_end_s"),
    *("uris", "media", "references", "metadata", "zsvc_format"),
)


class MetadataColumns:
    """`keys` are the input's names for the fields of `schema`, in the same order."""

    def __init__(self, run: Run, captions: CaptionReader, reserved_names: Iterable[str]) -> None:
        types = _resolve_types(run.metadata_schema, captions)
        self.keys = list(types)
        names = _make_unique_names(self.keys, [*reserved_names, *_FORMAT_NAMES])
        self.schema = pa.schema(zip(names, types.values(), strict=True))

    def parse(self, column: pa.ChunkedArray, names: Sequence[str]) -> list[pa.Array]:
        """The fields `names` of a `metadata` column. A row that lacks one has null."""
        records = _parse_records(column) if names else []
        arrays = []
        for name in names:
            key = self.keys[self.schema.get_field_index(name)]
            arrays.append(_convert([record.get(key) for record in records], self.schema.field(name).type))
        return arrays


def _parse_records(column: pa.ChunkedArray) -> list[dict[str, Any]]:
    return json.loads(f"[{','.join(column.fill_null('{}').to_pylist())}]")


def _convert(values: list[Any], data_type: pa.DataType) -> pa.Array:
    if pa.types.is_string(data_type):
        texts = [
            value if value is None or isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            for value in values
        ]
        return pa.array(texts, data_type)
    if pa.types.is_integer(data_type) and all(value is None or type(value) is int for value in values):
        return pa.array(values, data_type)  # inference would overflow on a uint64
    array = pa.array(values)
    if pa.types.is_string(array.type) and not (pa.types.is_temporal(data_type) or pa.types.is_decimal(data_type)):
        raise pa.ArrowTypeError(f"text is not {data_type}")  # a cast would turn "007" into 7
    return array.cast(data_type)


def _resolve_types(declared: pa.Schema, captions: CaptionReader) -> dict[str, pa.DataType]:
    """For each key, the first type that holds all its values: the declared one, the inferred one, or JSON text."""
    types = {field.name: field.type for field in declared}
    stored_keys, mismatched_keys = _find_mismatches(types, captions)
    if inferred_keys := [key for key in stored_keys if key not in types or key in mismatched_keys]:
        encoder = MetadataEncoder()
        for part in captions.iter_parts(["metadata"]):
            records = _parse_records(part["metadata"])
            encoder.add_columns({key: [record.get(key) for record in records] for key in inferred_keys}, is_text=False)
        inferred = {field.name: field.type for field in encoder.schema}
        _, mismatched_keys = _find_mismatches(inferred, captions)
        types |= inferred | dict.fromkeys(mismatched_keys, pa.string())
    return {key: pa.string() if _has_media_field(data_type) else data_type for key, data_type in types.items()}


def _find_mismatches(types: dict[str, pa.DataType], captions: CaptionReader) -> tuple[list[str], set[str]]:
    """All stored keys, and those of `types` that have a value that their type cannot hold."""
    stored_keys: dict[str, Any] = {}
    mismatched_keys = set()
    for part in captions.iter_parts(["metadata"]):
        records = _parse_records(part["metadata"].drop_null())
        for record in records:
            stored_keys.update(record)
        for key, data_type in types.items():
            try:
                if not pa.types.is_string(data_type):
                    _convert([record.get(key) for record in records], data_type)
            except pa.ArrowException, OverflowError:
                mismatched_keys.add(key)
    return list(stored_keys), mismatched_keys


def _is_media_name(name: str) -> bool:
    """Whether `datasets` would load a column or a nested field of this name as videos."""
    return f"_{name}".endswith(("_file_name", "_file_names"))


def _has_media_field(data_type: pa.DataType) -> bool:
    fields = [data_type.field(index) for index in range(data_type.num_fields)]
    return any(_is_media_name(field.name) or _has_media_field(field.type) for field in fields)


def _make_unique_names(keys: Sequence[str], reserved_names: Iterable[str]) -> list[str]:
    """Names are compared without case, as in SQL. A key that collides with nothing keeps its name."""
    used_names = {name.lower() for name in reserved_names}
    input_names = {key.lower() for key in keys}
    names = []
    for key in keys:
        name = key
        if _is_media_name(name):
            name += "_"
        while not name or name.lower() in used_names or (name != key and name.lower() in input_names):
            name = COLLISION_PREFIX + name
        if name != key:
            logger.info("The input's column %r is exported as %r.", key, name)
        used_names.add(name.lower())
        names.append(name)
    return names
