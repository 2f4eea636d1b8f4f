"""The nodes that a cluster has, and those that its autoscaler may add."""

import os
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from zsvc.runtime import ray_compat

NAMESPACE_FILE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
MAX_GROUP_SIZE = 256  # KubeRay's default for maxReplicas is 2**31 - 1


class Node(NamedTuple):
    cpus: int
    gpus: int
    memory: float  # bytes; 0 when unknown

    @classmethod
    def from_resources(cls, resources: Mapping[str, float]) -> Node:
        return cls(int(resources.get("CPU", 0)), int(resources.get("GPU", 0)), resources.get("memory", 0))


def count_resources(nodes: Counter[Node]) -> tuple[int, int]:
    """The number of GPUs and the number of CPUs."""
    gpu_count = sum(node.gpus * count for node, count in nodes.items())
    cpu_count = sum(node.cpus * count for node, count in nodes.items())
    return gpu_count, cpu_count


def count_cluster_nodes() -> Counter[Node]:
    """How many nodes of each type the connected cluster has, or may have if it autoscales."""
    import ray

    live_nodes = Counter(Node.from_resources(node["Resources"]) for node in ray.nodes() if node["Alive"])
    if ray_compat.is_head_process():
        return live_nodes
    return max(live_nodes, count_max_nodes(read_autoscaler_config()), key=count_resources)


def count_max_nodes(config: Mapping[str, Any]) -> Counter[Node]:
    """The nodes of a cluster that has scaled up to the limits in its autoscaler's `config`."""
    nodes: Counter[Node] = Counter()
    cluster_limit = min(config.get("max_workers", MAX_GROUP_SIZE), MAX_GROUP_SIZE)
    for name, group in config.get("available_node_types", {}).items():
        node = Node.from_resources(group.get("resources", {}))
        nodes[node] += min(group.get("max_workers", MAX_GROUP_SIZE), cluster_limit)
        if name == config.get("head_node_type"):
            nodes[node] += 1
    return +nodes


def read_autoscaler_config() -> Mapping[str, Any]:
    """Ray's autoscalers do not publish their limits, so read their configuration. Jobs run on the head, which can."""
    bootstrap_path = Path("~/ray_bootstrap_config.yaml").expanduser()  # written by `ray up`
    if bootstrap_path.exists() and (config := yaml.safe_load(bootstrap_path.read_bytes())):
        return config
    if "RAY_CLUSTER_NAME" not in os.environ:  # set by KubeRay
        return {}
    try:
        namespace = os.getenv("RAY_CLUSTER_NAMESPACE") or NAMESPACE_FILE.read_text()
        return ray_compat.read_kuberay_autoscaler_config(namespace, os.environ["RAY_CLUSTER_NAME"])
    except OSError:  # KubeRay lets the head read its cluster only when that autoscales
        return {}
