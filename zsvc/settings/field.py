"""Declares one setting."""

from dataclasses import field
from typing import Any


def setting[T](default: T, description: str, **constraints: Any) -> T:
    """A dataclass field. `constraints` are pydantic's (`ge`, `le`, `min_length`...), checked by `validate_config`."""
    return field(default=default, metadata={"description": description, **constraints})
