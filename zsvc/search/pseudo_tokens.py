"""The pseudo-tokens of every slot in a batch, and their optimizer. All state is in device tensors of fixed shape."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from zsvc.models.attention import ROW_DIM
from zsvc.models.language import LanguageModel
from zsvc.settings import Settings

_BETA_1 = 0.9
_BETA_2 = 0.999
_EPSILON = 1e-8


def apply_adamw(offset: Tensor, first_moment: Tensor, second_moment: Tensor, gradient: Tensor, factors: Tensor) -> None:
    """One AdamW step in place, with a step count and a learning rate per row, which torch.optim does not support.

    `factors` [3, rows, 1, 1, 1] holds the weight decay multiplier, the step size and the second bias correction.
    """
    decay, step_size, correction = factors
    gradient = gradient.float()
    first_moment.mul_(_BETA_1).add_(gradient * (1 - _BETA_1))
    second_moment.mul_(_BETA_2).add_(gradient.square().mul_(1 - _BETA_2))
    denominator = second_moment.div(correction).sqrt_().add_(_EPSILON)
    offset.mul_(decay).sub_(first_moment.div(denominator).mul_(step_size))


class PseudoTokens:
    """C₀ + Δ for each slot: keys and values that the language model attends to before a row's text.

    Neither `get_states` nor `update` involves the host, so both can be captured in a CUDA graph:

        states = pseudo_tokens.get_states(row_count)
        losses = compute_losses(model.forward(tokens, positions, [KVCache(states)]))
        pseudo_tokens.update(states, losses, learning_rates)
    """

    def __init__(
        self, model: LanguageModel, settings: Settings, capacity: int, optimizer: Callable[..., None] = apply_adamw
    ) -> None:
        """`optimizer` may be a compiled `apply_adamw`."""
        self._model = model
        self._settings = settings
        self._optimizer = optimizer
        # [layers, 2, 1, heads, pseudo-tokens, head width]
        self._start_token_states = model.forward_sequence([model.start_token] * settings.pseudo_tokens).stack_states()
        self.initial_states = model.allocate_cache(capacity, settings.pseudo_tokens).states  # C₀
        self.offset = torch.zeros_like(self.initial_states, dtype=torch.float32)  # Δ
        self.first_moment = torch.zeros_like(self.offset)
        self.second_moment = torch.zeros_like(self.offset)
        self._update_counts = torch.zeros(capacity, dtype=torch.float64, device=model.device)

    def reset(self, slots: slice, generator: np.random.Generator | None = None) -> None:
        """Set Δ and the optimizer state to zero. With pseudo_start=random, `generator` draws the tokens of C₀."""
        initial_states = self._start_token_states
        if self._settings.pseudo_start == "random" and generator is not None:
            tokens = generator.integers(len(self._model.tokenizer), size=self._settings.pseudo_tokens)
            initial_states = self._model.forward_sequence(tokens.tolist()).stack_states()
        self.initial_states[:, :, slots] = initial_states
        for state in (self.offset, self.first_moment, self.second_moment):
            state[:, :, slots].zero_()
        self._update_counts[slots].zero_()

    def move(self, source: int, target: int) -> None:
        for state in (self.initial_states, self.offset, self.first_moment, self.second_moment):
            state[:, :, target] = state[:, :, source]
        self._update_counts[target] = self._update_counts[source]

    def get_states(self, row_count: int) -> Tensor:
        """C₀ + Δ of the first `row_count` slots, shaped as `KVCache.states`, as a new leaf that requires a gradient."""
        initial_states = self.initial_states[:, :, :row_count]
        states = initial_states.new_empty(initial_states.shape)
        return torch.add(initial_states, self.offset[:, :, :row_count], out=states).requires_grad_()

    def update(self, states: Tensor, losses: Tensor, learning_rates: Tensor) -> Tensor:
        """Take one step on Δ for `losses` computed from `states`, and return the gradient. `learning_rates` is [rows].

        Rows are independent, so the gradient of the summed losses is each row's own gradient.
        """
        (gradient,) = torch.autograd.grad(losses.sum(), states)
        row_count = states.shape[ROW_DIM]
        offset = self.offset[:, :, :row_count]
        if self._settings.update == "normalised":
            flat_gradients = gradient.movedim(ROW_DIM, 0).flatten(1).float().contiguous()
            step_sizes = self._settings.normalised_step / flat_gradients.norm(dim=1).clamp_min(1e-12)
            offset -= gradient * step_sizes[:, None, None, None]
            return gradient

        update_counts = self._update_counts[:row_count].add_(1)
        decay = 1 - learning_rates * self._settings.weight_decay
        step_size = learning_rates / -torch.expm1(update_counts * math.log(_BETA_1))  # 1 − β₁ᵗ
        correction = -torch.expm1(update_counts * math.log(_BETA_2))
        factors = torch.stack([decay, step_size, correction]).float()[:, :, None, None, None]
        first_moment = self.first_moment[:, :, :row_count]
        second_moment = self.second_moment[:, :, :row_count]
        self._optimizer(offset, first_moment, second_moment, gradient, factors)
        return gradient
