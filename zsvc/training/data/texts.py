"""Loads the caption text on which a language model is tuned."""

from typing import NamedTuple

from zsvc.corpus import load_caption_text
from zsvc.errors import ZsvcError
from zsvc.settings.training import LanguageSettings
from zsvc.splits.partitions import is_held_out
from zsvc.store import files
from zsvc.training.data.examples import load_training_partitions


class TrainingTexts(NamedTuple):
    training: list[str]
    validation: list[str]


def load_texts(captions_url: str, validation_url: str | None, settings: LanguageSettings) -> TrainingTexts:
    """Partition the captions as for a captioner. They need no ids: a text file may have one caption per line."""
    texts = _load_texts_without_ids(captions_url)
    validation_texts = _load_texts_without_ids(validation_url) if validation_url else []
    if not texts and not validation_texts:
        partitions = load_training_partitions(captions_url, validation_url, settings)
        return TrainingTexts(partitions["training"].list_captions(), partitions["validation"].list_captions())

    if not texts or (validation_url and not validation_texts):
        raise ZsvcError("The captions and --validation must both have ids, or both be plain text.")
    if settings.train_split or settings.validation_split:
        raise ZsvcError(
            f"{files.redact(captions_url)} is plain text, which has no splits. Unset train_split and validation_split."
        )
    if not validation_texts:
        validation_texts = [text for text in texts if is_held_out(text, settings.validation_share)]
    held_out_texts = set(validation_texts)
    training_texts = [text for text in texts if text not in held_out_texts]
    if not training_texts or not validation_texts:
        raise ZsvcError(
            f"{files.redact(captions_url)} has too few captions for both training and validation. "
            "Add captions, or change validation_share."
        )
    return TrainingTexts(training_texts, validation_texts)


def _load_texts_without_ids(url: str) -> list[str]:
    """Empty when the captions have ids."""
    try:
        captions = load_caption_text(url)
    except ZsvcError:  # a run, or an invalid source that `load_training_partitions` reports
        return []
    return [text for text, source_video in captions if source_video is None]
