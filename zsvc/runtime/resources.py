"""Sizes the actor pools for the connected cluster, or for the one that it can scale up to."""

import math
import os
from collections import Counter
from dataclasses import dataclass
from typing import Any

from zsvc.errors import ZsvcError
from zsvc.runtime.nodes import Node, count_cluster_nodes, count_resources
from zsvc.settings import Settings

CPUS_PER_MODEL = 8
MODEL_MEMORY_BYTES = 5 * 2**30
MAX_MODELS_PER_GPU = 8
MAX_CONCURRENT_CALLS = 512
GPU_SEGMENTS_IN_FLIGHT = 2048
BUNDLES_PER_S = 20  # a bundle costs the driver about 7 ms, so a faster job gets larger ones
MIN_GPU_BUNDLE_SIZE = 16
MAX_BUNDLE_SIZE = 128

# Estimated rates of one H100, in segments a second. None has been measured on a GPU.
RETRIEVAL_RATE = 2000  # the method `plain` without `extend_inventory`, as in the preset `fast`
GENERATION_RATE = 700  # the method `plain`
SEARCH_RATE = 40  # the other methods
FRAME_RATE = 6000  # frames a second through the image encoder
TYPICAL_SEGMENT_S = 15
# CPU-seconds for 1080p H.264. 240p takes under half, so decoders that can feed a GPU with 1080p have spare capacity.
DECODE_S_PER_SAMPLE = 0.036
DECODE_S_PER_SEGMENT = 0.5  # when every frame is decoded
MAX_DRIVER_RATE = 6000  # more decoders than this rate needs would only wait for the driver

# The minimum work for each GPU, in seconds. Beyond one node's GPUs, it must be worth a new node's start-up.
GPUS_PER_NODE = 8
MIN_GPU_WORK_S = 2
MIN_NEW_NODE_WORK_S = 30
MIN_DECODER_COUNT = 12  # unless there are fewer items: they may be long videos
MIN_ITEMS_PER_DECODER = 8


@dataclass(frozen=True, kw_only=True)
class PoolPlan:
    device: str
    model_count: int
    model_resources: dict[str, Any]  # what each model actor requests from Ray
    thread_count: int | None  # of a model actor
    concurrent_calls: int  # in a model actor
    bundle_size: int  # segments in a call
    decoder_count: int
    decoder_cpus: float


def plan_pools(
    settings: Settings, item_count: int | None = None, nodes: Counter[Node] | None = None, min_decoder_count: int = 1
) -> PoolPlan:
    """Pools for about `item_count` items, or for a large corpus when it is None.

    Pools have a fixed size. An actor that does not fit yet waits, which is what makes Ray's autoscaler add a node,
    and those that run do the work meanwhile. `min_decoder_count` replaces a lower estimate, where the CPUs allow.
    """
    nodes = count_cluster_nodes() if nodes is None else nodes
    item_count = item_count or 2**40
    gpu_count, _ = _count_resources(nodes)
    if settings.device == "cpu" or (settings.device == "auto" and not gpu_count):
        return _plan_cpu_pools(settings, item_count, nodes, min_decoder_count)
    if not gpu_count:
        raise ZsvcError(
            "device=cuda needs a GPU, but Ray sees none here and no autoscaling group can add one. "
            "Add a GPU node, or --set device=cpu."
        )
    return _plan_gpu_pools(settings, item_count, nodes, min_decoder_count)


def plan_single_pool(task_count: int, actor_count: int | None = None) -> tuple[int, float]:
    """The size of a pool of single-threaded actors, by default one a CPU, and the CPUs that each requests."""
    _, cpu_count = _count_resources(count_cluster_nodes())
    actor_count = max(1, min(task_count, actor_count or cpu_count))
    free_cpus = cpu_count - 1  # Ray's own tasks need one
    return actor_count, 1 if actor_count <= free_cpus else _compute_cpu_fraction(free_cpus, actor_count)


def _count_resources(nodes: Counter[Node]) -> tuple[int, int]:
    gpu_count, cpu_count = count_resources(nodes)
    if not cpu_count:
        raise ZsvcError("the Ray cluster has no CPUs and cannot add any: start a worker node")
    return gpu_count, cpu_count


def _compute_cpu_fraction(cpus: float, actor_count: int) -> float:
    """Half of an even division, so that the actors can be packed on any nodes."""
    return math.floor(min(1, cpus / actor_count) * 500) / 1000


def estimate_gpu_rate(settings: Settings) -> float:
    """Segments a second on one GPU."""
    method_rate = SEARCH_RATE
    if settings.method == "plain":
        method_rate = GENERATION_RATE if settings.extend_inventory else RETRIEVAL_RATE
    return min(method_rate, FRAME_RATE / _estimate_sample_count(settings))


def estimate_decode_s(settings: Settings) -> float:
    """CPU-seconds for one segment."""
    return min(DECODE_S_PER_SEGMENT, DECODE_S_PER_SAMPLE * _estimate_sample_count(settings))


def _estimate_sample_count(settings: Settings) -> float:
    return settings.frames_per_segment or max(1, settings.fps * TYPICAL_SEGMENT_S)


def _count_useful_gpus(settings: Settings, item_count: int, gpu_count: int, cpu_count: int) -> int:
    item_s = max(1 / estimate_gpu_rate(settings), estimate_decode_s(settings) * gpu_count / cpu_count)
    work_s = item_count * item_s
    first_node_count = min(GPUS_PER_NODE, math.ceil(work_s / MIN_GPU_WORK_S))
    return min(gpu_count, max(first_node_count, int(work_s / MIN_NEW_NODE_WORK_S)))


def _count_usable_cpus(nodes: Counter[Node], used_gpu_count: int) -> int:
    """Without those of GPU nodes that the job does not need: a decoder must not make the autoscaler add one."""
    cpu_count = 0
    remaining_gpu_count = used_gpu_count
    for node in sorted(nodes.elements(), key=lambda node: node.cpus, reverse=True):
        if not node.gpus or remaining_gpu_count > 0:
            cpu_count += node.cpus
            remaining_gpu_count -= node.gpus
    return cpu_count


def _count_useful_decoders(settings: Settings, item_count: int, rate: float) -> int:
    """Enough for `rate` segments a second."""
    max_count = max(min(MIN_DECODER_COUNT, item_count), item_count // MIN_ITEMS_PER_DECODER)
    return min(max_count, math.ceil(rate * estimate_decode_s(settings)))


def _plan_gpu_pools(settings: Settings, item_count: int, nodes: Counter[Node], min_decoder_count: int) -> PoolPlan:
    gpu_count, cpu_count = count_resources(nodes)
    models_per_gpu = math.ceil((settings.model_workers or 1) / gpu_count)
    if models_per_gpu > MAX_MODELS_PER_GPU:
        raise ZsvcError(
            f"model_workers={settings.model_workers} is over {MAX_MODELS_PER_GPU} a GPU; "
            f"the cluster can have {gpu_count}"
        )
    model_count = settings.model_workers or _count_useful_gpus(settings, item_count, gpu_count, cpu_count)
    used_gpu_count = min(model_count, gpu_count)
    if not settings.decode_workers:
        cpu_count = _count_usable_cpus(nodes, used_gpu_count)
    spare_cpus = cpu_count - model_count - 1  # one for each model actor, and one for Ray's own tasks
    rate = min(MAX_DRIVER_RATE, used_gpu_count * estimate_gpu_rate(settings))
    useful_decoder_count = max(min_decoder_count, _count_useful_decoders(settings, item_count, rate))
    decoder_count = settings.decode_workers or max(1, min(spare_cpus, useful_decoder_count))
    max_bundle_size = int(min(MAX_BUNDLE_SIZE, max(MIN_GPU_BUNDLE_SIZE, rate / BUNDLES_PER_S)))
    if settings.batch_size:
        max_bundle_size = min(max_bundle_size, settings.batch_size // 4)
    bundle_size = max(1, min(max_bundle_size, item_count // (4 * decoder_count)))
    if settings.batch_size:
        concurrent_calls = 4 * math.ceil(settings.batch_size / bundle_size)
    else:
        concurrent_calls = min(128, math.ceil(GPU_SEGMENTS_IN_FLIGHT / bundle_size))
    return PoolPlan(
        device="cuda",
        model_count=model_count,
        model_resources={"num_gpus": 1000 // models_per_gpu / 1000, "num_cpus": 0},
        thread_count=None,
        concurrent_calls=min(concurrent_calls, MAX_CONCURRENT_CALLS),
        bundle_size=bundle_size,
        decoder_count=decoder_count,
        decoder_cpus=1 if decoder_count <= spare_cpus else _compute_cpu_fraction(cpu_count - 1, decoder_count),
    )


def _limit_by_memory(node: Node, model_count: int) -> int:
    return min(model_count, max(1, int(node.memory // MODEL_MEMORY_BYTES))) if node.memory else model_count


def _plan_cpu_pools(settings: Settings, item_count: int, nodes: Counter[Node], min_decoder_count: int) -> PoolPlan:
    typical_node = max(nodes, key=lambda node: node.cpus * nodes[node])
    if settings.model_workers:
        model_count = settings.model_workers
        models_per_node = math.ceil(model_count / nodes[typical_node])
        thread_count = max(1, typical_node.cpus // models_per_node)
    else:
        models_per_node = _limit_by_memory(typical_node, max(1, typical_node.cpus // CPUS_PER_MODEL))
        thread_count = typical_node.cpus // models_per_node
        capacity = sum(_limit_by_memory(node, node.cpus // thread_count) * count for node, count in nodes.items())
        model_count = min(capacity, item_count, max(8, item_count // 32))
    _, cpu_count = count_resources(nodes)
    decoder_count = settings.decode_workers or max(math.ceil(model_count / 2), min(min_decoder_count, cpu_count // 2))

    # Requesting less than is used leaves each node a decoder's fraction and one whole CPU, without which Ray's own
    # tasks never run. With one thread nothing is left to request, but a minimum keeps actors off a head with no CPUs.
    min_cpus = min(0.01, _compute_cpu_fraction(0.25, max(decoder_count, model_count))) if cpu_count > 1 else 0
    model_resources: dict[str, Any] = {"num_cpus": max(min_cpus, thread_count - 1.25)}
    if model_count > 1 and not settings.model_workers and typical_node.memory >= MODEL_MEMORY_BYTES:
        model_resources["memory"] = MODEL_MEMORY_BYTES

    segments_in_flight = 2 * settings.batch_size if settings.batch_size else 64
    if model_count > 1:  # or the first actor to be ready would take every item
        segments_in_flight = min(segments_in_flight, max(8, math.ceil(item_count / model_count)))
    bundle_size = max(1, min(8, segments_in_flight // 8, item_count // (64 * model_count)))  # a call costs milliseconds

    thread_limit = os.environ.get("OMP_NUM_THREADS", "")
    if thread_limit.isdigit() and "RAY_ADDRESS" not in os.environ:  # in a submitted job Ray sets it, to 1
        thread_count = max(1, min(thread_count, int(thread_limit)))
    return PoolPlan(
        device="cpu",
        model_count=model_count,
        model_resources=model_resources,
        thread_count=thread_count,
        concurrent_calls=min(max(math.ceil(segments_in_flight / bundle_size), 4), MAX_CONCURRENT_CALLS),
        bundle_size=bundle_size,
        decoder_count=decoder_count,
        decoder_cpus=min_cpus,
    )
