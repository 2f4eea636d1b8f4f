"""MAGIC (Su et al., 2022): greedy decoding in which CLIP reranks the likeliest tokens. It needs no gradients."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import normalize

from zsvc.models.language import LanguageModel
from zsvc.models.transfer import to_device
from zsvc.search.clip_scorer import CLIP_SCALE, ClipScorer
from zsvc.search.state import SearchState, Sentence
from zsvc.settings import Settings
from zsvc.settings.baselines import MAGIC_START


@dataclass(frozen=True)
class _EncodedContext:
    states: Tensor  # keys and values [layers, 2, heads, length, head width]
    hidden: Tensor  # [length, width]


class Magic:
    def __init__(self, model: LanguageModel, scorer: ClipScorer, settings: Settings) -> None:
        self.model = model
        self.scorer = scorer
        self.settings = settings
        model.check_length(1 + settings.max_tokens)
        self._head = model.build_head()
        self._start_token = model.tokenizer.get_added_vocab().get(MAGIC_START, model.start_token)
        self._candidate_count = min(settings.candidates, len(model.tokenizer))
        output = model.forward_sequence([self._start_token])
        self._initial_context = _EncodedContext(output.stack_states()[:, :, 0], output.hidden[0])
        self.row_bytes = model.estimate_row_bytes(3 * (settings.max_tokens + self._candidate_count), 0)

    def allocate(self, capacity: int) -> None:
        self._contexts = [self._initial_context] * capacity

    def admit(self, slot: int, row: SearchState) -> None:
        self._contexts[slot] = self._initial_context
        row.sentences.append(Sentence("", [self._start_token], ""))

    def move(self, source: int, target: int) -> None:
        self._contexts[target] = self._contexts[source]

    def step(self, rows: Sequence[SearchState]) -> None:
        contexts = self._contexts[: len(rows)]
        logits = self._head(torch.stack([context.hidden[-1] for context in contexts]))
        log_probs, candidates = logits.log_softmax(dim=1).topk(self._candidate_count)
        hidden, states = self._run_candidates(candidates, contexts)
        candidate_lists = candidates.tolist()
        # The end token adds no text, as when CLIP reads it as its own end token.
        continuations = [
            self.model.decode_continuations(row.sentences[0].context[1:], tokens)
            for row, tokens in zip(rows, candidate_lists, strict=True)
        ]
        cosines = self.scorer.compute_cosines(continuations, [row.request.keyframes for row in rows])

        for slot, (row, context) in enumerate(zip(rows, contexts, strict=True)):
            best = self._choose_candidate(log_probs[slot], hidden[slot], context.hidden, cosines[slot])
            self._contexts[slot] = _EncodedContext(
                torch.cat([context.states, states[:, :, slot, :, best, None]], dim=3),
                torch.cat([context.hidden, hidden[slot, best, None]]),
            )
            token = candidate_lists[slot][best]
            sentence = row.sentences[0]
            sentence.append(token, "", float(log_probs[slot, best]))
            row.finished = token == self.model.end_token or sentence.token_count == self.settings.max_tokens
            if row.finished:
                sentence.text = " ".join(self.model.decode(sentence.context[1:]).split())

    def list_scored_texts(self, row: SearchState) -> list[str]:
        return [row.sentences[0].text]

    def choose_caption(self, row: SearchState, clip_scores: Mapping[str, float]) -> str:
        return row.sentences[0].text

    def _run_candidates(self, candidates: Tensor, contexts: Sequence[_EncodedContext]) -> tuple[Tensor, Tensor]:
        """The hidden states, and keys and values, of all candidates for the next position. None attends to another."""
        device = self.model.device
        row_count, candidate_count = candidates.shape
        cache = self.model.join_caches([context.states for context in contexts], self.settings.max_tokens)
        positions = to_device([[len(context.hidden)] for context in contexts], device).expand_as(candidates)
        mask = torch.eye(candidate_count, dtype=torch.bool, device=device).expand(row_count, -1, -1)
        output = self.model.forward(candidates, positions, [cache], mask)
        return output.hidden, output.stack_states()

    def _choose_candidate(self, log_probs: Tensor, hidden: Tensor, context_hidden: Tensor, cosines: Tensor) -> int:
        alpha = self.settings.magic_alpha
        degeneration = (normalize(hidden) @ normalize(context_hidden).T).amax(dim=1)
        clip_probs = (CLIP_SCALE * cosines.mean(dim=1)).softmax(dim=0)
        scores = (1 - alpha) * log_probs.exp() - alpha * degeneration + self.settings.magic_beta * clip_probs
        return int(scores.argmax())
