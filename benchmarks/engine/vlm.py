"""The preset `vlm`'s generation beside stock `generate`, with the same model, inputs and number of samples.

Both start from the processor's tensors, so neither side counts the processor or the selection of a caption.
Random weights never end a sentence, so each sample has TOKEN_COUNT tokens.
"""

import copy
import time
from functools import partial

import torch

from benchmarks.engine import measure
from testkit import random_vlm
from zsvc.models.linear import choose_precision, get_activation_dtype
from zsvc.models.transfer import choose_device
from zsvc.search.vlm.captioner import BATCH_SIZES
from zsvc.search.vlm.model import VisionLanguageModel
from zsvc.search.vlm.sampling import SamplingOptions, TokenSampler
from zsvc.settings import Settings
from zsvc.settings.presets import PRESETS

H100_MIN_SPEEDUP = 2.0
TOKEN_COUNT = 14
STOCK_BATCH_SIZES = {"cpu": (1,), "cuda": (4, 8, 16, 32, 64)}
FRAME_OPERATIONS = 215e9
TOKEN_OPERATIONS = 0.63e9  # without the output layer
SETTINGS = Settings(**PRESETS["vlm"])
OPTIONS = SamplingOptions(SETTINGS.temperature, SETTINGS.sample_top_k, [random_vlm.END_TOKEN])


class RecordingSampler(TokenSampler):
    """Keeps each step's logits, and forces fixed tokens so that two precisions read the same text."""

    def __init__(self, device):
        super().__init__(torch.zeros(1, 2, 3, device=device), OPTIONS)
        self.logits = []

    def draw_tokens(self, logits, sample_indices):
        self.logits.append((logits - logits.mean(dim=2, keepdim=True))[0])
        return 300 + sample_indices


def generate_with_zsvc(model, inputs, step_count):
    uniforms = torch.rand(len(inputs["input_ids"]), SETTINGS.sentences, step_count, device=model.device)
    sampler = TokenSampler(uniforms, OPTIONS)
    model.generate_samples(inputs, sampler)
    return sampler.list_sequences()


def generate_with_stock(model, inputs, step_count):
    inputs = {name: tensor.to(model.device) for name, tensor in inputs.items()}
    options = {"do_sample": True, "temperature": OPTIONS.temperature, "top_k": OPTIONS.top_k, "use_cache": True}
    return model.generate(**inputs, **options, num_return_sequences=SETTINGS.sentences, max_new_tokens=step_count)


def measure_rate(generate, batch_size, step_count, device):
    """Clips per second: per CPU-second on a CPU, and the best of three batches on a GPU."""
    inputs = random_vlm.make_inputs(batch_size, SETTINGS.frames_per_segment)
    if device.type == "cuda":
        return batch_size / min(measure.time_call(lambda: generate(inputs, step_count), device) for _ in range(3))
    start_s = time.process_time()
    generate(inputs, step_count)
    return batch_size / (time.process_time() - start_s)


def measure_stock_rates(stock_model, step_count, device):
    rates = {}
    for batch_size in STOCK_BATCH_SIZES[device.type]:
        try:
            rates[batch_size] = measure_rate(partial(generate_with_stock, stock_model), batch_size, step_count, device)
        except torch.OutOfMemoryError:
            break
    return rates


def compute_logits(model):
    sampler = RecordingSampler(model.device)
    model.generate_samples(random_vlm.make_inputs(1, 1), sampler)
    return torch.cat(sampler.logits)


def run_benchmark(preset, arguments):
    if not arguments.random:
        print(f"{preset}: skipped, since it needs --random. benchmarks.supervised measures it on real clips.")
        return True
    device = choose_device("auto")
    precision = choose_precision(arguments.precision, device)
    step_count = arguments.steps or TOKEN_COUNT
    batch_size = arguments.batch_size or BATCH_SIZES[device.type]
    stock_model = random_vlm.build_smolvlm(random_vlm.SMOLVLM2_500M)
    expected_logits = compute_logits(VisionLanguageModel(stock_model, measure.CPU))
    stock_model.to(device, get_activation_dtype(precision))
    model = VisionLanguageModel(copy.deepcopy(stock_model), device)
    if precision == "int8":
        model.quantize_layers(random_vlm.make_inputs(1, 1))

    rate = measure_rate(partial(generate_with_zsvc, model), batch_size, step_count, device)
    hardware = measure.describe_hardware(device)
    unit = "clips/s" if device.type == "cuda" else "clips per CPU-second"
    print(f"{preset}: {SETTINGS.sentences} samples of {step_count} tokens, {precision}, {hardware}")
    print(f"{rate:,.3f} {unit} in batches of {batch_size}; peak memory {measure.get_peak_bytes(device) / 1e9:.1f} GB")
    token_count = SETTINGS.frames_per_segment * random_vlm.TOKENS_PER_FRAME + SETTINGS.sentences * (step_count - 1)
    operation_count = SETTINGS.frames_per_segment * FRAME_OPERATIONS + token_count * TOKEN_OPERATIONS
    measure.print_matrix_fraction(operation_count, 1 / rate, device, precision)
    is_accurate = measure.check_cosines({"logits": (compute_logits(model), expected_logits)}, 0.95)

    stock_rates = measure_stock_rates(stock_model, step_count, device)
    for stock_batch_size, stock_rate in stock_rates.items():
        print(f"Stock generate, {stock_model.dtype}: {stock_rate:,.3f} {unit} in batches of {stock_batch_size}")
    speedup = rate / max(stock_rates.values())
    print(f"{speedup:.1f} times stock generate at its best batch size")
    return is_accurate and ("H100" not in hardware or speedup >= H100_MIN_SPEEDUP)
