"""The splits job: Ray actors tag the captions and count their pairs of nouns, and the driver sums the counts."""

import os
from collections.abc import Iterator
from dataclasses import asdict
from functools import partial
from itertools import batched
from typing import Any

import pyarrow as pa

from zsvc.errors import ZsvcError
from zsvc.runtime.progress import Progress
from zsvc.runtime.stages import map_rows
from zsvc.splits.nouns import describe_tagger
from zsvc.splits.pairs import COUNTS, Pair, PairOptions, add_counts, count_pairs
from zsvc.splits.partitions import assign_subsets, load_partitions
from zsvc.splits.table import SPLITS_FORMAT, Splits
from zsvc.store import files
from zsvc.store.artifact import OutputDirectory
from zsvc.store.tables import write_table

CAPTIONS_PER_CALL = 5000  # captions in a call, which takes under two seconds
MAX_UNMERGED_ROWS = 10**6


def make_splits(
    annotations: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    train: str | None = None,
    test: str | None = None,
    test_from: str | os.PathLike[str] | None = None,
    test_share: float | None = None,
    **options: Any,
) -> Splits:
    """Mark each test caption `normal`, `few_shot` or `zero_shot`.

    Writes splits.parquet, pairs.parquet and splits.json into `output`, replacing earlier splits. `options` are k, unit,
    rule, lemmas, ordered and few_includes_zero.
    """
    pair_options = PairOptions(**options)
    directory = OutputDirectory(output, SPLITS_FORMAT)
    if directory.url.endswith(".parquet"):
        raise ZsvcError(f"{directory.display_url} names a file. The splits need a directory.")
    with directory.lock():
        test_url = os.fspath(test_from) if test_from else None
        train_partition, test_partition = load_partitions(os.fspath(annotations), train, test, test_url, test_share)
        train_counts, test_pairs = _tag_captions(
            train_partition.list_captions(), test_partition.list_captions(), pair_options
        )
        if not len(train_counts):
            raise ZsvcError("No training caption holds two nouns. The captions must be English sentences.")

        rows, pair_table, sizes = assign_subsets(test_partition, test_pairs, train_counts, pair_options)
        pair_statistics = {"pairs": int(train_counts["count"].to_numpy().sum()), "distinct_pairs": len(train_counts)}
        manifest = {
            "format_version": SPLITS_FORMAT.version,
            "train": {**train_partition.describe(), **pair_statistics},
            "test": test_partition.describe(),
            "reading": asdict(pair_options),
            **describe_tagger(),
            "sizes": sizes,
        }
        splits = Splits(rows, manifest)
        directory.write_manifest(manifest)  # first, so that the directory is recognised after a kill
        write_table(files.join(directory.url, "pairs.parquet"), pair_table)
        splits.write(directory.url)
    return splits


class _TagBlock:
    """Returns the pair counts of a block of training captions, or the pairs of each caption in a test block."""

    def __init__(self, options: PairOptions) -> None:
        self._options = options

    def __call__(self, block: tuple[tuple[str, ...], bool]) -> pa.Table | list[list[Pair]]:
        captions, is_training = block
        pairs = [self._options.find_pairs(caption) for caption in captions]
        return count_pairs(pairs) if is_training else pairs


def _tag_captions(
    train_captions: list[str], test_captions: list[str], options: PairOptions
) -> tuple[pa.Table, list[list[Pair]]]:
    blocks = [(captions, True) for captions in batched(train_captions, CAPTIONS_PER_CALL, strict=False)]
    blocks += [(captions, False) for captions in batched(test_captions, CAPTIONS_PER_CALL, strict=False)]
    count_tables = [COUNTS.empty_table()]
    test_pairs: list[list[Pair]] = []
    caption_count = len(train_captions) + len(test_captions)
    tagged_count = 0
    with Progress("Tagged") as progress:
        results: Iterator[Any]
        if caption_count <= CAPTIONS_PER_CALL:  # starting Ray would take longer than tagging
            results = map(_TagBlock(options), blocks)
        else:
            results = map_rows(partial(_TagBlock, options), blocks, name="Tag", rows_per_call=1)
        for result, (captions, is_training) in zip(results, blocks, strict=True):
            if is_training:
                count_tables.append(result)
                if sum(map(len, count_tables[1:])) > max(MAX_UNMERGED_ROWS, len(count_tables[0])):
                    count_tables = [add_counts(count_tables)]  # so that memory follows the distinct pairs
            else:
                test_pairs += result
            tagged_count += len(captions)
            progress.update(tagged_count, caption_count)
    return add_counts(count_tables), test_pairs
