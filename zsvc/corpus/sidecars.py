"""Parses the `.txt` and `.json` files that accompany a media file, in a directory or in a shard."""

import logging
from contextlib import suppress
from dataclasses import dataclass, field
from typing import IO, Any

from zsvc.corpus.cells import extract_captions
from zsvc.corpus.json_text import parse_json
from zsvc.corpus.metadata import to_json_value
from zsvc.store.files import redact
from zsvc.text import decode_text

logger = logging.getLogger(__name__)

MAX_SIDECAR_BYTES = 2**26
SIDECAR_TYPES = ("txt", "json")
_CAPTION_KEYS = ("references", "captions", "caption")


@dataclass
class Sidecars:
    text: str = ""
    fields: dict[str, Any] = field(default_factory=dict)

    def add_file(self, name: str, file: IO[bytes], size: int) -> None:
        """Reads `size` bytes of `file`. An invalid file is reported and skipped: the media needs none."""
        try:
            if size > MAX_SIDECAR_BYTES:
                raise ValueError(f"it is above the limit of {MAX_SIDECAR_BYTES:,} bytes")
            text = decode_text(file.read(size))
            if not name.lower().endswith(".json"):
                self.text = text
            elif text.strip() and isinstance(fields := parse_json(text), dict):
                self.fields = fields
        except ValueError as error:
            logger.warning("Ignoring %s: %s", redact(name), redact(str(error)))

    def get_references(self) -> list[str]:
        """img2dataset and video2dataset write one caption to both files; others write a caption per line, or a list."""
        with suppress(ValueError):
            if captions := extract_captions(self.fields.get("references") or self.fields.get("captions")):
                return captions
            if not self.text.strip() or self.text == self.fields.get("caption"):
                return extract_captions(self.fields.get("caption"))
        lines = [line for line in self.text.split("\n") if any(map(str.isalpha, line))]  # not labels or boxes
        return extract_captions(lines)

    def get_metadata(self) -> dict[str, Any] | None:
        return to_json_value({key: value for key, value in self.fields.items() if key not in _CAPTION_KEYS}) or None
