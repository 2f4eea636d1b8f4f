"""Converts frames and instructions to a model's inputs, and its tokens to text."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from torch import Tensor
from transformers import AutoProcessor

from zsvc.errors import ZsvcError


class ChatProcessor:
    def __init__(self, directory: Path) -> None:
        self._processor = AutoProcessor.from_pretrained(directory)
        if not getattr(self._processor, "chat_template", None):
            raise ZsvcError("vlm_model has no processor with a chat template. Name an instruction-tuned model.")
        image_processor = self._processor.image_processor
        if getattr(image_processor, "max_image_size", None):
            # SmolVLM and Idefics3 would enlarge a frame that already has their size, and split it into 17 tiles.
            image_processor.do_image_splitting = False
            image_processor.size = type(image_processor.size)(**dict(image_processor.max_image_size))
        self.tokenizer = self._processor.tokenizer
        self.tokenizer.padding_side = "left"
        added_tokens = self.tokenizer.added_tokens_decoder
        self.special_tokens = [index for index, token in added_tokens.items() if token.special]
        markers = {token.content for token in added_tokens.values()}
        markers |= {getattr(self._processor, f"{medium}_token", None) or "" for medium in ("image", "video", "audio")}
        self._marker_pattern = re.compile("|".join(re.escape(marker) for marker in sorted(markers) if marker.strip()))

    def encode_prompts(self, frames: Sequence[np.ndarray], instructions: Sequence[str]) -> dict[str, Tensor]:
        """Each item has uint8 frames [frames, size, size, 3] and an instruction."""
        prompts = []
        for item_frames, instruction in zip(frames, instructions, strict=True):
            content = [{"type": "image"} for _ in item_frames]
            content.append({"type": "text", "text": self._remove_markers(instruction)})
            conversation = [{"role": "user", "content": content}]
            prompts.append(self._processor.apply_chat_template(conversation, add_generation_prompt=True))
        start_token = self.tokenizer.bos_token
        inputs = self._processor(
            text=prompts,
            images=[[np.array(frame) for frame in item_frames] for item_frames in frames],  # Ray's are read-only
            padding=True,
            add_special_tokens=not (start_token and prompts[0].startswith(start_token)),
            return_tensors="pt",
        )
        return dict(inputs)

    def decode_tokens(self, tokens: Sequence[int]) -> str:
        return self.tokenizer.decode(tokens, skip_special_tokens=True)

    def find_word_tokens(self, words: Iterable[str]) -> list[int]:
        """The tokens that are one of `words` after a space, in lower case or capitalized."""
        spellings = [f" {spelling}" for word in words for spelling in (word, word.capitalize())]
        encodings = self.tokenizer(spellings, add_special_tokens=False)["input_ids"]
        return [tokens[0] for tokens in encodings if len(tokens) == 1]

    def _remove_markers(self, text: str) -> str:
        """Without the special tokens of the chat format, which would end the turn or stand for a frame."""
        while self._marker_pattern.search(text):
            text = self._marker_pattern.sub(" ", text)
        return text
