"""Builds validated settings from a preset, a configuration file and overrides."""

import json
import os
from collections.abc import Mapping
from typing import Any

import fsspec
import yaml

from zsvc.errors import ZsvcError
from zsvc.settings import Settings
from zsvc.settings.parsing import MAX_CONFIG_BYTES, parse_json, parse_yaml
from zsvc.settings.presets import PRESETS, apply_preset
from zsvc.settings.validation import validate_config
from zsvc.text import decode_text, suggest_name

__all__ = ["build_settings", "load_settings", "parse_assignment", "read_config", "validate_config"]

_YAML_PREFIXES = ("[", "{", '"', "'", "- ")
_YAML_NULLS = ("", "~", "null", "Null", "NULL")


def load_settings(
    preset: str | None = None, config: Mapping[str, Any] | str | os.PathLike[str] | None = None, **overrides: Any
) -> Settings:
    """Later sources win: the preset, then `config` (a mapping, or a YAML or JSON file's URL), then `overrides`."""
    config_values = read_config(config) if isinstance(config, str | os.PathLike) else config or {}
    values = {**config_values, **overrides}
    config_preset = values.pop("preset", None)
    name = str(preset or config_preset or "default").strip().lower()
    if name not in PRESETS:
        raise ZsvcError(f"Unknown preset {name!r}.{suggest_name(name, PRESETS)} The presets are {', '.join(PRESETS)}.")
    return build_settings(Settings, apply_preset(name, values))


def build_settings[T](kind: type[T], values: Mapping[str, Any]) -> T:
    """Build a dataclass of `setting` fields from values that may come from several sources."""
    return validate_config(kind, values)


def read_config(url: str | os.PathLike[str]) -> dict[str, Any]:
    """The mapping in a YAML or JSON file. YAML's scalars are returned as text (see `parse_yaml`)."""
    from zsvc.store.urls import redact

    url = os.fspath(url)
    try:
        return _read_config(url)
    except ZsvcError as error:
        raise ZsvcError(redact(f"The configuration {url} {error}")) from None


def _read_config(url: str) -> dict[str, Any]:
    """The message of each `ZsvcError` completes a sentence whose subject is the file."""
    try:
        filesystem, path = fsspec.core.url_to_fs(url)
        with filesystem.open(path, "rb") as file:
            data = file.read(MAX_CONFIG_BYTES + 1)
    except FileNotFoundError:
        raise ZsvcError("does not exist.") from None
    except Exception as error:  # each store has its own exception types
        raise ZsvcError(f"cannot be read: {error}") from None
    if len(data) > MAX_CONFIG_BYTES:
        raise ZsvcError(f"cannot be read: it is larger than {MAX_CONFIG_BYTES:,} bytes.")
    try:
        text = decode_text(data)
        is_json = url.partition("?")[0].lower().endswith(".json")
        values = parse_json(text) if is_json else parse_yaml(text.replace(":\xa0", ": "))
    except json.JSONDecodeError as error:
        raise ZsvcError(f"is not valid JSON at line {error.lineno}, column {error.colno}: {error.msg}.") from None
    except yaml.MarkedYAMLError as error:
        line_index = error.problem_mark.line if error.problem_mark else 0
        line = "".join(text.splitlines()[line_index : line_index + 1])
        raise ZsvcError(f"is not valid YAML at line {line_index + 1}, {line!r:.2000}: {error.problem}.") from None
    except (ValueError, yaml.YAMLError) as error:
        raise ZsvcError(f"cannot be read: {error}.") from None
    if not isinstance(values, dict | None):
        raise ZsvcError("must hold `key: value` lines, such as `sentences: 8`.")
    return values or {}


def parse_assignment(assignment: str) -> tuple[str, Any]:
    """The key and the value of one `--set key=value`."""
    key, separator, text = (part.strip() for part in assignment.partition("="))
    if not separator:
        raise ZsvcError(f"--set takes key=value, as in `--set sentences=8`, not {assignment!r}.")
    if not text.startswith(_YAML_PREFIXES) and text not in _YAML_NULLS:
        return key, text  # a plain scalar keeps its ` #` and `: `
    try:
        return key, parse_yaml(text)
    except (ValueError, yaml.YAMLError) as error:
        problem = getattr(error, "problem", error)
        raise ZsvcError(f"--set {key}: {text!r:.2000} is not YAML ({problem}). Write a list as [one, two].") from None
