"""ZeroCap and MAGIC as their papers state them: one item and one beam at a time, on stock transformers and open_clip.

They share no code with zsvc's search or models, and their constants are the published ones. The tests compare zsvc's
implementations with them, and benchmarks/baselines.py times them.
"""

from dataclasses import dataclass

import open_clip
import torch
from torch.nn.functional import cosine_similarity, normalize
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

from zsvc.models.catalog import fetch_clip_files, fetch_language_files


class StockModels:
    def __init__(self, language_model, clip_model):
        directory = fetch_language_files(language_model).directory
        clip_location = f"local-dir:{fetch_clip_files(clip_model).directory}"
        self.language_model = AutoModelForCausalLM.from_pretrained(directory, dtype=torch.float32)
        self.language_model.eval().requires_grad_(False)
        self.tokenizer = AutoTokenizer.from_pretrained(directory)
        self.clip = open_clip.create_model(clip_location).eval()
        self.clip_tokenizer = open_clip.get_tokenizer(clip_location)

    def decode(self, tokens):
        return self.tokenizer.decode(tokens, clean_up_tokenization_spaces=False)

    @torch.no_grad()
    def compute_cosines(self, texts, frames):
        """[texts, frames]. GPT-2's end token is also CLIP's end token, which open_clip spells differently."""
        tokens = self.clip_tokenizer([text.replace("<|endoftext|>", " <end_of_text>") for text in texts])
        return normalize(torch.cat([self.clip.encode_text(batch) for batch in tokens.split(64)])) @ frames.T


@dataclass
class Hypothesis:
    tokens: list  # the generated ones
    score: float = 0.0
    log_prob: float = 0.0  # under the unmodified language model


def list_forbidden_tokens(tokenizer):
    def is_number(text):
        return text.isascii() and text.isdigit() and str(int(text)) == text

    numbers = [token for text, token in tokenizer.get_vocab().items() if is_number(text)]
    return [tokenizer.encode(mark, add_special_tokens=False)[0] for mark in "!(),:\n"] + numbers


def apply_factor(logits, factor):
    return torch.where(logits > 0, logits * factor, logits / factor)


@dataclass
class ReferenceZeroCap:
    models: StockModels
    prompt: str = "Image of a"
    beam_width: int = 5
    candidate_count: int = 512
    gradient_steps: int = 5
    max_tokens: int = 15
    end_factor: float = 1.01
    repetition_penalty: float = 1.0
    average_frames: bool = False

    def __post_init__(self):
        tokenizer = self.models.tokenizer
        self.prompt_tokens = [tokenizer.eos_token_id, *tokenizer.encode(self.prompt)]
        self.stop_token = tokenizer.encode(".")[0]
        self.forbidden_tokens = list_forbidden_tokens(tokenizer)

    def compute_next_token_scores(self, context, frames):
        """The unnormalized log of p^0.99 · p₀^0.01, and log p₀."""
        language_model = self.models.language_model
        cache = DynamicCache()
        language_model(torch.tensor([context[:-1]]), cache)
        unshifted = [tensor for layer in cache.layers for tensor in (layer.keys, layer.values)]
        log_p0 = language_model(torch.tensor([context])).logits[0, -1].log_softmax(dim=0)

        def compute_logits(shifts):
            shifted_cache = DynamicCache()
            for layer in range(len(shifts) // 2):
                keys, values = (unshifted[index] + shifts[index] for index in (2 * layer, 2 * layer + 1))
                shifted_cache.update(keys, values, layer)
            return language_model(torch.tensor([context[-1:]]), shifted_cache).logits[0, -1]

        shifts = [torch.zeros_like(tensor) for tensor in unshifted]
        for _ in range(self.gradient_steps):
            shifts = [shift.detach().requires_grad_() for shift in shifts]
            log_p = compute_logits(shifts).log_softmax(dim=0)
            candidates = log_p.topk(self.candidate_count).indices
            texts = [self.models.decode([*context[1:], token]) for token in candidates.tolist()]
            target = (self.models.compute_cosines(texts, frames) / 0.01).softmax(dim=0).sum(dim=1)
            if self.average_frames:
                target = target / len(frames)
            loss = -(target * log_p[candidates]).sum() + 0.2 * (log_p.exp() * (log_p - log_p0)).sum()
            shifts = [
                shift - 0.3 * gradient / (gradient.norm() + 1e-15) ** 0.9
                for shift, gradient in zip(shifts, torch.autograd.grad(loss, shifts), strict=True)
            ]

        logits = compute_logits(shifts).detach()
        stop_factor = 1 / 1.6 if len(context) == len(self.prompt_tokens) else self.end_factor
        logits[self.stop_token] = apply_factor(logits[self.stop_token], stop_factor)
        logits[self.forbidden_tokens] = apply_factor(logits[self.forbidden_tokens], 1 / 20)
        for token in set(context[-4:]):
            logits[token] = apply_factor(logits[token], 1 / self.repetition_penalty)
        return 0.99 * logits.log_softmax(dim=0) + 0.01 * log_p0, log_p0

    def search(self, frames):
        """The beams, best first."""
        beams = [Hypothesis([])]
        for _ in range(self.max_tokens):
            ended = [beam for beam in beams if beam.tokens[-1:] == [self.stop_token]]
            active = [
                (beam, *self.compute_next_token_scores(self.prompt_tokens + beam.tokens, frames))
                for beam in beams
                if beam not in ended
            ]
            total_mass = torch.tensor(len(ended) + sum(float(scores.exp().sum()) for _, scores, _ in active))
            children = [
                Hypothesis(
                    [*beam.tokens, token],
                    beam.score + float(scores[token] - total_mass.log()),
                    beam.log_prob + float(log_p0[token]),
                )
                for beam, scores, log_p0 in active
                for token in scores.topk(self.beam_width).indices.tolist()
            ]
            beams = sorted(ended + children, key=lambda beam: -beam.score / len(beam.tokens))[: self.beam_width]
        return beams

    def choose_caption(self, beams, frames):
        cosines = self.models.compute_cosines([self.models.decode(beam.tokens) for beam in beams], frames).mean(dim=1)
        return " ".join(self.models.decode(self.prompt_tokens[1:] + beams[cosines.argmax()].tokens).split())


def run_reference_magic(models, frames, candidate_count=45, alpha=0.1, beta=2.0, max_tokens=15):
    """The caption and its hypothesis."""
    end_token = models.tokenizer.eos_token_id
    start_token = models.tokenizer.get_vocab().get("<-start_of_text->", end_token)
    hypothesis = Hypothesis([])
    while len(hypothesis.tokens) < max_tokens and end_token not in hypothesis.tokens:
        context = [start_token, *hypothesis.tokens]
        logits = models.language_model(torch.tensor([context])).logits[0, -1]
        probs, candidates = logits.softmax(dim=0).topk(candidate_count)
        continuations = torch.tensor([[*context, token] for token in candidates.tolist()])
        hidden = models.language_model.base_model(continuations).last_hidden_state
        degeneration = cosine_similarity(hidden[:, -1:], hidden[:, :-1], dim=2).amax(dim=1)
        texts = [models.decode([*hypothesis.tokens, token]) for token in candidates.tolist()]
        clip_probs = (100 * models.compute_cosines(texts, frames).mean(dim=1)).softmax(dim=0)
        best = ((1 - alpha) * probs - alpha * degeneration + beta * clip_probs).argmax()
        hypothesis.tokens.append(int(candidates[best]))
        hypothesis.log_prob += float(probs[best].log())
    return " ".join(models.decode(hypothesis.tokens).partition("<|endoftext|>")[0].split()), hypothesis
