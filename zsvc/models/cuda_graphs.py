"""Captures functions of fixed-shape tensors as CUDA graphs, which launch all their kernels with one call."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import torch
from torch import Tensor


def round_up_to_bucket(size: int, buckets_per_octave: int = 4) -> int:
    """Round `size` up, so that only `buckets_per_octave` sizes occur between consecutive powers of two."""
    step = max(1, (1 << max(size - 1, 1).bit_length() - 1) // buckets_per_octave)
    return -(-size // step) * step


class GraphMemoryPool:
    """Memory that several graphs share. Replaying one graph may overwrite the outputs of any other in the pool.

    A pool never shrinks, and a block cannot serve a larger request, so graphs of growing shapes would each add their
    own blocks. `reserved_bytes` are allocated as one block, which graphs of any shape then subdivide.
    """

    def __init__(self, reserved_bytes: int = 0) -> None:
        self._unreserved_bytes = reserved_bytes

    @cached_property
    def handle(self) -> Any:
        return torch.cuda.graph_pool_handle()

    def reserve(self, device: torch.device) -> None:
        """Call during a capture. The tensor is freed at once, and its block stays in the pool."""
        torch.empty(self._unreserved_bytes, dtype=torch.uint8, device=device)
        self._unreserved_bytes = 0


@dataclass(frozen=True)
class _Capture:
    graph: torch.cuda.CUDAGraph
    arguments: Sequence[Any]
    result: Any


@cache
def _get_capture_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


class GraphedFunction[Result]:
    """Calls `function` through CUDA graphs on a GPU, and directly on any other device or unless `enabled`.

    Arguments are positional: tensors on `device`, or hashable constants. Each signature (the tensors' shapes and
    dtypes, and the constants) gets its own graph, so keep their number small with `round_up_to_bucket`. The first call
    with a signature runs eagerly, the second captures, and later calls copy the tensor arguments and replay. Every
    call has the function's effects on the device exactly once.

    `function` must not synchronize, copy from the host, or mutate its arguments. It may read and update other tensors
    in place, such as a preallocated cache, if they are never reallocated. Its Python side effects are not replayed.
    It may run `torch.autograd.grad`. The result is valid until the next call of any function that shares `pool`.
    """

    def __init__(
        self,
        function: Callable[..., Result],
        device: torch.device,
        pool: GraphMemoryPool | None = None,
        enabled: bool = True,
    ) -> None:
        self._function = function
        self._device = device
        self._enabled = enabled and device.type == "cuda"
        self._pool = pool or GraphMemoryPool()
        self._captures: dict[Hashable, _Capture | None] = {}

    def __call__(self, *arguments: Any) -> Result:
        if not self._enabled:
            return self._function(*arguments)
        signature = tuple(
            (argument.shape, argument.dtype) if isinstance(argument, Tensor) else argument for argument in arguments
        )
        if signature not in self._captures:
            self._captures[signature] = None
            return self._warm_up(arguments)
        capture = self._captures[signature] or self._capture(arguments)
        self._captures[signature] = capture
        for static_argument, argument in zip(capture.arguments, arguments, strict=True):
            if isinstance(argument, Tensor):
                static_argument.copy_(argument)
        capture.graph.replay()
        return capture.result

    def _warm_up(self, arguments: Sequence[Any]) -> Result:
        """Run on the capture stream, so that compilation and cuBLAS's per-stream allocations precede the capture."""
        current_stream = torch.cuda.current_stream(self._device)
        capture_stream = _get_capture_stream(self._device)
        capture_stream.wait_stream(current_stream)
        with torch.cuda.stream(capture_stream):
            result = self._function(*arguments)
        current_stream.wait_stream(capture_stream)
        return result

    def _capture(self, arguments: Sequence[Any]) -> _Capture:
        static_arguments = [argument.clone() if isinstance(argument, Tensor) else argument for argument in arguments]
        graph = torch.cuda.CUDAGraph()
        stream = _get_capture_stream(self._device)
        with torch.cuda.graph(graph, self._pool.handle, stream, capture_error_mode="thread_local"):
            self._pool.reserve(self._device)
            result = self._function(*static_arguments)
        return _Capture(graph, static_arguments, result)
