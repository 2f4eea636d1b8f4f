"""Finds a model's files from a local directory, a hub repository or `repository@revision`."""

import hashlib
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from zsvc.errors import ZsvcError
from zsvc.models.hub import fetch_snapshot
from zsvc.settings import Settings

# The commits that the presets' models load when no revision is named. Other repositories load `main`.
PINNED_COMMITS = {
    "HuggingFaceTB/SmolLM2-135M": "93efa2f097d58c2a74874c7e644dbc9b0cee75a2",
    "HuggingFaceTB/SmolVLM2-256M-Video-Instruct": "9cda5c165b28c68a52e9bb542d2b89f0f6963709",
    "HuggingFaceTB/SmolVLM2-500M-Video-Instruct": "4cde9d208e19519c36917aa170fffc7e381aa0ad",
    "facebook/detr-resnet-50": "1d5f47bd3bdd2c4bbfa585418ffe6da5028b4c0b",
    "openai-community/gpt2": "607a30d783dfa663caf39e06633721c8d4cfcd7e",
    "openai-community/gpt2-medium": "6dcaa7a952f72f9298047fd5137cd6e4f05f41da",
    "timm/ViT-B-16-SigLIP2": "eee10eff6dd8cabae2d7f379d4e8cfcd352030aa",
    "timm/vit_base_patch32_clip_224.openai": "a6f597a30f7b82c51704746581f9a4e41421e878",
}

_COMMIT_PATTERN = re.compile(r"[0-9a-f]{40}")
_SETTING_BY_ROLE = {"language": "language_model", "clip": "clip_model", "vlm": "vlm_model"}
_LANGUAGE_TOKENIZER_PATTERNS = ("tokenizer*", "vocab.json", "merges.txt", "*_tokens*.json")
_CLIP_PATTERNS = ("open_clip_config.json", "open_clip_model.safetensors")
_CLIP_TOKENIZER_PATTERNS = ("tokenizer*", "special_tokens_map.json")
_VLM_PROCESSOR_PATTERNS = ("generation_config.json", "*processor_config.json", "chat_template*")
_VARIABLE_IMAGE_SIZE = 448  # for a vision-language model whose configuration fixes none
_DIGEST_SAMPLE_COUNT = 64
_DIGEST_SAMPLE_BYTES = 2**16


class _MissingFileError(ZsvcError):
    pass


@dataclass(frozen=True)
class ModelFiles:
    name: str  # without `@revision`
    directory: Path
    revision: str  # the hub's commit, or a digest of a local directory


def fetch_language_files(name: str) -> ModelFiles:
    try:
        return fetch_model_files(name, ("config.json", "model*.safetensors*"), _LANGUAGE_TOKENIZER_PATTERNS)
    except _MissingFileError:  # Older checkpoints are torch's own files, from which transformers takes only tensors.
        return fetch_model_files(name, ("config.json", "pytorch_model*.bin*"), _LANGUAGE_TOKENIZER_PATTERNS)


def fetch_vlm_files(name: str) -> ModelFiles:
    optional_patterns = (*_LANGUAGE_TOKENIZER_PATTERNS, *_VLM_PROCESSOR_PATTERNS)
    return fetch_model_files(name, ("config.json", "model*.safetensors*"), optional_patterns)


def get_vlm_image_size(name: str) -> int:
    """The side of the square frames that a vision-language model is given."""
    config = json.loads((fetch_vlm_files(name).directory / "config.json").read_bytes())
    size = config.get("vision_config", {}).get("image_size") or _VARIABLE_IMAGE_SIZE
    return size if isinstance(size, int) else size[0]


def fetch_detector_files(name: str) -> ModelFiles:
    return fetch_model_files(name, ("config.json", "model.safetensors"))


def fetch_clip_files(name: str) -> ModelFiles:
    """`name` is a directory, a hub repository in open_clip's format, or open_clip's own ARCHITECTURE/WEIGHTS."""
    base_name, revision = _split_revision(name)
    repository = _find_open_clip_repository(base_name) or base_name
    location = f"{repository}@{revision}" if revision else repository
    return replace(fetch_model_files(location, _CLIP_PATTERNS, _CLIP_TOKENIZER_PATTERNS), name=base_name)


@cache
def fetch_model_files(
    name: str, required_patterns: tuple[str, ...], optional_patterns: tuple[str, ...] = ()
) -> ModelFiles:
    """Find the model `name`, and download its files that match the glob patterns unless they are cached."""
    base_name, revision = _split_revision(name)
    patterns = (*required_patterns, *optional_patterns)
    directory = Path(name).expanduser()
    if directory.is_dir():
        revision = _compute_digest(directory, patterns)
    else:
        directory = fetch_snapshot(base_name, revision or PINNED_COMMITS.get(base_name, "main"), patterns)
        revision = directory.name
    for pattern in required_patterns:
        if not any(directory.glob(pattern)):
            raise _MissingFileError(
                f"The model {name!r} has no {pattern}. Name one saved by transformers or open_clip."
            )
    return ModelFiles(base_name, directory, revision)


def read_clip_config(name: str) -> dict[str, Any]:
    return json.loads((fetch_clip_files(name).directory / "open_clip_config.json").read_bytes())


def get_image_size(settings: Settings) -> int:
    """The side of the square frames that the CLIP model takes."""
    return read_image_size(read_clip_config(settings.clip_model))


def read_image_size(config: dict[str, Any]) -> int:
    size = config["model_cfg"]["vision_cfg"].get("image_size", 224)
    return size if isinstance(size, int) else size[0]


def fetch_models(settings: Settings) -> dict[str, dict[str, str]]:
    """Download the models if necessary, and return the name and the revision of each, by role."""
    models = {"language": fetch_language_files(settings.language_model)} if settings.uses_language_model else {}
    models["clip"] = fetch_clip_files(settings.clip_model)
    if settings.method == "vlm":
        models["vlm"] = fetch_vlm_files(settings.vlm_model)
    return {role: {"name": files.name, "revision": files.revision} for role, files in models.items()}


def pin_revisions(settings: Settings, recorded_models: Mapping[str, Mapping[str, Any]]) -> Settings:
    """`settings` with each hub model named by the commit in `recorded_models`, an earlier result of `fetch_models`.

    The result is for loading only: store and compare the original settings.
    """
    changes: dict[str, Any] = {
        key: pin_revision(getattr(settings, key), recorded_models[role]["name"], recorded_models[role]["revision"])
        for role, key in _SETTING_BY_ROLE.items()
        if role in recorded_models
    }
    return replace(settings, **changes)


def pin_revision(name: str, recorded_name: str, recorded_revision: str) -> str:
    """`name@recorded_revision`, unless `name` is another model or has a commit, or either is a local directory."""
    base_name, revision = _split_revision(name)
    is_local = Path(name).expanduser().is_dir() or not _COMMIT_PATTERN.fullmatch(recorded_revision)
    if is_local or _COMMIT_PATTERN.fullmatch(revision) or base_name != _split_revision(recorded_name)[0]:
        return name
    return f"{base_name}@{recorded_revision}"


def _split_revision(name: str) -> tuple[str, str]:
    """The name and the revision, which is empty if none is given. A directory's name may contain `@`."""
    if Path(name).expanduser().is_dir():
        return name, ""
    base_name, _, revision = name.partition("@")
    return base_name, revision


def _find_open_clip_repository(name: str) -> str | None:
    """The hub repository of ARCHITECTURE/WEIGHTS. Imports open_clip, which takes seconds, only for such a name."""
    architecture, _, weights = name.partition("/")
    package = find_spec("open_clip")
    if (
        not package
        or not Path(package.origin or "").with_name("model_configs").joinpath(f"{architecture}.json").exists()
    ):
        return None
    from open_clip import get_pretrained_cfg, list_pretrained_tags_by_model

    repository = get_pretrained_cfg(architecture, weights).get("hf_hub")
    if not repository:
        known_tags = ", ".join(list_pretrained_tags_by_model(architecture))
        raise ZsvcError(f"open_clip has no weights {weights!r} on the hub for {architecture}. It knows: {known_tags}.")
    return repository.rstrip("/")


def _compute_digest(directory: Path, patterns: tuple[str, ...]) -> str:
    """Identify weights without reading gigabytes, from samples spread over each file. Runs store this value."""
    digest = hashlib.sha256()
    for path in sorted({path for pattern in patterns for path in directory.glob(pattern)}):
        size = path.stat().st_size
        with path.open("rb") as file:
            for offset in range(0, size, max(size // _DIGEST_SAMPLE_COUNT, _DIGEST_SAMPLE_BYTES)):
                file.seek(offset)
                digest.update(file.read(_DIGEST_SAMPLE_BYTES))
    return f"sha256:{digest.hexdigest()[:40]}"
