"""The interface between the training loop and a model, and the functions that its implementations share."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import distributed, nn

from zsvc.store.artifact import OutputDirectory
from zsvc.training.batches import BatchSampler

# (the micro-batch's example indices, the whole batch's, rng) -> the micro-batch's term of each loss.
# Values that are not tensors are only logged.
type LossFunction = Callable[[np.ndarray, np.ndarray, np.random.Generator], dict[str, Any]]


@dataclass(frozen=True, kw_only=True)
class TrainingStage:
    name: str
    module: nn.Module  # the part of the model that is trained
    create_optimizer: Callable[..., torch.optim.Optimizer]
    get_learning_rate: Callable[[int], float]  # of a step, counted from 1
    sampler: BatchSampler
    compute_losses: LossFunction
    step_count: int
    validate_every: int
    patience: float = math.inf  # validations without improvement before the stage stops early
    use_dropout: bool = True
    max_gradient_norm: float | None = None


class TrainingTask(ABC):
    model: nn.Module
    stages: list[TrainingStage]
    metric: str
    higher_is_better: bool

    @abstractmethod
    def validate(self) -> float:
        """Return the validation metric. Called on every worker."""

    @abstractmethod
    def save_best(self, directory: OutputDirectory) -> None:
        """Called on rank 0 when the validation metric improves."""

    def load_best(self, directory: OutputDirectory) -> None:  # noqa: B027
        """Called on every worker before each stage after the first."""

    def finish(self, directory: OutputDirectory, is_rank_zero: bool) -> None:  # noqa: B027
        """Called on every worker after the last stage."""


def compute_linear_schedule(step: int, warmup_steps: int, step_count: int) -> float:
    """The fraction of the peak learning rate: linear warm-up, then linear decay to 0 at `step_count` + 1."""
    return min(step / warmup_steps, (step_count + 1 - step) / max(1, step_count + 1 - warmup_steps))


def map_across_workers[A, B](function: Callable[[A], B], inputs: Iterable[A]) -> list[B]:
    """Distribute `inputs` round-robin over the workers. Every worker receives all the results, in input order."""
    inputs = list(inputs)
    if not distributed.is_initialized():
        return [function(value) for value in inputs]
    world_size = distributed.get_world_size()
    local_results = [function(value) for value in inputs[distributed.get_rank() :: world_size]]
    results_by_rank: list[Any] = [None] * world_size
    distributed.all_gather_object(results_by_rank, local_results)
    return [results_by_rank[index % world_size][index // world_size] for index in range(len(inputs))]
