"""Validates a mapping against a dataclass or a pydantic model, and writes pydantic's errors for users.

pydantic is imported on use, so that every module of this package imports on a host that lacks it.
"""

import dataclasses
import os
import re
import reprlib
from collections.abc import Mapping, Sequence
from functools import cache
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, cast, get_args, get_origin, get_type_hints

from zsvc.errors import ZsvcError
from zsvc.text import suggest_name

_MAX_REPORTED_ERRORS = 20
_CONSTRAINT_TEMPLATES = {
    "gt": "above {}",
    "ge": "at least {}",
    "lt": "below {}",
    "le": "at most {}",
    "multiple_of": "a multiple of {}",
    "min_length": "length at least {}",
    "max_length": "length at most {}",
}
_EXPONENT_NOTATION = re.compile(r"[-+]?\d+(\.\d*)?[eE][-+]?\d+")
_format_value = reprlib.Repr(maxlevel=3, maxstring=2000, maxother=200).repr


def validate_config[T](kind: type[T], values: Mapping[str, Any], source: str | None = None) -> T:
    """Build `kind`, a dataclass or a pydantic model that may nest others, from `values`.

    Raises `ZsvcError` with one line for each unknown key or invalid value. `source` names the file that `values`
    came from. A `ValueError` from `__post_init__` is reported in the same way.
    """
    from pydantic import ValidationError

    adapter = _build_adapter(cast(Any, kind))
    try:
        (config,) = adapter.validate_python([_coerce_value(values, kind)], extra="forbid")
    except ValidationError as validation_error:
        errors = validation_error.errors()
    else:
        return config
    from zsvc.store.urls import redact

    lines = list(dict.fromkeys(_describe_error(kind, values, error) for error in errors[:_MAX_REPORTED_ERRORS]))
    if source:
        lines = [f"Bad configuration in {source}:", *(f"  {line}" for line in lines)]
    raise ZsvcError(redact("\n".join(lines)))


@cache
def get_fields(kind: Any) -> dict[str, Any]:
    """pydantic's `FieldInfo` for each field of a dataclass or a model; empty for any other type."""
    from pydantic import BaseModel
    from pydantic.fields import FieldInfo

    if isinstance(kind, type) and issubclass(kind, BaseModel):
        return kind.model_fields
    if not dataclasses.is_dataclass(kind):
        return {}
    hints = get_type_hints(kind, include_extras=True)
    return {
        field.name: FieldInfo.from_annotated_attribute(hints[field.name], field) for field in dataclasses.fields(kind)
    }


def describe_constraints(field: Any) -> str:
    """The constraints of a `FieldInfo` in words, such as "above 0, at most 60"."""
    return ", ".join(
        template.format(getattr(constraint, name))
        for name, template in _CONSTRAINT_TEMPLATES.items()
        for constraint in field.metadata
        if getattr(constraint, name, None) is not None
    )


def get_alternatives(hint: Any) -> list[Any]:
    """The members of a union, or `hint` alone, without their `Annotated` metadata."""
    if get_origin(hint) is Annotated:
        return get_alternatives(get_args(hint)[0])
    if get_origin(hint) in (Union, UnionType):
        return [alternative for member in get_args(hint) for alternative in get_alternatives(member)]
    return [hint]


@cache
def _build_adapter(kind: Any) -> Any:
    from pydantic import ConfigDict, TypeAdapter

    # A TypeAdapter takes no config for a dataclass, but a dataclass inherits the config of the type around it.
    return TypeAdapter(list[kind], config=ConfigDict(allow_inf_nan=False, coerce_numbers_to_str=True))


def _get_child_hint(hint: Any, key: Any) -> Any:
    """The type of the field, mapping value or list element `key` of a value of type `hint`; None if it has none."""
    for alternative in get_alternatives(hint):
        if field := get_fields(alternative).get(key):
            return field.annotation
        if get_origin(alternative) in (dict, Mapping):
            return get_args(alternative)[1]
        if get_origin(alternative) in (list, tuple) and isinstance(key, int):
            return get_args(alternative)[0]
    return None


def _coerce_value(value: Any, hint: Any) -> Any:
    """Accept one value for a tuple of one, a choice in any case, a path for a string and `2e9` for an integer."""
    if hint in (None, Any):
        return value
    alternatives = get_alternatives(hint)
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if value is None or (value in ("None", "") and NoneType in alternatives):
        return None
    if isinstance(value, Mapping):
        return {key: _coerce_value(child, _get_child_hint(hint, key)) for key, child in value.items()}
    if isinstance(value, list | tuple):
        elements = [element.replace("\xa0", " ") if isinstance(element, str) else element for element in value]
        return [_coerce_value(element, _get_child_hint(hint, 0)) for element in elements]
    if str not in alternatives and any(get_origin(alternative) is tuple for alternative in alternatives):
        return _coerce_value([value], hint)
    if isinstance(value, bool) and {int, float} & set(alternatives) and bool not in alternatives:
        return str(value)  # pydantic takes True for 1, but refuses "True"
    if not isinstance(value, str):
        return value
    if int in alternatives and _EXPONENT_NOTATION.fullmatch(value):
        return float(value)
    choices = [choice for member in alternatives if get_origin(member) is Literal for choice in get_args(member)]
    return next((choice for choice in choices if str(choice).lower() == value.strip().lower()), value)


def _describe_error(kind: type, values: Mapping[str, Any], error: Mapping[str, Any]) -> str:
    location = error["loc"][1:]  # without the index in the adapter's list
    reason = str(error["ctx"]["error"]) if error["type"] == "value_error" else error["msg"].removeprefix("Input ")
    if not location:
        return f"Bad settings: {reason}"
    if error["type"] in ("extra_forbidden", "unexpected_keyword_argument"):
        _, _, parent_hint, _ = _resolve_location(kind, values, location[:-1])
        known_keys = [key for alternative in get_alternatives(parent_hint) for key in get_fields(alternative)]
        name = ".".join(map(str, location))
        remedy = suggest_name(str(location[-1]), known_keys) or f" The known keys are {', '.join(sorted(known_keys))}."
        return f"Unknown setting {name!r}.{remedy}"
    name, value, _, field = _resolve_location(kind, values, location)
    if error["type"] == "missing":
        sentences = [f"Missing setting {name!r}."]
    else:
        sentences = [f"Bad setting {name}={_format_value(value)}: {reason}."]
    if field and (constraints := describe_constraints(field)):
        sentences.append(f"Allowed: {constraints}.")
    if field and field.description:
        sentences.append(field.description)
    return " ".join(sentences)


def _resolve_location(kind: type, values: Any, location: Sequence[str | int]) -> tuple[str, Any, Any, Any]:
    """The dotted name, the value as it was given, the type and the innermost `FieldInfo` at an error's `location`."""
    keys = []
    hint: Any = kind
    value = values
    field = None
    for key in location:
        child_hint = _get_child_hint(hint, key)
        if child_hint is None:  # pydantic's label for a member of a union
            break
        for alternative in get_alternatives(hint):
            field = get_fields(alternative).get(str(key), field)
        hint = child_hint
        keys.append(str(key))
        if isinstance(value, Mapping):
            value = value.get(key)
        elif isinstance(value, list | tuple) and isinstance(key, int):
            value = value[key]
    return ".".join(keys), value, hint, field
