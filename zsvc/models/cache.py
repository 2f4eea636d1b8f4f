"""Caches on disk a tensor that takes seconds to derive from a model's weights."""

import hashlib
import uuid
from collections.abc import Callable, Iterable
from contextlib import suppress

from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

_NUMERICS_VERSION = "2"  # change it with any change to how the models round


def load_or_compute(identity: str, inputs: Iterable[str], compute: Callable[[], Tensor]) -> Tensor:
    """`compute()`, on the CPU. `identity` names the weights; nothing is cached for weights without one."""
    if not identity:
        return compute().cpu()
    from platformdirs import user_cache_path  # which the stock images of GPU hosts lack

    key = hashlib.sha256("\n".join([_NUMERICS_VERSION, identity, *inputs]).encode()).hexdigest()[:32]
    path = user_cache_path("zsvc") / f"{key}.safetensors"
    with suppress(OSError, SafetensorError):
        return load(path.read_bytes())["value"]
    value = compute().cpu()
    partial_path = path.with_name(f".{uuid.uuid4().hex}")
    with suppress(OSError):  # a full or read-only disk costs only time
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            partial_path.write_bytes(save({"value": value}))
            partial_path.replace(path)
        finally:
            partial_path.unlink(missing_ok=True)
    return value
