"""The size of a job's pools as its input and its cluster turn out, and what it reports meanwhile."""

import logging
import re
from collections import Counter
from itertools import chain, repeat
from types import SimpleNamespace

import pytest

from tests.runtime.simulation import write_media
from zsvc import Settings
from zsvc.corpus.shards import write_shard
from zsvc.runtime import driver, scaling
from zsvc.runtime.monitor import JobProgress, WorkerMonitor
from zsvc.runtime.nodes import Node
from zsvc.runtime.resources import plan_pools
from zsvc.runtime.run_manifest import format_summary
from zsvc.runtime.scaling import PoolScaler

CPU_NODE = Node(8, 0, 0)
GPU_NODE = Node(16, 1, 0)


@pytest.fixture
def simulation(simulation, media, monkeypatch, caplog):
    monkeypatch.setattr(logging.getLogger("zsvc"), "propagate", True)
    caplog.set_level(logging.INFO, "zsvc")
    return simulation


def list_model_counts(caplog):
    return [int(count) for count in re.findall(r"Starting (\d+) model", caplog.text)]


def test_a_node_that_joins_gets_workers_and_each_item_is_stored_once(simulation, tmp_path, monkeypatch, caplog):
    node_counts = chain([1, 1, 1, 2], repeat(3))
    monkeypatch.setattr(driver, "count_cluster_nodes", lambda: Counter({CPU_NODE: next(node_counts)}))
    monkeypatch.setattr(driver, "MONITOR_INTERVAL_S", 0)
    monkeypatch.setattr(scaling, "NODE_CHECK_INTERVAL_S", 0)
    monkeypatch.setattr(scaling, "RESTART_COST_FACTOR", 0)
    for index in range(30):
        (tmp_path / f"media/{index}.mp4").write_text(f"{index} 2")
    simulation.run_job(tmp_path / "media")
    assert list_model_counts(caplog) == [1, 3]
    assert simulation.read_captions() == {f"{index}.mp4": [f"{index} 0 0", f"{index} 1 0"] for index in range(30)}


@pytest.mark.parametrize(
    ("new_nodes", "bottleneck", "pending_count", "expected"),
    [
        ({CPU_NODE: 2}, "model", 410, True),  # it saves 205 s
        ({CPU_NODE: 2}, "model", 390, False),
        ({CPU_NODE: 2}, "decode", 10**6, False),  # two model workers share one decoder
        ({CPU_NODE: 1, GPU_NODE: 1}, "model", 210, True),
    ],
)
def test_pools_restart_only_to_save_twice_their_start_up(new_nodes, bottleneck, pending_count, expected, monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(scaling, "time", SimpleNamespace(monotonic=lambda: clock.now))
    nodes = Counter([CPU_NODE])
    scaler = PoolScaler(plan_pools(Settings(), None, nodes), nodes, 0, Counter)
    clock.now = 100
    scaler.mark_ready()
    clock.now = 150  # an item a second
    new_plan = plan_pools(Settings(), pending_count, Counter(new_nodes))
    assert scaler.is_restart_faster(new_plan, bottleneck, 50, pending_count) is expected


def make_progress(decoder_count, decode_utilization, model_utilization):
    """Of a job that completes an item a second."""
    stages = {
        "decode": {"workers": decoder_count, "utilization": decode_utilization, "items_per_s": 1 / decode_utilization},
        "model": {"workers": 1, "utilization": model_utilization, "items_per_s": 1 / model_utilization},
    }
    return JobProgress(state="captioning", stages=stages)


@pytest.mark.parametrize(
    ("elapsed_s", "progress", "expected"),
    [
        (30, make_progress(20, 1.0, 0.25), 100),
        (30, make_progress(20, 1.0, 1.0), 40),  # a model with small batches is never idle
        (29, make_progress(20, 1.0, 0.25), 0),
        (30, make_progress(20, 0.8, 1.0), 0),
        (30, make_progress(19, 1.0, 0.25), 0),  # a decoder still waits for a node
        (30, JobProgress(), 0),
    ],
)
def test_saturated_decoders_are_sized_by_the_measured_rates(elapsed_s, progress, expected, monkeypatch):
    clock = SimpleNamespace(now=1.0)
    monkeypatch.setattr(scaling, "time", SimpleNamespace(monotonic=lambda: clock.now))
    nodes = Counter([Node(128, 1, 0)])
    scaler = PoolScaler(plan_pools(Settings(method="published"), None, nodes), nodes, 0, Counter)
    scaler.mark_ready()
    clock.now += elapsed_s
    assert scaler.count_required_decoders(progress) == expected


@pytest.mark.parametrize(
    ("node", "settings", "expected_counts"),
    [(GPU_NODE, {}, [12, 14]), (CPU_NODE, {}, [1, 3, 4]), (GPU_NODE, {"decode_workers": 2}, [2])],
)
def test_saturated_decoders_get_the_free_cpus(simulation, media, monkeypatch, caplog, node, settings, expected_counts):
    def list_decoder_counts():
        return [int(count) for count in re.findall(r"(\d+) decode workers", caplog.text)]

    monkeypatch.setattr(WorkerMonitor, "get_progress", lambda *_: make_progress(list_decoder_counts()[-1], 1.0, 0.5))
    monkeypatch.setattr(driver, "count_cluster_nodes", lambda: Counter([node]))
    monkeypatch.setattr(driver, "MONITOR_INTERVAL_S", 0)
    monkeypatch.setattr(scaling, "MIN_MEASUREMENT_S", 0)
    monkeypatch.setattr(scaling, "RESTART_COST_FACTOR", 0)
    write_media(media, {f"{index}.mp4": f"{index} 1" for index in range(60)})
    simulation.run_job(media, **settings)
    assert list_decoder_counts() == expected_counts
    assert simulation.read_captions() == {f"{index}.mp4": [f"{index} 0 0"] for index in range(60)}


@pytest.mark.parametrize(("shard_size", "expected_gpu_count"), [(4, 1), (40, 8)])
def test_a_few_clips_in_shards_get_one_gpu(simulation, tmp_path, monkeypatch, caplog, shard_size, expected_gpu_count):
    monkeypatch.setattr(driver, "count_cluster_nodes", lambda: Counter({GPU_NODE: 8}))
    for shard in range(2):
        samples = [(f"{shard}-{index}", {"mp4": b"text 1"}) for index in range(shard_size)]
        write_shard(f"{tmp_path}/media/{shard}.tar", samples)
    simulation.run_job(tmp_path / "media")
    assert list_model_counts(caplog) == [expected_gpu_count]


def test_a_finished_job_of_one_item_says_so(simulation, tmp_path, caplog):
    (tmp_path / "media/a.mp4").write_text("blank 1")
    run = simulation.run_job(tmp_path / "media")
    assert caplog.messages[0] == "Found 1 item."
    assert caplog.messages[-1].startswith("Captioned 1 of 1, ") and "loading" not in caplog.messages[-1]
    assert "Captioned 1 of 1 item, 0 failed" in format_summary(run)
