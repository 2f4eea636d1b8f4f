"""Evolving pseudo-tokens as Tewel et al. (2022) describe them: the presets `paper` and `released`.

A step has three phases of fixed shape, each one CUDA graph on a GPU with the setting `compile`:

1. `_propose` runs the language model, lists the candidates, applies the rules and samples the next token.
2. The candidate encoder embeds the candidates with CLIP. Meanwhile the host receives them, in the step's only wait.
3. `_update` computes the losses and takes one optimizer step on the pseudo-tokens.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from zsvc.models.clip import FastClipEncoder
from zsvc.models.clip_candidates import TableCandidateEncoder
from zsvc.models.cuda_graphs import GraphedFunction, GraphMemoryPool
from zsvc.models.language import LanguageModel
from zsvc.models.transfer import HostTransfer, to_device
from zsvc.search.choice import choose_sentence
from zsvc.search.clip_scorer import ClipScorer, TextCandidateEncoder
from zsvc.search.methods.clip_targets import ClipTargets
from zsvc.search.methods.contexts import ContextBatch, Contexts, Prompts
from zsvc.search.methods.token_rules import TokenRules
from zsvc.search.pseudo_tokens import PseudoTokens, apply_adamw
from zsvc.search.state import SearchState, Sentence
from zsvc.settings import Settings


class Proposal(NamedTuple):
    candidates: Tensor  # [rows, candidates]: the likeliest tokens before the rules
    options: Tensor  # [rows, sample_top_k]: the best tokens after the rules
    host_data: Tensor  # float64 [rows, 2 + candidates]: the sampled token, its log-probability, the candidates


class StepOutput(NamedTuple):
    tokens: np.ndarray  # [rows]
    log_probs: np.ndarray  # [rows], under the unconditioned language model
    candidates: np.ndarray  # [rows, candidates]
    text_embeddings: Tensor  # [rows, candidates, width]
    options: Tensor  # this and the losses may have padding rows
    vision_loss: Tensor
    language_loss: Tensor


class _SavedForUpdate(NamedTuple):
    pseudo_tokens: Tensor
    log_probs: Tensor  # [rows, vocabulary], differentiable in `pseudo_tokens`
    unconditioned_probs: Tensor
    candidates: Tensor


def sample_columns(logits: Tensor, uniforms: Tensor) -> Tensor:
    """Sample one column [rows, 1] from each row's softmax, by inverting its CDF at `uniforms` [rows]."""
    cdf = logits.softmax(dim=1).cumsum(dim=1)
    return (cdf < (uniforms[:, None] * cdf[:, -1:]).clamp_min(1e-30)).sum(dim=1, keepdim=True)


def compute_learning_rates(settings: Settings) -> np.ndarray:
    """The cosine schedule: one rate per sentence."""
    final_rate = min(settings.final_learning_rate, settings.learning_rate)
    cosines = np.cos(np.pi * np.arange(settings.sentences) / settings.sentences)
    return final_rate + (settings.learning_rate - final_rate) * (1 + cosines) / 2


class PublishedMethod:
    def __init__(self, model: LanguageModel, scorer: ClipScorer, settings: Settings) -> None:
        self.model = model
        self.scorer = scorer
        self.settings = settings
        self.rules = TokenRules(model.token_texts, settings.capital_penalty, model.device)
        self._head = model.build_head()
        self._prompts = Prompts(model, settings.prompts, settings.pseudo_tokens + settings.max_tokens)
        self._learning_rates = compute_learning_rates(settings)
        self._optimizer = torch.compile(apply_adamw, dynamic=True) if settings.compile else apply_adamw
        self.candidate_count = min(settings.candidates, len(model.token_texts))
        self.candidate_encoder: TableCandidateEncoder | TextCandidateEncoder
        if model.device.type != "cpu" and isinstance(scorer.clip, FastClipEncoder):
            self.candidate_encoder = TableCandidateEncoder(
                scorer.clip, model.token_texts, self.candidate_count, settings.compile
            )
        else:
            self.candidate_encoder = TextCandidateEncoder(scorer, model.token_texts)

        max_length = self._prompts.max_length + settings.max_tokens
        self.row_bytes = model.estimate_row_bytes(max_length + 6 * settings.pseudo_tokens, max_length)
        self._graph_row_bytes = model.estimate_row_bytes(0, max_length) // 2  # activations are 16-bit on a GPU
        self.row_bytes += self.candidate_encoder.row_bytes
        if settings.compile and model.device.type == "cuda":  # a new shape first runs outside the graphs' memory pools
            self.row_bytes += self._graph_row_bytes + self.candidate_encoder.row_bytes

    def allocate(self, capacity: int) -> None:
        model = self.model
        settings = self.settings
        self._saved: _SavedForUpdate | None = None
        # `_update` reads the activations of `_propose`. They share a pool, and are always captured in the same step.
        pool = GraphMemoryPool(capacity * self._graph_row_bytes)
        self._run_propose = GraphedFunction(self._propose, model.device, pool, settings.compile)
        self._run_update = GraphedFunction(self._update, model.device, pool, settings.compile)
        self.candidate_encoder.allocate(capacity)
        self.pseudo_tokens = PseudoTokens(model, settings, capacity, self._optimizer)
        self._contexts = Contexts(model, self._prompts, capacity, settings.max_tokens, settings.recompute_context)
        per_row = model.precision == "float32" and model.device.type == "cpu"
        self._targets = ClipTargets(capacity, self.scorer.clip.width, model.device, settings.combine_frames, per_row)

    def admit(self, slot: int, row: SearchState) -> None:
        self.pseudo_tokens.reset(slice(slot, slot + 1), row.generator)
        self._targets.set_keyframes(slot, row.request.keyframes)
        self._start_sentence(slot, row)

    def move(self, source: int, target: int) -> None:
        self.pseudo_tokens.move(source, target)
        self._contexts.move(source, target)
        self._targets.move(source, target)

    def step(self, rows: Sequence[SearchState]) -> None:
        output = self.compute_step(rows)
        self.append_tokens(rows, output.tokens, output.log_probs)

    def compute_step(self, rows: Sequence[SearchState]) -> StepOutput:
        """Sample each row's next token, and move its pseudo-tokens one step toward CLIP's distribution."""
        device = self.model.device
        row_count = len(rows)
        batch = self._contexts.prepare_batch(row_count)
        padding = len(batch.tokens) - row_count
        uniforms = np.array([row.generator.random() for row in rows] + [0] * padding, np.float32)
        proposal = self._run_propose(*batch, to_device(uniforms, device))
        transfer = HostTransfer(proposal.host_data)

        texts = [row.sentences[-1].text for row in rows]
        self.candidate_encoder.start(texts, proposal.candidates)
        host_data = transfer.wait()[:row_count]
        candidates = host_data[:, 2:].astype(np.int64)
        text_embeddings = self.candidate_encoder.finish(texts, candidates)

        targets = functional.pad(self._targets.compute(text_embeddings), (0, 0, 0, padding))
        learning_rates = self._learning_rates[[len(row.sentences) - 1 for row in rows] + [0] * padding]
        losses = self._run_update(targets, to_device(learning_rates, device), batch.packed_token_count)
        tokens = host_data[:, 0].astype(np.int64)
        return StepOutput(tokens, host_data[:, 1], candidates, text_embeddings, proposal.options, *losses)

    def append_tokens(self, rows: Sequence[SearchState], tokens: np.ndarray, log_probs: np.ndarray) -> None:
        self._contexts.append(tokens)
        token_texts = self.model.token_texts
        for slot, (row, token, log_prob) in enumerate(zip(rows, tokens.tolist(), log_probs.tolist(), strict=True)):
            sentence = row.sentences[-1]
            sentence.append(token, token_texts[token], log_prob)
            if token == self.rules.stop_token or sentence.token_count == self.settings.max_tokens:
                row.finished = len(row.sentences) == self.settings.sentences
                if not row.finished:
                    self._start_sentence(slot, row)

    def list_scored_texts(self, row: SearchState) -> list[str]:
        return [sentence.text for sentence in row.sentences] + list(map(self._format_caption, row.sentences))

    def choose_caption(self, row: SearchState, clip_scores: Mapping[str, float]) -> str:
        scores = [clip_scores[sentence.text] for sentence in row.sentences]
        return self._format_caption(row.sentences[choose_sentence(row.sentences, scores, self.settings.choose_by)])

    def _propose(
        self, tokens: Tensor, lengths: Tensor, generated_counts: Tensor, packed_token_count: int, uniforms: Tensor
    ) -> Proposal:
        batch = ContextBatch(tokens, lengths, generated_counts, packed_token_count)
        unconditioned_log_probs = self._head(self._contexts.run_unconditioned(batch)).log_softmax(dim=1)
        pseudo_tokens = self.pseudo_tokens.get_states(len(tokens))
        logits = self._head(self._contexts.run_conditioned(batch, pseudo_tokens))
        log_probs = logits.log_softmax(dim=1)
        candidates = log_probs.detach().topk(self.candidate_count).indices

        options, option_logits = self.rules.select_options(
            logits.detach(), tokens, lengths, generated_counts, self.settings.sample_top_k
        )
        sampled = options.gather(1, sample_columns(option_logits, uniforms))
        host_columns = (sampled, unconditioned_log_probs.gather(1, sampled), candidates)
        host_data = torch.cat([columns.double() for columns in host_columns], dim=1)
        self._saved = _SavedForUpdate(pseudo_tokens, log_probs, unconditioned_log_probs.softmax(dim=1), candidates)
        return Proposal(candidates, options, host_data)

    def _update(self, targets: Tensor, learning_rates: Tensor, packed_token_count: int) -> tuple[Tensor, Tensor]:
        """Returns the two losses. `packed_token_count` pairs each graph of `_propose` with one of this function."""
        saved = self._saved
        assert saved is not None, "_propose must run before _update"
        self._saved = None
        vision_loss = -(targets * saved.log_probs.gather(1, saved.candidates)).sum(dim=1)
        language_loss = -(saved.unconditioned_probs * saved.log_probs).sum(dim=1)
        losses = vision_loss + self.settings.language_weight * language_loss
        self.pseudo_tokens.update(saved.pseudo_tokens, losses, learning_rates)
        return vision_loss.detach(), language_loss.detach()

    def _start_sentence(self, slot: int, row: SearchState) -> None:
        prompt_index = int(row.generator.integers(len(self._prompts.texts)))
        prompt = self._prompts.texts[prompt_index]
        row.sentences.append(Sentence(prompt, list(self._prompts.tokens[prompt_index]), prompt))
        self._contexts.start_sentence(slot, prompt_index)

    def _format_caption(self, sentence: Sentence) -> str:
        return sentence.text if self.settings.keep_prompt else sentence.text.removeprefix(sentence.prompt).lstrip(" ,")
