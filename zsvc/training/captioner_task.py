"""Trains a captioner: the cycle's losses, then self-critical tuning. Validation CIDEr selects the checkpoint."""

import json
from collections.abc import Iterable, Sequence
from functools import cached_property, lru_cache, partial
from itertools import batched, chain
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from zsvc.evaluation.metrics.ngram import DocumentFrequencies
from zsvc.settings.training import CaptionerSettings
from zsvc.splits.nouns import tokenize_caption
from zsvc.store.artifact import OutputDirectory, to_stored_json
from zsvc.training.batches import BatchSampler
from zsvc.training.beam import beam_search
from zsvc.training.checkpoint import Checkpoint
from zsvc.training.data.examples import CaptionedItem
from zsvc.training.data.preparation import TrainingData
from zsvc.training.data.switcher import SwitchedExample
from zsvc.training.data.vocabulary import PAD
from zsvc.training.model_directory import PREDICTIONS_FILE
from zsvc.training.networks.layers import PaddedBatch
from zsvc.training.passes import CycleModel, compute_self_critical_loss
from zsvc.training.task import TrainingStage, TrainingTask, compute_linear_schedule, map_across_workers


def _normalize_captions(captions: Iterable[str]) -> list[str]:
    return [" ".join(tokenize_caption(caption)) for caption in captions]


class CaptionerTask(TrainingTask):
    metric = "cider"
    higher_is_better = True
    model: CycleModel

    def __init__(self, data: TrainingData, settings: CaptionerSettings, device: torch.device) -> None:
        self._data = data
        self._settings = settings
        self._device = device
        torch.manual_seed(settings.seed)
        self.model = CycleModel(settings, data.shapes, len(data.vocabulary)).to(device)
        self._training_items = data.items["training"]
        self._examples = [
            (item.key, caption)
            for item, captions in zip(self._training_items, data.captions, strict=True)
            for caption in captions
        ]
        self._lengths = np.array([len(caption.tokens) for _, caption in self._examples])
        cache_size = int(settings.cache_gb * 1e9 / self._estimate_item_bytes())
        self._read_features = lru_cache(cache_size)(data.features.read)

        caption_sampler = BatchSampler(self._lengths, settings)
        item_sampler = BatchSampler(np.zeros(len(self._training_items)), settings)
        self._step_count = settings.epochs * caption_sampler.steps_per_epoch
        self.stages = [
            TrainingStage(
                name="cross_entropy",
                module=self.model,
                create_optimizer=partial(torch.optim.Adam, betas=(0.9, 0.98)),
                get_learning_rate=self.get_learning_rate,
                sampler=caption_sampler,
                compute_losses=self._compute_cycle_losses,
                step_count=self._step_count,
                validate_every=caption_sampler.steps_per_epoch,
                patience=settings.patience,
            ),
            TrainingStage(
                name="self_critical",
                module=self.model.captioner,
                create_optimizer=torch.optim.Adam,
                get_learning_rate=lambda step: settings.self_critical_rate,
                sampler=item_sampler,
                compute_losses=self._compute_self_critical_losses,
                step_count=settings.self_critical_epochs * item_sampler.steps_per_epoch,
                validate_every=item_sampler.steps_per_epoch,
                patience=settings.patience,
                use_dropout=False,  # so that the same network generates the beams and scores them
            ),
        ]

    def get_learning_rate(self, step: int) -> float:
        peak_rate = self._settings.learning_rate
        warmup_steps = self._settings.warmup_steps
        if self._settings.decay == "linear":
            return peak_rate * compute_linear_schedule(step, warmup_steps, self._step_count)
        return peak_rate * min(step / warmup_steps, (warmup_steps / step) ** 0.5)

    def validate(self) -> float:
        items = self._data.items["validation"]
        references = [_normalize_captions(item.captions) for item in items]
        candidates = _normalize_captions(self._generate_captions(items))
        scores = DocumentFrequencies(references).compute_scores(candidates, references)
        return float(scores["cider"].mean())

    def save_best(self, directory: OutputDirectory) -> None:
        data = self._data
        Checkpoint(self.model.captioner, data.vocabulary, self._settings, data.features.manifest).save(directory)

    def load_best(self, directory: OutputDirectory) -> None:
        self.model.captioner.load_state_dict(Checkpoint.load(directory.url).model.state_dict())

    def finish(self, directory: OutputDirectory, is_rank_zero: bool) -> None:
        """Caption the test items, if there are any, with the best checkpoint."""
        items = self._data.items.get("test")
        if not items:
            return
        self.load_best(directory)
        rows = [
            {"id": item.id, "segment": item.key.segment, "caption": caption}
            for item, caption in zip(items, self._generate_captions(items), strict=True)
        ]
        if is_rank_zero:
            directory.write_bytes(PREDICTIONS_FILE, json.dumps(to_stored_json(rows), indent=1).encode())

    def _estimate_item_bytes(self) -> int:
        shapes = self._data.shapes
        value_count = shapes.rows * shapes.width + self._settings.max_regions * shapes.region_width
        return value_count * self._data.features.read(self._training_items[0].key).captioner_input.itemsize

    def _compute_cycle_losses(
        self, micro_batch: np.ndarray, batch: np.ndarray, rng: np.random.Generator
    ) -> dict[str, Any]:
        keyed_captions = [self._examples[index] for index in micro_batch]
        examples = [(self._read_features(key), caption) for key, caption in keyed_captions]
        inputs = PaddedBatch.from_arrays([features.captioner_input for features, _ in examples], self._device)
        regions = PaddedBatch.from_arrays([features.generator_input for features, _ in examples], self._device)
        losses = self.model(inputs, regions, self._pad_captions([caption.tokens for _, caption in examples]))
        if switcher := self._data.switcher:
            embeddings = self.model.captioner.embedding.weight
            results = [switcher.switch_noun(caption, features, embeddings, rng) for features, caption in examples]
            switched = {row: result for row, result in enumerate(results) if result}
            if switched:
                losses |= self._compute_switch_losses(list(switched.values()), inputs.mask[list(switched)])
            losses["switched_share"] = len(switched)
        token_count = int(self._lengths[batch].sum())
        return {name: loss / (token_count if name.endswith("_words") else len(batch)) for name, loss in losses.items()}

    def _compute_switch_losses(self, examples: list[SwitchedExample], input_mask: Tensor) -> dict[str, Tensor]:
        regions = PaddedBatch.from_arrays([example.regions for example in examples], self._device)
        captions = self._pad_captions([example.tokens for example in examples])
        output_mask = regions.mask if self._data.shapes.x_is_r else input_mask
        return self.model.compute_switch_losses(regions, captions, output_mask)

    def _compute_self_critical_losses(
        self, micro_batch: np.ndarray, batch: np.ndarray, rng: np.random.Generator
    ) -> dict[str, Any]:
        settings = self._settings
        items = [self._training_items[index] for index in micro_batch]
        inputs = self._load_inputs(items)
        beams, _ = beam_search(self.model.captioner, inputs, settings.beams, settings.max_tokens)
        candidates = _normalize_captions(map(self._data.vocabulary.decode, beams.flatten(0, 1).tolist()))
        item_references = [_normalize_captions(item.captions) for item in items]
        beam_references = [references for references in item_references for _ in range(settings.beams)]
        scores = self._training_frequencies.compute_scores(candidates, beam_references)["cider"]
        rewards = torch.tensor(scores, dtype=torch.float32, device=self._device).view(len(items), -1)
        loss = compute_self_critical_loss(self.model.captioner, inputs, beams, rewards, settings.max_tokens)
        return {"self_critical": loss / len(batch), "reward": float(rewards.mean(dim=1).sum()) / len(batch)}

    @cached_property
    def _training_frequencies(self) -> DocumentFrequencies:
        return DocumentFrequencies(_normalize_captions(item.captions) for item in self._training_items)

    def _generate_captions(self, items: list[CaptionedItem]) -> list[str]:
        settings = self._settings

        def generate_batch(batch: Sequence[CaptionedItem]) -> list[str]:
            beams, _ = beam_search(self.model.captioner, self._load_inputs(batch), settings.beams, settings.max_tokens)
            return [self._data.vocabulary.decode(tokens) for tokens in beams[:, 0].tolist()]

        batches = batched(items, settings.micro_batch, strict=False)
        return list(chain.from_iterable(map_across_workers(generate_batch, batches)))

    def _load_inputs(self, items: Sequence[CaptionedItem]) -> PaddedBatch:
        return PaddedBatch.from_arrays([self._read_features(item.key).captioner_input for item in items], self._device)

    def _pad_captions(self, captions: Sequence[list[int]]) -> Tensor:
        tensors = [torch.tensor(tokens) for tokens in captions]
        return pad_sequence(tensors, batch_first=True, padding_value=PAD).to(self._device)
