"""Builds and executes every job's Ray Data pipeline: pools of actors that pass lists of messages on.

`map_rows` is the entry point for a single pool; `run_stages` is the general one.
"""

import queue
import re
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import batched
from typing import TYPE_CHECKING, Any

import psutil
import pyarrow as pa

from zsvc.errors import ItemError, ZsvcError
from zsvc.models.hub import download_scope
from zsvc.runtime.messages import Fatal, decode_bundles, describe_error, encode_bundle
from zsvc.runtime.monitor import ActorCounts
from zsvc.runtime.ray_compat import CancellableExecution, count_actors, find_local_raylet, mark_actor_downloading
from zsvc.runtime.resources import plan_single_pool
from zsvc.runtime.session import ray_session
from zsvc.store.files import redact
from zsvc.store.retry import RetryPolicy, get_retry_policy, use_retry_policy

if TYPE_CHECKING:
    from ray.data import Dataset

MAX_ACTOR_RESTARTS = 5

# Takes one bundle's messages and yields the output bundles. When Ray runs a call again after an actor's death, it skips
# as many bundles as it already has, so the bundles' boundaries must depend only on the input.
type Worker = Callable[[list[Any]], Iterable[list[Any]]]


class WorkersFailedError(ZsvcError):
    """Ray ended the execution: actors kept dying, or a worker raised an error other than `ZsvcError`."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"The workers failed: {cause}")
        self.cause = cause


class RayletDiedError(ZsvcError):
    """Ray's core ends the driver's process, without a message, soon after its raylet has died."""


@dataclass(frozen=True, kw_only=True)
class Stage:
    """A pool of actors. A `ZsvcError` in a worker, or any error in creating one, is raised again in the driver."""

    name: str  # in Ray's logs and process titles
    create_worker: Callable[[], Worker]  # pickled, and called once in each actor
    actor_count: int
    resources: Mapping[str, Any]  # what each actor requests from Ray
    concurrent_calls: int = 1  # in each actor, on separate threads
    queued_calls: int = 1
    # For a pipeline's first and last stage, where its input or output is a table rather than bundles.
    read_table: Callable[[pa.Table], Iterable[Any]] = decode_bundles
    write_table: Callable[[list[Any]], pa.Table] = encode_bundle


class StageActor:
    """Runs a stage's worker. Errors travel as `Fatal` messages, because Ray would bury them in its own tracebacks."""

    def __init__(self, stage: Stage, retry_timeout_s: float) -> None:
        self._stage = stage
        self._retry_policy = RetryPolicy(retry_timeout_s, is_worker=True)
        self._start_error: Fatal | None = None
        try:
            with use_retry_policy(self._retry_policy), download_scope.set(mark_actor_downloading):
                self._worker = stage.create_worker()
        except Exception as error:
            self._start_error = Fatal(describe_error(error))

    def __call__(self, table: pa.Table) -> Iterator[pa.Table]:
        outputs = self._process(table)
        while True:
            with use_retry_policy(self._retry_policy):  # Ray chooses the thread, so the policy is set for each step
                messages = next(outputs, None)
            if messages is None:
                return
            yield self._stage.write_table(messages)

    def _process(self, table: pa.Table) -> Iterator[list[Any]]:
        try:
            messages = list(self._stage.read_table(table))
            fatal = next((message for message in messages if isinstance(message, Fatal)), self._start_error)
            yield from [[fatal]] if fatal else self._worker(messages)
        except ZsvcError as error:
            yield [Fatal(describe_error(error))]


def add_stages(dataset: Dataset, stages: Sequence[Stage], **actor_options: Any) -> Dataset:
    """Append `stages` to `dataset`. The workers retry store requests for as long as the calling thread does."""
    from ray.data import ActorPoolStrategy

    for stage in stages:
        pool = ActorPoolStrategy(
            size=stage.actor_count,
            max_concurrent_calls_per_actor=stage.concurrent_calls,
            max_tasks_in_flight_per_actor=stage.concurrent_calls + stage.queued_calls,
            enable_true_multi_threading=True,
        )
        dataset = dataset.map_batches(
            type(stage.name, (StageActor,), {}),
            fn_constructor_args=(stage, get_retry_policy().timeout_s),
            compute=pool,
            batch_size=1 if stage.read_table is decode_bundles else None,  # Ray refuses GPUs without a batch size
            batch_format="pyarrow",
            **stage.resources,
            **actor_options,
        )
    dataset.context.execution_no_progress_timeout_s = -1  # on a CPU, a healthy batch may take longer than any limit
    dataset.context.max_consecutive_actor_init_deaths = MAX_ACTOR_RESTARTS  # a node may die while it loads the models
    return dataset


class ResultStream:
    """The last stage's messages. A thread fetches them, so that the consumer can wait with a timeout."""

    def __init__(
        self,
        tables: Iterable[pa.Table],
        buffer_size: int,
        count_actors: Callable[[], dict[str, ActorCounts]] = dict,
        raylet: psutil.Process | None = None,
    ) -> None:
        self._raylet = raylet
        self.count_actors = count_actors  # by stage name
        self._queue: queue.Queue[list[Any] | Exception | None] = queue.Queue(buffer_size)
        threading.Thread(target=self._fetch_bundles, args=(tables,), daemon=True).start()

    def __iter__(self) -> Iterator[Any]:
        while (messages := self.poll()) is not None:
            yield from messages

    def poll(self, timeout_s: float | None = None) -> list[Any] | None:
        """The next bundle's messages: none after `timeout_s`, and None at the end of the stream."""
        self._check_raylet()
        try:
            result = self._queue.get(timeout=timeout_s)
        except queue.Empty:
            return []
        if isinstance(result, Exception):
            self._check_raylet()  # its death may be the cause
            raise WorkersFailedError(_summarize_ray_error(result))
        if result and isinstance(result[0], Fatal):
            raise ZsvcError(result[0].message)
        return result

    def drain(self) -> Iterator[Any]:
        """The messages that have already arrived, without any errors."""
        for _ in range(self._queue.qsize()):
            result = self._queue.get()
            if isinstance(result, list):
                yield from (message for message in result if not isinstance(message, Fatal))

    def close(self) -> None:
        self._queue.shutdown(immediate=True)

    def _check_raylet(self) -> None:
        if self._raylet is None:
            return
        with suppress(psutil.NoSuchProcess):
            if self._raylet.status() != psutil.STATUS_ZOMBIE:
                return
        raise RayletDiedError(
            f"Ray's raylet on this machine (process {self._raylet.pid}) has died. "
            "Check whether the machine ran out of memory. The same command resumes."
        )

    def _fetch_bundles(self, tables: Iterable[pa.Table]) -> None:
        try:
            try:
                for table in tables:
                    self._queue.put(list(decode_bundles(table)))
                self._queue.put(None)
            except Exception as error:
                self._queue.put(error)
        except queue.ShutDown:
            return


def _summarize_ray_error(error: Exception) -> str:
    """The first and last line, without Ray's colours."""
    text = re.sub(r"\x1b\[\d+m", "", str(error)) or type(error).__name__
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    return redact(" ".join(dict.fromkeys(lines[:1] + lines[-1:])))


@contextmanager
def run_stages(
    inputs: Iterable[list[Any]], stages: Sequence[Stage], *, preserve_order: bool = False, buffer_size: int = 128
) -> Iterator[ResultStream]:
    """Execute `stages` on the connected Ray until the block ends. Each of `inputs` is one call's messages.

    All inputs are put in the object store first. At most `buffer_size` output bundles wait in the driver.
    """
    import ray.data

    dataset = ray.data.from_blocks([encode_bundle(messages) for messages in inputs])
    dataset.context.target_max_block_size = 1  # a block for each bundle: nothing waits for more to fill one
    options = dataset.context.execution_options
    options.preserve_order = preserve_order
    # Without limits, Ray Data would ask the autoscaler for nodes that pools of a fixed size never use.
    cpu_count = sum(stage.actor_count * stage.resources.get("num_cpus", 0) for stage in stages)
    gpu_count = sum(stage.actor_count * stage.resources.get("num_gpus", 0) for stage in stages)
    options.resource_limits = ray.data.ExecutionResources.for_limits(cpu=cpu_count + 1, gpu=gpu_count)
    with warnings.catch_warnings(action="ignore"):  # `max_restarts` is deprecated, but Ray has no other such limit
        dataset = add_stages(dataset, stages, max_restarts=MAX_ACTOR_RESTARTS)
    execution = CancellableExecution(dataset)
    stage_names = [stage.name for stage in stages]
    results = ResultStream(execution, buffer_size, partial(count_actors, stage_names), find_local_raylet())
    try:
        yield results
    finally:
        results.close()
        execution.cancel()


def map_rows[R, T](
    create_function: Callable[[], Callable[[R], T]],
    rows: Iterable[R],
    *,
    name: str = "MapRows",
    rows_per_call: int = 16,
    actor_count: int | None = None,
) -> Iterator[T | ItemError]:
    """Yield a function's result for each of `rows`, in their order, computed on a pool of Ray actors.

    Each actor calls `create_function` once, so it may be a class, or a `functools.partial` of one, whose instances
    hold a decoder or a model. It, the rows and the results must be picklable. All rows are read before the first
    result, and results are computed only a few calls ahead of the consumer. There is an actor for each CPU, unless
    `actor_count` says otherwise. Ray is started if necessary; closing the generator stops the actors.

    An `ItemError` from the function is yielded in place of that row's result. Any other error ends the iteration with
    a `ZsvcError`. The rows of an actor that dies are computed again, so the function must be safe to repeat.
    """
    inputs = [list(batch) for batch in batched(rows, rows_per_call, strict=False)]
    if not inputs:
        return
    with ray_session():
        actor_count, actor_cpus = plan_single_pool(len(inputs), actor_count)
        stage = Stage(
            name=name,
            create_worker=partial(_RowWorker, create_function),
            actor_count=actor_count,
            resources={"num_cpus": actor_cpus},
        )
        with run_stages(inputs, [stage], preserve_order=True, buffer_size=2) as results:
            yield from results


class _RowWorker:
    def __init__(self, create_function: Callable[[], Callable[[Any], Any]]) -> None:
        self._function = create_function()

    def __call__(self, rows: list[Any]) -> Iterator[list[Any]]:
        yield [self._map_row(row) for row in rows]

    def _map_row(self, row: Any) -> Any:
        try:
            return self._function(row)
        except ItemError as error:
            return error
