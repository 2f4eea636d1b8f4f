"""The CPU time of ZeroCap and MAGIC on the real models, beside their reference implementations.

python -m benchmarks.baselines IMAGE_DIRECTORY [--only zerocap|magic] [--precision float32]

A reference ZeroCap caption takes over an hour, so one gradient step is timed and multiplied by the number of steps that
zsvc took. That favors the reference, because the first step has the shortest context. The reference MAGIC is timed on
its first tokens in the same way. No time includes loading the models or embedding the images.
Exits 1 if a target is missed.
"""

import argparse
import gc
import sys
import time
from pathlib import Path

import torch
from rich.console import Console
from rich.table import Table

from testkit.reference_baselines import ReferenceZeroCap, StockModels, run_reference_magic
from zsvc import load_settings
from zsvc.media import decode
from zsvc.models.encoders import load_encoder
from zsvc.models.linear import choose_precision
from zsvc.search.engine import Engine
from zsvc.search.methods import load_method
from zsvc.search.state import SearchRequest

CPU = torch.device("cpu")
MIN_SPEEDUPS = {"zerocap": 30, "magic": 5}
IMAGE_COUNTS = {"zerocap": 1, "magic": 16}
MAGIC_TIMED_TOKENS = 3


def measure_cpu_time(function):
    """The CPU-seconds of a call, and its result."""
    start = time.process_time()
    result = function()
    return time.process_time() - start, result


def time_engine(settings, precision, paths):
    """The CPU-seconds, the number of steps (gradient steps of one beam, or tokens), and the first image's embedding."""
    clip = load_encoder(settings.clip_model, CPU, precision)
    method = load_method(settings, clip, precision)
    requests = [
        SearchRequest(path.name, clip.embed_frames(next(decode([str(path)], settings)).frames)) for path in paths
    ]
    compute_cosines = method.scorer.compute_cosines
    step_counts = []

    def count_and_compute(rows, keyframes):
        step_counts.append(len(rows))  # each step of each beam passes one row to CLIP
        return compute_cosines(rows, keyframes)

    method.scorer.compute_cosines = count_and_compute
    seconds, _ = measure_cpu_time(lambda: Engine(method, settings, CPU).run(requests))
    return seconds, sum(step_counts), requests[0].keyframes


def time_reference_step(settings, frames):
    models = StockModels(settings.language_model, settings.clip_model)
    run_reference_magic(models, frames, candidate_count=2, max_tokens=1)  # reads the weights from disk
    if settings.method == "magic":
        seconds, (_, hypothesis) = measure_cpu_time(
            lambda: run_reference_magic(models, frames, max_tokens=MAGIC_TIMED_TOKENS)
        )
        return seconds / len(hypothesis.tokens)

    def time_first_token(gradient_steps):
        reference = ReferenceZeroCap(models, gradient_steps=gradient_steps)
        seconds, _ = measure_cpu_time(lambda: reference.compute_next_token_scores(reference.prompt_tokens, frames))
        return seconds

    return time_first_token(1) - time_first_token(0)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("images", type=Path)
    parser.add_argument("--only", choices=list(MIN_SPEEDUPS))
    parser.add_argument("--precision", default="auto")
    arguments = parser.parse_args()
    all_paths = sorted(arguments.images.glob("*.jpg"))
    if not all_paths:
        parser.error(f"{arguments.images} contains no .jpg files")
    torch.set_num_threads(1)
    precision = choose_precision(arguments.precision, CPU)
    table = Table("Method", "Images", "Steps", "Reference", "zsvc", "Speedup", "Target")
    table.title = f"Steps and CPU-seconds per caption, in {precision}"
    passed = True
    for preset in [arguments.only] if arguments.only else MIN_SPEEDUPS:
        settings = load_settings(preset, precision=precision)
        paths = all_paths[: IMAGE_COUNTS[preset]]
        engine_s, step_count, frames = time_engine(settings, precision, paths)
        gc.collect()  # keep one set of models in memory at a time
        reference_s = step_count * time_reference_step(settings, frames)
        per_caption = [f"{value / len(paths):,.2f}" for value in (step_count, reference_s, engine_s)]
        speedup = reference_s / engine_s
        table.add_row(preset, str(len(paths)), *per_caption, f"{speedup:,.0f}", str(MIN_SPEEDUPS[preset]))
        passed &= speedup >= MIN_SPEEDUPS[preset]
    Console().print(table)
    sys.exit(not passed)


if __name__ == "__main__":
    main()
