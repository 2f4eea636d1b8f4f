"""Keeps a table's other columns, with their types, as one JSON object per row."""

import json
import math
from datetime import date, time, timedelta
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from zsvc.corpus.cells import Column, redact_array, to_text_array
from zsvc.store.files import redact

# A number with a leading zero, or with more digits than its type holds, is an identifier and stays text.
_TEXT_PATTERNS = {
    pa.int64(): r"^(0|-?[1-9]\d{0,17})$",
    pa.float64(): r"^-?(0|[1-9]\d{0,14})(\.\d+([eE][-+]?\d+)?|[eE][-+]\d+)?$",
    pa.bool_(): r"(?i)^(true|false)$",
}


def to_json_value(value: Any) -> Any:
    """`value` in JSON's types, without credentials. Dates and times become ISO 8601 text."""
    match value:
        case str():
            return redact(value)
        case float():
            return value if math.isfinite(value) else None
        case None | int():
            return value
        case dict():
            return {redact(str(key)): to_json_value(element) for key, element in value.items()}
        case list() | tuple():
            return [to_json_value(element) for element in value]
        case date() | time():
            return value.isoformat()
        case timedelta():
            return value.total_seconds()
    return str(value)


def _dump_json(value: Any) -> str:
    return json.dumps(to_json_value(value), ensure_ascii=False)


def _unify_types(first: pa.DataType, second: pa.DataType) -> pa.DataType:
    """The type that holds the values of both; text if there is no other."""
    try:
        schemas = [pa.schema({"value": first}), pa.schema({"value": second})]
        return pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    except pa.ArrowException:
        return pa.string()


def _has_empty_struct(data_type: pa.DataType) -> bool:
    if pa.types.is_struct(data_type) and not data_type.num_fields:
        return True
    return any(_has_empty_struct(data_type.field(index).type) for index in range(data_type.num_fields))


def _to_json_text_array(values: list[Any]) -> pa.Array:
    return pa.array(
        [value if value is None or isinstance(value, str) else _dump_json(value) for value in values], pa.string()
    )


class MetadataEncoder:
    """A column's type depends on all its rows: pass every batch to `add_columns` before any to `encode`."""

    def __init__(self) -> None:
        self._types: dict[str, pa.DataType] = {}

    @property
    def schema(self) -> pa.Schema:
        return pa.schema(
            {name: pa.string() if pa.types.is_null(data_type) else data_type for name, data_type in self._types.items()}
        )

    def add_columns(self, columns: dict[str, Column], is_text: bool) -> pa.StructArray | None:
        """The columns as one array for `encode`. With `is_text` (CSV), types are inferred from the text."""
        arrays = {}
        for name, column in columns.items():
            if is_text:
                arrays[name] = to_text_array(column)
                self._add_type(name, self._infer_text_type(name, arrays[name]))
            else:
                arrays[name] = _to_typed_array(column)
                self._add_type(name, arrays[name].type)
        return pa.StructArray.from_arrays(list(arrays.values()), list(arrays)) if arrays else None

    def encode(self, columns: pa.StructArray) -> pa.Array:
        """One JSON object per row. Built with Arrow kernels: `json.dumps` per row would double the listing time."""
        schema = self.schema
        parts: list[Any] = []
        for field, array in zip(columns.type, columns.flatten(), strict=True):
            parts.append(f"{', ' if parts else '{'}{_dump_json(field.name)}: ")
            parts.append(_encode_values(array, schema.field(field.name).type).fill_null("null"))
        return pc.binary_join_element_wise(*parts, "}", "")

    def _add_type(self, name: str, data_type: pa.DataType) -> None:
        known_type = self._types.get(name, data_type)
        self._types[name] = data_type if known_type == data_type else _unify_types(known_type, data_type)

    def _infer_text_type(self, name: str, texts: pa.Array) -> pa.DataType:
        if texts.null_count == len(texts):
            return pa.null()
        if self._types.get(name) != pa.string():
            for data_type, pattern in _TEXT_PATTERNS.items():
                if pc.all(pc.match_substring_regex(texts, pattern)).as_py():
                    return data_type
        return pa.string()


def _to_typed_array(column: Column) -> pa.Array:
    if isinstance(column, list):
        try:
            array = pa.array(column)
        except pa.ArrowException, OverflowError:  # mixed types
            return _to_json_text_array(column)
        return _to_json_text_array(column) if _has_empty_struct(array.type) else array
    if pa.types.is_dictionary(column.type):
        return _to_typed_array(column.dictionary_decode())
    if pa.types.is_duration(column.type):
        return pa.array(map(to_json_value, column.to_pylist()), pa.float64())
    return column.cast(pa.string()) if column.type in (pa.large_string(), pa.string_view()) else column


def _encode_values(array: pa.Array, data_type: pa.DataType) -> pa.Array:
    """The JSON text of each value, converted to `data_type`; null for null."""
    if pa.types.is_string(data_type):
        texts = redact_array(array if array.type == data_type else _to_json_text_array(array.to_pylist()))
        needs_escapes = pc.match_substring_regex(texts, r'[\x00-\x1f"\\]').fill_null(False)
        escaped = pa.array(map(_dump_json, texts.filter(needs_escapes).to_pylist()), pa.string())
        return pc.replace_with_mask(pc.binary_join_element_wise('"', texts, '"', ""), needs_escapes, escaped)
    if pa.types.is_integer(data_type) or pa.types.is_boolean(data_type):
        return array.cast(data_type).cast(pa.string())
    if pa.types.is_floating(data_type):
        numbers = array.cast(data_type, safe=False)
        texts = pc.if_else(pc.is_finite(numbers), numbers.cast(pa.string()), None)
        is_integral = pc.ascii_is_decimal(pc.ascii_ltrim(texts, "-"))
        return pc.if_else(is_integral, pc.binary_join_element_wise(texts, ".0", ""), texts)
    return pa.array([_dump_json(value) for value in array.to_pylist()], pa.string())
