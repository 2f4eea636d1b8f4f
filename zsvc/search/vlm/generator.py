"""Loads the vision-language model, and turns batches of items into samples of text."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from transformers import AutoModelForImageTextToText
from transformers.utils import logging

from zsvc.errors import ZsvcError
from zsvc.models.calibration_text import SAMPLE_TEXT
from zsvc.models.catalog import fetch_vlm_files, get_vlm_image_size
from zsvc.models.encoder import make_calibration_pixels
from zsvc.models.linear import get_activation_dtype
from zsvc.models.transfer import to_device
from zsvc.search.events.lexicon import list_blocked_words, list_offensive_words
from zsvc.search.state import make_item_generator
from zsvc.search.vlm.chat import ChatProcessor
from zsvc.search.vlm.model import VisionLanguageModel
from zsvc.search.vlm.sampling import SamplingOptions, TokenSampler, TokenSequence
from zsvc.search.vlm.sentences import Sample, filter_sentences, split_sentences
from zsvc.settings import Settings


@dataclass(frozen=True, eq=False)
class Prompt:
    id: str
    segment: int
    frames: np.ndarray  # uint8 [frames, size, size, 3]
    instruction: str


class SampleGenerator:
    def __init__(self, settings: Settings, device: torch.device, precision: str) -> None:
        self._settings = settings
        directory = fetch_vlm_files(settings.vlm_model).directory
        logging.disable_progress_bar()
        try:
            stock_model = AutoModelForImageTextToText.from_pretrained(directory, dtype=get_activation_dtype(precision))
        except ValueError as error:
            raise ZsvcError(
                f"vlm_model={settings.vlm_model} cannot be loaded as an image-text-to-text model: {error!s:.200}"
            ) from error
        self.chat = ChatProcessor(directory)
        self.model = VisionLanguageModel(stock_model, device)
        self.model.end_tokens = self.model.end_tokens or [self.chat.tokenizer.eos_token_id]
        if precision == "int8" and self.model.shares_prefix:
            pixels = make_calibration_pixels(get_vlm_image_size(settings.vlm_model))[:1].permute(0, 2, 3, 1)
            frames = (128 + 48 * pixels).clamp(0, 255).byte().numpy()
            self.model.quantize_layers(self.chat.encode_prompts([frames], [" ".join(SAMPLE_TEXT)]))
        self._blocked_words = list_blocked_words(settings.blocked_words) | list_offensive_words()
        banned_tokens = {*self.chat.special_tokens, *self.chat.find_word_tokens(self._blocked_words)}
        banned_tokens -= set(self.model.end_tokens)
        self._options = SamplingOptions(
            settings.temperature, settings.sample_top_k, self.model.end_tokens, sorted(banned_tokens)
        )

    def generate_samples(self, prompts: Sequence[Prompt]) -> list[list[Sample]]:
        """The samples of each prompt, of which the first is greedy. The prompts have equal numbers of frames."""
        settings = self._settings
        shape = (settings.sentences, settings.max_new_tokens)
        generators = [make_item_generator(settings.seed, prompt.id, prompt.segment) for prompt in prompts]
        uniforms = np.stack([generator.random(shape, np.float32) for generator in generators])
        uniforms[:, 0] = 0
        sampler = TokenSampler(to_device(uniforms, self.model.device), self._options)
        frames = [prompt.frames for prompt in prompts]
        instructions = [prompt.instruction for prompt in prompts]
        self.model.generate_samples(self.chat.encode_prompts(frames, instructions), sampler)
        return [list(map(self._decode_sample, sequences)) for sequences in sampler.list_sequences()]

    def _decode_sample(self, sequence: TokenSequence) -> Sample:
        sentences = split_sentences(self.chat.decode_tokens(sequence.tokens), sequence.is_finished)
        return Sample(filter_sentences(sentences, self._blocked_words), len(sequence.tokens), sequence.log_prob)
