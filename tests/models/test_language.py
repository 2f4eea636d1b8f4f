import random
import shutil
from copy import deepcopy

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config, GPTNeoXConfig, LlamaConfig, Qwen2Config

from zsvc.models.language import KVCache, LanguageModel

CPU = torch.device("cpu")
SHAPE = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 50257}
CONFIGS = {
    "gpt2": GPT2Config(**SHAPE, initializer_range=0.3),
    "llama": LlamaConfig(**SHAPE, intermediate_size=48, num_key_value_heads=2, initializer_range=0.3),
    "qwen": Qwen2Config(**SHAPE, intermediate_size=48, num_key_value_heads=2, initializer_range=0.3),
    "neox": GPTNeoXConfig(**SHAPE, intermediate_size=48, initializer_range=0.3),
}
PREFIX = [7, 8, 9]
ROWS = [[11], [12, 13, 14, 15], [16, 17]]
PADDED_ROWS = torch.tensor([[11, 0, 0, 0], [12, 13, 14, 15], [16, 17, 0, 0]])
LENGTHS = torch.tensor([1, 4, 2])
POSITIONS = torch.arange(3, 7).expand(3, -1)


@pytest.fixture(scope="module")
def tokenizer(tiny):
    return AutoTokenizer.from_pretrained(tiny["language_model"])


@pytest.fixture(scope="module", params=CONFIGS)
def models(request, tokenizer):
    def build_stock_model():
        torch.manual_seed(0)
        return AutoModelForCausalLM.from_config(deepcopy(CONFIGS[request.param])).eval().requires_grad_(False)

    return build_stock_model(), LanguageModel(build_stock_model(), tokenizer, CPU, "float32", gradients=True)


def assert_matches_stock_model(models, hidden, rows):
    stock_model, model = models
    expected = torch.stack([stock_model(torch.tensor([row])).logits[0, -1] for row in rows])
    torch.testing.assert_close(model.build_head()(hidden), expected, atol=1e-3, rtol=0)


def test_padded_and_packed_rows_after_a_shared_cache_match_the_stock_model(models):
    _, model = models
    states = model.forward_sequence(PREFIX).stack_states().requires_grad_()
    padded = model.forward(PADDED_ROWS, POSITIONS, [KVCache(states)]).hidden[torch.arange(3), LENGTHS - 1]
    packed = model.forward_packed(PADDED_ROWS, POSITIONS, LENGTHS, 12, [KVCache(states)])
    gradients = []
    for hidden in (padded, packed):
        assert_matches_stock_model(models, hidden, [PREFIX + row for row in ROWS])
        gradients += torch.autograd.grad(hidden[:, 0].sum(), states)
    assert gradients[0].abs().max() > 0
    torch.testing.assert_close(gradients[0], gradients[1], atol=1e-4, rtol=1e-4)


def test_masks_hide_cache_entries_and_other_new_tokens(models):
    _, model = models
    cache = KVCache(model.forward_sequence(PREFIX).stack_states(), torch.tensor([[True, True, False]]))
    alternatives = torch.eye(2, dtype=torch.bool)[None]
    output = model.forward(torch.tensor([[20, 21]]), torch.tensor([[2, 2]]), [cache], alternatives)
    assert_matches_stock_model(models, output.hidden[0], [[7, 8, 20], [7, 8, 21]])


def test_steps_with_a_preallocated_cache_match_the_stock_model(models):
    _, model = models
    prefix = KVCache(model.forward_sequence(PREFIX).stack_states())
    cache = model.allocate_cache(3, 6)
    model.forward_cached(PADDED_ROWS, POSITIONS, cache, POSITIONS - 3, [prefix])
    for step in range(2):
        indices = LENGTHS[:, None] + step
        hidden = model.forward_cached(torch.full((3, 1), 30 + step), indices + 3, cache, indices, [prefix])
    assert_matches_stock_model(models, hidden[:, 0], [[*PREFIX, *row, 30, 31] for row in ROWS])


def test_a_checkpoint_in_torch_format_loads(tiny, tmp_path):
    shutil.copytree(tiny["language_model"], tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("model.*"))
    stock_model = AutoModelForCausalLM.from_pretrained(tiny["language_model"]).requires_grad_(False)
    torch.save(stock_model.state_dict(), tmp_path / "pytorch_model.bin")
    model = LanguageModel.load(str(tmp_path))
    assert_matches_stock_model((stock_model, model), model.forward_sequence([5, 6]).hidden[:, -1], [[5, 6]])


def test_continuations_decode_correctly_inside_a_utf8_sequence(tiny):
    model = LanguageModel.load(tiny["language_model"])
    generator = random.Random(0)
    pool = [*model.encode("it’s 犬 🐕 café"), model.end_token]
    for _ in range(300):
        tokens = generator.choices(pool, k=generator.randrange(6))
        candidates = generator.sample(pool, 4)
        text, suffixes = model.decode_continuations(tokens, candidates)
        assert [text + suffix for suffix in suffixes] == [model.decode([*tokens, token]) for token in candidates]
