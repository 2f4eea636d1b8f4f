"""The options that every command with settings shares."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any

import typer

from zsvc.settings import Settings
from zsvc.settings.presets import PRESETS

Preset = Annotated[str | None, typer.Option("--preset", metavar="NAME", help=f"One of {', '.join(PRESETS)}.")]
Config = Annotated[
    str | None, typer.Option("--config", metavar="FILE", help="Settings in YAML or JSON; they override the preset.")
]
Set = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="One setting, its value in YAML; overrides --config. Repeatable."),
]


def load_cli_settings(preset: str | None, config: str | None, assignments: list[str] | None) -> Settings:
    from zsvc.settings.load import load_settings

    overrides = read_cli_values(None, assignments)
    preset = overrides.pop("preset", preset)
    return load_settings(preset, {**read_cli_values(config, None), **overrides})


def read_cli_values(config: str | None, assignments: list[str] | None) -> dict[str, Any]:
    from zsvc.settings.load import parse_assignment, read_config

    config_values = read_config(config) if config else {}
    overrides = dict(map(parse_assignment, assignments or []))
    return config_values | overrides


@contextmanager
def exit_on_interrupt() -> Iterator[None]:
    """Ctrl-C ends the command with one line and the shell's usual status."""
    try:
        yield
    except KeyboardInterrupt:
        typer.echo("zsvc: interrupted. Finished work is saved; the same command resumes.", err=True)
        raise SystemExit(130) from None
