"""Runs a training task on Ray Train, and streams its progress to the driver."""

import logging
import os
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Generator
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import ray
import torch
from ray.train import TrainingFailedError
from ray.train.torch import TorchTrainer, get_device
from ray.train.v2.api.config import FailureConfig, RunConfig, ScalingConfig
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer
from ray.util.queue import Empty, Queue

from zsvc.errors import ZsvcError
from zsvc.runtime.nodes import Node, count_cluster_nodes, count_resources
from zsvc.runtime.ray_compat import is_head_process, remove_placement_group_cleaner
from zsvc.settings.training import TrainingSettings
from zsvc.store import files
from zsvc.training.loop import TrainingLoop, TrainingProgress
from zsvc.training.model_directory import MODEL_FORMAT
from zsvc.training.task import TrainingTask

MAX_RESTARTS = 3  # after the loss of a worker or its node; each resumes from the last save
PROGRESS_INTERVAL_S = 0.5


@dataclass(frozen=True)
class TrainingJob:
    create_task: Callable[[Any, Any, torch.device], TrainingTask]  # takes data, settings and device
    data: Any
    settings: TrainingSettings
    output_url: str


def plan_workers(settings: TrainingSettings) -> tuple[ScalingConfig, int]:
    """Return the scaling configuration and each worker's thread count."""
    nodes = count_cluster_nodes()
    gpu_count, cpu_count = count_resources(nodes)
    micro_batch_count = settings.batch_size // settings.micro_batch
    use_gpu = settings.device == "cuda" or (settings.device == "auto" and gpu_count > 0)
    default_worker_count = max(1, min(gpu_count, micro_batch_count)) if use_gpu else 1
    worker_count = settings.workers or default_worker_count
    max_worker_count = gpu_count if use_gpu else cpu_count
    if worker_count > max_worker_count:
        raise ZsvcError(
            f"{worker_count} workers need one {'GPU' if use_gpu else 'CPU'} each, and the cluster can have "
            f"{max_worker_count}. Add nodes, or change `workers` or `device`."
        )
    if worker_count > micro_batch_count:
        raise ZsvcError(
            f"A batch has {micro_batch_count} micro-batches, too few for {worker_count} workers. Lower micro_batch."
        )
    if use_gpu:
        return ScalingConfig(num_workers=worker_count, use_gpu=True), 1
    thread_count = _choose_thread_count(nodes, worker_count)
    return ScalingConfig(num_workers=worker_count, resources_per_worker={"CPU": thread_count}), thread_count


def _choose_thread_count(nodes: Counter[Node], worker_count: int) -> int:
    """The maximum CPUs per worker at which `worker_count` workers fit. OMP_NUM_THREADS caps it on a local Ray."""
    thread_count = max(node.cpus for node in nodes)
    while sum(node.cpus // thread_count * node_count for node, node_count in nodes.items()) < worker_count:
        thread_count -= 1
    thread_limit = os.environ.get("OMP_NUM_THREADS", "")
    if thread_limit.isdigit() and "RAY_ADDRESS" not in os.environ:
        return max(1, min(thread_count, int(thread_limit)))
    return thread_count


class _ProgressSender:
    """Sends every validation and the final update, and rate-limits the other updates."""

    def __init__(self, queue: Queue) -> None:
        self._queue = queue
        self._last_send_time = 0.0
        self._history_length = 0

    def send_progress(self, progress: TrainingProgress) -> None:
        """Raises once the driver has exited, which stops the worker."""
        is_due = time.monotonic() - self._last_send_time >= PROGRESS_INTERVAL_S
        if is_due or len(progress.history) != self._history_length or progress.stage_name is None:
            self._queue.put(progress)
            self._last_send_time = time.monotonic()
            self._history_length = len(progress.history)


def _run_worker(config: dict[str, Any]) -> None:
    job: TrainingJob = ray.get(config["job"])
    queue: Queue = config["queue"]
    try:
        queue.qsize()  # raises if the driver has exited, so that a restarted worker writes nothing
        torch.set_num_threads(config["thread_count"])
        if not files.exists(files.join(job.output_url, MODEL_FORMAT.manifest_name)):
            raise ZsvcError(f"A worker cannot see {files.redact(job.output_url)}. Use storage that every node shares.")
        device = get_device() if config["use_gpu"] else torch.device("cpu")
        task = job.create_task(job.data, job.settings, device)
        TrainingLoop(task, job.settings, job.output_url, _ProgressSender(queue).send_progress).run()
    # These errors go to the driver instead of Ray Train, because a restart would fail in the same way.
    except ZsvcError as error:
        queue.put(ZsvcError(str(error)))
    except torch.OutOfMemoryError as error:
        queue.put(ZsvcError(f"{error} Lower micro_batch."))


def _select_trainer_class(scaling: ScalingConfig) -> Any:
    # One worker needs no process group, and so no port.
    base_class: Any = DataParallelTrainer if scaling.num_workers == 1 else TorchTrainer
    return remove_placement_group_cleaner(base_class) if is_head_process() else base_class


def _start_trainer(trainer: DataParallelTrainer) -> Future[Any]:
    """Run `fit` on a daemon thread. On the main thread, Ray Train would handle Ctrl-C and exit with status 0."""
    future: Future[Any] = Future()

    def run_fit() -> None:
        try:
            future.set_result(trainer.fit())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run_fit, daemon=True).start()
    return future


def run_workers(job: TrainingJob) -> Generator[TrainingProgress]:
    scaling, thread_count = plan_workers(job.settings)
    logging.getLogger("ray.train").setLevel(logging.ERROR)
    driver_node = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
    queue = Queue(actor_options={"num_cpus": 0, "label_selector": driver_node})
    is_loopback = ray.util.get_node_ip_address().startswith("127.") and sys.platform == "linux"
    # Ray Train's storage_path stays empty: the loop writes its own checkpoints, to any fsspec URL.
    with tempfile.TemporaryDirectory(prefix="zsvc-", ignore_cleanup_errors=True) as storage_path:
        trainer = _select_trainer_class(scaling)(
            _run_worker,
            train_loop_config={
                "job": ray.put(job),
                "queue": queue,
                "thread_count": thread_count,
                "use_gpu": scaling.use_gpu,
            },
            scaling_config=scaling,
            run_config=RunConfig(
                storage_path=storage_path,
                failure_config=FailureConfig(max_failures=MAX_RESTARTS),
                worker_runtime_env={"env_vars": {"GLOO_SOCKET_IFNAME": "lo"} if is_loopback else {}},
            ),
        )
        fit_future = _start_trainer(trainer)
        try:
            while not (fit_future.done() and queue.empty()):
                with suppress(Empty):
                    message = queue.get(timeout=PROGRESS_INTERVAL_S)
                    if isinstance(message, ZsvcError):
                        raise message
                    yield message
            fit_future.result()
        except TrainingFailedError as error:
            cause = files.redact(str(error).strip().splitlines()[-1])
            raise ZsvcError(
                f"The workers failed repeatedly: {cause}\nThe same command resumes from the last save."
            ) from None
        finally:
            queue.shutdown(force=True)
