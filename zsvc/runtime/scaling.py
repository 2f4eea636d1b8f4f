"""How many items the pools are sized for, and when larger pools are worth a restart. It does not import Ray."""

import math
import time
from collections import Counter
from collections.abc import Callable, Iterable

from zsvc.corpus import read_shard
from zsvc.errors import ItemError
from zsvc.runtime.messages import Source
from zsvc.runtime.monitor import JobProgress
from zsvc.runtime.nodes import Node, count_resources
from zsvc.runtime.resources import PoolPlan

ITEMS_PER_SHARD = 1000  # assumed of a shard that was not counted
MAX_COUNTED_ITEMS = 64
MAX_COUNTED_BYTES = 256 * 2**20
NODE_CHECK_INTERVAL_S = 10.0
RESTART_COST_FACTOR = 2  # times the pools' start-up: the items in flight are lost too
MIN_MEASUREMENT_S = 30.0
SATURATED_UTILIZATION = 0.85  # decoders that outpace the model spend more of their time waiting for it
DECODER_HEADROOM = 1.25


def estimate_shard_items(shards: Iterable[Source], shard_count: int) -> int:
    """Counts the first few items, so that a small input does not get the pools of a large one."""
    item_count = 0
    byte_count = 0
    for index, shard in enumerate(shards):
        try:
            for item in read_shard(shard.uris[0], MAX_COUNTED_BYTES):
                item_count += 1
                byte_count += MAX_COUNTED_BYTES if item.error else sum(map(len, item.media))
                if item_count > MAX_COUNTED_ITEMS or byte_count >= MAX_COUNTED_BYTES:
                    return item_count + (shard_count - index) * ITEMS_PER_SHARD
        except ItemError:  # a worker reports it
            return item_count + (shard_count - index) * ITEMS_PER_SHARD
    return item_count


def estimate_speedup(plan: PoolPlan, new_plan: PoolPlan, bottleneck: str | None) -> float:
    """`bottleneck` is a pool's role. Without one, it may be either pool."""
    if plan.device != new_plan.device:
        return math.inf  # the cluster's first GPU has joined
    ratios = {
        "decode": new_plan.decoder_count / plan.decoder_count,
        "model": new_plan.model_count * (new_plan.thread_count or 1) / (plan.model_count * (plan.thread_count or 1)),
    }
    return ratios[bottleneck] if bottleneck else max(ratios.values())


class PoolScaler:
    """Decides, for one execution, whether to restart it with larger pools. Ray Data's pools here have a fixed size.

    `plan` was made for `nodes` when `done_count` items were complete. `count_nodes` returns the cluster's nodes now.
    """

    def __init__(
        self, plan: PoolPlan, nodes: Counter[Node], done_count: int, count_nodes: Callable[[], Counter[Node]]
    ) -> None:
        self._plan = plan
        self._planned_nodes = nodes
        self._initial_done_count = done_count
        self._count_nodes = count_nodes
        self._start_time = time.monotonic()
        self._check_time = self._start_time
        self._previous_nodes = nodes
        self._ready_time: float | None = None

    def mark_ready(self) -> None:
        """Called while every pool has a ready actor."""
        self._ready_time = self._ready_time or time.monotonic()

    def find_larger_cluster(self) -> Counter[Node] | None:
        """The nodes, once more have joined and two checks agree, so that nodes that join together cost one restart."""
        if time.monotonic() - self._check_time < NODE_CHECK_INTERVAL_S:
            return None
        self._check_time = time.monotonic()
        nodes = self._count_nodes()
        is_stable = nodes == self._previous_nodes
        self._previous_nodes = nodes
        return nodes if is_stable and count_resources(nodes) > count_resources(self._planned_nodes) else None

    def count_required_decoders(self, progress: JobProgress) -> int:
        """How many decoders would outpace the model, by the stages' measured rates. 0 unless they are saturated."""
        if self._ready_time is None or time.monotonic() - self._ready_time < MIN_MEASUREMENT_S:
            return 0
        if not progress.stages.keys() >= {"decode", "model"}:
            return 0
        decode = progress.stages["decode"]
        if decode["workers"] < self._plan.decoder_count or decode["utilization"] < SATURATED_UTILIZATION:
            return 0
        # A model that waits for frames runs small batches, so its rate is underestimated: the pool at least doubles.
        factor = max(2, DECODER_HEADROOM * progress.stages["model"]["items_per_s"] / decode["items_per_s"])
        return math.ceil(factor * self._plan.decoder_count)

    def is_restart_faster(
        self, new_plan: PoolPlan, bottleneck: str | None, done_count: int, pending_count: int
    ) -> bool:
        speedup = estimate_speedup(self._plan, new_plan, bottleneck)
        if speedup <= 1:
            return False
        if self._ready_time is None or done_count == self._initial_done_count:
            return True
        item_s = (time.monotonic() - self._ready_time) / (done_count - self._initial_done_count)
        saved_s = pending_count * item_s * (1 - 1 / speedup)
        return saved_s > RESTART_COST_FACTOR * (self._ready_time - self._start_time)
