"""GPT-2 medium and CLIP ViT-B/32 with random weights and synthetic vocabularies. Needs only torch and transformers."""

import copy
import itertools
import random
import re
import string

import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import (
    AutoModelForCausalLM,
    CLIPTextConfig,
    CLIPTextModelWithProjection,
    GPT2Config,
    PreTrainedTokenizerFast,
)

from zsvc.models.clip import FastClipEncoder
from zsvc.models.language import LanguageModel

# Of the vocabulary, and so of the candidates. The real models gave 0.014 and 0.038 over 88 steps of the golden values.
WORD_PIECE_FRACTION = 0.03
MULTI_TOKEN_WORD_FRACTION = 0.05
END_TOKEN = "<|endoftext|>"
STOP_BIAS = 1.0  # on the logit of ".", which gives sentences of about the real length
GPT2_MEDIUM = GPT2Config(n_layer=24, n_head=16, n_embd=1024, tie_word_embeddings=False)
CLIP_VIT_B32 = {
    "embed_dim": 512,
    "quick_gelu": True,
    "vision_cfg": {"image_size": 224, "patch_size": 32, "layers": 12, "width": 768},
    "text_cfg": {"context_length": 77, "vocab_size": 49408, "layers": 12, "width": 512, "heads": 8},
}
_PROMPT_WORDS = [".", "a", "Image", "Picture", "Photo", "Video", " of", " shows", " showing"]


class RandomModels:
    def __init__(self, language_config=GPT2_MEDIUM, clip_config=CLIP_VIT_B32):
        self.language_config = language_config
        self.clip_config = clip_config
        generator = random.Random(0)
        names = ("q" + "".join(letters) for letters in itertools.product(string.ascii_lowercase, repeat=4))
        names = list(itertools.islice(names, language_config.vocab_size - len(_PROMPT_WORDS) - 1))
        words = [name if generator.random() < WORD_PIECE_FRACTION else f" {name}" for name in names]
        vocabulary = {text: token for token, text in enumerate([END_TOKEN, *_PROMPT_WORDS, *words])}
        tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token=words[-1]))
        tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(" ?[A-Za-z]+|[^A-Za-z]"), "isolated")
        tokenizer.decoder = decoders.Fuse()
        self.tokenizer = PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=END_TOKEN)

        clip_word_count = clip_config["text_cfg"]["vocab_size"] - 2
        self._clip_tokens = {
            name: [generator.randrange(clip_word_count) for _ in range(token_count)]
            for name in [*names, *(word.strip().lower() for word in _PROMPT_WORDS)]
            for token_count in [2 if name.startswith("q") and generator.random() < MULTI_TOKEN_WORD_FRACTION else 1]
        }

    def tokenize_for_clip(self, text):
        """A word joined from word pieces has the CLIP tokens of each piece."""
        pieces = re.findall("q[a-z]{4}|image|picture|photo|video|showing|shows|of|[^ ]", text.lower())
        return [token for piece in pieces for token in self._clip_tokens.get(piece, [0])]

    def build_stock_language_model(self):
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(copy.deepcopy(self.language_config)).eval()
        bias = torch.zeros(self.language_config.vocab_size)
        bias[self.tokenizer.convert_tokens_to_ids(".")] = STOP_BIAS
        model.lm_head.bias = torch.nn.Parameter(bias)
        return model.requires_grad_(False)

    def build_language_model(self, device, precision):
        return LanguageModel(self.build_stock_language_model(), self.tokenizer, device, precision, gradients=True)

    def build_clip(self, device, precision):
        torch.manual_seed(0)
        weights = {name: 0.02 * torch.randn(shape) for name, shape in list_clip_shapes(self.clip_config).items()}
        weights |= {name: weight + 1 for name, weight in weights.items() if re.search(r"ln_\w+\.weight", name)}
        return FastClipEncoder(weights, {"model_cfg": self.clip_config}, self.tokenize_for_clip, device, precision)

    def build_stock_text_encoder(self, device):
        """A function from texts to embeddings, through transformers' CLIP with texts padded to 77 tokens."""
        model = CLIPTextModelWithProjection(CLIPTextConfig()).to(device).eval()

        def embed_texts(texts):
            padded = [[49406, *self.tokenize_for_clip(text), *[49407] * 77][:77] for text in texts]
            return model(torch.tensor(padded, device=device)).text_embeds

        return embed_texts


def list_clip_shapes(config):
    """The shape of each weight, by open_clip's name."""
    text = config["text_cfg"]
    vision = config["vision_cfg"]
    patch_size = vision["patch_size"]
    shapes = {
        "token_embedding.weight": (text["vocab_size"], text["width"]),
        "positional_embedding": (text["context_length"], text["width"]),
        "text_projection": (text["width"], config["embed_dim"]),
        "visual.conv1.weight": (vision["width"], 3, patch_size, patch_size),
        "visual.class_embedding": (vision["width"],),
        "visual.positional_embedding": (1 + (vision["image_size"] // patch_size) ** 2, vision["width"]),
        "visual.proj": (vision["width"], config["embed_dim"]),
    }
    layers = {
        "ln_final.": (text["width"],),
        "visual.ln_pre.": (vision["width"],),
        "visual.ln_post.": (vision["width"],),
    }
    for prefix, tower in (("", text), ("visual.", vision)):
        width = tower["width"]
        block = {
            "ln_1.": (width,),
            "ln_2.": (width,),
            "attn.in_proj_": (3 * width, width),
            "attn.out_proj.": (width, width),
            "mlp.c_fc.": (4 * width, width),
            "mlp.c_proj.": (width, 4 * width),
        }
        for index in range(tower["layers"]):
            layers |= {f"{prefix}transformer.resblocks.{index}.{name}": shape for name, shape in block.items()}
    for name, shape in layers.items():
        shapes |= {f"{name}weight": shape, f"{name}bias": shape[:1]}
    return shapes
