"""SmolVLM with random weights, at its real size or a tiny one. Needs only torch and transformers."""

import torch
from transformers import AutoModelForImageTextToText, SmolVLMConfig

VOCABULARY_SIZE = 49280
IMAGE_TOKEN = 49190
END_TOKEN = 49279
TOKENS_PER_FRAME = 64
LIKELY_WORDS = ("dog", "cat", "man", "runs", "sits", "naked")  # of the tiny model that tests save

SMOLVLM2_500M = {
    "text_config": {
        "hidden_size": 960,
        "intermediate_size": 2560,
        "num_hidden_layers": 32,
        "num_attention_heads": 15,
        "num_key_value_heads": 5,
    },
    "vision_config": {"hidden_size": 768, "num_attention_heads": 12, "image_size": 512, "patch_size": 16},
    "scale_factor": 4,
}
TINY = {
    "text_config": {
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "initializer_range": 0.3,
    },
    "vision_config": {
        "hidden_size": 16,
        "intermediate_size": 32,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "image_size": 512,
        "patch_size": 64,
    },
    "scale_factor": 1,
}


def build_smolvlm(shapes):
    """The stock transformers model, in float32."""
    config = SmolVLMConfig(
        text_config={**shapes["text_config"], "model_type": "llama", "vocab_size": VOCABULARY_SIZE},
        vision_config=dict(shapes["vision_config"]),
        scale_factor=shapes["scale_factor"],
        image_token_id=IMAGE_TOKEN,
        pad_token_id=2,
    )
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(config).eval()
    model.generation_config.eos_token_id = END_TOKEN
    return model


def make_inputs(item_count, frame_count, text_length=30):
    """What the model's processor would return, for random frames and a random instruction."""
    generator = torch.Generator().manual_seed(0)
    text = torch.randint(100, 40_000, (item_count, text_length), generator=generator)
    frames = torch.full((item_count, frame_count * TOKENS_PER_FRAME), IMAGE_TOKEN)
    tokens = torch.cat([text[:, :5], frames, text[:, 5:]], dim=1)
    pixels = torch.rand(item_count, frame_count, 3, 512, 512, generator=generator) * 2 - 1
    return {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "pixel_values": pixels}
