"""SigLIP 2 B/16 and SmolLM2-135M with random weights, for the method `plain`. Needs only torch and transformers."""

import copy
import zlib

import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

from zsvc.models.language import LanguageModel
from zsvc.models.siglip import SiglipEncoder
from zsvc.search.events.embeddings import load_shipped_embeddings
from zsvc.search.events.inventory import load_nouns, load_topics
from zsvc.search.events.word_lists import FUNCTION_WORDS
from zsvc.search.events.word_prior import list_noun_words

SMOLLM2_135M = LlamaConfig(
    vocab_size=49152,
    num_hidden_layers=30,
    hidden_size=576,
    intermediate_size=1536,
    num_attention_heads=9,
    num_key_value_heads=3,
)
WIDTH = 768
TOKEN_COUNT = 32_000  # the real table is larger, which costs no arithmetic


def build_siglip(device, precision, layer_count=12):
    """It claims the default encoder's revision, so that the shipped inventory embeddings are used."""
    torch.manual_seed(0)
    weights = {name: 0.02 * torch.randn(shape) for name, shape in _list_shapes(layer_count).items()}
    weights |= {name: weight + 1 for name, weight in weights.items() if weight.dim() == 1 and "weight" in name}
    text_config = {"context_length": 64, "vocab_size": TOKEN_COUNT, "width": WIDTH}
    config = {"model_cfg": {"embed_dim": WIDTH, "vision_cfg": {"image_size": 224}, "text_cfg": text_config}}

    def tokenize(texts):
        return [[*(zlib.crc32(word.encode()) % TOKEN_COUNT for word in text.split()), 1] for text in texts]

    encoder = SiglipEncoder(weights, config, tokenize, device, precision)
    encoder.identity = f"{load_shipped_embeddings().revision} random"
    return encoder


def build_language_model(device, precision, config=SMOLLM2_135M):
    """Each of the inventory's words is one token."""
    words = {word for topic in load_topics() for event in topic.events for word in event.text.split()}
    words |= {*list_noun_words(load_nouns()), *FUNCTION_WORDS}
    pieces = ["<end>", "<unknown>", ".", "a", "\n", "-", *(f" {word}" for word in sorted(words))]
    tokenizer = Tokenizer(models.WordLevel({piece: token for token, piece in enumerate(pieces)}, "<unknown>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(" ?[A-Za-z]+|[^A-Za-z]"), "isolated")
    tokenizer.decoder = decoders.Fuse()
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(copy.deepcopy(config))
    wrapped = PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>")
    return LanguageModel(model, wrapped, device, precision, gradients=True)


def _list_shapes(layer_count):
    norm = (WIDTH,)
    square = (WIDTH, WIDTH)
    up = (4 * WIDTH, WIDTH)
    down = (WIDTH, 4 * WIDTH)
    pool = {"q": square, "kv": (2 * WIDTH, WIDTH), "proj": square, "norm": norm, "mlp.fc1": up, "mlp.fc2": down}
    layers = {f"visual.trunk.attn_pool.{name}.": shape for name, shape in pool.items()}
    layers |= {"visual.trunk.patch_embed.proj.": (WIDTH, 3, 16, 16), "visual.trunk.norm.": norm}
    layers |= {"text.ln_final.": norm, "text.text_projection.": square}
    block = {"ln_1.": norm, "ln_2.": norm, "attn.in_proj_": (3 * WIDTH, WIDTH), "attn.out_proj.": square}
    block |= {"mlp.c_fc.": up, "mlp.c_proj.": down}
    for tower in ("visual", "text.transformer"):
        for index in range(layer_count):
            layers |= {f"{tower}.resblocks.{index}.{name}": shape for name, shape in block.items()}
    shapes = {
        "visual.trunk.attn_pool.latent": (1, 1, WIDTH),
        "visual.trunk.pos_embed": (1, 196, WIDTH),
        "text.positional_embedding": (64, WIDTH),
        "text.token_embedding.weight": (TOKEN_COUNT, WIDTH),
    }
    for name, shape in layers.items():
        shapes |= {f"{name}weight": shape, f"{name}bias": shape[:1]}
    return shapes
