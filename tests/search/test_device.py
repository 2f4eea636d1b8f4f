"""The GPU code path, on a simulated device."""

import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import torch
from transformers import GPT2Config

from testkit.random_models import RandomModels
from tests.pretend_device import DEVICE, pretend_device
from zsvc import load_settings
from zsvc.models.cuda_graphs import GraphedFunction, round_up_to_bucket
from zsvc.search.engine import Engine
from zsvc.search.methods import build_method
from zsvc.search.state import SearchRequest

CPU = torch.device("cpu")
MODELS = RandomModels(
    GPT2Config(vocab_size=600, n_embd=32, n_layer=2, n_head=2),
    {
        "embed_dim": 32,
        "vision_cfg": {"image_size": 32, "patch_size": 16, "layers": 1, "width": 64},
        "text_cfg": {"context_length": 77, "vocab_size": 600, "layers": 2, "width": 32, "heads": 2},
    },
)


def build_engine(preset, device, precision="bfloat16", **overrides):
    defaults = {"candidates": 12, "sentences": 2, "max_tokens": 6, "batch_size": 3}
    settings = load_settings(preset, **defaults | overrides)
    model = MODELS.build_language_model(device, precision)
    return Engine(build_method(settings, model, MODELS.build_clip(device, precision)), settings, device)


def make_requests(engine, count):
    frames = np.random.default_rng(0).integers(256, size=(count + 3, 32, 32, 3), dtype=np.uint8)
    clip = engine.method.scorer.clip
    return [
        SearchRequest(str(index), clip.embed_frames(frames[index : index + 1 + index % 3])) for index in range(count)
    ]


def run_engine(engine, request_count):
    return [sentence for result in engine.run(make_requests(engine, request_count)) for sentence in result.sentences]


@pytest.mark.parametrize(
    ("preset", "overrides"),
    [("paper", {}), ("paper", {"recompute_context": False}), ("zerocap", {"zerocap_steps": 1}), ("magic", {})],
    ids=str,
)
def test_each_method_generates_the_same_sentences_on_the_device_as_on_the_cpu(preset, overrides):
    expected = run_engine(build_engine(preset, CPU, "float32", **overrides), 4)
    with pretend_device():
        actual = run_engine(build_engine(preset, DEVICE, "float32", **overrides), 4)
    assert actual == [pytest.approx(sentence, abs=1e-4) for sentence in expected]


def test_the_simulated_device_rejects_mixed_tensors_and_counts_synchronizations():
    with pretend_device() as event_counts:
        tensor = torch.ones(2, device=DEVICE)
        with pytest.raises(RuntimeError, match="both the host and the device"):
            tensor + torch.ones(2)
        assert tensor.sum().item() == 2
        assert tensor.tolist() == [1, 1]
        assert event_counts.total() == 2


def test_a_published_step_waits_once_and_its_graphed_functions_never_involve_the_host(monkeypatch):
    signatures = set()

    def call_and_check(self, *arguments):
        counts_before = event_counts.copy()
        result = self._function(*arguments)
        assert event_counts == counts_before
        signatures.add(tuple(getattr(argument, "shape", argument) for argument in arguments))
        return result

    monkeypatch.setattr(GraphedFunction, "__call__", call_and_check)
    with pretend_device() as event_counts:
        engine = build_engine("paper", DEVICE, sentences=4, max_tokens=3)
        engine.waiting.extend(make_requests(engine, 2))
        engine.step()
        engine.waiting.extend(make_requests(engine, 1))
        event_counts.clear()
        for _ in range(7):  # across an admission and the ends of sentences
            engine.step()
    assert set(event_counts) == {"to_device", "to_host"}
    assert event_counts["to_host"] == 7
    assert len(signatures) == 3


@pytest.mark.parametrize("buckets_per_octave", [1, 2, 8])
def test_buckets_are_few_and_close_to_the_size(buckets_per_octave):
    buckets = {size: round_up_to_bucket(size, buckets_per_octave) for size in range(1, 4097)}
    assert all(size <= bucket <= size * (1 + 1 / buckets_per_octave) for size, bucket in buckets.items())
    assert len(set(buckets.values())) <= 12 * buckets_per_octave + 1


def test_compilation_has_no_graph_break_and_few_graphs(monkeypatch):
    graphs = []

    def record_graph(graph, inputs):
        graphs.append(graph)
        return graph.forward

    expected = run_engine(build_engine("paper", CPU), 5)
    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=record_graph, fullgraph=True))
    assert run_engine(build_engine("paper", CPU, compile=True), 5) == expected
    assert 2 <= len(graphs) <= 8


def test_the_engine_benchmark_imports_with_only_torch_and_transformers():
    absent = ["ray", "pyarrow", "av", "fsspec", "open_clip", "pydantic", "lemminflect", "skimage", "s3fs", "tenacity"]
    code = f"import sys; sys.modules.update(dict.fromkeys({absent})); import benchmarks.engine.__main__"
    subprocess.run([sys.executable, "-c", code], check=True)
