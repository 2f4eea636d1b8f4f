"""The benchmark of the presets `paper` and `released`."""

from dataclasses import dataclass, field, replace
from itertools import batched

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.engine import measure
from benchmarks.engine.measure import CPU
from benchmarks.engine.reference_step import ReferenceStep
from testkit.random_models import RandomModels
from zsvc.models.catalog import fetch_clip_files, fetch_language_files
from zsvc.models.encoder import get_frame_batch_size
from zsvc.models.encoders import load_encoder
from zsvc.models.language import LanguageModel
from zsvc.models.linear import choose_precision
from zsvc.models.transfer import choose_device
from zsvc.search.engine import Engine
from zsvc.search.keyframes import embed_keyframes
from zsvc.search.methods import build_method
from zsvc.search.state import SearchRequest, SearchState
from zsvc.settings import Settings
from zsvc.settings.presets import PRESETS

MIN_CPU_SPEEDUP = {"released": 120}  # over the reference step, with AVX-512 VNNI
MIN_H100_CLIPS_PER_S = {"paper": 40}
FRAME_COUNT = 34  # of a typical MSVD clip
KEYFRAME_COUNT = 3
GPU_BATCH_COUNT = 3
WARM_UP_STEPS = 40
CHECK_STEPS = 4  # a CUDA graph is replayed from the third


class RealModels:
    """The interface of `RandomModels`, for the models that `settings` names."""

    def __init__(self, settings):
        self.settings = settings
        self.language_directory = fetch_language_files(settings.language_model).directory
        self.tokenizer = AutoTokenizer.from_pretrained(self.language_directory)

    def build_language_model(self, device, precision):
        return LanguageModel.load(self.settings.language_model, device, precision)

    def build_clip(self, device, precision):
        return load_encoder(self.settings.clip_model, device, precision)

    def build_stock_language_model(self):
        model = AutoModelForCausalLM.from_pretrained(self.language_directory, dtype=torch.float32)
        return model.eval().requires_grad_(False)

    def build_stock_text_encoder(self, device):
        import open_clip

        location = f"local-dir:{fetch_clip_files(self.settings.clip_model).directory}"
        model = open_clip.create_model(location, device=device).eval()
        tokenize = open_clip.get_tokenizer(location)
        return lambda texts: model.encode_text(tokenize(texts).to(device))


@dataclass
class SearchStatistics:
    row_steps: int = 0
    context_tokens: int = 0  # summed over the row steps
    results: list = field(default_factory=list)


def build_published_method(models, settings, device, precision):
    return build_method(settings, models.build_language_model(device, precision), models.build_clip(device, precision))


def embed_real_requests(paths, clip, settings):
    from zsvc.media import decode

    requests = []
    for path in paths:
        frames = next(decode([str(path)], settings)).frames
        (keyframes,) = embed_keyframes(clip, [(frames, True)], settings.keyframe_threshold)
        requests.append(SearchRequest(path.name, keyframes.embeddings))
    return requests


def embed_random_requests(count, clip, frame_count=FRAME_COUNT):
    """Embeds every item's frames, in batches of the captioner's size, and keeps `KEYFRAME_COUNT` of them."""
    size = clip.image_size
    frames = np.random.default_rng(0).integers(256, size=(frame_count, size, size, 3), dtype=np.uint8)
    requests = []
    for indices in batched(range(count), -(-get_frame_batch_size(clip.device) // frame_count)):
        all_keyframes = embed_keyframes(clip, [(frames, False)] * len(indices), threshold=1)
        for index, keyframes in zip(indices, all_keyframes, strict=True):
            first = index % (frame_count - KEYFRAME_COUNT)
            requests.append(SearchRequest(str(index), keyframes.embeddings[first : first + KEYFRAME_COUNT]))
    return requests


def run_engine(engine, requests, max_steps=None):
    statistics = SearchStatistics()
    engine.waiting.extend(requests)
    method_step = engine.method.step

    def count_and_step(rows):
        statistics.row_steps += len(rows)
        statistics.context_tokens += sum(len(row.sentences[-1].context) for row in rows)
        method_step(rows)

    engine.method.step = count_and_step
    step_count = 0
    while len(engine) and step_count != max_steps:
        statistics.results += [result for _, result in engine.step()]
        step_count += 1
    del engine.method.step
    return statistics


def count_operations(method, statistics):
    """The linear layers' multiplications and additions, without padding and with one token per candidate."""
    model = method.model
    text_tower = method.scorer.clip.text_tower
    language_weights = 12 * model.width**2 * model.state_shape[0]
    clip_weights = 12 * text_tower.width**2 * len(text_tower.tower.blocks)
    language_tokens = 2 * statistics.context_tokens + statistics.row_steps  # forward, backward and unconditioned
    clip_tokens = statistics.context_tokens + 2 * method.candidate_count * statistics.row_steps
    head_products = 3 * statistics.row_steps * model.width * len(model.tokenizer)
    return 2 * (language_tokens * language_weights + clip_tokens * clip_weights + head_products)


def check_against_float32(method, reference):
    """Take the same steps with both methods, forcing the reference's tokens, and compare what they compute."""
    rows_by_method = {}
    for current_method in (method, reference):
        current_method.allocate(3)
        requests = embed_random_requests(3, current_method.scorer.clip, KEYFRAME_COUNT + 3)
        rows_by_method[current_method] = [SearchState.from_request(request, seed=0) for request in requests]
        for slot, row in enumerate(rows_by_method[current_method]):
            current_method.admit(slot, row)
    rows = rows_by_method[method]
    reference_rows = rows_by_method[reference]
    for _ in range(CHECK_STEPS):
        texts = [row.sentences[-1].text for row in rows]
        output = method.compute_step(rows)
        expected = reference.compute_step(reference_rows)
        method.append_tokens(rows, expected.tokens, expected.log_probs)
        reference.append_tokens(reference_rows, expected.tokens, expected.log_probs)

    expected_embeddings = reference.candidate_encoder.finish(texts, output.candidates)
    gradients = [m.pseudo_tokens.first_moment.movedim(2, 0).flatten(1) for m in (method, reference)]
    pairs = {
        "frames": [torch.cat([row.request.keyframes for row in rows]) for rows in rows_by_method.values()],
        "candidates": (output.text_embeddings.flatten(0, 1), expected_embeddings.flatten(0, 1)),
        "mean gradient": gradients,
    }
    loss_error = float((output.language_loss.cpu() / expected.language_loss - 1).abs().max())
    print(f"Relative error of the language loss: {loss_error:.1e}")
    return measure.check_cosines(pairs, 0.8 if method.model.precision == "int8" else 0.95) and loss_error < 0.01


def time_reference_step(models, settings, device, text_batch_size):
    """The faster of two steps in the middle of a sentence."""
    language_model = models.build_stock_language_model().to(device)
    embed_texts = models.build_stock_text_encoder(device)
    step = ReferenceStep(language_model, embed_texts, models.tokenizer, settings.candidates, text_batch_size)
    context = [models.tokenizer.eos_token_id, *range(300, 308)]
    keyframes = torch.eye(KEYFRAME_COUNT, 512, device=device)
    return min(measure.time_call(lambda: step(context, keyframes), device) for _ in range(2))


def run_benchmark(preset, arguments):
    device = choose_device("auto")
    is_gpu = device.type == "cuda"
    precision = choose_precision(arguments.precision, device)
    settings = Settings(**PRESETS[preset], compile=arguments.compile, batch_size=arguments.batch_size)
    models = RandomModels() if arguments.random else RealModels(settings)
    method = build_published_method(models, settings, device, precision)
    clip = method.scorer.clip
    engine = Engine(method, settings, device)
    item_count = arguments.items or engine.capacity * (GPU_BATCH_COUNT if is_gpu else 1)
    hardware = measure.describe_hardware(device)
    print(f"{preset}: batch {engine.capacity}, {precision}, {hardware}")
    if is_gpu or settings.compile:
        requests = embed_random_requests(min(item_count, engine.capacity), clip)
        seconds = measure.time_call(lambda: run_engine(engine, requests, WARM_UP_STEPS), device)
        print(f"Warm-up, not timed below: {seconds:.0f} s for compilation and {WARM_UP_STEPS} steps")
        engine.rows.clear()

    start = measure.read_clock(device)
    if arguments.random:
        requests = embed_random_requests(item_count, clip)
    else:
        requests = embed_real_requests(sorted(arguments.clips.iterdir())[:item_count], clip, settings)
    search_start = measure.read_clock(device)
    statistics = run_engine(engine, requests, arguments.steps)
    end = measure.read_clock(device)

    row_step_s = (end - search_start) / statistics.row_steps
    operation_count = count_operations(method, statistics)
    print(f"Frames: {1000 * (search_start - start) / len(requests):.1f} ms per clip, for {len(requests)} clips")
    row_step_operations = operation_count / statistics.row_steps
    print(f"Search: {1000 * row_step_s:.3f} ms and {row_step_operations / 1e9:.1f} G operations per step of one clip")
    print(f"Peak memory: {measure.get_peak_bytes(device) / 1e9:.1f} GB")
    measure.print_matrix_fraction(operation_count, end - search_start, device, precision)
    passed = True
    if len(statistics.results) == len(requests):
        clips_per_s = len(requests) / (end - start)
        print(
            f"{clips_per_s:.2f} clips/s, including frames, at {statistics.row_steps / len(requests):.0f} steps per clip"
        )
        passed &= "H100" not in hardware or clips_per_s >= MIN_H100_CLIPS_PER_S.get(preset, 0)

    text_batch_size = settings.candidates if is_gpu else 16  # on a CPU, a small batch stays in the cache and is faster
    reference_s = time_reference_step(models, settings, device, text_batch_size)
    print(f"Reference step: {reference_s:.3f} s, so the engine is {reference_s / row_step_s:.0f} times as fast")
    passed &= is_gpu or reference_s / row_step_s >= MIN_CPU_SPEEDUP.get(preset, 0)
    if arguments.random:
        reference = build_published_method(models, replace(settings, compile=False), CPU, "float32")
        passed &= check_against_float32(method, reference)
    return passed
