"""`zsvc train`"""

from collections.abc import Callable
from typing import Annotated, Any

import typer

from zsvc.cli.options import Config, Set, exit_on_interrupt, read_cli_values

train = typer.Typer(
    no_args_is_help=True,
    rich_markup_mode=None,
    help="Train a captioner, or tune a language model for MAGIC.\n\n"
    "Example: zsvc train captioner features/flickr8k data/flickr8k models/cycle --config jobs/train_flickr8k.yaml",
)

Captions = Annotated[
    str, typer.Argument(metavar="CAPTIONS", help="A dataset's directory or annotations, a table, or a zsvc run.")
]
Output = Annotated[str, typer.Argument(metavar="MODEL", help="A new or empty directory, or one to resume.")]
Validation = Annotated[
    str | None, typer.Option(metavar="CAPTIONS", help="Take the validation captions from another source.")
]


@train.command("captioner")
def run_captioner_training(
    features: Annotated[
        str, typer.Argument(metavar="FEATURES", help="A directory from `zsvc features`, or a TSV or HDF5 file.")
    ],
    captions: Captions,
    output: Output,
    validation: Validation = None,
    config: Config = None,
    assignments: Set = None,
) -> None:
    """Train the cycle captioner, for `zsvc caption --set checkpoint=MODEL`. Run it again to resume.

    Example: zsvc train captioner features/mine runs/first models/mine --set width=256 --set epochs=10
    """
    values = {"validation": validation, **read_cli_values(config, assignments)}
    from zsvc.workflows.train import train_captioner

    _run_training(lambda: train_captioner(features, captions, output, **values), output)


@train.command("language")
def run_language_training(
    captions: Captions, output: Output, validation: Validation = None, config: Config = None, assignments: Set = None
) -> None:
    """Tune a language model on caption text, for `--preset magic --set language_model=MODEL`. Run it again to resume.

    Example: zsvc train language captions.txt models/magic --set steps=2000
    """
    values = {"validation": validation, **read_cli_values(config, assignments)}
    from zsvc.workflows.train import train_language

    _run_training(lambda: train_language(captions, output, **values), output)


def _run_training(run_job: Callable[[], dict[str, Any]], output: str) -> None:
    from zsvc.store.files import redact
    from zsvc.workflows.train import format_history_entry

    with exit_on_interrupt():
        manifest = run_job()
    print(f"Best: {format_history_entry(manifest['best'])}")
    print(f"The model is in {redact(output)}")
