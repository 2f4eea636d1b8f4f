"""Labels a run that is not zero-shot, or not the published method, when its preset's name does not show it."""

from zsvc.store.run import Run

# These strings are stored in scores and compared with the nightly history.
BANK = "with a caption bank"
CHECKPOINT = "from a trained checkpoint"
VISION_LANGUAGE_MODEL = "with a vision-language model trained on paired data"


def get_run_label(run: Run | None) -> str:
    """Empty for an ordinary zero-shot run. The nightly compares only scores with equal labels."""
    if run is None:
        return ""
    settings = run.info["settings"]
    if settings.get("checkpoint"):  # a checkpoint replaces the method
        return CHECKPOINT
    if settings.get("method") == "vlm":
        return VISION_LANGUAGE_MODEL
    if settings.get("bank"):
        return BANK
    return run.info.get("models", {}).get("language", {}).get("label", "")  # MAGIC without its tuned model
