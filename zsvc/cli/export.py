"""`zsvc export`."""

from typing import Annotated

import typer

from zsvc.errors import ZsvcError


def export(
    run: Annotated[str, typer.Argument(metavar="RUN", help="A run directory.")],
    out: Annotated[
        str,
        typer.Argument(metavar="OUT", help="A directory, or one file that ends in .parquet, .jsonl, .csv or .json."),
    ],
    format: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="parquet (the default), jsonl, csv, coco, videofolder, webdataset or vtt."),
    ] = None,
    where: Annotated[
        list[str] | None,
        typer.Option(metavar="CONDITION", help="Keep rows for which this SQL condition on any columns is true."),
    ] = None,
    minimum: Annotated[
        list[str] | None,
        typer.Option("--min", metavar="NAME=VALUE", help="Keep rows with at least this score, signal or word count."),
    ] = None,
    maximum: Annotated[
        list[str] | None, typer.Option("--max", metavar="NAME=VALUE", help="Keep rows with at most this value.")
    ] = None,
    drop_duplicates: Annotated[
        bool, typer.Option("--drop-duplicates", help="Keep one of each set of copies, and list the others.")
    ] = False,
    duplicate_threshold: Annotated[
        float | None,
        typer.Option(metavar="COSINE", help="The embedding similarity at which clips are duplicates. Default: 0.98."),
    ] = None,
    split: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME=FRACTION",
            help="Put this fraction of the source videos in the validation or test split. Train gets the rest.",
        ),
    ] = None,
    split_by: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="The metadata column that names each clip's source video.")
    ] = None,
    keep_blank: Annotated[bool, typer.Option("--keep-blank", help="Keep blank items, whose caption is empty.")] = False,
    allow_unfinished: Annotated[
        bool, typer.Option("--allow-unfinished", help="Export a run that has not captioned all of its input.")
    ] = False,
    input: Annotated[
        str | None,
        typer.Option(metavar="URL", help="The run's input, to find signed URLs if it has moved or is itself signed."),
    ] = None,
) -> None:
    """Write a run's captions as a dataset.

    Example: zsvc export runs/first dataset/ --format videofolder --where "confidence >= 0.5" --drop-duplicates
    """
    from zsvc.workflows.export import export_captions

    result = export_captions(
        run,
        out,
        format,
        where=where or (),
        minimum=_parse_assignments("--min", minimum, "confidence=0.5"),
        maximum=_parse_assignments("--max", maximum, "words=20"),
        drop_duplicates=drop_duplicates,
        duplicate_threshold=duplicate_threshold,
        splits=_parse_assignments("--split", split, "test=0.1"),
        split_by=split_by,
        keep_blank=keep_blank,
        allow_unfinished=allow_unfinished,
        input=input,
    )
    typer.echo(f"{result.rows + sum(result.removed.values()):>11,} rows in the run")
    for reason, count in result.removed.items():
        typer.echo(f"{count:>11,} removed: {reason}")
    typer.echo(f"{result.rows:>11,} written as {result.format} to {result.url}")
    for name, count in result.splits.items():
        typer.echo(f"{count:>11,} in the {name} split")


def _parse_assignments(option: str, assignments: list[str] | None, example: str) -> dict[str, float]:
    values = {}
    for assignment in assignments or []:
        name, _, value = map(str.strip, assignment.partition("="))
        if name in values:
            raise ZsvcError(f"{option} is given twice for {name}")
        try:
            values[name] = float(value)
        except ValueError:
            raise ZsvcError(f"{option} takes a name and a number, such as {example}, not {assignment!r}") from None
    return values
