"""`zsvc caption`"""

from typing import Annotated

import typer

from zsvc.cli.options import Config, Preset, Set, exit_on_interrupt, load_cli_settings


def caption(
    input: Annotated[
        str,
        typer.Argument(
            metavar="INPUT", help="A directory, glob, manifest, shards, dataset or earlier run; local or a URL."
        ),
    ],
    run: Annotated[str, typer.Argument(metavar="RUN", help="A new or empty directory, or a run to resume.")],
    preset: Preset = None,
    config: Config = None,
    assignments: Set = None,
    references: Annotated[
        str | None, typer.Option(metavar="FILE", help="Reference captions, kept with the run for `zsvc evaluate`.")
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Estimate the job's time and cost from a sample, and write nothing.")
    ] = False,
) -> None:
    """Caption videos and images into a run directory. The same command again resumes.

    Example: zsvc caption my-videos/ runs/first --preset paper --set seed=1
    """
    with exit_on_interrupt():
        settings = load_cli_settings(preset, config, assignments)
        if dry_run:
            from zsvc.workflows.dry_run import estimate_job, format_estimate

            print(format_estimate(estimate_job(input, run, settings)))
            return
        from zsvc.runtime.run_manifest import format_summary
        from zsvc.workflows.caption import caption_corpus

        print(format_summary(caption_corpus(input, run, settings, references)))
