"""Selects the captioner that the settings name: the frozen models, or a trained checkpoint. It does not import Ray."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from zsvc.bank.stored import StoredBank
from zsvc.errors import ZsvcError
from zsvc.models import catalog
from zsvc.models.memory import suspend_gc
from zsvc.models.tuning import get_untuned_label
from zsvc.search.events.inventory import compute_revision
from zsvc.settings import Settings
from zsvc.store import files

if TYPE_CHECKING:
    from zsvc.search.service import CaptionService

_PATH_KEYS = ("checkpoint", "bank")
_MODEL_KEYS = ("language_model", "clip_model", "vlm_model")  # a directory, or else a name on the hub


def fetch_models(settings: Settings) -> dict[str, dict[str, Any]]:
    """Download every model that the captioner loads, and return each one's name and revision, by role."""
    if settings.checkpoint:
        from zsvc.training import captioner

        return captioner.fetch_models(settings)
    models = catalog.fetch_models(settings)
    if settings.method in ("plain", "vlm"):
        models["inventory"] = {"name": "events", "revision": compute_revision()}
    if settings.method == "magic" and (label := get_untuned_label(settings.language_model)):
        models["language"]["label"] = label
    if settings.bank:
        models["bank"] = StoredBank(settings.bank).describe(settings)
    return models


def check_revision(name: str, local_revision: str, expected_revision: str) -> None:
    if local_revision != expected_revision:
        raise ZsvcError(
            f"this node has the revision {local_revision} of {name}, but the job started with {expected_revision}"
        )


def make_paths_absolute[T: Settings](settings: T, other_model_keys: Sequence[str] = ()) -> T:
    """For workers, whose working directory may not be the driver's. Store and compare the original settings.

    A path in the copy of `ray job submit --working-dir` stays relative, since each node has its own copy.
    """
    changes: dict[str, Any] = {}
    for key in (*_PATH_KEYS, *_MODEL_KEYS, *other_model_keys):
        value = getattr(settings, key)
        if value and files.is_local(value) and (key in _PATH_KEYS or Path(value).expanduser().is_dir()):
            path = files.make_absolute(value)
            if files.RAY_WORKING_DIRECTORY not in path:
                changes[key] = path
    return replace(settings, **changes)


def get_image_size(settings: Settings) -> int:
    """The side, in pixels, of the square frames that the captioner takes."""
    if settings.checkpoint:
        from zsvc.training import captioner

        return captioner.get_image_size(settings)
    if settings.method == "vlm":
        return max(catalog.get_vlm_image_size(settings.vlm_model), catalog.get_image_size(settings))
    return catalog.get_image_size(settings)


def crops_frames(settings: Settings) -> bool:
    """Whether the captioner takes each frame's centre. Otherwise it takes the whole frame, resized to a square."""
    if settings.checkpoint or settings.method not in ("plain", "vlm"):
        return True
    return catalog.read_clip_config(settings.clip_model).get("preprocess_cfg", {}).get("resize_mode") != "squash"


@suspend_gc()
def load_captioner(settings: Settings, device: str | None = None, threads: int | None = None) -> CaptionService:
    """Load the models onto `device`. `threads` limits torch's intra-op threads."""
    if settings.checkpoint:
        from zsvc.training.captioner import CycleCaptioner

        return CycleCaptioner(settings, device, threads)
    if settings.method == "plain":
        from zsvc.search.events.captioner import EventCaptioner

        return EventCaptioner(settings, device, threads, StoredBank(settings.bank).load if settings.bank else None)
    if settings.method == "vlm":
        from zsvc.search.vlm.captioner import VlmCaptioner

        return VlmCaptioner(settings, device, threads)
    from zsvc.search.captioner import Captioner

    return Captioner(settings, device, threads)
