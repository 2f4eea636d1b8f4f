"""The driver's throughput and memory, with instant stand-ins for the decoder and the model.

Ray, the messages, the index and the commits are real. The rate by wall time needs spare cores for the actors;
the rate by the driver's CPU time does not. Exits 1 if that is below the target.

python -m benchmarks.driver [--items 200000] [--store local s3] [--preset default]
"""

import argparse
import math
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import batched, cycle
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa

from benchmarks.stores import serve_minio_bucket
from zsvc.corpus import SOURCES
from zsvc.runtime.actors import MAX_BUNDLE_BYTES, DecodeWorker
from zsvc.runtime.completion_index import CompletionIndex
from zsvc.runtime.driver import Driver
from zsvc.runtime.messages import Item, ItemEnd, SegmentFrames, SegmentResult
from zsvc.runtime.nodes import Node
from zsvc.runtime.pipeline import Pipeline
from zsvc.runtime.resources import plan_pools
from zsvc.runtime.session import ray_session
from zsvc.settings.load import load_settings
from zsvc.store.writer import open_writer
from zsvc.workflows.caption import PART_ROWS

TARGET_CLIPS_PER_S = 3000
FRAME_BYTES = 224 * 224 * 3
EMBEDDING_WIDTH = 768
SENTENCE_COUNT = 8
DISTINCT_EMBEDDING_COUNT = 1024  # more than a bundle has, since pickle would send a repeated array once


class InstantDecodeWorker(DecodeWorker):
    def _read_item(self, source):
        item = Item(source.id, source.uris[0], fingerprint=source.fingerprint, digest=source.id.zfill(32))
        signals = {"width": 320, "height": 240, "fps": 30.0, "motion": 0.1, "brightness": 0.5, "sharpness": 0.2}
        row = {"segment": 0, "start_s": 0.0, "end_s": 10.0, "flags": [], **signals}
        yield SegmentFrames(item, row, [0.0], True, np.zeros((1, 1, 1, 3), np.uint8))
        yield ItemEnd(item, segment_count=1)


class InstantSearchWorker:
    """Its rows have a real row's size."""

    def __init__(self, keyframe_count, plan):
        self._keyframe_count = keyframe_count
        shape = (DISTINCT_EMBEDDING_COUNT, keyframe_count, EMBEDDING_WIDTH)
        self._embeddings = cycle(np.random.default_rng(0).random(shape, np.float32))

    def __call__(self, messages):
        yield [self._make_result(message) if isinstance(message, SegmentFrames) else message for message in messages]

    def _make_result(self, frames):
        texts = [f"A dog runs along beach {frames.item.id}, take {index}." for index in range(SENTENCE_COUNT)]
        columns = {
            "caption": texts[0],
            "origin": "generated",
            "clip_score": 0.7,
            "confidence": 0.9,
            "keyframe_times_s": [float(index) for index in range(self._keyframe_count)],
            "sentences": [{"text": text, "tokens": 9, "clip_score": 0.7, "log_prob": -9.0} for text in texts],
            "keyframe_embeddings": next(self._embeddings),
        }
        return SegmentResult(frames.item, frames.row | columns)


def generate_sources(item_count):
    for indices in batched(range(item_count), 10_000, strict=False):
        rows = [{"id": f"{index:09}", "uris": [f"/clips/{index:09}.mp4"], "fingerprint": "1:1"} for index in indices]
        yield pa.RecordBatch.from_pylist([row | {"is_shard": False} for row in rows], SOURCES)


def get_bundle_size(settings):
    """The clips in a call when real frames go to eight GPUs."""
    plan = plan_pools(settings, nodes=Counter([Node(cpus=192, gpus=8, memory=0)]))
    return min(plan.bundle_size, math.ceil(MAX_BUNDLE_BYTES / (settings.frames_per_segment * FRAME_BYTES)))


def measure_driver(run_url, item_count, preset):
    """Prints the rates between the first commit and the last, which excludes start-up. Returns that by CPU time."""
    samples = []

    def record_sample(status, statistics):
        writer.write_info(settings={}, status=status)
        memory = psutil.Process().memory_info()
        memory_mb = (memory.rss - memory.shared) / 1e6  # USS would count the object store once the workers have exited
        samples.append((statistics.stored_count, time.monotonic(), time.process_time(), memory_mb))

    settings = load_settings(preset, commit_interval_s=3600)
    pipeline = Pipeline(
        verb="Stored",
        decode_worker=partial(InstantDecodeWorker, settings, 1),
        model_stage_name="Search",
        model_worker=partial(InstantSearchWorker, settings.frames_per_segment),
        part_rows=PART_ROWS,
        adjust_plan=partial(replace, bundle_size=get_bundle_size(settings)),
    )
    with open_writer(run_url) as writer, CompletionIndex() as index:
        index.add_sources(generate_sources(item_count))
        Driver(pipeline, writer, index, settings, record_sample).run()
        assert writer.run.captions().count_rows() == item_count
    counts, wall_s, cpu_s, memory_mb = np.array(samples).T
    (clip_count,) = np.diff(counts[[0, -1]])
    cpu_rate = clip_count / np.ptp(cpu_s)
    first_half, second_half = np.array_split(memory_mb, 2)
    print(
        f"{run_url.partition(':')[0] if '://' in run_url else 'local':6}{clip_count / np.ptp(wall_s):8,.0f} clips/s"
        f"{cpu_rate:8,.0f} clips per CPU-second of the driver, on all its threads; "
        f"peak memory {first_half.max():,.0f} MB in the first half and {second_half.max():,.0f} MB in the second",
        flush=True,
    )
    return cpu_rate


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--items", type=int, default=200_000)
    parser.add_argument("--store", nargs="+", choices=["local", "s3"], default=["local", "s3"])
    parser.add_argument("--preset", choices=["default", "fast"], default="default", help="sets the size of a row")
    arguments = parser.parse_args()
    if arguments.items < 2 * PART_ROWS:
        parser.error(f"--items must be at least {2 * PART_ROWS}, for two commits")
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        run_urls = {"local": str(directory / "run"), "s3": "s3://benchmark/run"}
        if "s3" in arguments.store:
            stack.enter_context(serve_minio_bucket(directory, "benchmark"))
        stack.enter_context(ray_session())
        rates = [measure_driver(run_urls[store], arguments.items, arguments.preset) for store in arguments.store]
    sys.exit(bool(min(rates) < TARGET_CLIPS_PER_S))


if __name__ == "__main__":
    main()
