"""Measures what a pipeline's two stages cost on a few items."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import psutil

from zsvc.runtime.messages import CompressedSources, Failure, ItemEnd, SegmentFrames, ShardEnd, Source
from zsvc.runtime.pipeline import Pipeline
from zsvc.runtime.resources import PoolPlan

MAX_BATCH_BYTES = 2**30  # of decoded frames, before the model is called


@dataclass
class Cost:
    wall_s: float = 0.0
    cpu_s: float = 0.0


@dataclass
class Measurement:
    item_count: int = 0
    errors: dict[str, str] = field(default_factory=dict)  # by item id
    load: Cost = field(default_factory=Cost)
    decode: Cost = field(default_factory=Cost)
    model: Cost = field(default_factory=Cost)


def _get_cpu_seconds() -> float:
    """Of this process and its descendants, which include the decoder."""
    current_process = psutil.Process()
    total_s = 0.0
    for process in (current_process, *current_process.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            times = process.cpu_times()
            total_s += times.user + times.system + times.children_user + times.children_system
    return total_s


@contextmanager
def _measure_cost(cost: Cost) -> Iterator[None]:
    start_time = time.monotonic()
    start_cpu_s = _get_cpu_seconds()
    yield
    cost.wall_s += time.monotonic() - start_time
    cost.cpu_s += _get_cpu_seconds() - start_cpu_s


class SampleWorker:
    """Runs both stages in one actor, in turn, on at most `max_item_count` items of the sources that it is given."""

    def __init__(self, pipeline: Pipeline, plan: PoolPlan, max_item_count: int) -> None:
        self._max_item_count = max_item_count
        self._load_cost = Cost()
        with _measure_cost(self._load_cost):
            self._decode_worker = pipeline.decode_worker(bundle_size=1)
            self._model_worker = pipeline.model_worker(plan=plan)

    def __call__(self, sources: list[Source]) -> Iterator[list[Measurement]]:
        with _measure_cost(self._load_cost):  # the first item also starts the decoder and warms the model up
            self._measure_items(sources, 1)
        measurement = self._measure_items(sources, self._max_item_count)
        measurement.load = self._load_cost
        yield [measurement]

    def _measure_items(self, sources: list[Source], max_item_count: int) -> Measurement:
        measurement = Measurement()
        messages = self._decode_items(sources, max_item_count, measurement)
        while True:
            with _measure_cost(measurement.decode):
                batch = _take_batch(messages)
            if not batch:
                return measurement
            with _measure_cost(measurement.model):
                results = [result for bundle in self._model_worker(batch) for result in bundle]
            for result in results:
                failure = result.failure if isinstance(result, ItemEnd | ShardEnd) else result
                if isinstance(failure, Failure):
                    measurement.errors[failure.item.id] = failure.message

    def _decode_items(self, sources: list[Source], max_item_count: int, measurement: Measurement) -> Iterator[Any]:
        for bundle in self._decode_worker([CompressedSources(sources)]):
            for message in bundle:
                yield message
                if isinstance(message, ItemEnd):
                    measurement.item_count += 1
                if measurement.item_count == max_item_count:
                    return


def _take_batch(messages: Iterator[Any]) -> list[Any]:
    batch = []
    byte_count = 0
    for message in messages:
        batch.append(message)
        if isinstance(message, SegmentFrames):
            byte_count += message.values.nbytes
        if byte_count >= MAX_BATCH_BYTES:
            break
    return batch
