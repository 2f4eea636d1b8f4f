"""What `ray_compat` assumes of Ray's private API. KubeRay's part is in test_cluster_files.py."""

import ipaddress
import os
import threading
from contextlib import suppress

import psutil
import pyarrow as pa
import pytest

from testkit.servers import wait_until
from tests.runtime.jobs import find_descendants
from zsvc.runtime import ray_compat

pytestmark = pytest.mark.usefixtures("ray_session")


def test_the_embedded_ray_runs_no_dashboard_services_and_listens_only_on_loopback():
    import ray.data

    class Identity:
        def __call__(self, batch):
            return batch

    assert ray.data.from_blocks([pa.table({"x": [1]})]).map_batches(Identity).take_all() == [{"x": 1}]
    assert find_descendants(os.getpid(), "gcs_server") and ray_compat.is_head_process()
    helper_actors = ("_StatsActor", "_AutoscalingCoordinatorActor", "ActorLocationTracker")
    for program in ("dashboard.py", "monitor.py", "dashboard/agent.py", *helper_actors):
        matches = find_descendants(os.getpid(), program)
        assert [process for process in matches if process.name() != "raylet"] == []  # its options name the agent
    addresses = set()
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            addresses |= {connection.laddr.ip for connection in process.net_connections()}
    assert addresses and all(ipaddress.ip_address(ip.removeprefix("::ffff:")).is_loopback for ip in addresses)


def test_an_execution_keeps_few_block_statistics_and_is_cancelled_while_it_waits():
    import ray.data

    def hang_on_last_block(table):
        if table["x"][0].as_py() == 19:
            threading.Event().wait()
        return table

    dataset = ray.data.from_blocks([pa.table({"x": [x]}) for x in range(20)])
    execution = ray_compat.CancellableExecution(dataset.map_batches(hang_on_last_block, batch_format="pyarrow"))
    blocks = []

    def consume_blocks():
        with suppress(Exception):
            for block in execution:
                blocks.append(block)

    consumer = threading.Thread(target=consume_blocks, daemon=True)
    consumer.start()
    wait_until(lambda: len(blocks) == 19)
    wait_until(lambda: max(map(len, execution.get_block_statistics())) == 1, timeout_s=30)
    execution.cancel()
    consumer.join(60)
    assert not consumer.is_alive()
    wait_until(lambda: not find_descendants(os.getpid(), "hang_on_last_block"), timeout_s=60)
