from collections import Counter
from itertools import product

import pytest

from zsvc.errors import ZsvcError
from zsvc.runtime.nodes import Node
from zsvc.runtime.resources import plan_pools
from zsvc.settings import Settings

GB = 2**30
HEAD = Node(0, 0, 4 * GB)


@pytest.fixture(autouse=True)
def no_thread_limit(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)


def make_plan(nodes, item_count=None, **settings):
    return plan_pools(Settings(**settings), item_count, Counter(nodes))


@pytest.mark.parametrize(
    ("nodes", "model_count", "thread_count"),
    [
        ({Node(1, 0, 2 * GB): 1}, 1, 1),
        ({Node(2, 0, 16 * GB): 1}, 1, 2),
        ({Node(12, 0, 64 * GB): 1}, 1, 12),
        ({Node(64, 0, 128 * GB): 1}, 8, 8),
        ({Node(64, 0, 11 * GB): 1}, 2, 32),
        ({HEAD: 1, Node(2, 0, 8 * GB): 1, Node(16, 0, 32 * GB): 10}, 20, 8),
    ],
)
def test_cpu_actors_get_about_eight_cores_as_memory_allows(nodes, model_count, thread_count):
    plan = make_plan(nodes)
    assert (plan.device, plan.model_count, plan.thread_count) == ("cpu", model_count, thread_count)


def test_pools_always_fit_and_leave_a_whole_cpu_free():
    for cpus, gpus, count, workers in product([1, 2, 3, 4, 8, 17, 96], [0, 1, 4], [1, 3], [None, 1, 5]):
        plan = make_plan({Node(cpus, gpus, 512 * GB): count}, model_workers=workers, decode_workers=workers)
        requested_cpus = plan.model_count * plan.model_resources["num_cpus"] + plan.decoder_count * plan.decoder_cpus
        assert requested_cpus <= cpus * count - 1 and plan.model_resources["num_cpus"] <= cpus
        assert plan.model_count * plan.model_resources.get("num_gpus", 0) <= gpus * count


def test_model_workers_beyond_the_gpu_count_get_fractions():
    fractions = [
        make_plan({Node(32, 2, 0): 1}, model_workers=count).model_resources["num_gpus"] for count in (None, 2, 3, 6, 16)
    ]
    assert fractions == [1, 1, 0.5, 0.333, 0.125]


def test_a_cluster_scales_up_only_for_enough_items():
    nodes = {HEAD: 1, Node(16, 1, 0): 64, Node(32, 0, 0): 20}
    assert [make_plan(nodes, item_count).model_count for item_count in (1, 8, 100, 5000, 10**6)] == [1, 1, 1, 8, 64]
    assert make_plan(nodes, device="cpu").device == "cpu"


def test_a_faster_job_has_larger_bundles_but_no_more_segments_in_flight_for_each_gpu():
    plans = [make_plan({Node(16, 1, 64 * GB): node_count}) for node_count in (1, 64)]
    assert plans[0].bundle_size < plans[1].bundle_size
    assert len({plan.bundle_size * plan.concurrent_calls for plan in plans}) == 1


def test_enough_calls_overlap_to_fill_the_batch_twice():
    for gpus, batch_size in product([0, 1], [1, 7, 200]):
        plan = make_plan({Node(8, gpus, 64 * GB): 1}, batch_size=batch_size)
        assert plan.concurrent_calls * plan.bundle_size >= 2 * batch_size


@pytest.mark.parametrize(
    ("nodes", "settings", "reason"),
    [
        ({Node(8, 0, GB): 4}, {"device": "cuda"}, "needs a GPU"),
        ({Node(8, 2, GB): 1}, {"model_workers": 17}, "over 8 a GPU; the cluster can have 2"),
        ({HEAD: 1}, {}, "no CPUs"),
    ],
)
def test_resources_that_a_cluster_cannot_get_are_refused(nodes, settings, reason):
    with pytest.raises(ZsvcError, match=reason):
        make_plan(nodes, **settings)
