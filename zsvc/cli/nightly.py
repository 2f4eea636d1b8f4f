"""`zsvc nightly`"""

from typing import Annotated

import typer

from zsvc.errors import ZsvcError


def nightly(
    config: Annotated[str, typer.Argument(metavar="CONFIG", help="Datasets, presets and any sweep, in YAML or JSON.")],
    output: Annotated[
        str | None, typer.Option(metavar="DIR", help="For the history and the runs; overrides `output` in CONFIG.")
    ] = None,
    night: Annotated[
        str | None, typer.Option(metavar="NAME", help="By default today's date (UTC). The same name again resumes.")
    ] = None,
    accept: Annotated[bool, typer.Option("--accept", help="Make this night the baseline, even if worse.")] = False,
) -> None:
    """Caption and score datasets with presets, and compare with earlier nights. Exits 1 on a regression.

    Example: zsvc nightly jobs/nightly.yaml --output s3://bucket/nightly
    """
    from zsvc.store.files import redact
    from zsvc.studies.display import describe_night
    from zsvc.workflows.nightly import run_nightly

    result = run_nightly(config, output, night, accept)
    print(*describe_night(result.rows), *(f"Plot: {url}" for url in result.plots), sep="\n")
    verdict = "passed" if result.passed else "FAILED"
    print(f"Night {result.name} {verdict}. See {redact(result.output)}/index.html")
    if not result.passed:
        raise ZsvcError("\n".join(result.describe_failure()))
