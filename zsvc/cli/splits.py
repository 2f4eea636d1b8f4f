"""`zsvc splits`"""

from typing import Annotated

import typer


def splits(
    annotations: Annotated[
        str, typer.Argument(metavar="ANNOTATIONS", help="A dataset's directory or annotations, a table, or a run.")
    ],
    out: Annotated[str, typer.Argument(metavar="OUT", help="A new directory, or earlier splits to replace.")],
    train: Annotated[
        str | None, typer.Option(metavar="SPLIT", help="Where pairs are counted; by default karpathy_train or train.")
    ] = None,
    test: Annotated[
        str | None, typer.Option(metavar="SPLIT", help="The captions to mark; by default karpathy_test or test.")
    ] = None,
    test_from: Annotated[
        str | None, typer.Option(metavar="ANNOTATIONS", help="Take the test captions from another source.")
    ] = None,
    test_share: Annotated[
        float | None,
        typer.Option(metavar="SHARE", help="Hold this fraction out for the test; 0.1 where there are no named splits."),
    ] = None,
    k: Annotated[int, typer.Option("--k", "-k", help="A pair in at most this many train captions is few-shot.")] = 2,
    unit: Annotated[
        str, typer.Option(metavar="caption|image", help="Mark each caption, or an item's captions together.")
    ] = "caption",
    rule: Annotated[str, typer.Option(metavar="any|all", help="Whether any pair or all pairs must be rare.")] = "any",
    lemmas: Annotated[bool, typer.Option("--lemmas", help="Count `dogs` as `dog`.")] = False,
    unordered: Annotated[bool, typer.Option("--unordered", help="Count (dog, ball) as (ball, dog).")] = False,
    few_includes_zero: Annotated[
        bool, typer.Option("--few-includes-zero", help="Few-shot scores include the zero-shot captions too.")
    ] = False,
) -> None:
    """Mark each test caption normal, few_shot or zero_shot, by how often training captions pair its nouns.

    Example: zsvc splits data/coco splits/coco
    """
    from zsvc.evaluation.display import describe_splits
    from zsvc.store.files import redact
    from zsvc.workflows.splits import make_splits

    result = make_splits(
        annotations,
        out,
        train=train,
        test=test,
        test_from=test_from,
        test_share=test_share,
        k=k,
        unit=unit,
        rule=rule,
        lemmas=lemmas,
        ordered=not unordered,
        few_includes_zero=few_includes_zero,
    )
    print(*describe_splits(result.manifest), f"The splits are in {redact(out)}", sep="\n")
