"""Tiny random models with the real tokenizers, saved as users' own model directories would be."""

import json
from pathlib import Path

from zsvc.models.catalog import fetch_model_files


def write_tiny_models(directory: Path) -> dict[str, str]:
    import open_clip
    import torch
    from safetensors.torch import save_file
    from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    language_config = GPT2Config(n_layer=2, n_head=2, n_embd=32, initializer_range=0.3)
    GPT2LMHeadModel(language_config).save_pretrained(directory / "lm")
    tokenizer_directory = fetch_model_files("openai-community/gpt2", ("config.json", "tokenizer*")).directory
    AutoTokenizer.from_pretrained(tokenizer_directory).save_pretrained(directory / "lm")

    config = {
        "embed_dim": 32,
        "quick_gelu": True,
        "vision_cfg": {"image_size": 224, "patch_size": 32, "layers": 2, "width": 32, "head_width": 16},
        "text_cfg": {"context_length": 77, "vocab_size": 49408, "layers": 2, "width": 32, "heads": 2},
    }
    (directory / "clip").mkdir(exist_ok=True)
    (directory / "clip/open_clip_config.json").write_text(json.dumps({"model_cfg": config}))
    save_file(open_clip.CLIP(**config).state_dict(), directory / "clip/open_clip_model.safetensors")
    return {"language_model": str(directory / "lm"), "clip_model": str(directory / "clip")}
