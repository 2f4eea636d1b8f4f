"""Generates the tables of docs/settings.md from the settings' fields.

`python -m zsvc.settings.reference docs/settings.md` rewrites the page below its marker line.
"""

import json
import sys
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from zsvc.settings import Settings
from zsvc.settings.load import load_settings
from zsvc.settings.validation import describe_constraints, get_alternatives, get_fields

MARKER = "<!-- Generated below this line by `python -m zsvc.settings.reference docs/settings.md`. -->"
_TITLE_BY_MODULE = {
    "zsvc.settings.method": "Models and search",
    "zsvc.settings.vlm": "The vision-language model",
    "zsvc.settings.corpus": "Input",
    "zsvc.settings.media": "Frames and limits",
    "zsvc.settings.job": "The job",
    "zsvc.settings.baselines": "Baselines",
}


def update_page(page: str) -> str:
    """`page` with everything after `MARKER` replaced by a table for each module that declares settings."""
    defaults = load_settings()
    rows_by_title: dict[str, list[str]] = {title: [] for title in _TITLE_BY_MODULE.values()}
    for name, field in get_fields(Settings).items():
        if name != "preset":
            module = next(kind.__module__ for kind in Settings.__mro__ if name in vars(kind))
            title = _TITLE_BY_MODULE.get(module, "Other")
            rows_by_title.setdefault(title, []).append(_format_row(name, getattr(defaults, name), field))
    lines = [page[: page.index(MARKER)] + MARKER]
    for title, rows in rows_by_title.items():
        lines += ["", f"## {title}", "", "| Setting | Default | Allowed | Meaning |", "|---|---|---|---|", *rows]
    return "\n".join(lines) + "\n"


def _format_row(name: str, default: Any, field: Any) -> str:
    choices = [
        _format_value(choice)
        for alternative in get_alternatives(field.annotation)
        if get_origin(alternative) is Literal
        for choice in get_args(alternative)
    ]
    allowed = ", ".join(choices) or describe_constraints(field)
    cells = [f"`{name}`", _format_value(default), allowed, field.description]
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


def _format_value(value: Any) -> str:
    if value is None:
        return ""
    return f"`{value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)}`"


if __name__ == "__main__":
    page_path = Path(sys.argv[1])
    page_path.write_text(update_page(page_path.read_text(encoding="utf-8")), encoding="utf-8")
