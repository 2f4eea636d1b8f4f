import json

import numpy as np
import open_clip
import pytest
import skimage.data
import torch
from PIL import Image
from safetensors.torch import load_file
from tokenizers import Tokenizer

from zsvc.models.catalog import fetch_clip_files
from zsvc.models.encoders import load_encoder

NAME = "timm/ViT-B-16-SigLIP2"
TEXTS = ["A cat, resting on a chair!", "word " * 100]
FRAMES = np.asarray(Image.fromarray(skimage.data.cat()).resize((224, 224)))[None]


@pytest.fixture(scope="module")
def expected():
    directory = fetch_clip_files(NAME).directory
    config = json.loads((directory / "open_clip_config.json").read_text())["model_cfg"]
    del config["custom_text"]
    with torch.device("meta"):
        model = open_clip.CustomTextCLIP(**config)
    model.load_state_dict(load_file(directory / "open_clip_model.safetensors"), assign=True)
    tokenizer = Tokenizer.from_file(str(directory / "tokenizer.json"))
    tokenizer.enable_truncation(64)
    tokenizer.enable_padding(length=64, pad_id=0)
    encodings = tokenizer.encode_batch(list(map(open_clip.tokenizer.canonicalize_text, TEXTS)))
    pixels = torch.tensor(FRAMES).permute(0, 3, 1, 2) / 127.5 - 1
    with torch.no_grad():
        texts = model.eval().encode_text(torch.tensor([encoding.ids for encoding in encodings]), normalize=True)
        return torch.cat([model.encode_image(pixels, normalize=True), texts])


@pytest.mark.parametrize(("precision", "min_cosine"), [("float32", 0.99999), ("auto", 0.98)])
def test_the_embeddings_are_open_clips(expected, precision, min_cosine):
    encoder = load_encoder(NAME, precision=precision)
    actual = torch.cat([encoder.embed_frames(FRAMES), encoder.embed_texts(TEXTS)])
    assert (actual * expected).sum(dim=1).min() > min_cosine
