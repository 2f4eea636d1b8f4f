"""Device selection and host-device copies. A search step uses no other copies, so its waits can be counted."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from zsvc.errors import ZsvcError


def choose_device(requested: str) -> torch.device:
    if requested == "cuda" and not torch.cuda.is_available():
        raise ZsvcError("device=cuda, but torch finds no GPU on this machine. Use device=auto.")
    return torch.device("cuda" if requested != "cpu" and torch.cuda.is_available() else "cpu")


def to_device(data: Any, device: torch.device) -> Tensor:
    """Copy lists, an array or a tensor to `device`. A copy from pinned memory does not wait for queued kernels."""
    tensor = data if isinstance(data, Tensor) else torch.tensor(data)
    if device.type == "cuda" and not tensor.is_cuda:
        tensor = tensor.contiguous().pin_memory()
    return tensor.to(device, non_blocking=True)


class HostTransfer:
    """An asynchronous copy to the host. Kernels that are queued after it do not delay it."""

    def __init__(self, tensor: Tensor) -> None:
        self._host_tensor = tensor.detach().to("cpu", non_blocking=True)
        self._event = torch.cuda.current_stream(tensor.device).record_event() if tensor.is_cuda else None
        self._array: np.ndarray | None = None

    def is_complete(self) -> bool:
        return self._event is None or self._event.query()

    def wait(self) -> np.ndarray:
        if self._array is None:
            if self._event is not None:
                self._event.synchronize()
            self._array = self._host_tensor.numpy()
        return self._array


def to_host(tensor: Tensor) -> np.ndarray:
    return HostTransfer(tensor).wait()
