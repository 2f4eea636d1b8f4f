"""`zsvc caption OLD_RUN NEW_RUN`: which settings can reuse a run's embeddings, and the stages that do."""

import logging
from dataclasses import fields, replace
from functools import partial
from typing import Any

from zsvc.errors import ZsvcError
from zsvc.models.catalog import fetch_clip_files, pin_revisions
from zsvc.runtime.pipeline import Pipeline
from zsvc.runtime.resources import PoolPlan
from zsvc.runtime.stored_embeddings import (
    EmbeddingReader,
    EmbeddingSearchWorker,
    compare_with_source_run,
    split_by_part,
)
from zsvc.settings import Settings
from zsvc.settings.corpus import CorpusSettings
from zsvc.settings.media import DecoderSettings, MediaSettings
from zsvc.settings.presets import apply_preset
from zsvc.store import files
from zsvc.store.run import Run

logger = logging.getLogger(__name__)

# They selected the items and the frames that were embedded.
_INHERITED_SETTINGS = sorted(
    {"keyframe_threshold", *(field.name for field in (*fields(CorpusSettings), *fields(MediaSettings)))}
    - {field.name for field in fields(DecoderSettings)}
)


def _format_remedy(source_run: Run) -> str:
    return f"caption its input instead: {source_run.info.get('input', 'the media')}"


def inherit_settings(settings: Settings, source_run: Run) -> Settings:
    """`settings` with the items and frames of `source_run`. Raises if they need its media."""
    display_url = files.redact(source_run.url)
    if settings.method == "vlm" or settings.checkpoint:
        captioner = "a trained checkpoint" if settings.checkpoint else "vlm"
        raise ZsvcError(
            f"{captioner} needs the frames, and the run {display_url} stores only their embeddings. "
            f"Choose another method, or {_format_remedy(source_run)}"
        )
    preset_values = apply_preset(settings.preset, {"method": settings.method})
    inherited = {name: getattr(source_run.settings, name) for name in _INHERITED_SETTINGS}
    changed_names = [name for name, stored in inherited.items() if getattr(settings, name) != stored]
    for name in changed_names:
        value = getattr(settings, name)
        default = getattr(Settings, name)
        if value not in (default, preset_values.get(name, default)):
            raise ZsvcError(
                f"{name}={value} cannot apply to the embeddings of {display_url}, which were made with "
                f"{name}={inherited[name]}. Remove the setting, or {_format_remedy(source_run)}"
            )
    differences = ", ".join(f"{name}={inherited[name]}" for name in changed_names)
    logger.info("Captioning the embeddings in %s%s.", display_url, differences and f", made with {differences}")
    if source_run.info.get("status") != "finished":
        logger.warning("That run is unfinished. The same command adds the items that it gains later.")
    return replace(settings, **inherited)


def pin_encoder(settings: Settings, source_run: Run) -> Settings:
    """`settings` with the revision of the encoder that computed the embeddings. Raises if they name other weights."""
    stored = source_run.info["models"]["clip"]
    settings = pin_revisions(settings, {"clip": stored})
    current = fetch_clip_files(settings.clip_model)
    if current.revision != stored["revision"]:
        raise ZsvcError(
            f"{files.redact(source_run.url)} holds the embeddings of {stored['name']} (revision {stored['revision']}), "
            f"but the encoder is now {current.name} (revision {current.revision}). "
            f"Set clip_model to the former, or {_format_remedy(source_run)}"
        )
    return settings


def describe_embeddings(source_run: Run) -> dict[str, Any]:
    """The entry `embeddings` among the new run's models."""
    return {
        "name": files.redact(source_run.url),
        "revision": source_run.info["models"]["clip"]["revision"],
        "precision": source_run.info.get("engine", {}).get("precision", "float32"),
    }


def replace_stages(pipeline: Pipeline, source_run: Run) -> Pipeline:
    """A caption job's `pipeline`, reading the embeddings of `source_run` instead of decoding."""
    precision = describe_embeddings(source_run)["precision"]
    settings, models = pipeline.model_worker.args
    return replace(
        pipeline,
        decode_worker=partial(EmbeddingReader, source_run.url),
        model_worker=partial(EmbeddingSearchWorker, settings, models, precision),
        adjust_plan=_limit_readers,
        split_sources=split_by_part,
        compare_source=compare_with_source_run,
        reads_media=False,
    )


def _limit_readers(plan: PoolPlan) -> PoolPlan:
    """One reader is faster than the model worker that it feeds."""
    return replace(plan, decoder_count=min(plan.decoder_count, plan.model_count))
