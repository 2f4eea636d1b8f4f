"""Renders a template that extends `base.html` into one HTML file, and writes it without replacing a user's file."""

import base64
import hashlib
import json
from collections.abc import Mapping
from datetime import UTC, datetime
from importlib import resources
from typing import Any

import jinja2
from markupsafe import Markup

from zsvc.errors import ZsvcError
from zsvc.report import charts, formatting
from zsvc.store import files

_GENERATOR_TAG = b'<meta name="generator" content="zsvc report">'  # in base.html


def render_page(template_name: str, context: Mapping[str, Any], script_name: str | None = None) -> str:
    """`script_name` is a file in `templates/`: the only script that the page's content security policy allows."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("zsvc.report", "templates"),
        autoescape=True,
        extensions=["jinja2.ext.do"],
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: "" if value is None else value,
    )
    environment.globals["charts"] = charts
    environment.filters |= {
        "number": formatting.format_number,
        "duration": formatting.format_duration,
        "label": formatting.get_label,
        "text": formatting.format_text,
        "json": lambda value: json.dumps(value, ensure_ascii=False),
        "commas": "{:,}".format,
    }
    script = _read_asset(script_name) if script_name else ""
    return environment.get_template(template_name).render(
        context,
        written_at=f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC",
        style=Markup(_read_asset("page.css")),
        script=Markup(script),
        script_digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _read_asset(name: str) -> str:
    return (resources.files("zsvc.report") / "templates" / name).read_text("utf-8")


def check_replaceable(url: str) -> None:
    """Raise unless `url` is absent, an empty file or a page that `render_page` made."""
    with files.translate_errors("write", url):
        if not files.exists(url):
            return
        info = files.get_info(url)
        if info["type"] != "file" or (info["size"] and _GENERATOR_TAG not in files.read_bytes(url, 0, 500)):
            raise ZsvcError(f"{files.redact(url)} exists and is not a report. Name a new .html file.")


def write_page(url: str, html: str) -> None:
    check_replaceable(url)
    with files.translate_errors("write", url):
        files.write_bytes(url, html.encode(errors="replace"))
