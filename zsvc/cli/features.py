"""`zsvc features`"""

from typing import Annotated

import typer

from zsvc.cli.options import Config, Set, exit_on_interrupt, read_cli_values


def features(
    input: Annotated[str, typer.Argument(metavar="INPUT", help="Anything that `zsvc caption` takes.")],
    output: Annotated[str, typer.Argument(metavar="FEATURES", help="A new directory, or one to add to.")],
    config: Config = None,
    assignments: Set = None,
) -> None:
    """Extract a CLIP grid and labelled regions for `zsvc train captioner`. The same command again resumes.

    Example: zsvc features data/flickr8k/images features/flickr8k --set grid_side=3
    """
    values = read_cli_values(config, assignments)
    from zsvc.store.files import redact
    from zsvc.workflows.features import extract_features

    with exit_on_interrupt():
        result = extract_features(input, output, **values)
    for id, reason in result.failed.items():
        print(f"Failed: {id!r}: {reason}")
    for id in result.missing:
        print(f"No longer in the input: {id!r}")
    print(f"{result.items:,} items ({result.new:,} new), {len(result.failed):,} failed: {redact(result.url)}")
