"""ZeroCap (Tewel et al., 2022): a beam search that shifts the language model's cache toward CLIP at each token."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from zsvc.models.language import LanguageModel
from zsvc.models.transfer import to_device
from zsvc.search.choice import choose_sentence
from zsvc.search.clip_scorer import CLIP_SCALE, ClipScorer
from zsvc.search.methods.contexts import Prompts
from zsvc.search.state import SearchState, Sentence
from zsvc.settings import Settings

FORBIDDEN_PATTERN = re.compile(r"[!(),:\n]|0|[1-9][0-9]*")
FORBIDDEN_FACTOR = 1 / 20
FIRST_STOP_FACTOR = 1 / 1.6
REPETITION_WINDOW = 4  # tokens

_CosineCache = dict[int, list[float]]  # candidate token -> its cosine to each keyframe


@dataclass(frozen=True, eq=False)
class Beam:
    sentence: Sentence
    keyframes: Tensor
    states: Tensor  # H [layers, 2, heads, length, head width]: the unshifted cache of all tokens but the last
    score: float = 0.0  # the summed log-probability


class ZeroCap:
    def __init__(self, model: LanguageModel, scorer: ClipScorer, settings: Settings) -> None:
        self.model = model
        self.scorer = scorer
        self.settings = settings
        self._head = model.build_head()
        self._stop_token = model.token_texts.index(".")
        factors = [FORBIDDEN_FACTOR if FORBIDDEN_PATTERN.fullmatch(text) else 1.0 for text in model.token_texts]
        self._token_factors = torch.tensor(factors, device=model.device)
        self._prompts = Prompts(model, settings.prompts, settings.max_tokens)
        self._max_length = self._prompts.max_length + settings.max_tokens
        self.row_bytes = settings.sentences * model.estimate_row_bytes(6 * self._max_length, 1)

    def allocate(self, capacity: int) -> None:
        self.beams: list[list[Beam]] = [[] for _ in range(capacity)]

    def admit(self, slot: int, row: SearchState) -> None:
        prompt_index = int(row.generator.integers(len(self._prompts.tokens)))
        context = self._prompts.tokens[prompt_index]
        prompt = self.model.decode(context[1:])
        states = self._prompts.states[:, :, prompt_index, :, : len(context) - 1]
        self.beams[slot] = [Beam(Sentence(prompt, context, prompt), row.request.keyframes, states)]

    def move(self, source: int, target: int) -> None:
        self.beams[target] = self.beams[source]
        self.beams[source] = []

    def step(self, rows: Sequence[SearchState]) -> None:
        beam_width = self.settings.sentences
        active_beams = [beam for beams in self.beams[: len(rows)] for beam in beams if not self._has_ended(beam)]
        children, probability_masses = self._expand_beams(active_beams)
        for slot, row in enumerate(rows):
            beams = self.beams[slot]
            # As in the authors' code, a row's beams are normalized jointly. An ended beam has a mass of 1.
            log_normalizer = math.log(sum(probability_masses.get(beam, 1.0) for beam in beams))
            hypotheses = list(filter(self._has_ended, beams))
            for beam in beams:
                hypotheses += [replace(child, score=child.score - log_normalizer) for child in children.get(beam, ())]
            hypotheses.sort(key=lambda beam: -beam.score / beam.sentence.token_count)
            self.beams[slot] = hypotheses[:beam_width]
            row.sentences = [beam.sentence for beam in self.beams[slot]]
            row.finished = all(map(self._has_ended, self.beams[slot]))

    def list_scored_texts(self, row: SearchState) -> list[str]:
        return [
            text
            for sentence in row.sentences
            for text in (sentence.text, _remove_prompt(sentence), self._format_caption(sentence))
        ]

    def choose_caption(self, row: SearchState, clip_scores: Mapping[str, float]) -> str:
        """CLIP compares the beams without their prompt."""
        scores = [clip_scores[_remove_prompt(sentence)] for sentence in row.sentences]
        return self._format_caption(row.sentences[choose_sentence(row.sentences, scores, self.settings.choose_by)])

    def _expand_beams(self, beams: Sequence[Beam]) -> tuple[dict[Beam, list[Beam]], dict[Beam, float]]:
        """Each beam's best continuations, and the total mass of its unnormalized distribution."""
        fusion = self.settings.zerocap_fusion
        logits, unshifted_log_probs, new_states = self._shift_caches(beams)
        shifted_log_probs = self._apply_token_factors(logits, beams).log_softmax(dim=1)
        fused_log_probs = fusion * shifted_log_probs + (1 - fusion) * unshifted_log_probs
        scores, tokens = fused_log_probs.topk(self.settings.sentences)
        options = zip(tokens.tolist(), scores.tolist(), unshifted_log_probs.gather(1, tokens).tolist(), strict=True)
        children = {}
        for index, (beam, beam_options) in enumerate(zip(beams, options, strict=True)):
            states = torch.cat([beam.states, new_states[:, :, index]], dim=3)
            children[beam] = [self._extend_beam(beam, states, *option) for option in zip(*beam_options, strict=True)]
        return children, dict(zip(beams, fused_log_probs.exp().sum(dim=1).tolist(), strict=True))

    def _shift_caches(self, beams: Sequence[Beam]) -> tuple[Tensor, Tensor, Tensor]:
        """The raw logits after the gradient steps, log p₀, and the last tokens' unshifted keys and values."""
        model = self.model
        settings = self.settings
        tokens = to_device([beam.sentence.context[-1:] for beam in beams], model.device)
        positions = to_device([[len(beam.sentence.context) - 1] for beam in beams], model.device)
        cache = model.join_caches([beam.states for beam in beams], self._max_length)
        shifted_states = cache.states.requires_grad_()  # H + Δ
        candidate_count = min(settings.candidates, len(self._token_factors))
        cosine_caches: list[_CosineCache] = [{} for _ in beams]
        for step in range(settings.zerocap_steps):
            output = model.forward(tokens, positions, [cache])
            log_probs = self._head(output.hidden[:, 0]).log_softmax(dim=1)
            if step == 0:  # Δ is still zero
                unshifted_log_probs = log_probs.detach()
                new_states = output.stack_states()
            candidates = log_probs.detach().topk(candidate_count).indices
            targets = self._compute_targets(beams, candidates.tolist(), cosine_caches)
            vision_loss = -(targets * log_probs.gather(1, candidates)).sum()
            divergence = (log_probs.exp() * (log_probs - unshifted_log_probs)).sum()
            (gradient,) = torch.autograd.grad(vision_loss + settings.language_weight * divergence, shifted_states)
            norms = torch.linalg.vector_norm(gradient, dim=(3, 4, 5), keepdim=True)
            step_sizes = settings.zerocap_step_size / (norms.double() + 1e-15) ** settings.zerocap_norm_power
            shifted_states.detach().sub_(gradient.mul_(step_sizes.float()))
        with torch.no_grad():
            logits = self._head(model.forward(tokens, positions, [cache]).hidden[:, 0])
        return logits, unshifted_log_probs, new_states

    def _compute_targets(
        self, beams: Sequence[Beam], candidates: list[list[int]], cosine_caches: list[_CosineCache]
    ) -> Tensor:
        """q [beams, candidates]. Most candidates recur between gradient steps, so only the new ones are embedded."""
        new_candidates = [
            [token for token in tokens if token not in cache]
            for tokens, cache in zip(candidates, cosine_caches, strict=True)
        ]
        continuations = [
            self.model.decode_continuations(beam.sentence.context[1:], tokens)
            for beam, tokens in zip(beams, new_candidates, strict=True)
        ]
        new_cosines = self.scorer.compute_cosines(continuations, [beam.keyframes for beam in beams])
        targets = []
        for index, cache in enumerate(cosine_caches):
            cache.update(zip(new_candidates[index], new_cosines[index].tolist(), strict=True))
            cosines = torch.tensor([cache[token] for token in candidates[index]])  # [candidates, keyframes]
            probs = (CLIP_SCALE * cosines).softmax(dim=0)
            targets.append(probs.sum(dim=1) if self.settings.zerocap_frames == "sum" else probs.mean(dim=1))
        return to_device(torch.stack(targets), self.model.device)

    def _apply_token_factors(self, logits: Tensor, beams: Sequence[Beam]) -> Tensor:
        """A factor above 1 raises a raw logit of either sign, and a factor below 1 lowers it."""
        settings = self.settings
        factors = self._token_factors.repeat(len(beams), 1)
        for beam_factors, beam in zip(factors, beams, strict=True):
            sentence = beam.sentence
            beam_factors[self._stop_token] = settings.zerocap_end_factor if sentence.token_count else FIRST_STOP_FACTOR
            recent_tokens = to_device(sentence.context[-REPETITION_WINDOW:], logits.device)
            beam_factors[recent_tokens] /= settings.zerocap_repetition_penalty
        return torch.where(logits > 0, logits * factors, logits / factors)

    def _extend_beam(self, beam: Beam, states: Tensor, token: int, score: float, unshifted_log_prob: float) -> Beam:
        sentence = replace(beam.sentence, context=list(beam.sentence.context))
        sentence.append(token, "", unshifted_log_prob)
        sentence.text = self.model.decode(sentence.context[1:])
        return Beam(sentence, beam.keyframes, states, beam.score + score)

    def _has_ended(self, beam: Beam) -> bool:
        sentence = beam.sentence
        has_stop = sentence.token_count > 0 and sentence.context[-1] == self._stop_token
        return has_stop or sentence.token_count == self.settings.max_tokens

    def _format_caption(self, sentence: Sentence) -> str:
        return " ".join((sentence.text if self.settings.keep_prompt else _remove_prompt(sentence)).split())


def _remove_prompt(sentence: Sentence) -> str:
    return sentence.text.removeprefix(sentence.prompt).strip()
