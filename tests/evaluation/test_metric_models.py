"""X-CLIP, BLIP and BERT on tiny random weights, against reference implementations with transformers."""

import numpy as np
import pytest
import torch
import transformers as hf

from zsvc.evaluation.metrics.models import METRIC_MODELS, Example
from zsvc.evaluation.options import EvaluationOptions

SMALL = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "dog", "run", "##s", "."]
TOKENIZER = hf.BertTokenizer(vocab={word: number for number, word in enumerate(WORDS)})
FRAMES = np.random.default_rng(0).integers(0, 256, (8, 32, 32, 3), np.uint8)


def load_metric_model(name, model_class, config, directory):
    torch.manual_seed(0)
    model = model_class(config).eval()
    model.save_pretrained(directory)
    TOKENIZER.save_pretrained(directory)
    return model.requires_grad_(False), EvaluationOptions(judges={name: str(directory)}).get_model_spec(name).load(
        "cpu"
    )


def test_pseudo_perplexity_masks_every_word_piece_alone(tmp_path):
    config = hf.BertConfig(**SMALL, vocab_size=len(WORDS), max_position_embeddings=100, initializer_range=0.5)
    model, metric_model = load_metric_model("bert", hf.BertForMaskedLM, config, tmp_path)
    captions = ["A dog runs.", "a dog " * 40, "dog " * 500, ""]
    scores = metric_model.score([Example(caption, []) for caption in captions])
    for caption, perplexity in zip(captions[:2], scores["perplexity"], strict=False):
        tokens = TOKENIZER(caption, return_tensors="pt").input_ids
        masks = (torch.arange(tokens.shape[1]) == position for position in range(1, tokens.shape[1] - 1))
        losses = [model(tokens.masked_fill(mask, 4), labels=tokens.masked_fill(~mask, -100)).loss for mask in masks]
        assert perplexity == pytest.approx(np.exp(np.mean(losses)), rel=1e-4)
    assert scores["perplexity_counts"][:, 1].tolist() == [5, 80, 98, 0]
    assert np.isnan(scores["perplexity"][3])


def test_blips_score_is_its_matching_heads_probability_averaged_over_frames(tmp_path):
    text = {**SMALL, "vocab_size": len(WORDS), "encoder_hidden_size": 32, "bos_token_id": 2, "sep_token_id": 3}
    vision = {**SMALL, "image_size": 32, "patch_size": 16, "initializer_range": 0.3}
    config = hf.BlipConfig(text_config=text, vision_config=vision, initializer_range=0.3)
    model, metric_model = load_metric_model("blip", hf.BlipForImageTextRetrieval, config, tmp_path)
    processor = hf.BlipImageProcessor(do_resize=False)
    tokens = TOKENIZER("A dog runs.", return_tensors="pt").input_ids
    probabilities = [
        model(tokens, **processor(frame, return_tensors="pt")).itm_score.softmax(1)[0, 1] for frame in FRAMES[:4]
    ]
    assert np.ptp(probabilities) > 1e-3
    assert metric_model.score([Example("A dog runs.", [], FRAMES[:4])])["blip_score"] == pytest.approx(
        [np.mean(probabilities)], 1e-5
    )


def test_xclips_score_is_a_cosine_that_sees_the_order_of_frames(tmp_path):
    mixer = {"mit_hidden_size": 32, "mit_intermediate_size": 32, "mit_num_attention_heads": 2}
    config = hf.XCLIPConfig(
        text_config={**SMALL, "vocab_size": len(WORDS), "bos_token_id": 2, "eos_token_id": 3},
        vision_config={
            **SMALL,
            **mixer,
            "image_size": 32,
            "patch_size": 16,
            "num_frames": METRIC_MODELS["xclip"].frames,
        },
        projection_dim=32,
        prompt_num_attention_heads=2,
    )
    model, metric_model = load_metric_model("xclip", hf.XCLIPModel, config, tmp_path)
    # The processor and the constants that microsoft/xclip-base-patch32 names
    constants = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
    processor = hf.VideoMAEImageProcessor(do_resize=False, do_center_crop=False, **constants)
    output = model(TOKENIZER("A dog.", return_tensors="pt").input_ids, **processor(list(FRAMES), return_tensors="pt"))
    clips = [FRAMES, FRAMES[::-1].copy(), FRAMES[:1], FRAMES[[0] * 8]]
    forward, backward, image, still = metric_model.score([Example("A dog.", [], clip) for clip in clips])["xclip_score"]
    assert forward == pytest.approx(float(output.text_embeds.flatten() @ output.video_embeds.flatten()), abs=1e-5)
    assert abs(forward - backward) > 1e-4
    assert image == still
