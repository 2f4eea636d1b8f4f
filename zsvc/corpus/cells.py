"""Converts the cells of a table to text and to lists of text."""

import ast
import json
import re
import warnings
from collections.abc import Callable
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from zsvc.corpus.columns import find_columns
from zsvc.corpus.json_text import parse_json
from zsvc.store.files import redact

type Column = pa.Array | list[Any]

_TEXT_KEYS = ("caption", "raw", "sentence", "text", "path")
_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_LIST_TOKEN = re.compile(rf"{_QUOTED}|[\[\]()]|[^\s,\[\]()'\"]+", re.DOTALL)
_BARE_VALUE = re.compile(r"[-+]?[\d.:]+(?:e[-+]?\d+)?|nan|None|True|False")
_MAX_LIST_DEPTH = 4


def to_python(column: Column) -> list[Any]:
    return column if isinstance(column, list) else column.to_pylist()


def to_text_array(column: Column) -> pa.Array:
    """Trimmed strings, with null for an empty cell."""
    if isinstance(column, list):
        try:
            column = pa.array(column, pa.string())
        except pa.ArrowTypeError, pa.ArrowInvalid:
            column = pa.array([to_text(value) for value in column], pa.string())
    elif pa.types.is_nested(column.type) or pa.types.is_floating(column.type):
        return to_text_array(column.to_pylist())
    texts = pc.utf8_trim_whitespace(column.cast(pa.string()))
    return pc.if_else(pc.equal(texts, ""), None, texts)


def to_list_array(column: Column) -> pa.Array:
    """Lists of trimmed strings. A cell may hold one text, a list, or a list written as text."""
    if isinstance(column, pa.Array) and pa.types.is_nested(column.type):
        column = column.to_pylist()
    if not isinstance(column, list) or set(map(type, column)) <= {str, type(None)}:
        texts = to_text_array(column)
        if not pc.any(pc.starts_with(texts, "[")).as_py():
            ends = pc.cumulative_sum(texts.is_valid().cast(pa.int32()))
            return pa.ListArray.from_arrays(pa.concat_arrays([pa.array([0], pa.int32()), ends]), texts.drop_null())
        column = texts.to_pylist()
    return pa.array([extract_texts(value) for value in column], pa.list_(pa.string()))


def map_list_values(lists: pa.Array, convert: Callable[[pa.Array], pa.Array]) -> pa.Array:
    return pa.ListArray.from_arrays(lists.offsets, convert(lists.values))


def to_text(value: Any) -> str | None:
    if type(value) is int:
        return str(value)
    texts = extract_texts(value)
    if len(texts) > 1:
        raise ValueError(f"expected one value, found the list {redact(repr(value)):.80}")
    return texts[0] if texts else None


def extract_texts(value: Any) -> list[str]:
    """The non-empty texts in a cell of any type."""
    if isinstance(value, str):
        text = value.strip()
        if re.fullmatch(r"\[[\s\[]*(['\"].*['\"][,\s\]]*)?\]", text, re.DOTALL):
            elements = parse_list(text)
            if elements is not None:
                return extract_texts(elements)
        return [text] if text else []
    if isinstance(value, list):
        return [text for element in value for text in extract_texts(element)]
    if isinstance(value, dict):
        keys = [key for key in _TEXT_KEYS if key in value] or find_columns(value, "references")
        if not keys:
            raise ValueError(f"expected text, found {redact(repr(value)):.80}")
        return extract_texts(value[keys[0]])
    if value is None or value != value:
        return []
    if isinstance(value, float):  # pandas converts a column of integers with a gap to floats
        return [repr(value).removesuffix(".0")]
    return [str(value)]


def parse_list(value: Any) -> list[Any] | None:
    """A cell's list, which may be written as JSON, by Python or by NumPy (without commas). None for other cells."""
    if not isinstance(value, str):
        return value if isinstance(value, list) else None
    text = value.strip()
    if not (text.startswith(("[", "(")) and text.endswith(("]", ")"))):
        return None
    try:
        return parse_json(text)
    except json.JSONDecodeError:
        pass
    try:
        with warnings.catch_warnings(action="ignore", category=SyntaxWarning):  # unknown escapes in Windows paths
            return list(ast.literal_eval(text)) if "{'" in text else _parse_printed_list(text)
    except ValueError, SyntaxError, TypeError:
        return None


def _parse_printed_list(text: str) -> list[Any]:
    stack: list[list[Any]] = [[]]
    for token in _LIST_TOKEN.findall(text):
        if token in "[(" and len(stack) <= _MAX_LIST_DEPTH:
            stack.append([])
        elif token in "])" and len(stack) > 1:
            elements = stack.pop()
            stack[-1].append(elements)
        elif token[0] in "'\"":
            stack[-1].append(ast.literal_eval(token) if "\\" in token else token[1:-1])
        elif _BARE_VALUE.fullmatch(token):
            stack[-1].append(None if token in ("nan", "None") else token)
        else:
            raise ValueError(token)
    ((result,),) = stack
    return result


def redact_array(texts: pa.Array) -> pa.Array:
    has_url = pc.match_substring(texts, "://")
    if not has_url.true_count:
        return texts
    may_have_secret = pc.and_(has_url, pc.match_substring_regex(texts, "[?@=]")).fill_null(False)
    redacted = pa.array([redact(text) for text in texts.filter(may_have_secret).to_pylist()], pa.string())
    return pc.replace_with_mask(texts, may_have_secret, redacted)


def extract_captions(value: Any) -> list[str]:
    """`extract_texts` without credentials, no-break spaces and NUL padding."""
    return [redact(text.replace("\xa0", " ").replace("\0", "")) for text in extract_texts(value)]


def clean_captions(column: pa.Array) -> pa.Array:
    """What `extract_captions` removes, for a column of texts or of lists of texts."""
    if pa.types.is_list(column.type):
        return map_list_values(column, clean_captions)
    return redact_array(pc.replace_substring(pc.replace_substring(column, "\xa0", " "), "\0", ""))
