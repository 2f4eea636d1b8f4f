"""`zsvc pack`."""

import logging
from typing import Annotated

import typer

from zsvc.cli.options import Config, Set, exit_on_interrupt, load_cli_settings
from zsvc.errors import ZsvcError
from zsvc.text import format_count

logger = logging.getLogger(__name__)


def pack(
    input: Annotated[str, typer.Argument(metavar="INPUT", help="Anything that `zsvc caption` takes.")],
    shards: Annotated[str, typer.Argument(metavar="SHARDS", help="A new directory, or one packed from INPUT before.")],
    config: Config = None,
    assignments: Set = None,
    references: Annotated[
        str | None, typer.Option(metavar="FILE", help="Reference captions to store with the items.")
    ] = None,
    shard_items: Annotated[int, typer.Option(metavar="N", help="The maximum number of items in a shard.")] = 1000,
    shard_mb: Annotated[float, typer.Option(metavar="MB", help="A shard ends once it has this many megabytes.")] = 500,
) -> None:
    """Write WebDataset shards that keep each item's id, references and metadata. Run it again to update them.

    Example: zsvc pack data/msvd s3://bucket/msvd-test --set split=test
    """
    settings = load_cli_settings(None, config, assignments)
    from zsvc.corpus.pack import PackResult, pack_shards

    def log_progress(result: PackResult) -> None:
        logger.info("%s shards, %s items", f"{result.shards:,}", f"{result.kept + result.items:,}")

    with exit_on_interrupt():
        result = pack_shards(
            input, shards, settings, references, shard_items=shard_items, shard_mb=shard_mb, progress=log_progress
        )
    for note in result.notes:
        typer.echo(note)
    for id, error in result.failed.items():
        typer.echo(f"Failed: {id}: {error}")
    packed_count = result.items + result.kept
    failed_count = len(result.failed)
    changes = f"{result.items - result.replaced:,} new" + (f", {result.replaced:,} replaced" if result.replaced else "")
    shards = format_count(result.shards, "shard")
    typer.echo(f"{format_count(packed_count)} ({changes}) in {shards}, {failed_count:,} failed: {result.url}")
    total_count = packed_count + failed_count
    if not packed_count or failed_count > settings.max_failed_share * total_count:
        raise ZsvcError(
            f"{failed_count:,} of {format_count(total_count)} could not be packed. Run it again to retry them."
        )
