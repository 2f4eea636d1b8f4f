"""A frozen causal language model with a tensor interface: no Python work per row, and no synchronization.

transformers is imported on first use, since that takes seconds and the preset `fast` does not need it.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import batched
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from zsvc.errors import ZsvcError
from zsvc.models.attention import (
    LENGTH_DIM,
    ROW_DIM,
    TRITON_MAX_LENGTH,
    KVCache,
    PackedAttention,
    Packing,
    PaddedAttention,
    TritonPackedAttention,
    disable_cudnn_attention,
    make_causal_mask,
    supports_triton,
)
from zsvc.models.calibration_text import SAMPLE_TEXT
from zsvc.models.catalog import fetch_language_files
from zsvc.models.linear import HALF_PRECISIONS, Linear, choose_precision, get_activation_dtype
from zsvc.models.transfer import to_device

__all__ = ["ForwardOutput", "KVCache", "LanguageModel", "OutputHead"]

_ATTENTION_NAME = "zsvc"
_BODY_TILE_ROWS = 48  # rows in each float32 matrix multiplication
_HEAD_TILE_ROWS = 16
_HEAD_ALIGNMENT = 64  # a GPU's fast 16-bit kernels need an aligned output width, which 50,257 is not


def _dispatch_attention(
    _: nn.Module, query: Tensor, key: Tensor, value: Tensor, *__: Any, **kwargs: Any
) -> tuple[Tensor, None]:
    return kwargs["zsvc_attention"].attend(query, key, value, kwargs.get("scaling")), None


def _dispatch_block(
    eager_forward: Callable[..., Any], compiled_forward: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    """Run a compiled block if the attention is an iterator of per-layer objects, which one graph can serve."""
    attention = kwargs.pop("zsvc_attention")
    if isinstance(attention, Iterator):
        return compiled_forward(*args, zsvc_attention=next(attention), **kwargs)
    return eager_forward(*args, zsvc_attention=attention, **kwargs)


@dataclass(frozen=True)
class ForwardOutput:
    hidden: Tensor  # float32 [rows, new tokens, width]
    _new_states: list[Tensor]

    def stack_states(self) -> Tensor:
        """The new tokens' keys and values, shaped as `KVCache.states`, without a gradient."""
        return torch.stack(self._new_states).detach().unflatten(0, (-1, 2))


class LanguageModel:
    """A transformers model with zsvc's linear layers and attention.

    `forward`, `forward_packed` and `forward_cached` take and return device tensors, and can be captured in a CUDA
    graph. In float32 on a CPU, a row's result is bitwise independent of the other rows, given equal padded lengths.

        cache = model.allocate_cache(row_count, max_length)
        hidden = model.forward_cached(prompts, positions, cache, positions)  # [rows, prompt length, width]
        hidden = model.forward_cached(next_tokens, next_positions, cache, next_positions)  # [rows, 1, width]
        logits = head(hidden[:, -1])  # head = model.build_head()
    """

    def __init__(self, model: Any, tokenizer: Any, device: torch.device, precision: str, gradients: bool) -> None:
        from zsvc.models.layers import replace_layers

        self.identity = ""  # the weights' revision and the precision, as a key for cached results
        self.device = device
        self.precision = precision
        self.tokenizer = tokenizer
        self.end_token = tokenizer.eos_token_id
        self.start_token = self.end_token if tokenizer.bos_token_id is None else tokenizer.bos_token_id
        self._max_length = getattr(model.config, "max_position_embeddings", 1024)
        model = model.to(device).eval().requires_grad_(False)
        self._body = model.base_model
        layers = replace_layers(self._body)
        self._output_layer = model.float().get_output_embeddings()
        self.width = self._output_layer.weight.shape[1]

        self._use_triton = False
        self.cache_dtype = torch.float32  # until the layers are frozen
        self.state_shape = self._install_attention(model)  # layers, 2, key/value heads, head width
        for layer in layers:
            layer.freeze(precision, gradients=gradients, tile_rows=_BODY_TILE_ROWS)
        self.cache_dtype = get_activation_dtype(precision)
        for parameter in (*self._body.parameters(), *self._output_layer.parameters()):
            parameter.data = parameter.data.clone()  # otherwise these keep the whole weights file memory-mapped

    @staticmethod
    def load(
        name: str, device: torch.device | str = "cpu", precision: str = "float32", gradients: bool = True
    ) -> "LanguageModel":
        from transformers import AutoModelForCausalLM, AutoTokenizer
        from transformers.utils import logging

        device = torch.device(device)
        files = fetch_language_files(name)
        logging.disable_progress_bar()
        stock_model = AutoModelForCausalLM.from_pretrained(files.directory, dtype="auto")
        tokenizer = AutoTokenizer.from_pretrained(files.directory)
        model = LanguageModel(stock_model, tokenizer, device, choose_precision(precision, device), gradients)
        model.identity = f"{files.revision} {model.precision}"
        return model

    def forward(
        self, tokens: Tensor, positions: Tensor, caches: Sequence[KVCache] = (), mask: Tensor | None = None
    ) -> ForwardOutput:
        """Run `tokens` [rows, n] at `positions` [rows, n] after `caches`. Differentiable in each cache's states.

        `mask` [rows, n, n] says which new tokens each new token attends to, and is causal by default. Every token
        must attend to at least one entry. Pad rows on the right with any valid token.
        """
        if mask is None:
            mask = make_causal_mask(len(tokens), tokens.shape[1], self.device)
        attention = PaddedAttention(caches, mask, self.cache_dtype)
        return ForwardOutput(self._run_body(tokens, positions, attention), attention.new_states)

    def forward_packed(
        self, tokens: Tensor, positions: Tensor, lengths: Tensor, token_count: int, caches: Sequence[KVCache] = ()
    ) -> Tensor:
        """As a causal `forward`, but skips the padding. Returns each row's last hidden state [rows, width].

        `lengths` [rows] are at least 1. `token_count` is at least their sum, and sets the shape of the computation.
        """
        packing = Packing(lengths, tokens.shape[1], token_count)
        attention: Any
        if self._use_triton and _fits_triton_kernel(tokens, caches):
            states = caches[0].states.to(self.cache_dtype).flatten(0, 1).unbind()
            attention = (TritonPackedAttention(packing, *layer_states) for layer_states in batched(states, 2))
        else:
            attention = PackedAttention(packing, caches, self.cache_dtype)
        hidden = self._run_body(packing.pack(tokens)[None], packing.pack(positions)[None], attention)
        return hidden[0].index_select(0, packing.last_indices)

    @torch.no_grad()
    def forward_cached(
        self,
        tokens: Tensor,
        positions: Tensor,
        cache: KVCache,
        write_indices: Tensor,
        prefixes: Sequence[KVCache] = (),
    ) -> Tensor:
        """Run `tokens` [rows, n] with a preallocated `cache`, without a gradient. Returns hidden [rows, n, width].

        The new keys and values are written in place at `write_indices` [rows, n] of `cache.states`, which may be a
        view. Each token then attends to `prefixes` and to the entries in `cache.mask`, which must include its own.
        Without a mask, it attends to the entries up to its write index. `prefixes` cost one concatenation in each
        layer; copy a prefix to the start of `cache` to avoid that.
        """
        if cache.mask is None:
            mask = torch.arange(cache.states.shape[LENGTH_DIM], device=self.device) <= write_indices[:, :, None]
        else:
            mask = cache.expand_mask(*tokens.shape)
        attention = PaddedAttention(prefixes, mask, self.cache_dtype, cache.states, write_indices)
        return self._run_body(tokens, positions, attention)

    def compile(self) -> None:
        """Make `forward_packed` use compiled blocks and the Triton attention kernel, if that supports the model."""
        layer_count, _, head_count, head_width = self.state_shape
        is_grouped = head_count != self._body.config.num_attention_heads
        if self._use_triton or is_grouped or not supports_triton(self.device, self.precision, head_width):
            return
        self._use_triton = True
        blocks = next(m for m in self._body.modules() if isinstance(m, nn.ModuleList) and len(m) == layer_count)
        for index, block in enumerate(blocks):
            # The first block's input needs no gradient, so compiling it would add a second graph.
            compiled_forward = torch.compile(block.forward, dynamic=True) if index else block.forward
            block.forward = partial(_dispatch_block, block.forward, compiled_forward)

    def forward_sequence(self, tokens: Sequence[int]) -> ForwardOutput:
        """`forward` for one row of host tokens from position 0."""
        positions = torch.arange(len(tokens), device=self.device)
        return self.forward(to_device([tokens], self.device), positions[None])

    def allocate_cache(self, row_count: int, length: int, dtype: torch.dtype | None = None) -> KVCache:
        """A cache of zeros, in `cache_dtype` by default."""
        layer_count, _, head_count, head_width = self.state_shape
        shape = (layer_count, 2, row_count, head_count, length, head_width)
        return KVCache(torch.zeros(shape, dtype=dtype or self.cache_dtype, device=self.device))

    def join_caches(self, rows: Sequence[Tensor], max_length: int) -> KVCache:
        """A new padded float32 cache from each row's keys and values [layers, 2, heads, length, head width]."""
        lengths = [row.shape[3] for row in rows]
        # In float32 the padded length is constant, so that a row's sums do not depend on other rows' lengths.
        padded_length = max_length if self.precision == "float32" else max(lengths)
        states = self.allocate_cache(len(rows), padded_length, torch.float32).states
        for index, row in enumerate(rows):
            states[:, :, index, :, : lengths[index]] = row
        mask = torch.arange(padded_length, device=self.device) < to_device(lengths, self.device)[:, None]
        return KVCache(states, mask)

    def build_head(self, tokens: Tensor | None = None) -> "OutputHead":
        """The output layer for `tokens`, or for the whole vocabulary."""
        selection = slice(len(self.tokenizer)) if tokens is None else tokens
        bias = self._output_layer.bias
        return OutputHead(
            self._output_layer.weight[selection], None if bias is None else bias[selection], self.precision
        )

    def encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False)

    def encode_batch(self, texts: list[str]) -> list[list[int]]:
        encodings = self.tokenizer.backend_tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        return [encoding.ids for encoding in encodings]

    def decode(self, tokens: Sequence[int]) -> str:
        return self.tokenizer.backend_tokenizer.decode(tokens, skip_special_tokens=True)

    @cached_property
    def token_texts(self) -> list[str]:
        """The text that each token appends. It is empty for special tokens."""
        anchor = self.encode("a")[-1]  # some tokenizers drop a text's leading space
        pairs = [[anchor, token] for token in range(len(self.tokenizer))]
        texts = self.tokenizer.backend_tokenizer.decode_batch(pairs, skip_special_tokens=True)
        return [text.lstrip(" ")[1:] for text in texts]

    def decode_continuations(self, tokens: Sequence[int], candidates: Sequence[int]) -> tuple[str, list[str]]:
        """A text and one suffix per candidate, such that text + suffix == decode([*tokens, candidate])."""
        text = self.decode(tokens)
        if not text.endswith("\N{REPLACEMENT CHARACTER}"):
            return text, [self.token_texts[candidate] for candidate in candidates]
        text = text.rstrip("\N{REPLACEMENT CHARACTER}")  # a candidate may complete the partial UTF-8 sequence
        return text, [self.decode([*tokens, candidate])[len(text) :] for candidate in candidates]

    def check_length(self, token_count: int) -> None:
        if token_count > self._max_length:
            raise ZsvcError(
                f"The prompt and the sentence need {token_count} tokens, but the language model's context length is "
                f"{self._max_length}. Shorten the prompts or lower max_tokens."
            )

    def estimate_row_bytes(self, cached_tokens: int, differentiated_tokens: int) -> int:
        """The approximate memory of one row's float32 cache entries, saved activations and logits."""
        activations_per_token = 14 * self.state_shape[0] * self.width
        element_count = cached_tokens * self.state_shape.numel() + differentiated_tokens * activations_per_token
        return 4 * (element_count + 16 * len(self.tokenizer))

    def _run_body(self, tokens: Tensor, positions: Tensor, attention: Any) -> Tensor:
        with disable_cudnn_attention():
            return self._body(input_ids=tokens, position_ids=positions, use_cache=False, zsvc_attention=attention)[0]

    def _install_attention(self, model: Any) -> torch.Size:
        """Switch `model` to zsvc's attention, verify and calibrate it, and return the shape of one token's states."""
        from transformers import AttentionInterface

        AttentionInterface.register(_ATTENTION_NAME, _dispatch_attention)
        tokens = [self.start_token, *self.encode(SAMPLE_TEXT[-1])]
        expected_logits = model(torch.tensor([tokens], device=self.device), use_cache=False).logits[0, -1]
        model.set_attn_implementation(_ATTENTION_NAME)
        output = self.forward_sequence(tokens)
        logits = self._output_layer(output.hidden[0, -1])
        is_equivalent = bool(output._new_states) and torch.allclose(logits, expected_logits, rtol=1e-3, atol=1e-2)
        if is_equivalent:
            # State outside attention, such as a convolution's, would leak between packed rows.
            packed_logits = self._output_layer(self._run_calibration_text()[-1])
            is_equivalent = torch.allclose(packed_logits, expected_logits, rtol=1e-3, atol=1e-2)
        if not is_equivalent:
            raise ZsvcError(
                f"The language model's architecture ({model.config.model_type}) is not a standard causal transformer, "
                "which pseudo-tokens need. GPT-2, Llama, Qwen and GPT-NeoX models work."
            )
        return output.stack_states()[:, :, 0, :, 0].shape

    def _run_calibration_text(self) -> Tensor:
        """Run `SAMPLE_TEXT` packed, so that each layer's last input is its int8 calibration data."""
        rows = [[self.start_token, *self.encode(text)] for text in SAMPLE_TEXT]
        lengths = [len(row) for row in rows]
        tokens = to_device([row + [0] * (max(lengths) - len(row)) for row in rows], self.device)
        positions = torch.arange(max(lengths), device=self.device).expand_as(tokens)
        return self.forward_packed(tokens, positions, to_device(lengths, self.device), sum(lengths))


def _fits_triton_kernel(tokens: Tensor, caches: Sequence[KVCache]) -> bool:
    if len(caches) != 1 or caches[0].mask is not None:
        return False
    shape = caches[0].states.shape
    return shape[ROW_DIM] == len(tokens) and max(tokens.shape[1], shape[LENGTH_DIM]) <= TRITON_MAX_LENGTH


class OutputHead:
    """Maps hidden states [rows, width] to raw float32 logits [rows, tokens].

    GPT-2's logits are near −80, where bfloat16 has a resolution of 0.5, so their mean is computed separately.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None, precision: str) -> None:
        self._token_count = len(weight)
        self._mean_weight = weight.mean(dim=0)
        weight = weight - self._mean_weight
        if precision in HALF_PRECISIONS:
            padding = -len(weight) % _HEAD_ALIGNMENT
            weight = functional.pad(weight, (0, 0, 0, padding))
            bias = None if bias is None else functional.pad(bias, (0, padding))
        self._centered_layer = Linear(weight, bias, sensitive=True)  # the logits' gradient has a wide range
        self._centered_layer.freeze(precision, tile_rows=_HEAD_TILE_ROWS)

    def __call__(self, hidden: Tensor) -> Tensor:
        # A shift of all logits changes no probability, so it needs no gradient.
        mean_logits = (hidden.detach() * self._mean_weight).sum(dim=1, keepdim=True)
        return self._centered_layer(hidden)[:, : self._token_count] + mean_logits
