"""A frozen transformers image-text-to-text model that generates several samples from one prefill of each item."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache, GenerationConfig, LogitsProcessorList

from zsvc.models.layers import replace_layers
from zsvc.models.linear import Linear
from zsvc.search.vlm.sampling import TokenSampler

# Text models with one position for each token and full attention in every layer, so that a mask can separate samples.
_SHARED_PREFIX_TEXT_MODELS = ("llama", "qwen2", "qwen3")
_PROMPT = -1  # in place of a sample index, for a cache entry that every sample attends to
_PADDING = -2


class VisionLanguageModel:
    """`inputs` are those of the model's processor, padded on the left."""

    def __init__(self, model: Any, device: torch.device) -> None:
        self.device = device
        self._model = model.to(device).eval().requires_grad_(False)
        self._dtype = model.dtype
        end_tokens = model.generation_config.eos_token_id
        self.end_tokens: list[int] = [end_tokens] if isinstance(end_tokens, int) else list(end_tokens or ())
        text_config = model.config.get_text_config()
        has_sliding_window = getattr(text_config, "use_sliding_window", False)
        self.shares_prefix = text_config.model_type in _SHARED_PREFIX_TEXT_MODELS and not has_sliding_window
        # transformers renamed this parameter after 5.17, which GPU hosts' images have.
        self._cache_parameter = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"

    @torch.no_grad()
    def quantize_layers(self, calibration_inputs: Mapping[str, Tensor]) -> None:
        """Convert the transformer blocks and the output layer to int8."""
        stacks = [module for module in self._model.modules() if isinstance(module, nn.ModuleList)]
        layers = [layer for stack in stacks for layer in replace_layers(stack)]
        stock_head = self._model.get_output_embeddings()
        layers.append(Linear(stock_head.weight, stock_head.bias))
        self._model.set_output_embeddings(layers[-1])
        self._model(**self._move_inputs(calibration_inputs), use_cache=False)
        for layer in layers:
            layer.freeze("int8")
        for parameter in self._model.parameters():
            parameter.data = parameter.data.clone()  # otherwise these keep the whole weights file memory-mapped

    @torch.no_grad()
    def generate_samples(self, inputs: Mapping[str, Tensor], sampler: TokenSampler) -> None:
        """Run `sampler` until its samples are finished or reach its step limit."""
        generate = self._generate_with_shared_prefix if self.shares_prefix else self._generate_with_transformers
        generate(self._move_inputs(inputs), sampler)

    def _move_inputs(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {
            name: tensor.to(self.device, self._dtype if tensor.is_floating_point() else tensor.dtype)
            for name, tensor in inputs.items()
        }

    def _generate_with_shared_prefix(self, inputs: dict[str, Tensor], sampler: TokenSampler) -> None:
        """An item is one row of the cache: its prompt, then the tokens of all its samples, which a mask separates."""
        cache = {self._cache_parameter: DynamicCache(), "use_cache": True}
        is_prompt = inputs["attention_mask"].bool()
        positions = (is_prompt.cumsum(dim=1) - 1).clamp_min(0)
        logits = self._model(**inputs, **cache, position_ids=positions, logits_to_keep=1).logits
        owners = torch.where(is_prompt, _PROMPT, _PADDING)  # [items, cache entries]
        sample_indices = self._list_sample_indices(sampler)
        tokens = sampler.draw_tokens(logits.expand(-1, sampler.sample_count, -1), sample_indices)
        for step in range(1, sampler.max_steps):
            # Unfinished samples move to the left, and the columns in which every item's are finished are dropped.
            is_finished = sampler.is_finished.gather(1, sample_indices)
            column_count = int((~is_finished).sum(dim=1).max())
            if column_count == 0:
                break
            columns = is_finished.byte().argsort(dim=1, stable=True)[:, :column_count]
            sample_indices = sample_indices.gather(1, columns)
            owners = torch.cat([owners, sample_indices], dim=1)
            is_visible = (owners[:, None] == _PROMPT) | (owners[:, None] == sample_indices[:, :, None])
            mask = torch.where(is_visible, 0.0, -torch.inf).to(self._dtype)
            logits = self._model(
                input_ids=tokens.gather(1, columns),
                attention_mask=mask[:, None],
                position_ids=(positions[:, -1:] + step).expand(-1, column_count),
                **cache,
            ).logits
            tokens = sampler.draw_tokens(logits, sample_indices)

    def _generate_with_transformers(self, inputs: dict[str, Tensor], sampler: TokenSampler) -> None:
        """For any other architecture. Each sample is a row with its own copy of the prompt."""
        sample_indices = self._list_sample_indices(sampler)

        def force_tokens(_: Tensor, logits: Tensor) -> Tensor:
            tokens = sampler.draw_tokens(logits.unflatten(0, sample_indices.shape), sample_indices)
            return torch.full_like(logits, -torch.inf).scatter_(1, tokens.view(-1, 1), 0.0)

        config = GenerationConfig(
            do_sample=True,
            num_beams=1,
            num_return_sequences=sampler.sample_count,
            max_new_tokens=sampler.max_steps,
            repetition_penalty=1.0,
            eos_token_id=self.end_tokens,
            pad_token_id=self.end_tokens[0],
            use_cache=True,
        )
        self._model.generate(**inputs, generation_config=config, logits_processor=LogitsProcessorList([force_tokens]))

    def _list_sample_indices(self, sampler: TokenSampler) -> Tensor:
        return torch.arange(sampler.sample_count, device=self.device).expand(sampler.item_count, -1)
