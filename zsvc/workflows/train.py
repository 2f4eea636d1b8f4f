"""`zsvc train`: validates the data on the driver, then runs `zsvc.training.loop` on Ray Train's workers."""

import logging
from collections.abc import Callable, Iterable
from contextlib import closing
from dataclasses import asdict, fields
from itertools import groupby
from os import PathLike
from typing import Any

import torch

from zsvc.errors import ZsvcError
from zsvc.models.catalog import fetch_language_files
from zsvc.runtime.progress import Progress
from zsvc.runtime.run_manifest import get_package_versions
from zsvc.runtime.session import ray_session
from zsvc.settings.load import build_settings
from zsvc.settings.training import CaptionerSettings, LanguageSettings, TrainingSettings, WorkerSettings
from zsvc.store import files
from zsvc.store.artifact import OutputDirectory, check_known_keys
from zsvc.store.fingerprint import compute_json_digest
from zsvc.training.data.preparation import TrainingData, prepare_training_data
from zsvc.training.data.texts import TrainingTexts, load_texts
from zsvc.training.features.readers import upgrade_features_manifest
from zsvc.training.loop import TrainingProgress
from zsvc.training.model_directory import MODEL_FORMAT, RESUME_FILE
from zsvc.training.task import TrainingTask

logger = logging.getLogger(__name__)

_SETTINGS_MUTABLE_ON_RESUME = frozenset(
    {*(field.name for field in fields(WorkerSettings)), "cache_gb", "test_split", "self_critical_epochs"}
)

type Location = str | PathLike[str]


def train_captioner(
    features: Location, captions: Location, output: Location, /, validation: Location | None = None, **values: Any
) -> dict[str, Any]:
    """Train a captioner in the directory `output`, or resume it, and return training.json. `values` are settings."""
    from zsvc.training.captioner_task import CaptionerTask

    settings = build_settings(CaptionerSettings, values)

    def load_data() -> tuple[TrainingData, dict[str, Any]]:
        with Progress("Checked") as progress:
            data = prepare_training_data(str(features), str(captions), str(validation or ""), settings, progress.update)
        return data, data.describe()

    return _run_training("captioner", CaptionerTask, load_data, settings, output)


def train_language(
    captions: Location, output: Location, /, validation: Location | None = None, **values: Any
) -> dict[str, Any]:
    """Tune a language model for MAGIC in the directory `output`, or resume it, and return training.json."""
    from zsvc.training.language_task import LanguageTask

    settings = build_settings(LanguageSettings, values)

    def load_data() -> tuple[TrainingTexts, dict[str, Any]]:
        texts = load_texts(str(captions), str(validation or ""), settings)
        return texts, {
            "training_captions": len(texts.training),
            "validation_captions": len(texts.validation),
            "captions_digest": compute_json_digest(texts),
            "language_revision": fetch_language_files(settings.language_model).revision,
        }

    return _run_training("language", LanguageTask, load_data, settings, output)


def _run_training[Data, SettingsType: TrainingSettings](
    model_kind: str,
    create_task: Callable[[Data, SettingsType, torch.device], TrainingTask],
    load_data: Callable[[], tuple[Data, dict[str, Any]]],
    settings: SettingsType,
    output: Location,
) -> dict[str, Any]:
    directory = OutputDirectory(output, MODEL_FORMAT)
    with directory.lock() as stored_manifest:
        previous = stored_manifest if stored_manifest and _has_saved_state(directory, stored_manifest) else {}
        if previous:
            _check_settings_unchanged(directory, previous, model_kind, settings)
        data, data_metadata = load_data()
        if previous:
            _check_data_unchanged(directory, previous["data"], data_metadata)
        logger.info("%s with %s.", "Resuming" if previous else "Training", _format_counts(data_metadata))

        manifest = {
            "model": model_kind,
            "status": "running",
            "settings": asdict(settings),
            "data": data_metadata,
            "packages": get_package_versions(),
            "best": previous.get("best"),
            "history": previous.get("history", []),
        }
        directory.write_manifest(manifest)
        with ray_session("zsvc.workflows.train_workers"):
            from zsvc.workflows.train_workers import TrainingJob, run_workers

            with closing(run_workers(TrainingJob(create_task, data, settings, directory.url))) as updates:
                for _, stage_updates in groupby(updates, key=lambda update: update.stage_name):
                    _record_progress(stage_updates, directory, manifest, settings.batch_size)
        manifest["status"] = "finished"
        directory.write_manifest(manifest)
    return manifest


def _has_saved_state(directory: OutputDirectory, manifest: dict[str, Any]) -> bool:
    """Before the first save there is nothing to resume, so a job with corrected settings can reuse the directory."""
    if files.exists(files.join(directory.url, RESUME_FILE)):
        return True
    if manifest["status"] == "finished" or len(manifest["history"]) > 1:
        raise ZsvcError(
            f"{directory.display_url} has a model but no {RESUME_FILE} to resume from. Choose a new directory."
        )
    return False


def _check_settings_unchanged(
    directory: OutputDirectory, manifest: dict[str, Any], model_kind: str, settings: TrainingSettings
) -> None:
    if manifest["model"] != model_kind:
        raise ZsvcError(f"{directory.display_url} has a {manifest['model']} model. Choose a new directory.")
    values = asdict(settings)
    check_known_keys(files.join(directory.url, MODEL_FORMAT.manifest_name), manifest["settings"], values)
    mutable_keys = _SETTINGS_MUTABLE_ON_RESUME
    if not any(entry["stage"] == "self_critical" for entry in manifest["history"]):
        mutable_keys |= {"self_critical_rate"}
    directory.check_resume(manifest["settings"], values, ignore=mutable_keys)


def _check_data_unchanged(directory: OutputDirectory, stored: dict[str, Any], current: dict[str, Any]) -> None:
    check_known_keys(files.join(directory.url, MODEL_FORMAT.manifest_name), stored, current)
    if stored.get("features"):
        stored = {**stored, "features": upgrade_features_manifest(stored["features"])}
    directory.check_resume(stored, current)


def _record_progress(
    updates: Iterable[TrainingProgress], directory: OutputDirectory, manifest: dict[str, Any], batch_size: int
) -> None:
    """Show the progress of one stage, and write each new validation to `manifest` and to training.json."""
    first_step = None  # of this job; it decreases when a worker restarts from an earlier save
    with Progress("Trained on") as progress:
        for update in updates:
            for entry in update.history[len(manifest["history"]) :]:
                logger.info("%s", format_history_entry(entry))
            if update.history != manifest["history"]:
                manifest["best"] = update.best
                manifest["history"] = update.history
                directory.write_manifest(manifest)
            if update.stage_name:
                first_step = update.step if first_step is None else min(first_step, update.step)
                done_count = batch_size * (update.step - first_step)
                total_count = batch_size * (update.step_count - first_step)
                progress.update(done_count, total_count, note=f"{update.stage_name} step {update.step:,}")


def _format_counts(metadata: dict[str, Any]) -> str:
    return ", ".join(f"{value:,} {key.replace('_', ' ')}" for key, value in metadata.items() if isinstance(value, int))


def format_history_entry(entry: dict[str, Any]) -> str:
    values = [f"{name} {value:.3f}" for name, value in entry.items() if isinstance(value, float)]
    return f"{entry['stage']} step {entry['step']:,}: {', '.join(values)}"
