"""Reads and validates everything that training a captioner needs, before any worker starts."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import NamedTuple

from zsvc.errors import ZsvcError
from zsvc.settings.training import CaptionerSettings
from zsvc.splits.nouns import find_nouns, tokenize_caption
from zsvc.store import files
from zsvc.store.fingerprint import compute_json_digest
from zsvc.training.data.examples import CaptionedItem, load_training_partitions, match_features
from zsvc.training.data.switcher import Switcher, TaggedCaption
from zsvc.training.data.vocabulary import UNKNOWN, Vocabulary
from zsvc.training.features.extraction import Features
from zsvc.training.features.readers import FeatureKey, FeatureReader, open_features
from zsvc.training.networks.generator import FeatureShapes


@dataclass(frozen=True)
class TrainingData:
    features: FeatureReader
    items: dict[str, list[CaptionedItem]]  # by partition: training, validation and optionally test
    captions: list[list[TaggedCaption]]  # of each training item
    vocabulary: Vocabulary
    shapes: FeatureShapes
    switcher: Switcher | None

    def describe(self) -> dict[str, object]:
        """The `data` entry of training.json, which must not change when training resumes."""
        return {
            "training_items": len(self.captions),
            "training_captions": sum(map(len, self.captions)),
            "validation_items": len(self.items["validation"]),
            "words": self.vocabulary.word_count,
            "captions_digest": compute_json_digest([self.items["training"], self.items["validation"]]),
            "shapes": self.shapes._asdict(),
            "features": self.features.manifest,
        }


def prepare_training_data(
    features_url: str,
    captions_url: str,
    validation_url: str | None,
    settings: CaptionerSettings,
    on_progress: Callable[[int, int], None] = lambda done, total: None,
) -> TrainingData:
    """The vocabulary, the noun pairs and the prototypes are computed from the training items only."""
    partitions = load_training_partitions(
        captions_url, validation_url, settings, settings.test_split, settings.test_share
    )
    reader = open_features(features_url, settings.max_regions, settings.class_names)
    items = {
        name: match_features(name, partition, reader, settings.skip_missing) for name, partition in partitions.items()
    }
    _check_features_are_disjoint(items)
    if "test" in items:
        items["test"] = [item._replace(captions=[]) for item in items["test"]]

    tokenized_items = [
        [tokenize_caption(caption)[: settings.max_words] for caption in item.captions] for item in items["training"]
    ]
    vocabulary = Vocabulary.from_captions(chain.from_iterable(tokenized_items), settings.min_count)
    if vocabulary.word_count < settings.beams:
        raise ZsvcError(
            f"Only {vocabulary.word_count} words occur {settings.min_count} times in the training captions. "
            "Add captions, or lower min_count."
        )
    uses_switcher = settings.generator == "transformer" and settings.switcher != "none"
    encode_caption = partial(_encode_caption, vocabulary=vocabulary, tag_nouns=uses_switcher)
    validator = _FeatureValidator(reader, sum(map(len, items.values())), on_progress)
    captions: list[list[TaggedCaption]] = []

    def read_training_items() -> Iterator[tuple[Features, list[TaggedCaption]]]:
        """A generator, because the features may not fit in memory."""
        for item, tokenized_captions in zip(items["training"], tokenized_items, strict=True):
            captions.append([encode_caption(words) for words in tokenized_captions])
            yield validator.read_features(item.key), captions[-1]

    switcher = None
    if uses_switcher:
        switcher = Switcher(settings, vocabulary, read_training_items())
    else:
        for _ in read_training_items():
            pass
    for item in chain(items["validation"], items.get("test", [])):
        validator.read_features(item.key)
    return TrainingData(reader, items, captions, vocabulary, validator.shapes, switcher)


def _check_features_are_disjoint(items: dict[str, list[CaptionedItem]]) -> None:
    """Different caption ids may match the same features."""
    held_out_names = {item.key: name for name in items if name != "training" for item in items[name]}
    for item in items["training"]:
        if item.key in held_out_names:
            raise ZsvcError(
                f"The item {str(item.key)!r} is in both training and {held_out_names[item.key]}. "
                "Choose disjoint splits."
            )


def _encode_caption(words: list[str], vocabulary: Vocabulary, tag_nouns: bool) -> TaggedCaption:
    tokens = vocabulary.encode(words)
    nouns = find_nouns(words) if tag_nouns else []
    return TaggedCaption(tokens, [noun.position for noun in nouns if tokens[noun.position] != UNKNOWN])


class _FeatureValidator:
    """Reads features, and checks that every item has the dimensions of the first."""

    shapes: FeatureShapes  # set by the first read

    def __init__(self, reader: FeatureReader, item_count: int, on_progress: Callable[[int, int], None]) -> None:
        self._reader = reader
        self._item_count = item_count
        self._on_progress = on_progress
        self._read_count = 0

    def read_features(self, key: FeatureKey) -> Features:
        features = self._reader.read(key)
        dimensions = _Dimensions(
            region_width=None if features.regions is None else features.regions.shape[1],
            grid_shape=None if features.grid is None else features.grid.shape,
        )
        if self._read_count == 0:
            self._first_key = key
            self._first_dimensions = dimensions
            self.shapes = FeatureShapes(
                rows=self._reader.max_regions if features.grid is None else len(features.grid),
                width=features.captioner_input.shape[1],
                region_width=features.generator_input.shape[1],
                x_is_r=features.grid is None or features.regions is None,
            )
        elif dimensions != self._first_dimensions:
            raise ZsvcError(
                f"The dimensions in {files.redact(self._reader.url)} do not match: {str(key)!r} has {dimensions}, "
                f"but {str(self._first_key)!r} has {self._first_dimensions}. "
                "Extract all features with the same settings."
            )
        self._read_count += 1
        self._on_progress(self._read_count, self._item_count)
        return features


class _Dimensions(NamedTuple):
    region_width: int | None
    grid_shape: tuple[int, ...] | None

    def __str__(self) -> str:
        regions = "no regions" if self.region_width is None else f"regions of width {self.region_width}"
        grid = "no grid" if self.grid_shape is None else "a grid of {} × {}".format(*self.grid_shape)
        return f"{regions} and {grid}"
