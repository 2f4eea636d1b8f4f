"""The `zsvc` program."""

import logging
import sys
import traceback
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from zsvc.cli.bank import bank
from zsvc.cli.caption import caption
from zsvc.cli.compare import compare
from zsvc.cli.demo import demo
from zsvc.cli.evaluate import evaluate
from zsvc.cli.export import export
from zsvc.cli.features import features
from zsvc.cli.nightly import nightly
from zsvc.cli.pack import pack
from zsvc.cli.report import report
from zsvc.cli.sets import sets
from zsvc.cli.splits import splits
from zsvc.cli.status import status
from zsvc.cli.train import train
from zsvc.errors import ZsvcError
from zsvc.logs import log_to_stderr, logger


class _Program(TyperGroup):
    """Accepts `--verbose` after every command too, since the scripts in jobs/ pass only the arguments after it."""

    def __init__(self, **attributes: Any) -> None:
        super().__init__(**attributes)
        (verbose_option,) = [parameter for parameter in self.params if parameter.name == "verbose"]
        verbose_option.expose_value = False
        commands = list(self.commands.values())
        while commands:
            subcommand = commands.pop()
            subcommand.params.append(verbose_option)
            if isinstance(subcommand, TyperGroup):
                commands.extend(subcommand.commands.values())


app = typer.Typer(
    cls=_Program, add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None
)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print(f"zsvc {version('zsvc')}")
        raise typer.Exit


def _enable_debug_logging(is_requested: bool) -> None:
    if is_requested:
        logger.setLevel(logging.DEBUG)


@app.callback()
def declare_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
    verbose: Annotated[
        bool, typer.Option("--verbose", callback=_enable_debug_logging, help="Log details and tracebacks.")
    ] = False,
) -> None:
    """Caption videos and images with a frozen language model and CLIP.

    Example: zsvc caption my-videos/ runs/first
    """


for command in (demo, caption, status, pack, bank, evaluate, compare, report, export, nightly, splits, features, sets):
    app.command()(command)
app.add_typer(train, name="train")


def main(arguments: list[str] | None = None) -> None:
    from zsvc.store.urls import redact

    with log_to_stderr():
        try:
            app(arguments, prog_name="zsvc")
        except ZsvcError as error:
            logger.debug("The command failed:", exc_info=True)
            sys.exit(redact(f"zsvc: {error}"))
        except Exception:  # The interpreter's own traceback would show the credentials in a library's message.
            sys.exit(redact(traceback.format_exc().rstrip()))
