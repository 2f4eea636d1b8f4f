"""The suffixes of a CLIP score's `basis`, which record how its frames were embedded. They are stored strings."""

INT8 = ", on the run's int8 embeddings"
RUN_FRAMES = ", on the run's own frames"
PRECISION_SUFFIXES = {
    "float32": "",
    "bfloat16": ", frames in bfloat16",
    "float16": ", frames in float16",
    "int8": ", frames in int8",
}


def normalize_basis(basis: str) -> str:
    """Equal for comparable bases: int8 embeddings are equivalent whether the run or the evaluation computed them."""
    return basis.replace(INT8, PRECISION_SUFFIXES["int8"])


def get_accepted_bases(model: str, precision: str) -> set[str]:
    """The normalized bases of stored scores that satisfy a request for `model` under the setting `precision`."""
    suffixes = PRECISION_SUFFIXES.values() if precision == "auto" else ("", PRECISION_SUFFIXES[precision])
    return {model + suffix for suffix in suffixes}
