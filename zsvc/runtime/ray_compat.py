"""Every use of Ray's private API. tests/runtime/test_ray_compat.py checks what each one assumes of Ray."""

import subprocess
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import psutil
import pyarrow as pa

from zsvc.runtime.monitor import ActorCounts

if TYPE_CHECKING:
    from ray.data import Dataset

# Even without a dashboard Ray starts its API server, which requests cloud metadata addresses although usage statistics
# are off. No option prevents that. The monitors serve only autoscaling and log forwarding.
UNUSED_HEAD_PROCESSES = ("start_api_server", "start_monitor", "start_log_monitor")
# The dashboard's agent opens ports that nothing reads. The raylet requires a substitute process that lives as long as
# it does, and waits for any port that is 0 to be reported. A shell would not do: Ctrl-C would end it, and the raylet.
NO_AGENT_OPTIONS = (
    f"--dashboard_agent_command={subprocess.list2cmdline([sys.executable, '-Sc', 'input()'])}",
    *(f"--{port}=-1" for port in ("metrics_agent_port", "metrics_export_port", "dashboard_agent_listen_port")),
)
DOWNLOADS_NAMESPACE = "zsvc-downloads"


@contextmanager
def _replace_attributes(owner: object, **values: Any) -> Iterator[None]:
    originals = {name: getattr(owner, name) for name in values}
    for name, value in values.items():
        setattr(owner, name, value)
    try:
        yield
    finally:
        for name, value in originals.items():
            setattr(owner, name, value)


class _NullActorHandle:
    """`handle.method.remote(...)` does nothing."""

    def __getattr__(self, _: str) -> _NullActorHandle:
        return self

    def remote(self, *_: object) -> None:
        pass


class _FixedClusterAutoscaler:
    """Ray Data's `ClusterAutoscaler` for a cluster that cannot grow. Ray's own starts an actor to coordinate jobs."""

    def __init__(self, *_: object, **__: object) -> None:
        import ray.data

        self._resources = ray.data.ExecutionResources.from_resource_dict(ray.cluster_resources())

    def get_total_resources(self) -> Any:
        return self._resources

    def try_trigger_scaling(self) -> None:
        pass

    def on_executor_shutdown(self) -> None:
        pass


@contextmanager
def isolate_embedded_ray() -> Iterator[None]:
    """A Ray that starts in this block listens only on loopback, makes no requests, and runs no dashboard services.

    Ray Data also starts none of its three helper actors, each of which takes over a CPU-second to import Ray Data.
    """
    from ray._private import node, ray_constants, services
    from ray.data._internal import stats
    from ray.data._internal.execution import streaming_executor
    from ray.data._internal.execution.operators import actor_pool_map_operator

    start_ray_process = services.start_ray_process

    def start_without_agent(command: list[str], process_type: str, **options: Any) -> Any:
        if process_type == ray_constants.PROCESS_TYPE_RAYLET:
            command = [*command, *NO_AGENT_OPTIONS]
        return start_ray_process(command, process_type, **options)

    with (
        # Ray reads these two from the environment on import, which may have happened already.
        _replace_attributes(ray_constants, ENABLE_RAY_CLUSTER=False, RAY_ENABLE_UV_RUN_RUNTIME_ENV=False),
        _replace_attributes(node.Node, **dict.fromkeys(UNUSED_HEAD_PROCESSES, lambda *_, **__: None)),
        _replace_attributes(services, start_ray_process=start_without_agent),
        _replace_attributes(stats, get_or_create_stats_actor=_NullActorHandle),  # it reports to the agent
        _replace_attributes(streaming_executor, create_cluster_autoscaler=_FixedClusterAutoscaler),
        _replace_attributes(  # on a single node, an actor's location never changes
            actor_pool_map_operator,
            get_or_create_actor_location_tracker=_NullActorHandle,
            get_actor_locations=lambda _: {},
        ),
    ):
        yield


def is_head_process() -> bool:
    """Whether this process started the connected Ray, which therefore has no autoscaler."""
    from ray._private import worker

    return getattr(worker._global_node, "head", False)


def remove_placement_group_cleaner(trainer_class: Any) -> Any:
    """The cleaner queries an API server, which an embedded Ray lacks, and could reach another cluster's."""

    class EmbeddedTrainer(trainer_class):
        def _create_default_callbacks(self) -> list[Any]:
            callbacks = super()._create_default_callbacks()
            return [callback for callback in callbacks if type(callback).__name__ != "PlacementGroupCleanerCallback"]

    return EmbeddedTrainer


def find_local_raylet() -> psutil.Process | None:
    """The raylet that this driver is connected to. None if it is not visible, as from another container."""
    from ray._private import worker

    argument = f"--raylet_socket_name={getattr(worker._global_node, 'raylet_socket_name', None)}"
    processes = psutil.process_iter(["cmdline"])
    return next((process for process in processes if argument in (process.info["cmdline"] or ())), None)


@contextmanager
def mark_actor_downloading() -> Iterator[None]:
    """For `count_actors`. An actor cannot be called until its constructor returns, so it uses Ray's key-value store."""
    import ray
    from ray.experimental import internal_kv

    actor_id = str(ray.get_runtime_context().get_actor_id())
    internal_kv._internal_kv_put(actor_id, b"", namespace=DOWNLOADS_NAMESPACE)
    try:
        yield
    finally:
        internal_kv._internal_kv_del(actor_id, namespace=DOWNLOADS_NAMESPACE)


def count_actors(stage_names: Iterable[str]) -> dict[str, ActorCounts]:
    """This driver's actors, by stage name. Ray's public state API needs a dashboard."""
    import ray
    from ray._private import state
    from ray.experimental import internal_kv

    downloading_ids = internal_kv._internal_kv_list("", namespace=DOWNLOADS_NAMESPACE)
    actors = state.actors(job_id=ray.JobID.from_hex(ray.get_runtime_context().get_job_id())).values()
    actor_counts = {}
    for name in stage_names:
        counts: Counter[str] = Counter()
        for actor in actors:
            if f"({name})" not in actor["ActorClassName"] or actor["State"] == "DEAD":
                continue
            if actor["State"] == "ALIVE":
                counts["ready"] += 1
            elif actor["Address"]["Port"]:  # a node has started a process for it
                counts["downloading" if actor["ActorID"].encode() in downloading_ids else "starting"] += 1
            else:
                counts["unscheduled"] += 1
        actor_counts[name] = ActorCounts(**counts)
    return actor_counts


def read_kuberay_autoscaler_config(namespace: str, cluster_name: str) -> Mapping[str, Any]:
    """Empty for a cluster that does not autoscale."""
    from ray.autoscaler._private.kuberay import autoscaling_config, node_provider

    cluster = node_provider.KubernetesHttpApiClient(namespace).get(f"rayclusters/{cluster_name}")
    if not cluster["spec"].get("enableInTreeAutoscaling"):
        return {}
    return autoscaling_config._derive_autoscaling_config_from_ray_cr(cluster)


class CancellableExecution:
    """Executes a dataset. Unlike Ray's public iterators, another thread can cancel it while it waits for a block."""

    def __init__(self, dataset: Dataset) -> None:
        self._executor: Any = dataset._create_executor()
        self._outputs: Any = dataset._build_bundle_iterator(self._executor)
        self._is_cancelled = False

    def __iter__(self) -> Iterator[pa.Table]:
        import ray

        for output in self._outputs:
            if self._is_cancelled:  # after `ray.shutdown`, `ray.get` would start another Ray
                return
            yield from ray.get(list(output.block_refs))
            for records in self.get_block_statistics():  # Ray would keep one for every block until the end
                del records[:-1]

    def get_block_statistics(self) -> list[list[Any]]:
        return [records for operator in self._executor._topology for records in operator.get_stats().values()]

    def cancel(self) -> None:
        self._is_cancelled = True
        self._executor.shutdown(force=True)
