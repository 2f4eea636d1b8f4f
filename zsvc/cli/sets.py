"""`zsvc sets`"""

from typing import Annotated

import typer

from zsvc.cli.evaluate import parse_judges
from zsvc.cli.options import Config, Set, exit_on_interrupt, read_cli_values

METHOD_HELP = (
    "A preset with any changes, as in paper+choose_by=perplexity. Repeatable. "
    "By default that one, default, paper, zerocap and magic."
)


def sets(
    input: Annotated[str, typer.Argument(metavar="INPUT", help="Images: a directory, glob, manifest or dataset.")],
    output: Annotated[str, typer.Argument(metavar="OUTPUT", help="A new or empty directory, or a study to resume.")],
    references: Annotated[
        str | None, typer.Option(metavar="FILE", help="The images' captions; by default the input's own.")
    ] = None,
    method: Annotated[list[str] | None, typer.Option(metavar="PRESET[+KEY=VALUE]...", help=METHOD_HELP)] = None,
    set_count: Annotated[int, typer.Option("--sets", metavar="N", help="Sets of each size.")] = 100,
    pool_size: Annotated[int, typer.Option("--pool", metavar="N", help="The images from which they are drawn.")] = 1000,
    judge: Annotated[
        list[str] | None, typer.Option(metavar="NAME=MODEL", help="A directory or hub name for clip or bert.")
    ] = None,
    config: Config = None,
    assignments: Set = None,
) -> None:
    """Caption sets of 1 to 4 images, and plot CLIP-S and perplexity against how alike the images are.

    Example: zsvc sets coco/val2017 runs/sets --references captions_val2017.json --method default --method magic
    """
    from zsvc.store.files import redact
    from zsvc.workflows.image_sets import METHODS, study_image_sets

    values = read_cli_values(config, assignments)
    with exit_on_interrupt():
        study = study_image_sets(
            input, output, references, method or METHODS, values, set_count, pool_size, parse_judges(judge)
        )
    print(f"The plot is {redact(study.directory)}/curves.png, and the captions and scores are in results.parquet")
