"""`zsvc bank`."""

from typing import Annotated

import typer

from zsvc.cli.options import Config, Set, load_cli_settings


def bank(
    captions: Annotated[
        str, typer.Argument(metavar="CAPTIONS", help="A dataset's annotations, a table, or one caption per line.")
    ],
    bank: Annotated[str, typer.Argument(metavar="BANK", help="A new or empty directory.")],
    config: Config = None,
    assignments: Set = None,
) -> None:
    """Embed caption text once, for `zsvc caption --set bank=BANK`.

    Example: zsvc bank msvd/annotations banks/msvd --set split=train
    """
    settings = load_cli_settings(None, config, assignments)
    from zsvc.bank.stored import MAX_WORDS
    from zsvc.workflows.bank import build_bank

    stored_bank = build_bank(captions, bank, settings)
    typer.echo(f"{stored_bank.info['captions']:,} captions are in {stored_bank.display_url}")
    if excluded_count := stored_bank.info["left_out"]:
        typer.echo(
            f"{excluded_count:,} were left out: they hold a blocked word, or are not 2 to {MAX_WORDS} words long."
        )
    if stored_bank.info["without_source"]:
        typer.echo("The captions have no ids, so this bank cannot hide an item's own references from it.")
