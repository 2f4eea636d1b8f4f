"""The training loop of one worker. It depends on torch.distributed, but not on Ray or on a particular model.

A step's batch is divided into micro-batches, each with its own seed, which are assigned to workers round-robin. The
weights therefore depend neither on the number of workers nor on where training was interrupted.
"""

import math
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, distributed

from zsvc.errors import ZsvcError
from zsvc.settings.training import TrainingSettings
from zsvc.store import files
from zsvc.store.artifact import OutputDirectory, check_known_keys
from zsvc.training.model_directory import MODEL_FORMAT, RESUME_FILE, read_tensors, write_tensors
from zsvc.training.task import TrainingStage, TrainingTask, map_across_workers


@dataclass
class TrainingState:
    """The field names are keys of the metadata in resume.safetensors."""

    stage: int = 0  # an index into the task's stages
    step: int = 0  # completed steps of that stage
    stale: int = 0  # validations since the last improvement
    best: dict[str, Any] | None = None  # an element of `history`
    history: list[dict[str, Any]] = field(default_factory=list)  # one entry per validation
    sums: dict[str, float] = field(default_factory=dict)  # of each loss, and "steps", since the last validation


class TrainingProgress(NamedTuple):
    stage_name: str | None  # None after the last stage
    step: int
    step_count: int
    best: dict[str, Any] | None
    history: list[dict[str, Any]]


class TrainingLoop:
    def __init__(
        self,
        task: TrainingTask,
        settings: TrainingSettings,
        output_url: str,
        on_progress: Callable[[TrainingProgress], None] = lambda progress: None,
    ) -> None:
        """`on_progress` is called on rank 0 after each step, and once at the end."""
        self._task = task
        self._settings = settings
        self._directory = OutputDirectory(output_url, MODEL_FORMAT)  # the driver holds the lock
        self._on_progress = on_progress
        self._is_rank_zero = not distributed.is_initialized() or distributed.get_rank() == 0
        self._is_distributed = distributed.is_initialized() and distributed.get_world_size() > 1
        self._device = next(task.model.parameters()).device
        self._state = TrainingState()
        self._last_save_time = time.monotonic()

    def run(self) -> None:
        optimizer_state = self._load_state()
        for index, stage in enumerate(self._task.stages):
            if index < self._state.stage or not stage.step_count:
                continue
            optimizer = stage.create_optimizer(stage.module.parameters(), fused=True)
            if index == self._state.stage:
                optimizer.load_state_dict({**optimizer.state_dict(), "state": optimizer_state})
            else:
                self._start_stage(index, optimizer)
            self._train_stage(stage, optimizer)
        self._task.model.eval()
        with self._autocast():
            self._task.finish(self._directory, self._is_rank_zero)
        if self._is_rank_zero:
            self._report_progress(None, 0)

    def _start_stage(self, index: int, optimizer: torch.optim.Optimizer) -> None:
        self._task.load_best(self._directory)
        self._state.stage = index
        self._state.step = 0
        self._state.stale = 0
        if self._is_rank_zero:  # the stage may overwrite the checkpoint that it starts from
            self._save_state(optimizer)

    def _train_stage(self, stage: TrainingStage, optimizer: torch.optim.Optimizer) -> None:
        state = self._state
        gradient = self._allocate_flat_gradient(stage)
        self._task.model.train(stage.use_dropout)
        while state.step < stage.step_count and state.stale < stage.patience:
            self._run_step(stage, optimizer, gradient)
            should_validate = state.step % stage.validate_every == 0 or state.step == stage.step_count
            if should_validate:
                self._validate(stage)
            if self._is_rank_zero:
                self._report_progress(stage.name, stage.step_count)
                if should_validate or time.monotonic() - self._last_save_time >= self._settings.save_interval_s:
                    self._save_state(optimizer)
        if self._is_distributed:
            distributed.barrier()  # the other ranks must not read the best checkpoint before rank 0 has written it

    def _allocate_flat_gradient(self, stage: TrainingStage) -> Tensor:
        """Make every parameter's gradient a view of one buffer, so that a step needs only one all-reduce."""
        parameters = list(stage.module.parameters())
        sizes = [parameter.numel() for parameter in parameters]
        gradient = torch.zeros(sum(sizes), device=self._device)
        for parameter, view in zip(parameters, gradient.split(sizes), strict=True):
            parameter.grad = view.view_as(parameter)
        return gradient

    def _run_step(self, stage: TrainingStage, optimizer: torch.optim.Optimizer, gradient: Tensor) -> None:
        gradient.zero_()
        self._accumulate_gradients(stage)
        if self._is_distributed:
            distributed.all_reduce(gradient)
        norm = float(gradient.norm())
        if not math.isfinite(norm):
            raise ZsvcError(f"Training diverged at step {self._state.step + 1:,}. Restart with a lower learning rate.")
        if stage.max_gradient_norm and norm > stage.max_gradient_norm:
            gradient *= stage.max_gradient_norm / norm
        self._state.step += 1
        optimizer.param_groups[0]["lr"] = stage.get_learning_rate(self._state.step)
        optimizer.step()

    def _accumulate_gradients(self, stage: TrainingStage) -> None:
        state = self._state
        micro_batches = stage.sampler.get_micro_batches(state.step)
        batch = np.concatenate(micro_batches)

        def run_micro_batch(index: int) -> dict[str, float]:
            rng = np.random.default_rng([self._settings.seed, state.stage, state.step, index])
            torch.manual_seed(rng.integers(2**63))
            with self._autocast():
                losses = stage.compute_losses(micro_batches[index], batch, rng)
            torch.stack([loss for loss in losses.values() if isinstance(loss, Tensor)]).sum().backward()
            return {name: float(torch.as_tensor(loss).detach()) for name, loss in losses.items()}

        for losses in map_across_workers(run_micro_batch, range(len(micro_batches))):
            for name, loss in losses.items():
                state.sums[name] = state.sums.get(name, 0) + loss
        state.sums["steps"] = state.sums.get("steps", 0) + 1

    def _validate(self, stage: TrainingStage) -> None:
        state = self._state
        self._task.model.eval()
        with torch.no_grad(), self._autocast():
            score = self._task.validate()
        self._task.model.train(stage.use_dropout)

        step_count = state.sums.pop("steps")
        mean_losses = {name: total / step_count for name, total in state.sums.items()}
        state.sums = {}
        score_key = f"validation_{self._task.metric}"
        state.history.append({"stage": stage.name, "step": state.step, score_key: score, **mean_losses})
        if state.best is None or self._is_improvement(score, state.best[score_key]):
            state.best = state.history[-1]
            state.stale = 0
            if self._is_rank_zero:
                self._task.save_best(self._directory)
        else:
            state.stale += 1

    def _is_improvement(self, score: float, best_score: float) -> bool:
        return score > best_score if self._task.higher_is_better else score < best_score

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self._device.type, torch.bfloat16, enabled=self._settings.precision == "bfloat16")

    def _report_progress(self, stage_name: str | None, step_count: int) -> None:
        state = self._state
        self._on_progress(TrainingProgress(stage_name, state.step, step_count, state.best, state.history))

    def _save_state(self, optimizer: torch.optim.Optimizer) -> None:
        tensors: dict[str, Tensor] = {f"model/{name}": weight for name, weight in self._task.model.named_parameters()}
        for index, parameter_state in optimizer.state_dict()["state"].items():
            tensors |= {f"{index}/{name}": value for name, value in parameter_state.items()}
        write_tensors(self._directory, RESUME_FILE, tensors, asdict(self._state))
        self._last_save_time = time.monotonic()

    def _load_state(self) -> dict[int, dict[str, Tensor]]:
        """Restore the weights and the training state, and return the optimizer's state by parameter index."""
        url = files.join(self._directory.url, RESUME_FILE)
        if not files.exists(url):
            return {}
        tensors, self._state = read_resume_file(url)
        with torch.no_grad():
            for name, weight in self._task.model.named_parameters():
                weight.copy_(tensors.pop(f"model/{name}"))
        check_known_keys(url, tensors, [key for key in tensors if key.partition("/")[0].isdigit()])
        optimizer_state: dict[int, dict[str, Tensor]] = defaultdict(dict)
        for key, value in tensors.items():
            index, name = key.split("/")
            optimizer_state[int(index)][name] = value
        return dict(optimizer_state)


def read_resume_file(url: str) -> tuple[dict[str, Tensor], TrainingState]:
    tensors, metadata = read_tensors(url, TrainingState.__dataclass_fields__)
    return tensors, TrainingState(**metadata)
