"""A simulated device for machines without a GPU. It computes on the CPU, with CUDA's restrictions.

Mixing its tensors with host tensors is an error, as is converting one to NumPy. Copies and waits are counted.
"""

from collections import Counter
from contextlib import contextmanager

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

DEVICE = torch.device("meta")
aten = torch.ops.aten
INDEXING_OPERATIONS = (aten.index.Tensor, aten.index_put_.default, aten.index_put.default)  # accept host indices
SYNCHRONIZING_OPERATIONS = (aten._local_scalar_dense.default, aten.nonzero.default, aten.masked_select.default)


class DeviceTensor(torch.Tensor):
    @staticmethod
    def __new__(cls, host_tensor):
        tensor = torch.Tensor._make_wrapper_subclass(
            cls,
            host_tensor.shape,
            strides=host_tensor.stride(),
            storage_offset=host_tensor.storage_offset(),
            dtype=host_tensor.dtype,
            device=DEVICE,
        )
        tensor.host_tensor = host_tensor
        return tensor

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise RuntimeError("a DeviceTensor was used outside pretend_device()")

    def __repr__(self):
        return f"DeviceTensor({tuple(self.shape)})"


class DeviceDispatchMode(TorchDispatchMode):
    def __init__(self, event_counts):
        super().__init__()
        self.event_counts = event_counts

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        device_inputs = {id(tensor.host_tensor): tensor for tensor in tensors if isinstance(tensor, DeviceTensor)}
        has_device_output = (kwargs.get("device") or (DEVICE if device_inputs else None)) == DEVICE
        if not device_inputs and not has_device_output:
            return func(*args, **kwargs)
        if device_inputs and any(not isinstance(tensor, DeviceTensor) and tensor.dim() for tensor in tensors):
            if func not in (*INDEXING_OPERATIONS, aten.copy_.default):
                raise RuntimeError(f"{func} was given tensors on both the host and the device")
            self.event_counts["copy from pageable memory"] += 1
        if func in SYNCHRONIZING_OPERATIONS or (func in INDEXING_OPERATIONS and has_boolean_index(args[1])):
            self.event_counts[str(func)] += 1
        if func is aten._to_copy.default and bool(device_inputs) != has_device_output:
            direction = "to_device" if has_device_output else "to_host"
            self.event_counts[direction if kwargs.get("non_blocking") else "blocking copy"] += 1
        if "device" in kwargs:
            kwargs["device"] = torch.device("cpu")
        args, kwargs = tree_map(lambda leaf: getattr(leaf, "host_tensor", leaf), (args, kwargs))

        def wrap_output(output):
            if not isinstance(output, torch.Tensor) or not has_device_output:
                return output
            return device_inputs[id(output)] if id(output) in device_inputs else DeviceTensor(output)

        return tree_map(wrap_output, func(*args, **kwargs))


def has_boolean_index(indices):
    return any(index is not None and index.dtype == torch.bool for index in indices)


class DeviceFunctionMode(TorchFunctionMode):
    """Handles the calls that do not reach the dispatcher."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func is torch.tensor and kwargs.get("device") == DEVICE:
            return func(*args, **{**kwargs, "device": None}).to(DEVICE)
        if func is torch.Tensor.tolist and isinstance(args[0], DeviceTensor):
            return args[0].cpu().tolist()
        if func is torch.Tensor.__getitem__ and isinstance(args[0], DeviceTensor) and isinstance(args[1], list):
            return args[0][torch.tensor(args[1])]
        return func(*args, **kwargs)


@contextmanager
def pretend_device():
    """Yields the counts of copies and synchronizations, by kind."""
    event_counts = Counter()
    with DeviceFunctionMode(), DeviceDispatchMode(event_counts):
        yield event_counts
