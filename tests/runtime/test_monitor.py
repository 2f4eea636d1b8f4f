"""A job's state, its stages' rates, and the timeout for workers that never get a node."""

import threading
from collections import Counter
from types import SimpleNamespace

import pytest

import zsvc
from testkit.servers import wait_until
from tests.runtime.jobs import make_image
from zsvc.errors import ZsvcError
from zsvc.runtime import driver, monitor
from zsvc.runtime.monitor import ActorCounts, Pool, WorkerMonitor
from zsvc.runtime.nodes import Node
from zsvc.runtime.stages import Stage, run_stages

READY = ActorCounts(ready=1)
UNSCHEDULED = ActorCounts(unscheduled=2)


@pytest.fixture
def job(monkeypatch):
    """A monitor with a timeout of 60 s. `job.update` advances its clock and then reports both pools' actors."""

    def update(elapsed_s, decode_counts, model_counts):
        job.now += elapsed_s
        job.monitor.update({"Decode": decode_counts, "Search": model_counts})
        return job.monitor.get_progress(0, Counter()).format_state()

    job = SimpleNamespace(now=0.0, update=update)
    monkeypatch.setattr(monitor, "time", SimpleNamespace(monotonic=lambda: job.now))
    job.monitor = WorkerMonitor("captioning", timeout_s=60)
    decode_pool = Pool(role="decode", resources={"num_cpus": 1}, remedy="raise decode_workers", timer_count=3)
    model_pool = Pool(role="model", resources={"num_gpus": 0.5, "num_cpus": 0}, remedy="raise model_workers")
    job.monitor.start_pools({"Decode": decode_pool, "Search": model_pool}, 0, Counter())
    return job


def test_only_uninterrupted_waiting_for_nodes_times_out(job):
    assert job.update(1000, ActorCounts(), ActorCounts()) == "starting"
    assert job.update(1000, READY, UNSCHEDULED) == "waiting for nodes with 0.5 GPU for a model worker"
    job.update(59, READY, UNSCHEDULED)
    for _ in range(2):
        assert job.update(1000, READY, ActorCounts(unscheduled=7, starting=1)) == "loading the models"
    for decode_counts in (READY, ActorCounts(), ActorCounts()):  # Ray ends a pool that has finished its input
        assert job.update(1000, decode_counts, ActorCounts(unscheduled=7, ready=1)) == "captioning"
    job.update(1000, UNSCHEDULED, READY)
    job.update(59, UNSCHEDULED, READY)
    job.monitor.reset_timeout()
    job.update(59, UNSCHEDULED, READY)
    with pytest.raises(ZsvcError, match=r"1 CPU for a decode worker in 0:01:00 \(worker_timeout_s=60\)"):
        job.update(1, UNSCHEDULED, READY)


@pytest.mark.parametrize(
    ("decode_s", "model_s", "expected"),
    [
        (120, 100, "decode 20% busy (up to 10.0/s), model 100% busy (up to 2.0/s); bottleneck: model, raise model_"),
        (480, 25, "decode 80% busy (up to 2.5/s), model 25% busy (up to 8.0/s); bottleneck: decode, raise decode_"),
        (120, 25, "decode 20% busy (up to 10.0/s), model 25% busy (up to 8.0/s)"),
    ],
)
def test_the_slower_stage_is_the_bottleneck_if_it_is_busy(job, decode_s, model_s, expected):
    job.update(0, ActorCounts(ready=2), ActorCounts(starting=1))
    job.update(500, ActorCounts(ready=2), READY)
    job.update(100, ActorCounts(ready=2), READY)
    progress = job.monitor.get_progress(200, Counter(decode=decode_s, model=model_s))
    assert progress.format_stages().removesuffix("workers") == expected


def test_restarted_pools_are_measured_without_the_earlier_ones(job):
    job.update(0, READY, READY)
    job.update(100, READY, READY)
    job.monitor.start_pools({"Decode": Pool(role="decode", resources={})}, 200, Counter(decode=100))
    for elapsed_s in (0, 10):
        job.now += elapsed_s
        job.monitor.update({"Decode": ActorCounts(ready=4)})
    progress = job.monitor.get_progress(240, Counter(decode=120))
    assert progress.stages == {"decode": {"workers": 4, "items_per_s": 8, "utilization": 0.5}}


def test_ray_distinguishes_an_actor_that_is_loading_from_one_without_a_node(ray_session):
    stages = [
        Stage(name="Loading", create_worker=lambda: threading.Event().wait(), actor_count=1, resources={"num_cpus": 0}),
        Stage(name="Waiting", create_worker=list, actor_count=2, resources={"num_cpus": 0, "num_gpus": 1000}),
    ]
    expected = {"Loading": ActorCounts(starting=1), "Waiting": UNSCHEDULED}
    with run_stages([[index] for index in range(3)], stages) as results:
        wait_until(lambda: results.count_actors() == expected)


def test_a_job_whose_gpu_node_never_starts_stops_with_the_reason(ray_session, tiny, tmp_path, monkeypatch):
    import ray

    if ray.cluster_resources().get("GPU"):
        pytest.skip("needs a machine without a GPU")
    monkeypatch.setattr(driver, "count_cluster_nodes", lambda: Counter([Node(cpus=2, gpus=1, memory=0)]))
    (tmp_path / "a.png").write_bytes(make_image(0))
    with pytest.raises(ZsvcError, match=r"no node had .*1 GPU for a model worker"):
        zsvc.caption_corpus(tmp_path / "a.png", tmp_path / "run", zsvc.load_settings("paper", tiny, worker_timeout_s=2))
    status = zsvc.get_status(tmp_path / "run")
    assert status["status"] == "stopped" and "1 GPU for a model worker" in status["stop_reason"]
    assert zsvc.Run.open(tmp_path / "run").info["job"]["progress"]["state"] == "waiting for nodes"
