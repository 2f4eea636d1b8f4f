"""Builds the decoding method that the settings name."""

from zsvc.errors import ZsvcError
from zsvc.models.clip import FastClipEncoder
from zsvc.models.encoder import ImageTextEncoder
from zsvc.models.language import LanguageModel
from zsvc.search.clip_scorer import ClipScorer
from zsvc.search.method import Method
from zsvc.search.methods.magic import Magic
from zsvc.search.methods.published import PublishedMethod
from zsvc.search.methods.zerocap import ZeroCap
from zsvc.settings import Settings

_EMBEDDING_CACHE_SIZE = 200_000  # text embeddings of 2 kB each


def load_method(settings: Settings, clip: ImageTextEncoder, precision: str) -> Method:
    model = LanguageModel.load(settings.language_model, clip.device, precision, gradients=settings.method != "magic")
    return build_method(settings, model, clip)


def build_method(settings: Settings, model: LanguageModel, clip: ImageTextEncoder) -> Method:
    if settings.compile:
        _compile_models(model, clip)
    # A cached embedding's last bits depend on the row that first computed it, which float32 does not allow.
    # A GPU computes an embedding faster than Python looks it up.
    use_cache = clip.device.type == "cpu" and model.precision != "float32"
    scorer = ClipScorer(clip, _EMBEDDING_CACHE_SIZE if use_cache else 0)
    if settings.method == "published":
        return PublishedMethod(model, scorer, settings)
    return ZeroCap(model, scorer, settings) if settings.method == "zerocap" else Magic(model, scorer, settings)


def _compile_models(model: LanguageModel, clip: ImageTextEncoder) -> None:
    if model.precision == "int8":
        raise ZsvcError("compile=true cannot be used with precision=int8, the default on x86 CPUs. Remove compile.")
    model.compile()
    if isinstance(clip, FastClipEncoder):
        clip.enable_triton()
    for module in clip.repeated_parts():
        module.compile(dynamic=True)
