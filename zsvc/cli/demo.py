"""`zsvc demo`"""

from pathlib import Path
from typing import Annotated

import typer

from zsvc.cli.options import Config, Preset, Set, exit_on_interrupt, load_cli_settings


def demo(
    directory: Annotated[
        Path, typer.Argument(metavar="[DIRECTORY]", help="A local directory for the clips and the run.")
    ] = Path("zsvc-demo"),
    preset: Preset = None,
    config: Config = None,
    assignments: Set = None,
) -> None:
    """Caption five built-in clips and write their report.

    Example: zsvc demo
    """
    settings = load_cli_settings(preset, config, assignments)
    with exit_on_interrupt():
        from zsvc.demo import run_demo
        from zsvc.runtime.run_manifest import format_summary

        run, report_path = run_demo(directory.absolute(), settings)
    print(format_summary(run))
    print(f"The report is {report_path}")
