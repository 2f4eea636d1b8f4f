"""`zsvc compare`"""

from typing import Annotated

import typer

from zsvc.cli.evaluate import IdfFrom, Judges, parse_judges
from zsvc.cli.options import Config, Set, load_cli_settings
from zsvc.errors import ZsvcError

METRICS_HELP = (
    "As for `zsvc evaluate`. By default its text metrics, and the model metrics that both runs have been scored "
    "with; without references, clip_score."
)


def compare(
    run_a: Annotated[str, typer.Argument(metavar="RUN_A", help="The baseline run.")],
    run_b: Annotated[str, typer.Argument(metavar="RUN_B", help="Another run of the same input.")],
    references: Annotated[
        str | None, typer.Option(metavar="FILE", help="Reference captions; by default those of RUN_B, or of RUN_A.")
    ] = None,
    idf_from: IdfFrom = None,
    metrics: Annotated[str | None, typer.Option(metavar="A,B", help=METRICS_HELP)] = None,
    output: Annotated[
        str | None, typer.Option(metavar="FILE", help="The page; by default RUN_B/comparison.html.")
    ] = None,
    rows: Annotated[int, typer.Option(metavar="N", help="The number of changed items on the page.")] = 60,
    thumbnails: Annotated[bool, typer.Option(help="Show every item's frames, which needs its media.")] = True,
    judges: Judges = None,
    config: Config = None,
    assignments: Set = None,
) -> None:
    """Give paired differences between two runs, and a page of the captions that changed most.

    Example: zsvc compare runs/fast runs/default
    """
    from zsvc.evaluation.display import describe_comparison
    from zsvc.workflows.compare import compare_runs
    from zsvc.workflows.evaluate import describe_errors

    result = compare_runs(
        run_a,
        run_b,
        output,
        load_cli_settings(None, config, assignments) if config or assignments else None,
        rows=rows,
        thumbnails=thumbnails,
        references=references,
        idf_from=idf_from,
        metrics=metrics,
        judges=parse_judges(judges),
    )
    print(*describe_comparison(result), *result.warnings, f"The page is {result.page_url}", sep="\n")
    if result.errors:
        raise ZsvcError("\n".join(describe_errors(result.errors)))
