"""Loads the image-text encoder that a model name refers to."""

from functools import cache
from pathlib import Path

import torch
from safetensors.torch import load_file
from tokenizers import Tokenizer

from zsvc.models import clip_tokens
from zsvc.models.catalog import fetch_clip_files, read_clip_config
from zsvc.models.clip import FastClipEncoder, OpenClipEncoder
from zsvc.models.encoder import ImageTextEncoder
from zsvc.models.linear import choose_precision
from zsvc.models.siglip import SiglipEncoder, Tokenize, is_siglip
from zsvc.models.towers import fits_towers


def load_encoder(name: str, device: torch.device | str = "cpu", precision: str = "float32") -> ImageTextEncoder:
    device = torch.device(device)
    files = fetch_clip_files(name)
    config = read_clip_config(name)
    precision = choose_precision(precision, device)
    encoder: ImageTextEncoder
    if fits_towers(config["model_cfg"]):
        weights = load_file(files.directory / "open_clip_model.safetensors")
        encoder = FastClipEncoder(weights, config, clip_tokens.encode, device, precision)
    elif is_siglip(config["model_cfg"]):
        weights = load_file(files.directory / "open_clip_model.safetensors")
        encoder = SiglipEncoder(weights, config, _make_tokenize(files.directory / "tokenizer.json"), device, precision)
    else:
        encoder = OpenClipEncoder(files.directory, config, device)
    encoder.identity = f"{files.revision} {precision}"
    return encoder


def _make_tokenize(path: Path) -> Tokenize:
    load_tokenizer = cache(lambda: Tokenizer.from_file(str(path)))  # takes a second, and many jobs embed no text
    return lambda texts: [encoding.ids for encoding in load_tokenizer().encode_batch_fast(texts)]
