"""Partitions captions into disjoint training and held-out items, and assigns each test caption to a subset."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any, NamedTuple, Self

import pyarrow as pa

from zsvc.corpus import References, load_references
from zsvc.corpus.datasets import MissingSplitError, is_split_list
from zsvc.corpus.ids import format_names
from zsvc.errors import ZsvcError
from zsvc.splits.pairs import Pair, PairOptions, count_pairs
from zsvc.splits.table import SPLITS, SUBSETS
from zsvc.store import files
from zsvc.store.run import Run
from zsvc.text import format_count

DEFAULT_TEST_FRACTION = 0.1  # of a source without splits
MAX_CAPTIONS = 10_000_000  # in a partition; they are held in memory
MAX_CAPTION_LENGTH = 10_000  # characters that `zsvc splits` tags in one caption


@dataclass(frozen=True)
class Partition:
    """A subset of a caption source's items."""

    source: str
    split: str | None  # a split's name or a sample's description; None for the whole source
    references: References

    @property
    def label(self) -> str:
        return self.split or "all items"

    def list_captions(self) -> list[str]:
        return [caption for captions in self.references.values() for caption in captions]

    def count_captions(self) -> int:
        return sum(map(len, self.references.values()))

    def describe(self) -> dict[str, Any]:
        return {
            "source": files.redact(files.make_absolute(self.source)),
            "split": self.label,
            "items": len(self.references),
            "captions": self.count_captions(),
        }

    def filter_items(self, predicate: Callable[[str], bool]) -> Self:
        references = self.references
        listed = {id: captions for id, captions in references.listed.items() if predicate(id)}
        return replace(self, references=References(listed, references.aliases, references.sources))

    def find_overlap(self, other: Partition) -> list[str]:
        """Within one source, a/1.jpg and b/1.jpg are distinct items. Another source may identify an item by stem."""
        if self.source == other.source:
            return [id for id in self.references.listed if id in other.references.listed]
        return [id for id in self.references.listed if other.references.find_key(id) is not None]

    def subtract_items(self, other: Partition) -> Self:
        overlap = set(self.find_overlap(other))
        return self.filter_items(lambda id: id not in overlap)


class HashSample(NamedTuple):
    """A deterministic sample of source videos, so that all clips of one video are in the same partition."""

    fraction: float
    salt: str = ""

    def select_items(self, partition: Partition) -> Partition:
        get_source_video = partition.references.source_video
        sample = partition.filter_items(lambda id: is_held_out(self.salt + get_source_video(id), self.fraction))
        return replace(sample, split=f"{self.fraction:.1%} of {partition.label}")


def is_held_out(key: str, fraction: float) -> bool:
    return int.from_bytes(hashlib.sha256(key.encode()).digest()[:8]) < fraction * 2**64


def load_partition(url: str, split: str | None, default_split: str) -> Partition:
    """Load `split` of a dataset, or a run's captions.

    Without `split`, load Karpathy's `default_split`, or else the dataset's own, or else the whole source.
    """
    if run := Run.find(url):
        if split:
            raise MissingSplitError(f"{files.redact(url)} is a run, which has no split {split!r}.")
        return Partition(url, None, _load_run_captions(run))
    if not split and not is_split_list(url):
        for name in (f"karpathy_{default_split}", default_split):
            with suppress(MissingSplitError):
                return Partition(url, name, load_references(url, name))
    return Partition(url, split or None, load_references(url, split or None))


def _load_run_captions(run: Run) -> References:
    with files.translate_errors("read", run.url):
        table = run.captions().to_table(columns=["id", "segment", "caption"])
    captions_by_id: dict[str, list[str]] = defaultdict(list)
    for row in table.sort_by([("id", "ascending"), ("segment", "ascending")]).to_pylist():
        captions = captions_by_id[row["id"]]  # an item with only empty captions is still listed
        if row["caption"]:
            captions.append(row["caption"])
    if not any(captions_by_id.values()):
        raise ZsvcError(f"The run {files.redact(run.url)} has no captions.")
    return References(dict(captions_by_id))


def partition_items(
    training: Partition, held_out: Mapping[str, Partition | HashSample], *, remove_overlap: bool, option_names: str
) -> dict[str, Partition]:
    """Return `training` and each of `held_out` by name, as disjoint, non-empty partitions.

    A HashSample is moved out of `training`. The items of a Partition are removed from `training` if `remove_overlap`
    is set; otherwise an overlap is an error. Error messages recommend the options in `option_names`.
    """
    partitions = {}
    for name, selection in held_out.items():
        if isinstance(selection, HashSample):
            partitions[name] = selection.select_items(training)
            training = replace(training.subtract_items(partitions[name]), split=f"the rest of {training.label}")
        else:
            partitions[name] = selection
            if remove_overlap:
                training = training.subtract_items(selection)
    partitions = {"training": training, **partitions}

    for name, partition in partitions.items():
        source = files.redact(partition.source)
        if not partition.references.listed:
            raise ZsvcError(
                f"{source} has too few items: the {name} partition is empty. Add captions, or change {option_names}."
            )
        if (count := partition.count_captions()) > MAX_CAPTIONS:
            raise ZsvcError(f"{source} has {count:,} {name} captions, and the limit is {MAX_CAPTIONS:,}.")
    for first, second in combinations(sorted(partitions, key=["training", "validation", "test"].index), 2):
        if overlap := partitions[first].find_overlap(partitions[second]):
            raise ZsvcError(
                f"{first} and {second} share {format_count(len(overlap))}: {format_names(overlap, 3)}. "
                f"Choose disjoint splits with {option_names}."
            )
    return partitions


def load_partitions(
    source: str, train_split: str | None, test_split: str | None, test_source: str | None, test_fraction: float | None
) -> tuple[Partition, Partition]:
    """Return the training and test partitions that the options of `zsvc splits` select."""
    if test_fraction is not None and (test_split or test_source or not 0 < test_fraction < 1):
        raise ZsvcError("--test-share must be between 0 and 1, and cannot be combined with --test or --test-from.")
    training = load_partition(source, train_split, default_split="train")
    listed = training.references.listed
    training = training.filter_items(lambda id: bool(listed[id]))

    test: Partition | HashSample
    if test_source:
        test = load_partition(test_source, test_split, default_split="test")
    elif test_fraction or not (training.split or test_split):
        test = HashSample(test_fraction or DEFAULT_TEST_FRACTION)
    else:
        matching_split = "karpathy_test" if training.split == "karpathy_train" else "test"
        test = load_partition(source, test_split or matching_split, default_split="test")
    partitions = partition_items(
        training, {"test": test}, remove_overlap=False, option_names="--train, --test, --test-from or --test-share"
    )
    for partition in partitions.values():
        for id, captions in partition.references.items():
            if max(map(len, captions)) > MAX_CAPTION_LENGTH:
                raise ZsvcError(f"A caption of {id!r} is longer than {MAX_CAPTION_LENGTH:,} characters.")
    return partitions["training"], partitions["test"]


def assign_subsets(
    test: Partition, caption_pairs: list[list[Pair]], training_counts: pa.Table, options: PairOptions
) -> tuple[pa.Table, pa.Table, dict[str, dict[str, int]]]:
    """Return the rows of splits.parquet and of pairs.parquet, and the size of each subset by unit.

    `caption_pairs` has the pairs of each of `test.list_captions()`.
    """
    pair_table = _join_counts(training_counts, count_pairs(caption_pairs))
    test_pair_rows = pair_table.filter(pair_table["test"].to_numpy() > 0).to_pylist()
    counts: dict[Any, int] = {(row["first"], row["second"]): row["train"] for row in test_pair_rows}
    sizes = {
        "captions": Counter[str](),
        "images": Counter[str](),
        "pairs": Counter(map(options.get_subset, counts.values())),
    }
    rows = []
    remaining_pairs = iter(caption_pairs)
    for id, captions in test.references.items():
        deciding_pairs = [options.select_deciding_pair(next(remaining_pairs), counts) for _ in captions]
        item_pair = options.select_deciding_pair(filter(None, deciding_pairs), counts)
        sizes["images"][options.get_subset(counts.get(item_pair))] += 1
        for caption, caption_pair in zip(captions, deciding_pairs, strict=True):
            sizes["captions"][options.get_subset(counts.get(caption_pair))] += 1
            pair = caption_pair if options.unit == "caption" else item_pair
            rows.append(
                {
                    "id": files.redact(id),
                    "caption": files.redact(caption),
                    "subset": options.get_subset(counts.get(pair)),
                    "pair": pair,
                    "pair_count": counts.get(pair),
                }
            )
    return (
        pa.Table.from_pylist(rows, SPLITS),
        pair_table.sort_by([("train", "descending"), ("first", "ascending"), ("second", "ascending")]),
        {unit: {subset: unit_sizes[subset] for subset in SUBSETS} for unit, unit_sizes in sizes.items()},
    )


def _join_counts(training_counts: pa.Table, test_counts: pa.Table) -> pa.Table:
    joined = training_counts.rename_columns({"count": "train"}).join(
        test_counts.rename_columns({"count": "test"}), ["first", "second"], join_type="full outer"
    )
    return pa.table(
        {
            "first": joined["first"],
            "second": joined["second"],
            "train": joined["train"].fill_null(0),
            "test": joined["test"].fill_null(0),
        }
    )
