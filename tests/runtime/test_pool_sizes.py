from collections import Counter

import pytest

from zsvc import load_settings
from zsvc.runtime.nodes import Node
from zsvc.runtime.resources import estimate_decode_s, estimate_gpu_rate, plan_pools

CPU_NODE = Node(64, 0, 0)
GPU_NODE = Node(16, 1, 0)
PRESETS = ("fast", "default", "paper")


@pytest.mark.parametrize("preset", PRESETS)
def test_decoders_just_outpace_the_gpus_where_the_cores_allow(preset):
    settings = load_settings(preset)
    plan = plan_pools(settings, 10**6, Counter({GPU_NODE: 2, CPU_NODE: 20}))
    decode_rate = plan.decoder_count / estimate_decode_s(settings)
    assert plan.model_count == 2
    assert 1 <= round(decode_rate / (2 * estimate_gpu_rate(settings)), 3) < 1.1


def test_a_faster_preset_gets_more_decoders():
    nodes = Counter({GPU_NODE: 1, CPU_NODE: 20})
    fast, default, paper = (plan_pools(load_settings(preset), 10**6, nodes).decoder_count for preset in PRESETS)
    assert fast > default > paper


@pytest.mark.parametrize("preset", PRESETS)
def test_eight_clips_get_one_gpu(preset):
    plan = plan_pools(load_settings(preset), 8, Counter({Node(96, 8, 0): 4}))
    assert (plan.model_count, plan.decoder_count) == (1, 8)


def test_decoders_need_no_gpu_node_beyond_those_of_the_models():
    plan = plan_pools(load_settings("fast", model_workers=2), 10**6, Counter({GPU_NODE: 64}))
    assert GPU_NODE.cpus < plan.decoder_count * plan.decoder_cpus < 2 * GPU_NODE.cpus
