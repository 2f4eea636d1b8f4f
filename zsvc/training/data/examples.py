"""Selects the training, validation and test captions, and matches each item to its features."""

from collections import defaultdict
from contextlib import suppress
from typing import Any, NamedTuple

from zsvc.corpus import References, load_captions
from zsvc.corpus.ids import format_names
from zsvc.corpus.opening import get_file_type
from zsvc.errors import ZsvcError
from zsvc.settings.training import TrainingSettings
from zsvc.splits.partitions import HashSample, Partition, load_partition, partition_items
from zsvc.store import files
from zsvc.store.run import Run
from zsvc.training.features.readers import FeatureKey, FeatureReader, TimeSpan

SPAN_TOLERANCE_S = 0.01


class CaptionedItem(NamedTuple):
    """The order of the fields is part of `captions_digest` in training.json."""

    id: str  # in the captions, which may differ from the id in the features
    key: FeatureKey
    captions: list[str]


def load_training_partitions(
    captions_url: str,
    validation_url: str | None,
    settings: TrainingSettings,
    test_split: str | None = None,
    test_fraction: float | None = None,
) -> dict[str, Partition]:
    """Return the disjoint partitions `training`, `validation` and, if requested, `test`."""
    training = load_partition(captions_url, settings.train_split, default_split="train")
    held_out_url = validation_url or captions_url
    held_out: dict[str, Partition | HashSample] = {}
    if test_split:
        held_out["test"] = load_partition(held_out_url, test_split, default_split="test")
    elif test_fraction:
        held_out["test"] = HashSample(test_fraction)

    held_out["validation"] = HashSample(settings.validation_share, salt="validation ")
    if validation_url or training.split:
        validation = load_partition(held_out_url, settings.validation_split, default_split="val")
        if validation_url or validation.split:
            held_out["validation"] = validation
    return partition_items(
        training,
        held_out,
        remove_overlap=training.split is None,  # such as a run over a whole dataset
        option_names="train_split, validation_split, validation_share, test_split, test_share or --validation",
    )


def match_features(name: str, partition: Partition, reader: FeatureReader, skip_missing: bool) -> list[CaptionedItem]:
    """Pair the captions of the partition `name` with their features. A run's captions are paired by segment."""
    references = partition.references
    features_url = files.redact(reader.url)
    keys_by_id = _group_keys_by_caption_id(references, reader)
    segments_by_id = _load_segments(partition.source)
    items = []
    missing_ids = []
    # A test item needs no reference captions.
    for id, captions in references.listed.items() if name == "test" else references.items():
        keys = keys_by_id.get(id, [])
        feature_ids = sorted({key.id for key in keys})
        if len(feature_ids) > 1:
            raise ZsvcError(
                f"The captions of {id!r} match several items of {features_url}: {format_names(feature_ids, 3)}. "
                "Use the full ids."
            )
        if not keys:
            missing_ids.append(id)
        elif id in segments_by_id:
            for row in segments_by_id[id]:
                key = FeatureKey(feature_ids[0], row["segment"])
                if not _has_segment(reader, key, (row.get("start_s"), row.get("end_s"))):
                    raise ZsvcError(
                        f"The video {id!r} is segmented differently in {files.redact(partition.source)} and in "
                        f"{features_url}. Run `zsvc features` with the media settings of the run."
                    )
                if row["caption"]:
                    items.append(CaptionedItem(id, key, [row["caption"]]))
        elif len(keys) > 1:
            raise ZsvcError(
                f"{features_url} has {len(keys)} segments of the video {id!r}, but its captions describe the whole "
                "video. Extract the features with `--set segment_by=none`."
            )
        else:
            items.append(CaptionedItem(id, keys[0], captions))

    if not items or (missing_ids and not skip_missing):
        example_id = next(iter(reader.locations)).id
        alternative = ", or skip them with `--set skip_missing=true`" if items else ""
        raise ZsvcError(
            f"{features_url} has no features for {len(missing_ids):,} of the {len(missing_ids) + len(items):,} {name} "
            f"items: {format_names(missing_ids, 3)}. Its ids look like {example_id!r}. "
            f"Add them with `zsvc features`{alternative}."
        )
    return sorted(items)


def _group_keys_by_caption_id(references: References, reader: FeatureReader) -> dict[str, list[FeatureKey]]:
    feature_ids = References({key.id: [] for key in reader.locations})
    keys_by_id = defaultdict(list)
    for key in reader.locations:
        caption_id = references.find_key(key.id)
        # A match by stem must be unique in both directions.
        if caption_id and (key.id in references.aliases or feature_ids.find_key(caption_id) in (key.id, None)):
            keys_by_id[caption_id].append(key)
    return keys_by_id


def _has_segment(reader: FeatureReader, key: FeatureKey, span: TimeSpan) -> bool:
    """An unknown start or end time matches any."""
    if key not in reader.locations:
        return False
    return all(
        expected_s is None or actual_s is None or abs(expected_s - actual_s) < SPAN_TOLERANCE_S
        for expected_s, actual_s in zip(span, reader.spans.get(key, span), strict=True)
    )


def _load_segments(url: str) -> dict[str, list[dict[str, Any]]]:
    """The rows of a run, or of a table exported from one, by id. Other caption sources have no segments."""
    rows = []
    if run := Run.find(url):
        with files.translate_errors("read", url):
            rows = run.captions().to_table(columns=["id", "segment", "start_s", "end_s", "caption"]).to_pylist()
    elif get_file_type(url) in ("parquet", "jsonl", "csv"):
        with suppress(ZsvcError):  # it has been loaded as references, so it is a valid table with other columns
            rows = load_captions(url).to_pylist()
    rows_by_id = defaultdict(list)
    for row in rows:
        if row.get("segment") is not None:
            rows_by_id[row["id"]].append(row)
    return rows_by_id
