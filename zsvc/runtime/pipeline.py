"""Describes a job's stages to the driver."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from zsvc.runtime.messages import CompressedSources, Source
from zsvc.runtime.reconcile import SourceComparison, compare_with_media
from zsvc.runtime.resources import PoolPlan


def split_into_calls(sources: Iterable[Source], max_count: int) -> Iterator[list[CompressedSources]]:
    """The decode actors' inputs: `max_count` items, or up to and including one shard."""
    chunk = []
    for source in sources:
        chunk.append(source)
        if source.is_shard or len(chunk) >= max_count:
            yield [CompressedSources(chunk)]
            chunk = []
    if chunk:
        yield [CompressedSources(chunk)]


@dataclass(frozen=True, kw_only=True)
class Pipeline:
    """What distinguishes one job's stages from another's."""

    verb: str  # in the progress line
    working_state: str = "working"  # there too, once the workers are ready
    decode_worker: partial[Any]  # of a SourceWorker, without `bundle_size` and `probe_uri`
    model_stage_name: str
    model_worker: partial[Any]  # without `plan`
    part_rows: int  # a commit starts early once this many rows are ready
    adjust_plan: Callable[[PoolPlan], PoolPlan] = lambda plan: plan
    is_slow_on_cpu: bool = False
    split_sources: Callable[[Iterable[Source], int], Iterator[list[CompressedSources]]] = split_into_calls
    compare_source: SourceComparison = compare_with_media  # on a resume
    reads_media: bool = True
