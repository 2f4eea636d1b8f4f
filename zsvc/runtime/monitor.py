"""Derives a job's state, its stages' rates and its bottleneck from its workers. It does not import Ray."""

import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from zsvc.errors import ZsvcError
from zsvc.runtime.progress import MIN_ITEMS_FOR_RATE, format_duration

STARTING = "starting"
WAITING = "waiting for nodes"
DOWNLOADING = "downloading the models"
LOADING = "loading the models"
MIN_BOTTLENECK_UTILIZATION = 0.7  # below it in every stage, the driver or the store limits the rate


class ActorCounts(NamedTuple):
    """A pool's live actors. All counts are 0 before it starts and after it has finished."""

    unscheduled: int = 0  # no node has been assigned
    downloading: int = 0  # on a node, fetching a model from the hub
    starting: int = 0  # on a node, creating the worker
    ready: int = 0


@dataclass(frozen=True, kw_only=True)
class Pool:
    role: str  # "decode" or "model"
    resources: Mapping[str, Any]  # what each actor requests from Ray
    remedy: str | None = None  # what to change when it is the bottleneck
    timer_count: int = 1  # how many seconds a fully busy actor reports in each second


@dataclass(frozen=True, kw_only=True)
class JobProgress:
    """Stored as `job.progress` in run.json."""

    state: str = STARTING
    waiting_for: str | None = None
    # By role: `workers`, `items_per_s` if they never waited, and `utilization` from 0 to 1.
    stages: dict[str, dict[str, float]] = field(default_factory=dict)
    bottleneck: str | None = None  # a role
    remedy: str | None = None

    def format_state(self) -> str:
        return f"{self.state} with {self.waiting_for}" if self.waiting_for else self.state

    def format_stages(self) -> str:
        """Empty until the rates are known."""
        text = ", ".join(
            f"{role} {stage['utilization']:.0%} busy (up to {_format_rate(stage['items_per_s'])})"
            for role, stage in self.stages.items()
        )
        return f"{text}; bottleneck: {self.bottleneck}, {self.remedy}" if self.bottleneck else text


def _format_rate(items_per_s: float) -> str:
    return f"{items_per_s:,.1f}/s" if items_per_s >= 1 else f"{items_per_s:.2g}/s"


def _format_request(pool: Pool) -> str:
    amounts = {
        "GPU": pool.resources.get("num_gpus", 0),
        "CPU": pool.resources.get("num_cpus", 0),
        "GB of memory": pool.resources.get("memory", 0) / 2**30,
    }
    request = " and ".join(f"{amount:g} {unit}" for unit, amount in amounts.items() if amount)
    return f"{request or 'room'} for a {pool.role} worker"


class WorkerMonitor:
    """`working_state` names the state in which every pool has a ready actor, such as "captioning"."""

    def __init__(self, working_state: str, timeout_s: float) -> None:
        self._working_state = working_state
        self._timeout_s = timeout_s
        self._pools: dict[str, Pool] = {}  # by stage name
        self._state = STARTING
        self._waiting_for: str | None = None
        self._waiting_s = 0.0
        self._update_time = time.monotonic()
        self._worker_counts: dict[str, int] = {}  # by role: the latest number of ready actors that was not 0
        self._available_s: dict[str, float] = {}  # by role: the working time, summed over ready actors
        self._initial_done_count = 0
        self._initial_busy_s: Counter[str] = Counter()

    def start_pools(self, pools: dict[str, Pool], done_count: int, busy_s: Counter[str]) -> None:
        """`pools` is by stage name. The totals so far, as for `get_progress`, do not count toward their rates."""
        self._pools = pools
        self._initial_done_count = done_count
        self._initial_busy_s = busy_s
        self._available_s.clear()
        self._state = STARTING
        self._waiting_for = None

    def reset_timeout(self) -> None:
        """Called when results arrive: one pool may still have work while another has lost its nodes."""
        self._waiting_s = 0.0
        if self._state != WAITING:  # a short job may produce all its results between two updates
            self._state = self._working_state

    def update(self, actor_counts: Mapping[str, ActorCounts]) -> None:
        """`actor_counts` is by stage name. Raises once a pool has had no actor on any node for `timeout_s`."""
        now = time.monotonic()
        elapsed_s = now - self._update_time
        self._update_time = now
        self._waiting_s = self._waiting_s + elapsed_s if self._state == WAITING else 0.0
        if self._state == self._working_state:
            for role, count in self._worker_counts.items():
                self._available_s[role] = self._available_s.get(role, 0.0) + count * elapsed_s

        requests = []
        startup_states = set()
        for name, counts in actor_counts.items():
            if counts.ready:
                self._worker_counts[self._pools[name].role] = counts.ready
            elif counts.starting:
                startup_states.add(LOADING)
            elif counts.downloading:
                startup_states.add(DOWNLOADING)
            elif counts.unscheduled:
                requests.append(_format_request(self._pools[name]))
        self._waiting_for = ", and ".join(requests) or None
        if requests:
            self._state = WAITING
        elif startup_states:
            self._state = DOWNLOADING if DOWNLOADING in startup_states else LOADING
        elif any(counts.ready for counts in actor_counts.values()):
            self._state = self._working_state

        if requests and self._waiting_s >= self._timeout_s:
            raise ZsvcError(
                f"no node had {self._waiting_for} in {format_duration(self._waiting_s)} "
                f"(worker_timeout_s={self._timeout_s:g}). `ray status` shows whether other jobs hold the resources or "
                "the autoscaler cannot start nodes. The same command resumes."
            )

    def get_progress(self, done_count: int, busy_s: Counter[str]) -> JobProgress:
        """`done_count` is the number of items that this job completed; `busy_s` is by role, summed over actors."""
        stages: dict[str, dict[str, float]] = {}
        remedies = {}
        done_count -= self._initial_done_count
        busy_s = busy_s - self._initial_busy_s
        for pool in self._pools.values():
            available_s = self._available_s.get(pool.role)
            actor_busy_s = busy_s[pool.role] / pool.timer_count
            if done_count >= MIN_ITEMS_FOR_RATE and available_s and actor_busy_s:
                worker_count = self._worker_counts[pool.role]
                remedies[pool.role] = pool.remedy
                stages[pool.role] = {
                    "workers": worker_count,
                    "items_per_s": round(worker_count * done_count / actor_busy_s, 5),
                    "utilization": round(min(1.0, actor_busy_s / available_s), 3),
                }
        bottleneck = min(stages, key=lambda role: stages[role]["items_per_s"], default=None)
        if bottleneck and stages[bottleneck]["utilization"] < MIN_BOTTLENECK_UTILIZATION:
            bottleneck = None
        return JobProgress(
            state=self._state,
            waiting_for=self._waiting_for,
            stages=stages,
            bottleneck=bottleneck,
            remedy=remedies[bottleneck] if bottleneck else None,
        )
