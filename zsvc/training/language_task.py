"""Tunes a causal language model on caption text, with MAGIC's contrastive objective."""

import tempfile
from collections.abc import Sequence
from itertools import batched
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from zsvc.models.catalog import fetch_language_files
from zsvc.settings.baselines import MAGIC_START
from zsvc.settings.training import LanguageSettings
from zsvc.store import files
from zsvc.store.artifact import OutputDirectory
from zsvc.training.batches import BatchSampler
from zsvc.training.data.texts import TrainingTexts
from zsvc.training.task import TrainingStage, TrainingTask, compute_linear_schedule, map_across_workers

MAGIC_PAD = "<-pad->"


class _ForwardOutput(NamedTuple):
    cross_entropy: Tensor  # summed over tokens
    hidden: Tensor  # [sequences, tokens, width], of the last layer
    mask: Tensor  # [sequences, tokens], false for padding


def compute_contrastive_loss(hidden: Tensor, mask: Tensor, margin: float) -> Tensor:
    """The sum of max(0, margin − 1 + cos(hᵢ, hⱼ)) over the ordered pairs i ≠ j of each sequence."""
    with torch.autocast(hidden.device.type, enabled=False):
        normalized = functional.normalize(hidden.float(), dim=2)
        diagonal = torch.eye(mask.shape[1], dtype=torch.bool, device=mask.device)
        pair_mask = mask[:, :, None] & mask[:, None] & ~diagonal
        return (margin - 1 + normalized @ normalized.mT).relu()[pair_mask].sum()


class LanguageTask(TrainingTask):
    metric = "cross_entropy"
    higher_is_better = False
    model: Any

    def __init__(self, texts: TrainingTexts, settings: LanguageSettings, device: torch.device) -> None:
        from transformers import AutoModelForCausalLM, AutoTokenizer

        self._settings = settings
        self._device = device
        model_directory = fetch_language_files(settings.language_model).directory
        self._tokenizer = AutoTokenizer.from_pretrained(model_directory)
        self.model = AutoModelForCausalLM.from_pretrained(model_directory, dtype=torch.float32)
        self._add_special_tokens()
        self.model.to(device)

        self._training_sequences = self._tokenize_texts(texts.training)
        self._validation_sequences = self._tokenize_texts(texts.validation)
        self._lengths = np.array([len(tokens) - 1 for tokens in self._training_sequences])
        self.stages = [
            TrainingStage(
                name="contrastive",
                module=self.model,
                create_optimizer=torch.optim.AdamW,
                get_learning_rate=self._get_learning_rate,
                sampler=BatchSampler(self._lengths, settings),
                compute_losses=self._compute_losses,
                step_count=settings.steps,
                validate_every=settings.validate_every,
                max_gradient_norm=1.0,
            )
        ]

    def validate(self) -> float:
        batches = batched(sorted(self._validation_sequences, key=len), self._settings.micro_batch, strict=False)
        losses = map_across_workers(lambda batch: float(self._run_forward(batch).cross_entropy), batches)
        return sum(losses) / sum(len(tokens) - 1 for tokens in self._validation_sequences)

    def save_best(self, directory: OutputDirectory) -> None:
        with tempfile.TemporaryDirectory(prefix="zsvc-") as temporary_directory:
            self.model.save_pretrained(temporary_directory)
            self._tokenizer.save_pretrained(temporary_directory)
            # The weights are written last, so a directory that has them is complete.
            for path in sorted(Path(temporary_directory).iterdir(), key=lambda path: path.suffix == ".safetensors"):
                directory.write_bytes(path.name, path.read_bytes())

    def _add_special_tokens(self) -> None:
        """Add MAGIC's start and padding tokens, initialized to the mean embedding."""
        original_size = len(self._tokenizer)
        self._tokenizer.add_special_tokens({"bos_token": MAGIC_START, "pad_token": MAGIC_PAD})
        self.model.resize_token_embeddings(len(self._tokenizer), mean_resizing=False)
        with torch.no_grad():
            for layer in (self.model.get_input_embeddings(), self.model.get_output_embeddings()):
                layer.weight[original_size:] = layer.weight[:original_size].mean(dim=0)
        for config in (self.model.config, self.model.generation_config):
            config.bos_token_id = self._tokenizer.bos_token_id

    def _tokenize_texts(self, texts: list[str]) -> list[list[int]]:
        tokenizer = self._tokenizer
        context_length = getattr(self.model.config, "max_position_embeddings", 1024)
        max_length = min(self._settings.max_tokens, context_length - 1)
        redacted_texts = [files.redact(text) for text in texts]  # the model could memorize a credential
        sequences = tokenizer(redacted_texts, add_special_tokens=False, split_special_tokens=True)["input_ids"]
        return [[tokenizer.bos_token_id, *tokens[:max_length], tokenizer.eos_token_id] for tokens in sequences]

    def _get_learning_rate(self, step: int) -> float:
        settings = self._settings
        warmup_steps = max(1, round(settings.warmup_share * settings.steps))
        return settings.learning_rate * compute_linear_schedule(step, warmup_steps, settings.steps)

    def _run_forward(self, sequences: Sequence[list[int]]) -> _ForwardOutput:
        tensors = [torch.tensor(sequence) for sequence in sequences]
        tokens = pad_sequence(tensors, batch_first=True, padding_value=-1).to(self._device)
        targets = tokens[:, 1:]
        mask = targets >= 0
        # Padding is on the right, so causal attention needs no padding mask.
        hidden = self.model.base_model(input_ids=tokens[:, :-1].clamp_min(0), use_cache=False)[0]
        # GPT-2's logits are near -80, where bfloat16's resolution is 0.5. Centering them changes no probability.
        head = self.model.get_output_embeddings()
        logits = functional.linear(hidden[mask], head.weight - head.weight.mean(dim=0).detach(), head.bias)
        cross_entropy = functional.cross_entropy(logits.float(), targets[mask], reduction="sum")
        return _ForwardOutput(cross_entropy, hidden, mask)

    def _compute_losses(self, micro_batch: np.ndarray, batch: np.ndarray, rng: np.random.Generator) -> dict[str, Any]:
        output = self._run_forward([self._training_sequences[index] for index in micro_batch])
        contrastive_loss = compute_contrastive_loss(output.hidden, output.mask, self._settings.margin)
        lengths = self._lengths[batch]
        token_count = int(lengths.sum())
        pair_count = max(1, int((lengths * (lengths - 1)).sum()))
        return {"cross_entropy": output.cross_entropy / token_count, "contrastive": contrastive_loss / pair_count}
