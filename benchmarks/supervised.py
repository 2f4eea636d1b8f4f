"""The preset `vlm` beside the same model's greedy caption: paired scores, and CPU time from decoded frames.

python -m benchmarks.supervised DATA OUTPUT_DIRECTORY SAMPLE [--clips N] [--set KEY=VALUE]...

DATA is ZSVC_SHARED/data. The greedy side has the same precision, batches and instruction, and runs no encoder.
OUTPUT_DIRECTORY gets both sides' captions, as `benchmarks.quality` reads them. Exits 1 if a target is missed.
"""

import argparse
import json
import sys
import time
from contextlib import closing
from dataclasses import replace
from itertools import batched, groupby, islice
from pathlib import Path

import torch

from benchmarks.quality import DIGITS, format_difference
from benchmarks.samples import SAMPLES, Sample
from zsvc import load_settings
from zsvc.media import decode
from zsvc.models.linear import choose_precision
from zsvc.runtime.captioners import crops_frames, get_image_size, load_captioner
from zsvc.search.vlm.captioner import BATCH_SIZES
from zsvc.search.vlm.generator import Prompt, SampleGenerator
from zsvc.search.vlm.instruction import make_instruction
from zsvc.settings.load import parse_assignment

MIN_CIDER_GAIN = 8
MAX_CPU_RATIO = 1.5
TIMED_CLIP_COUNT = 8
CPU = torch.device("cpu")


def time_greedy_captions(settings, segments):
    """The CPU-seconds of `segments`, a mapping from id."""
    generator = SampleGenerator(replace(settings, sentences=1), CPU, choose_precision(settings.precision, CPU))
    prompts = [
        Prompt(id, 0, segment.frames, make_instruction(settings, segment.is_video, None))
        for id, segment in segments.items()
    ]
    start_s = time.process_time()
    for _, group in groupby(prompts, key=lambda prompt: len(prompt.frames)):
        for batch in batched(group, settings.batch_size or BATCH_SIZES["cpu"], strict=False):
            generator.generate_samples(batch)
    return time.process_time() - start_s


def record_greedy_captions(generator):
    """A mapping from id, which fills as `generator` runs. An item's first sample is its greedy caption."""
    captions = {}
    generate_samples = generator.generate_samples

    def generate_and_record(prompts):
        all_samples = generate_samples(prompts)
        for prompt, samples in zip(prompts, all_samples, strict=True):
            captions[prompt.id] = "".join(samples[0].sentences[:1])
        return all_samples

    generator.generate_samples = generate_and_record
    return captions


def caption_with_preset(captioner, segments):
    futures = {id: captioner.submit(id, s.frames, s.times_s, s.is_video) for id, s in segments.items()}
    return [
        {"id": id, "caption": "", "confidence": 0.0}
        if future.exception()
        else {"id": id, "caption": future.result().caption, "confidence": future.result().confidence}
        for id, future in futures.items()
    ]


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("sample", choices=SAMPLES)
    parser.add_argument("--clips", type=int)
    parser.add_argument("--set", action="append", default=[], type=parse_assignment)
    return parser.parse_args()


def main():
    arguments = parse_arguments()
    torch.set_num_threads(1)
    settings = load_settings("vlm", dict(arguments.set))
    sample = Sample(arguments.sample, arguments.data, arguments.output_directory)
    segments = {
        path.name: next(decode([str(path)], settings, get_image_size(settings), crop=crops_frames(settings)))
        for path in sample.paths[: arguments.clips]
    }
    timed_segments = dict(islice(segments.items(), TIMED_CLIP_COUNT))
    cpu_s = {"greedy": time_greedy_captions(settings, timed_segments) / len(timed_segments)}
    with closing(load_captioner(settings, "cpu", threads=1)) as captioner:
        greedy_captions = record_greedy_captions(captioner._generator)
        start_s = time.process_time()
        records = {"vlm": caption_with_preset(captioner, timed_segments)}
        cpu_s["vlm"] = (time.process_time() - start_s) / len(timed_segments)
        records["vlm"] += caption_with_preset(captioner, dict(islice(segments.items(), TIMED_CLIP_COUNT, None)))
    records["greedy"] = [{"id": id, "caption": greedy_captions[id]} for id in segments]
    scores = {}
    for name, side_records in records.items():
        captions = [record["caption"] for record in side_records]
        scores[name] = sample.score_texts(captions, sample.references[: arguments.clips])
        (arguments.output_directory / f"{sample.name}.{name}.json").write_text(json.dumps(side_records, indent=1))
    print(f"{sample.name}, {len(segments)} items: greedy -> vlm")
    for metric, before in scores["greedy"].items():
        after = scores["vlm"][metric]
        change = format_difference(before, after, DIGITS[metric])
        print(f"  {metric}: {before.mean():.2f} -> {after.mean():.2f}; change {change}")
    ratio = cpu_s["vlm"] / cpu_s["greedy"]
    print(f"  CPU-seconds an item: {cpu_s['greedy']:.1f} -> {cpu_s['vlm']:.1f}; ratio {ratio:.2f}")
    gain = (scores["vlm"]["CIDEr"] - scores["greedy"]["CIDEr"]).mean()
    sys.exit(int(gain < MIN_CIDER_GAIN or ratio > MAX_CPU_RATIO))


if __name__ == "__main__":
    main()
