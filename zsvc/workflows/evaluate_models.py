"""Runs one metric model over a dataset, from its media or from the embeddings that its run stored."""

from contextlib import ExitStack
from dataclasses import replace

from zsvc.errors import ZsvcError
from zsvc.evaluation.basis import PRECISION_SUFFIXES
from zsvc.evaluation.media_lookup import attach_media
from zsvc.evaluation.metrics import METRICS
from zsvc.evaluation.scoring import DatasetScorer, ScorerResult
from zsvc.evaluation.stored_embeddings import StoredEmbeddings, find_stored_embeddings
from zsvc.runtime.session import ray_session
from zsvc.settings import Settings
from zsvc.text import format_count
from zsvc.workflows.evaluate_stages import run_metric_model


def score_with_model(
    scorer: DatasetScorer, model_name: str, metric_names: list[str], settings: Settings, session_stack: ExitStack
) -> ScorerResult:
    """`model_name` is a key of `METRIC_MODELS`. The Ray session stays open in `session_stack`, for the next model."""
    dataset = scorer.dataset
    spec = scorer.options.get_model_spec(model_name)
    if dataset.run:  # its rows' times refer to that frame rate
        settings = replace(settings, frame_directory_fps=dataset.run.settings.frame_directory_fps)
    if spec.frames != 0:
        dataset = attach_media(dataset, scorer.options.media, settings)
    if not any(METRICS[name].needs_references for name in metric_names):
        dataset = replace(dataset, references=[[] for _ in dataset.references])  # so that they are not embedded
    stored: StoredEmbeddings | None = None
    if model_name == "clip":
        spec = replace(spec, precision=settings.precision)
        if not scorer.options.media:
            stored = find_stored_embeddings(dataset, spec.model)
    session_stack.enter_context(ray_session())

    used = stored if stored and stored.satisfies(settings.precision) else None
    rows, columns, errors = run_metric_model(dataset, spec, settings, used.url if used else None)
    if not len(rows) and stored and not used:
        used = stored
        rows, columns, errors = run_metric_model(dataset, spec, settings, stored.url)
        scorer.warnings.append("The media cannot be read, so the CLIP scores use the run's own frames and precision.")
    if not len(rows):
        raise ZsvcError(f"No item's media could be read, such as {errors[0]}. Give its location with --media.")
    if errors:
        scorer.warnings.append(
            f"The {model_name} model could not read {format_count(len(errors))}, such as {errors[0]}"
        )

    # The rows' precisions are float32, at most one lower precision, and "" for stored embeddings.
    precisions = set(columns.get("precision", ()))
    suffix = "".join(PRECISION_SUFFIXES[precision] for precision in PRECISION_SUFFIXES if precision in precisions)
    if used and "" in precisions:
        suffix = used.basis_suffix or suffix
    return ScorerResult(rows, columns, suffix)
