"""Rebuilds the tiny models of the stored data byte for byte, so that their recorded revisions match.

Only each model's configuration and tensor shapes are committed. The weights come from SHAKE-256 and the file is
serialized here, so no library's random generator or file writer can change them.
"""

import hashlib
import json
import math
import shutil

import numpy as np
from huggingface_hub import hf_hub_download

SHAPES_NAME = "shapes.json"
TOKENIZER_REPOSITORY = "openai-community/gpt2"
TOKENIZER_COMMIT = "607a30d783dfa663caf39e06633721c8d4cfcd7e"
WEIGHTS_NAMES = {
    "language": "model.safetensors",
    "clip": "open_clip_model.safetensors",
    "detector": "model.safetensors",
}


def generate_tensor_bytes(name, shape):
    """Little-endian float32: ones for normalization scales and variances, otherwise uniform in [-0.5, 0.5)."""
    element_count = math.prod(shape)
    if len(shape) == 1 and name.endswith(("weight", "running_var")):
        return np.ones(element_count, "<f4").tobytes()
    integers = np.frombuffer(hashlib.shake_256(name.encode()).digest(element_count), np.int8)
    return (integers / 256).astype("<f4").tobytes()


def serialize_safetensors(header, data):
    encoded_header = json.dumps(header, separators=(",", ":")).encode()
    encoded_header += b" " * (-len(encoded_header) % 8)
    return len(encoded_header).to_bytes(8, "little") + encoded_header + data


def write_weights(models_directory):
    """Add the weights, and GPT-2's tokenizer, to the model directories under `models_directory`."""
    for role, weights_name in WEIGHTS_NAMES.items():
        header = {"__metadata__": {"format": "pt"}}
        data = bytearray()
        for name, shape in json.loads((models_directory / role / SHAPES_NAME).read_text()).items():
            offset = len(data)
            data += generate_tensor_bytes(name, shape)
            header[name] = {"dtype": "F32", "shape": shape, "data_offsets": [offset, len(data)]}
        (models_directory / role / weights_name).write_bytes(serialize_safetensors(header, data))
    tokenizer_path = hf_hub_download(TOKENIZER_REPOSITORY, "tokenizer.json", revision=TOKENIZER_COMMIT)
    shutil.copyfile(tokenizer_path, models_directory / "language/tokenizer.json")
