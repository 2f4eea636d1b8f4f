"""The files of the directory that `zsvc train` writes, and its safetensors files with JSON metadata."""

import json
from collections.abc import Collection, Mapping
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from zsvc.corpus.opening import translate_read_errors
from zsvc.store import files
from zsvc.store.artifact import ArtifactFormat, OutputDirectory, check_known_keys, to_stored_json

MODEL_FORMAT = ArtifactFormat(
    kind="model",
    manifest_name="training.json",
    keys=("model", "status", "settings", "data", "packages", "best", "history"),
    required_keys=("model", "status", "settings", "history"),
)
CHECKPOINT_FILE = "captioner.safetensors"
RESUME_FILE = "resume.safetensors"
PREDICTIONS_FILE = "predictions.json"


def write_tensors(
    directory: OutputDirectory, name: str, tensors: Mapping[str, Tensor], metadata: Mapping[str, Any]
) -> None:
    header = {"format_version": str(MODEL_FORMAT.version), "zsvc": json.dumps(to_stored_json(metadata))}
    host_tensors = {key: tensor.detach().cpu() for key, tensor in tensors.items()}
    directory.write_bytes(name, save(host_tensors, header))


def read_tensors(url: str, metadata_keys: Collection[str]) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Return the tensors and the metadata, which may have no keys other than `metadata_keys`."""
    with translate_read_errors(url):
        data = files.read_bytes(url)
        try:
            tensors = load(data)
        except SafetensorError as error:
            raise ValueError(f"it is corrupt or truncated ({error})") from None
        # safetensors returns the metadata of local files only. It is in the JSON header, after an 8-byte length.
        header_length = int.from_bytes(data[:8], "little")
        header = json.loads(data[8 : 8 + header_length]).get("__metadata__", {})
        if header.get("format_version") != str(MODEL_FORMAT.version):
            raise ValueError("this version of zsvc did not write it")
    metadata = json.loads(header["zsvc"])
    check_known_keys(url, metadata, metadata_keys)
    return tensors, metadata
