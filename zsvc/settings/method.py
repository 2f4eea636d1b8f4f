"""Settings of the models and the search."""

from dataclasses import dataclass
from typing import Literal

from zsvc.settings.field import setting


@dataclass(frozen=True, kw_only=True)
class MethodSettings:
    method: Literal["plain", "published", "zerocap", "magic", "vlm"] = setting("plain", "How sentences are written.")
    checkpoint: str | None = setting(None, "A captioner from `zsvc train`, which then writes in place of `method`.")
    bank: str | None = setting(None, "A caption bank from `zsvc bank`, for the method `plain`.")
    language_model: str = setting(
        "HuggingFaceTB/SmolLM2-135M", "A Hugging Face causal language model, by name or directory.", min_length=1
    )
    clip_model: str = setting(
        "timm/vit_base_patch32_clip_224.openai",
        "The image-text encoder, from open_clip: a hub repository, open_clip's ARCHITECTURE/WEIGHTS, or a directory.",
        min_length=1,
    )
    precision: Literal["auto", "float32", "bfloat16", "float16", "int8"] = setting(
        "auto", "The arithmetic of the models. `auto` is bfloat16 on a GPU and int8 on an x86 CPU."
    )
    seed: int = setting(0, "With an item's id, fixes its random choices.")
    keyframe_threshold: float = setting(
        0.9,
        "Of the frames sampled at `fps`, one is kept when its cosine to the last kept one is at most this.",
        ge=-1,
        le=1,
    )

    sentences: int = setting(21, "Sentences generated, and stored, for each item.", ge=1, le=1000)
    candidates: int = setting(
        24,
        "Continuations that CLIP compares at each step; for `plain`, retrieved words that it may write.",
        ge=1,
        le=4096,
    )
    sample_top_k: int = setting(8, "The next token is drawn from this many of the best.", ge=1, le=4096)
    max_tokens: int = setting(16, "The most steps in a sentence: words for `plain`, else tokens.", ge=1, le=64)
    prompts: tuple[str, ...] = setting(("",), "Each sentence begins with one of these.", min_length=1)
    keep_prompt: bool = setting(True, "Whether the caption includes its prompt.")
    choose_by: Literal["consensus", "clip", "perplexity"] = setting(
        "consensus", "How the caption is chosen among the sentences."
    )

    pseudo_tokens: int = setting(5, "How many pseudo-tokens evolve.", ge=1, le=64)
    pseudo_start: Literal["start_token", "random"] = setting(
        "start_token", "The tokens whose keys and values the pseudo-tokens begin as."
    )
    update: Literal["adamw", "normalised"] = setting("adamw", "AdamW, or a plain step along the normalised gradient.")
    learning_rate: float = setting(0.03, "AdamW's learning rate in the first sentence; 0 stops evolution.", ge=0, le=10)
    final_learning_rate: float = setting(0.03, "The end of the published method's cosine schedule.", ge=0, le=10)
    weight_decay: float = setting(0.0018, "AdamW's weight decay.", ge=0, le=1)
    normalised_step: float = setting(0.1, "The length of a `normalised` update.", gt=0, le=100)
    language_weight: float = setting(0.8, "The weight of the loss that keeps the language fluent.", ge=0, le=1000)
    recompute_context: bool = setting(True, "Whether the whole sentence is read again after each update.")
    combine_frames: Literal["each", "summed"] = setting(
        "each", "One softmax over the candidates for each keyframe, or one over their summed scores."
    )
    capital_penalty: float = setting(1.0, "Subtracted from the logits of tokens with capitals.", ge=0, le=1000)

    extend_inventory: bool = setting(
        True, "Whether `plain` generates sentences for an item that shows a noun which the retrieved ones lack."
    )
    generations: int = setting(3, "Optimizer steps that `plain` takes on an item's pseudo-tokens.", ge=1, le=1000)
    examples: tuple[str, ...] | None = setting(
        None, "A few captions in the style that `plain` should take.", max_length=50
    )
    blocked_words: tuple[str, ...] = setting(
        (), "Words that `plain` and `vlm` must not write, besides the offensive ones."
    )
    bank_neighbours: int = setting(256, "The captions taken from the bank for each item.", ge=1, le=4096)
    clip_weight: float = setting(0.8, "The weight of the encoder's score when `plain` ranks sentences.", ge=0, le=100)
    typical_weight: float = setting(
        0.45, "The fraction of the mean frame embedding that `plain` subtracts from an item's.", ge=0, le=1
    )
    prior_weight: float = setting(
        2.0, "The logit bias toward the words that the encoder finds in an item.", ge=0, le=100
    )
    temperature: float = setting(0.7, "Below 1, words are drawn more greedily.", ge=0.01, le=100)

    @property
    def must_generate(self) -> bool:
        """Whether `plain` generates every caption, because a retrieved one cannot meet these settings."""
        return self.examples is not None or any(self.prompts) or self.choose_by == "perplexity"

    @property
    def uses_language_model(self) -> bool:
        if self.method == "plain":
            return self.extend_inventory or self.must_generate
        return self.method != "vlm"

    def __post_init__(self) -> None:
        if self.method != "plain" or self.checkpoint:
            for key in ("bank", "examples"):
                if getattr(self, key):
                    raise ValueError(f"{key} works only with the presets default and fast, and without a checkpoint")
            if self.blocked_words and self.method != "vlm":
                raise ValueError(
                    "blocked_words works only with the presets default and fast, and without a checkpoint, or with vlm"
                )
        elif self.max_tokens < 2:
            raise ValueError("max_tokens must leave room for a word and a full stop")
