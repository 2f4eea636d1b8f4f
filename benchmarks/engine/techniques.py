"""Each technique's gain: the same work with and without it, in turns, on a GPU if there is one.

python -m benchmarks.engine.techniques

The weights are random, with the real shapes. It needs only torch and transformers.
"""

from dataclasses import replace
from functools import partial
from itertools import batched

import numpy as np
import torch

from benchmarks.engine import measure
from benchmarks.engine.events import RandomMethod
from benchmarks.engine.published import build_published_method, embed_random_requests, run_engine
from testkit import random_siglip
from testkit.random_models import RandomModels
from zsvc.models.linear import choose_precision
from zsvc.models.transfer import choose_device
from zsvc.search.engine import Engine
from zsvc.search.events.captioner import BATCH_SIZES
from zsvc.search.events.inventory import load_nouns, load_topics
from zsvc.search.events.records import Item
from zsvc.settings import Settings
from zsvc.settings.presets import PRESETS

ROUND_COUNT = 3
SEARCH_BATCH_SIZES = {"cpu": 16, "cuda": 256}
CONTEXT_TOKENS = 10  # the start token, a prompt and half a sentence


def compare_calls(device, name, unit, baseline, optimized):
    """`baseline` and `optimized` are each a function and its number of units. Prints each one's fastest round."""
    rounds = [
        [1000 * measure.time_call(function, device) / count for function, count in (baseline, optimized)]
        for _ in range(ROUND_COUNT)
    ]
    baseline_ms, optimized_ms = np.min(rounds, axis=0)
    print(f"{name}: {baseline_ms:,.2f} to {optimized_ms:,.2f} ms {unit}, {baseline_ms / optimized_ms:.1f}x", flush=True)


def measure_frames(compare, encoder):
    frame_count = encoder.pass_frames
    frames = np.random.default_rng(0).integers(256, size=(frame_count, 224, 224, 3), dtype=np.uint8)
    reference = random_siglip.build_siglip(encoder.device, "float32")
    baseline, optimized = ((partial(model.embed_frames, frames), frame_count) for model in (reference, encoder))
    compare("Frames in low precision", "a frame", baseline, optimized)


def measure_events(compare, encoder, precision):
    device = encoder.device
    model = random_siglip.build_language_model(device, precision)
    method = RandomMethod(Settings(**PRESETS["default"]), encoder, load_topics(), load_nouns(), model)
    embeddings = torch.randn(BATCH_SIZES[device.type], encoder.width, device=device)
    items = [Item(str(index), 0, True, embedding) for index, embedding in enumerate(embeddings)]

    def caption_in_batches(caption_items, items, batch_size):
        for batch in batched(items, batch_size):
            caption_items(batch)

    stages = {"Retrieval": lambda batch: method.start_retrieval(batch)(), "Generation": method.caption_by_generation}
    for name, caption_items in stages.items():
        baseline = partial(caption_in_batches, caption_items, items[:2], 1), 2
        optimized = partial(caption_in_batches, caption_items, items, len(items)), len(items)
        compare(f"{name} for {len(items)} clips at once", "a clip", baseline, optimized)


def measure_candidates(compare, models, method):
    clip = method.scorer.clip
    words = method.model.token_texts[300 : 300 + CONTEXT_TOKENS + method.candidate_count]
    context = "Image of" + "".join(words[: CONTEXT_TOKENS - 3])
    candidates = words[CONTEXT_TOKENS:]
    texts = [context + candidate for candidate in candidates]
    row_count = 1 if clip.device.type == "cpu" else 64
    reference = models.build_clip(clip.device, "float32")
    stock = torch.no_grad()(models.build_stock_text_encoder(clip.device))

    padded = partial(stock, texts * row_count), row_count
    unpadded = partial(reference.embed_continuations, [("", texts)] * row_count), row_count
    shared = partial(reference.embed_continuations, [(context, candidates)] * row_count), row_count
    low_precision = partial(clip.embed_continuations, [(context, candidates)] * row_count), row_count
    unit = f"for {len(texts)} candidates"
    compare("Candidates without padding to 77 tokens", unit, padded, unpadded)
    compare("Their common prefix computed once", unit, unpadded, shared)
    compare("In low precision", unit, shared, low_precision)


def measure_cache(compare, model):
    row_count = SEARCH_BATCH_SIZES[model.device.type]
    positions = torch.arange(CONTEXT_TOKENS, device=model.device).expand(row_count, -1)
    last_positions = positions[:, -1:]
    cache = model.allocate_cache(row_count, CONTEXT_TOKENS)
    baseline = partial(model.forward, 300 + positions, positions), row_count
    optimized = partial(model.forward_cached, 300 + last_positions, last_positions, cache, last_positions), row_count
    compare("A preallocated cache for the unconditioned pass", "a token", baseline, optimized)


def measure_batching(compare, models, method, precision):
    def start_steps(method, batch_size):
        engine = Engine(method, replace(method.settings, batch_size=batch_size), method.model.device)
        run_engine(engine, embed_random_requests(batch_size, method.scorer.clip, frame_count=4), max_steps=4)
        return engine.step, batch_size

    device = method.model.device
    batch_size = SEARCH_BATCH_SIZES[device.type]
    baseline = start_steps(build_published_method(models, method.settings, device, precision), 1)
    compare(f"Steps for {batch_size} clips at once", "a token", baseline, start_steps(method, batch_size))


def main():
    device = choose_device("auto")
    precision = choose_precision("auto", device)
    compare = partial(compare_calls, device)
    print(f"Low precision is {precision}, on {measure.describe_hardware(device)}\n\ndefault:")
    encoder = random_siglip.build_siglip(device, precision)
    measure_frames(compare, encoder)
    measure_events(compare, encoder, precision)
    print("\npaper:")
    models = RandomModels()
    method = build_published_method(models, Settings(**PRESETS["paper"]), device, precision)
    measure_candidates(compare, models, method)
    measure_cache(compare, method.model)
    measure_batching(compare, models, method, precision)


if __name__ == "__main__":
    main()
