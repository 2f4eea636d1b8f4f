"""`zsvc status`"""

import json
from typing import Annotated

import typer


def status(
    run: Annotated[str, typer.Argument(metavar="RUN", help="A run directory, local or a URL.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Show whether a run's job is running, how far it is, and its errors by cause.

    Example: zsvc status runs/first
    """
    from zsvc.workflows.status import format_status, get_status

    run_status = get_status(run)
    print(json.dumps(run_status, indent=2) if as_json else format_status(run_status))
