"""Measurements that every preset's benchmark shares."""

import resource
import time

import torch
from torch.nn import functional

CPU = torch.device("cpu")


def read_clock(device):
    """Seconds, after the device has finished its queued work."""
    if device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def time_call(function, device):
    start = read_clock(device)
    function()
    return read_clock(device) - start


def describe_hardware(device):
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{torch.get_num_threads()} CPU threads ({torch.backends.cpu.get_cpu_capability()})"


def get_peak_bytes(device):
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def measure_matrix_rate(device, precision):
    """Operations per second in one large matrix multiplication on random data."""
    row_count, input_width, output_width = (4096, 512, 2048) if device.type == "cpu" else (8192, 8192, 8192)
    x = torch.randn(row_count, input_width, device=device)
    weight = torch.randn(output_width, input_width, device=device)
    if precision == "int8":
        multiply = torch.ops.onednn.qlinear_pointwise
        packed = torch.ops.onednn.qlinear_prepack(weight.to(torch.int8), None)
        parameters = (packed, torch.ones(output_width), torch.zeros(output_width, dtype=torch.int64), None)
        operands = (x.abs().to(torch.uint8), 1.0, 0, *parameters, 1.0, 0, torch.uint8, "none", [], "")
    else:
        multiply = functional.linear
        operands = [operand.to(getattr(torch, precision)) for operand in (x, weight)]
    seconds = min(time_call(lambda: multiply(*operands), device) for _ in range(12))
    return 2 * row_count * weight.numel() / seconds


def print_matrix_fraction(operation_count, seconds, device, precision):
    rate = measure_matrix_rate(device, precision)
    fraction = operation_count / seconds / rate
    print(f"Matrix rate: {rate / 1e9:,.0f} G operations/s, of which this run reaches {fraction:.0%}")


def check_cosines(pairs, min_cosine):
    """`pairs` maps a name to (actual, float32 reference), each [rows, width]. Prints each name's lowest cosine."""
    cosines = {
        name: float(functional.cosine_similarity(actual.float().cpu(), expected.cpu()).min())
        for name, (actual, expected) in pairs.items()
    }
    print("Cosine to float32 on the CPU:", ", ".join(f"{name} {cosine:.4f}" for name, cosine in cosines.items()))
    return all(cosine > min_cosine for cosine in cosines.values())  # false for NaN
