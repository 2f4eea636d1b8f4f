"""`zsvc report`."""

from typing import Annotated

import typer


def report(
    run: Annotated[str, typer.Argument(metavar="RUN", help="A run directory.")],
    output: Annotated[str | None, typer.Option(metavar="FILE", help="Write here, not to RUN/report.html.")] = None,
    rows: Annotated[int, typer.Option(help="Captions shown. A larger run gives its best, worst and random.")] = 300,
    references: Annotated[str | None, typer.Option(metavar="FILE", help="Show these, not the run's own.")] = None,
    thumbnails: Annotated[bool, typer.Option(help="Read the media, to show keyframes.")] = True,
    input: Annotated[
        str | None,
        typer.Option(metavar="URL", help="The run's input, to find signed URLs if it has moved or is itself signed."),
    ] = None,
) -> None:
    """Write one self-contained HTML page about a run.

    Example: zsvc report runs/first
    """
    from zsvc.report.page import write_report

    url = write_report(run, output, rows=rows, thumbnails=thumbnails, references=references, input=input)
    typer.echo(f"Wrote {url}")
