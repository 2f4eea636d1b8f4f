"""Fits each item's pseudo-tokens to its retrieved sentences, then samples sentences that may use other words."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from zsvc.models.attention import ROW_DIM
from zsvc.models.language import KVCache, LanguageModel
from zsvc.models.transfer import to_device, to_host
from zsvc.search.events.index import EventIndex
from zsvc.search.events.trigrams import TrigramFilter
from zsvc.search.events.vocabulary import STOP, WordVocabulary
from zsvc.search.events.word_prior import WordPrior
from zsvc.search.pseudo_tokens import PseudoTokens
from zsvc.settings import Settings
from zsvc.text import split_words

# They were written for zsvc, and come from no dataset.
DEFAULT_EXAMPLES = (
    "A woman is watering a plant.",
    "A goat is climbing a rock.",
    "Two children are building a snowman.",
    "A red tractor is parked on the side of a road.",
    "A man is pouring tea into a cup.",
)
BULLET = "\n-"  # precedes each example and each sentence
TARGET_COUNT = 5  # retrieved sentences that the pseudo-tokens are fitted to, at most
TARGET_TOKENS = 36  # their total length, without their prompts
UNSEEN_TRIGRAM_PENALTY = 30.0
MIN_FIT_BIAS = -20.0  # finite, since a target may contain a word that the item may not use
MIN_WORDS = 3
MAX_MIN_WORDS = 8  # the shortest example raises the minimum length up to this
LAST_WORDS = 4  # this close to max_tokens, a sentence ends as soon as it can


@dataclass(frozen=True)
class GenerationBatch:
    prompts: list[int]  # an index into the setting `prompts` for each item
    targets: list[list[tuple[list[int], float]]]  # each item's retrieved sentences as word indices, with weights
    word_bias: Tensor  # [items, words]; −inf for a word that the item may not use
    nouns: Tensor  # [items, nouns]: the word prior's nouns, as word indices
    noun_classes: Tensor  # bool [items, nouns, words]: the words that each may replace; none if it is not offered
    uniforms: np.ndarray  # [items, samples, `Generator.step_count`], from each item's own random stream

    def split_samples(self) -> "GenerationBatch":
        """The items with the first half of their samples, then with the rest. An odd middle one is in both."""
        half_count = -(-self.uniforms.shape[1] // 2)
        uniforms = np.concatenate([self.uniforms[:, :half_count], self.uniforms[:, -half_count:]])
        tensors = [torch.cat([tensor, tensor]) for tensor in (self.word_bias, self.nouns, self.noun_classes)]
        word_bias, nouns, noun_classes = tensors
        return GenerationBatch(self.prompts * 2, self.targets * 2, word_bias, nouns, noun_classes, uniforms)


@dataclass(frozen=True)
class Sample:
    words: list[int]
    log_prob: float  # of the words and the full stop, under the language model and its pseudo-tokens
    is_well_formed: bool = True  # it ended by itself, and all its trigrams are attested


class Generator:
    def __init__(self, model: LanguageModel, index: EventIndex, prior: WordPrior, settings: Settings) -> None:
        self._model = model
        self._settings = settings
        self._is_content = index.is_content
        examples = DEFAULT_EXAMPLES if settings.examples is None else settings.examples
        example_words = list(map(split_words, examples))
        self._vocabulary = WordVocabulary(index.table, model)
        # A sentence may end on a noun, or on a word that ends a sentence of the inventory or an example.
        last_words = [words[-1] for words in (*map(str.split, index.texts), *example_words) if words]
        self._ends_sentence = to_device(index.table.make_mask(last_words), model.device) | prior.class_members.any(
            dim=0
        )
        self._trigrams = (
            TrigramFilter(index, prior) if settings.examples is None else None
        )  # a style has its own grammar
        self._min_words = MIN_WORDS
        if settings.examples:
            self._min_words = min(*map(len, example_words), MAX_MIN_WORDS)

        # A prompt is fed like a word of several tokens, so its tokens follow the words' in one table.
        self._openings = [model.encode(f"{BULLET} {_lower_first(prompt)}".rstrip()) for prompt in settings.prompts]
        token_lists = [*self._vocabulary.tokens, *self._openings]
        self._token_table = pad_sequence(list(map(torch.tensor, token_lists)), batch_first=True).to(model.device)
        self._token_counts = torch.tensor(list(map(len, token_lists)), device=model.device)
        opening_length = max(map(len, self._openings))
        self.step_count = opening_length + settings.max_tokens + LAST_WORDS
        self._target_length = TARGET_TOKENS + min(TARGET_COUNT * opening_length, TARGET_TOKENS + opening_length)

        lines = [f"{BULLET} {_lower_first(' '.join(example.split()).rstrip('.!'))}." for example in examples]
        prefix = [model.start_token] * settings.pseudo_tokens + model.encode("".join(lines) or "\n")
        model.check_length(len(prefix) + max(self.step_count, self._target_length))
        self._origin = len(prefix)  # the position of a sentence's first token
        self._few_shot_prefix = KVCache(model.forward_sequence(prefix).stack_states()[..., settings.pseudo_tokens :, :])
        cached_tokens = 6 * settings.pseudo_tokens + 2 * len(prefix) + settings.sentences * self.step_count
        self.row_bytes = model.estimate_row_bytes(cached_tokens, self._target_length)

    def generate(self, batch: GenerationBatch) -> list[list[Sample]]:
        """Half of each item's samples use its initial pseudo-tokens, and half its evolved ones.

        The first half has the language model's own common sense, and the second the detail of the retrieved sentences.
        """
        item_count = len(batch.prompts)
        pseudo_tokens = PseudoTokens(self._model, self._settings, item_count)
        pseudo_tokens.reset(slice(item_count))
        initial_states = pseudo_tokens.get_states(item_count).detach()
        # Fitting would replace the user's style by the inventory's.
        if not self._settings.learning_rate or self._settings.examples is not None:
            return self._sample(initial_states, batch)
        self._evolve(pseudo_tokens, batch)
        evolved_states = pseudo_tokens.get_states(item_count).detach()
        # Each half is a row of one batch, so that both take the same steps.
        samples = self._sample(torch.cat([initial_states, evolved_states], dim=ROW_DIM), batch.split_samples())
        earlier_count = self._settings.sentences // 2
        return [[*samples[row][:earlier_count], *samples[item_count + row]] for row in range(item_count)]

    def _evolve(self, pseudo_tokens: PseudoTokens, batch: GenerationBatch) -> None:
        """Lower the weighted cross-entropy of each item's targets, which are packed in one row."""
        device = self._model.device
        item_count = len(batch.prompts)
        packed, host_weights = self._pack_targets(batch)
        tokens, positions, sentence_ids, next_words = to_device(packed, device)
        weights = to_device(host_weights, device)
        mask = (sentence_ids[:, :, None] == sentence_ids[:, None, :]).tril()
        word_bias = batch.word_bias.clamp_min(MIN_FIT_BIAS)[:, None]
        learning_rates = torch.full((item_count,), self._settings.learning_rate, device=device)
        for _ in range(self._settings.generations):
            states = pseudo_tokens.get_states(item_count)
            hidden = self._model.forward(tokens, positions, [KVCache(states), self._few_shot_prefix], mask).hidden
            log_probs = (self._vocabulary.compute_logits(hidden) + word_bias).log_softmax(dim=2)
            losses = -(log_probs.gather(2, next_words[:, :, None])[:, :, 0] * weights).sum(dim=1)
            pseudo_tokens.update(states, losses, learning_rates)

    def _pack_targets(self, batch: GenerationBatch) -> tuple[np.ndarray, np.ndarray]:
        """Tokens, positions, sentence ids and next words [4, items, length], and each next word's loss weight."""
        packed = np.zeros((4, len(batch.prompts), self._target_length), np.int64)
        weights = np.zeros(packed.shape[1:], np.float32)
        for row, (prompt, targets) in enumerate(zip(batch.prompts, batch.targets, strict=True)):
            start = 0
            for sentence_id, (words, weight) in enumerate(targets, 1):
                tokens = list(self._openings[prompt])
                word_offsets = [len(tokens) - 1]
                for word in words:
                    tokens += self._vocabulary.tokens[word]
                    word_offsets.append(len(tokens) - 1)
                stop = start + len(tokens)
                if stop > self._target_length:
                    break
                packed[0, row, start:stop] = tokens
                packed[1, row, start:stop] = range(self._origin, self._origin + len(tokens))
                packed[2, row, start:stop] = sentence_id
                packed[3, row, start:stop][word_offsets] = [*words, STOP]
                weights[row, start:stop][word_offsets] = weight
                start = stop
        return packed, weights

    @torch.no_grad()
    def _sample(self, pseudo_token_states: Tensor, batch: GenerationBatch) -> list[list[Sample]]:
        """Each step feeds one token of every sample, which draws its next word once its last one is fed whole."""
        device = self._model.device
        uniforms = to_device(batch.uniforms, device)
        item_count, sample_count, _ = uniforms.shape
        shape = (item_count, sample_count)
        max_words = self._settings.max_tokens - 1  # and the full stop
        word_count = batch.word_bias.shape[1]
        entries = (word_count + to_device(batch.prompts, device))[:, None].expand(shape)  # rows of the token table
        token_offsets = torch.zeros(shape, dtype=torch.long, device=device)
        lengths = torch.zeros_like(token_offsets)
        words = torch.full((*shape, max_words + 1), STOP, device=device)
        log_probs = torch.zeros(shape, device=device)
        is_finished = torch.zeros(shape, dtype=torch.bool, device=device)
        is_well_formed = torch.ones_like(is_finished)

        states = self._model.allocate_cache(item_count, sample_count * self.step_count).states
        sample_indices = torch.arange(sample_count, device=device)
        is_own_entry = sample_indices[:, None] == sample_indices.repeat(self.step_count)
        prefixes = [KVCache(pseudo_token_states), self._few_shot_prefix]
        for step in range(self.step_count):
            cache_length = (step + 1) * sample_count
            cache = KVCache(states[..., :cache_length, :], is_own_entry[None, :, :cache_length])
            positions = torch.full(shape, self._origin + step, device=device)
            write_indices = (step * sample_count + sample_indices).expand(shape)
            tokens = self._token_table[entries, token_offsets]
            hidden = self._model.forward_cached(tokens, positions, cache, write_indices, prefixes)

            logits = self._vocabulary.compute_logits(hidden)
            last_words = functional.pad(words, (2, 0), value=STOP).gather(2, torch.stack([lengths, lengths + 1], dim=2))
            is_attested = self._trigrams.find_allowed_words(last_words) if self._trigrams else logits.isfinite()
            # The penalty is finite, so that a sentence can go on when no word is attested.
            biased = self._apply_rules(logits, words, lengths, batch) - UNSEEN_TRIGRAM_PENALTY * ~is_attested
            next_words = self._draw(biased, uniforms[:, :, step])
            is_drawing = (token_offsets + 1 == self._token_counts[entries]) & ~is_finished
            is_well_formed &= is_attested.gather(2, next_words[:, :, None])[:, :, 0] | ~is_drawing
            log_probs += logits.log_softmax(dim=2).gather(2, next_words[:, :, None])[:, :, 0] * is_drawing
            words.scatter_(2, lengths[:, :, None], (next_words * is_drawing)[:, :, None])
            is_finished |= is_drawing & (next_words == STOP)
            lengths += is_drawing & ~is_finished
            is_well_formed &= lengths < max_words
            is_finished |= lengths == max_words
            entries = torch.where(is_drawing, next_words, entries)
            token_offsets = torch.where(is_drawing | is_finished, 0, token_offsets + 1)
            if to_host(is_finished.all()):
                break
        columns = (to_host(column).tolist() for column in (words, log_probs, is_well_formed & is_finished))
        return [
            [Sample(list(filter(None, words)), *figures) for words, *figures in zip(*row, strict=True)]
            for row in zip(*columns, strict=True)
        ]

    def _apply_rules(self, logits: Tensor, words: Tensor, lengths: Tensor, batch: GenerationBatch) -> Tensor:
        """Add the word prior; forbid repeats, and a full stop where a sentence cannot end."""
        biased = logits + batch.word_bias[:, None]
        # Where the language model expects any word of a noun's class, the encoder's noun takes that probability.
        nouns = batch.nouns[:, None].expand(-1, logits.shape[1], -1)
        class_logits = biased[:, :, None].masked_fill(~batch.noun_classes[:, None], -torch.inf).logsumexp(dim=3)
        noun_logits = class_logits + self._settings.prior_weight
        noun_logits = noun_logits.masked_fill(~batch.noun_classes.any(dim=2)[:, None], -torch.inf)
        biased = biased.scatter_reduce(2, nouns, noun_logits, "amax")

        last_words = words.gather(2, (lengths - 1).clamp_min(0)[:, :, None])
        can_end = self._ends_sentence[last_words] & (lengths[:, :, None] >= self._min_words)
        must_end = can_end & (lengths[:, :, None] >= self._settings.max_tokens - LAST_WORDS)
        stop_logits = torch.where(can_end, biased[:, :, STOP, None], -torch.inf)
        forbidden = torch.cat([words * self._is_content[words], last_words], dim=2)
        biased = biased.scatter(2, forbidden, -torch.inf).masked_fill(must_end, -torch.inf)
        biased[:, :, STOP, None] = stop_logits
        return biased

    def _draw(self, logits: Tensor, uniforms: Tensor) -> Tensor:
        top_logits, options = logits.topk(min(self._settings.sample_top_k, logits.shape[2]))
        cumulative = (top_logits / self._settings.temperature).softmax(dim=2).cumsum(dim=2)
        choices = (cumulative < uniforms[:, :, None] * cumulative[:, :, -1:]).sum(dim=2, keepdim=True)
        return options.gather(2, choices)[:, :, 0]


def _lower_first(text: str) -> str:
    return text[:1].lower() + text[1:]
