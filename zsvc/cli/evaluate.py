"""`zsvc evaluate`"""

from typing import Annotated

import typer

from zsvc.cli.options import Config, Set, load_cli_settings
from zsvc.errors import ZsvcError

METRICS_HELP = (
    "Any of bleu1..bleu4, meteor, rouge_l, cider, spice, supported, content_words, clip_score, ref_clip_score, "
    "siglip_score, siglip_recall, xclip_score, blip_score, perplexity, vocabulary, novel, or the groups ngram, bleu, "
    "clip and siglip. By default ngram, supported, content_words and vocabulary, and clip for a run or with --media."
)

IdfFrom = Annotated[
    str | None, typer.Option(metavar="FILE", help="References from which CIDEr takes its document frequencies.")
]
Judges = Annotated[
    list[str] | None,
    typer.Option(
        "--judge", metavar="NAME=MODEL", help="A directory or hub name for clip, siglip, xclip, blip or bert."
    ),
]


def parse_judges(assignments: list[str] | None) -> dict[str, str]:
    """The values of `--judge`, as metric model name -> hub name or directory."""
    judges = {name: model for name, _, model in (assignment.partition("=") for assignment in assignments or [])}
    if not all(judges.values()):
        raise ZsvcError("--judge takes NAME=MODEL, as in `--judge bert=models/bert`.")
    return judges


def evaluate(
    source: Annotated[
        str, typer.Argument(metavar="RUN|FILE", help="A run, or captions as COCO results, JSON, CSV, JSONL or Parquet.")
    ],
    references: Annotated[
        str | None, typer.Option(metavar="FILE", help="Reference captions; by default the run's or the file's own.")
    ] = None,
    idf_from: IdfFrom = None,
    splits: Annotated[
        str | None, typer.Option(metavar="DIR", help="From `zsvc splits`: break every score down by subset.")
    ] = None,
    metrics: Annotated[str | None, typer.Option(metavar="A,B", help=METRICS_HELP)] = None,
    output: Annotated[
        str | None, typer.Option(metavar="DIR", help="For the two tables; by default RUN/scores, or ./scores.")
    ] = None,
    media: Annotated[
        str | None, typer.Option(metavar="INPUT", help="The videos or images, if they are not where the captions say.")
    ] = None,
    training_captions: Annotated[
        str | None, typer.Option(metavar="FILE", help="A caption that is not among these is novel.")
    ] = None,
    training_split: Annotated[str | None, typer.Option(metavar="NAME", help="The split of that file to take.")] = None,
    spice_jars: Annotated[str | None, typer.Option(metavar="DIR", help="CoreNLP 3.6.0's jars, for SPICE.")] = None,
    spice_java: Annotated[str, typer.Option(metavar="PATH", help="Java 8 or 11, for SPICE.")] = "java",
    judges: Judges = None,
    config: Config = None,
    assignments: Set = None,
) -> None:
    """Score a run, or anyone's captions, as the literature does.

    Example: zsvc evaluate runs/first --references references.json --metrics cider,clip_score
    """
    from zsvc.evaluation.display import describe_scores
    from zsvc.store.files import redact
    from zsvc.workflows.evaluate import describe_errors, evaluate_captions

    result = evaluate_captions(
        source,
        output,
        load_cli_settings(None, config, assignments) if config or assignments else None,
        references=references,
        idf_from=idf_from,
        splits=splits,
        metrics=metrics,
        media=media,
        training_captions=training_captions,
        training_split=training_split,
        spice_jars=spice_jars,
        spice_java=spice_java,
        judges=parse_judges(judges),
    )
    print(*describe_scores(result.summary.to_pylist(), result.published), *result.warnings, sep="\n")
    print(f"The scores are in {redact(result.directory)}")
    if result.errors:
        raise ZsvcError("\n".join(describe_errors(result.errors)))
