import shutil

import pytest
import torch

from testkit import random_vlm
from zsvc import load_settings
from zsvc.models.catalog import fetch_model_files
from zsvc.search.vlm.chat import ChatProcessor


@pytest.fixture(scope="session")
def tiny_vlm(tmp_path_factory):
    """The directory of a tiny SmolVLM, for which only a few words and the end token are likely, so samples finish."""
    directory = tmp_path_factory.mktemp("tiny-vlm")
    patterns = ("config.json", "tokenizer*", "*_tokens*.json", "*processor_config.json", "chat_template*")
    for path in fetch_model_files(load_settings("vlm").vlm_model, patterns).directory.glob("*.json"):
        shutil.copyfile(path, directory / path.name)
    model = random_vlm.build_smolvlm(random_vlm.TINY)
    model.config.tie_word_embeddings = False
    tokens = [*ChatProcessor(directory).find_word_tokens(random_vlm.LIKELY_WORDS), random_vlm.END_TOKEN]
    with torch.no_grad():
        model.model.text_model.embed_tokens.weight[:, 0] = 100  # a constant feature, which serves as a bias
        weight = torch.zeros_like(model.lm_head.weight)
        weight[tokens] = 0.05 * torch.randn(len(tokens), weight.shape[1])
        weight[tokens, 0] = 4
    model.lm_head.weight = torch.nn.Parameter(weight)
    model.save_pretrained(directory)
    return directory
