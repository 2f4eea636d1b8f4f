"""A program that starts a Ray node for each line of options that it reads, and prints the raylet's process id.

The first is the head. `ray start` cannot add a node without leaving loopback; Ray's own test cluster can.
"""

import json
import sys

from ray.cluster_utils import Cluster

cluster = Cluster()
for line in sys.stdin:
    node = cluster.add_node(object_store_memory=500_000_000, **json.loads(line))
    print("raylet", node.all_processes["raylet"][0].process.pid, flush=True)
