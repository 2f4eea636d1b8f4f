"""Rows as JSON, and the `datasets` features with which that JSON is read back."""

from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pydantic_core

type Feature = dict[str, Any]  # in the YAML of a dataset card


def to_records(table: pa.Table) -> list[dict[str, Any]]:
    """A float32 becomes its shortest decimal, such as 0.7 instead of 0.699999988."""
    for index, field in enumerate(table.schema):
        if field.type == pa.float32():
            table = table.set_column(index, field.name, pc.cast(pc.cast(table[index], pa.string()), pa.float64()))
    return table.to_pylist()


def encode_json(value: Any) -> bytes:
    """Times become ISO 8601, bytes become Base64, and NaN and infinities become null."""
    return pydantic_core.to_json(value, bytes_mode="base64", inf_nan_mode="null", ensure_ascii=True)


def describe_features(fields: pa.Schema | pa.StructType) -> list[Feature]:
    return [{"name": field.name, **_describe_type(field.type)} for field in fields]


def _describe_type(data_type: pa.DataType) -> Feature:
    if pa.types.is_struct(data_type):
        return {"struct": describe_features(data_type)}
    if pa.types.is_list(data_type) or pa.types.is_large_list(data_type) or pa.types.is_fixed_size_list(data_type):
        return {"list": _describe_type(data_type.value_type)}
    if pa.types.is_floating(data_type):
        return {"dtype": f"float{data_type.bit_width}"}
    if pa.types.is_date(data_type):
        return {"dtype": "date32"}
    is_named_alike = (pa.types.is_integer, pa.types.is_boolean, pa.types.is_timestamp, pa.types.is_null)
    return {"dtype": str(data_type) if any(is_type(data_type) for is_type in is_named_alike) else "string"}
