"""The image-set study as a job: build the sets, caption and score them with every method, and plot the results."""

import json
import logging
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields, replace
from typing import Any

import pyarrow as pa

from zsvc.errors import ZsvcError
from zsvc.evaluation.options import EvaluationOptions
from zsvc.evaluation.plots import render_png
from zsvc.evaluation.scores import Scores
from zsvc.runtime.session import ray_session
from zsvc.settings import Settings
from zsvc.settings.corpus import CorpusSettings
from zsvc.settings.load import load_settings, parse_assignment
from zsvc.store import files
from zsvc.store.artifact import ArtifactFormat, OutputDirectory
from zsvc.store.retry import RetryPolicy, use_retry_policy
from zsvc.store.run import Run
from zsvc.store.tables import read_table, write_table
from zsvc.studies.image_sets import CURVES, SET_SIZES, compute_curves
from zsvc.studies.image_sets_plot import plot_curves
from zsvc.workflows.caption import caption_corpus
from zsvc.workflows.evaluate import describe_errors, evaluate_captions
from zsvc.workflows.image_pool import build_sets

logger = logging.getLogger(__name__)

METHODS = ("default", "paper", "paper+choose_by=perplexity", "zerocap", "magic")
MAX_POOL_SIZE = 10_000  # every pair of images is scored
SETS_NAME = "sets.parquet"
STUDY_FORMAT = ArtifactFormat("study", "study.json", keys=("parameters",), required_keys=("parameters",))


@dataclass(frozen=True)
class Study:
    directory: str
    results: pa.Table  # a row per method and set
    curves: pa.Table  # CURVES


def study_image_sets(
    input: str | os.PathLike[str],
    output: str | os.PathLike[str],
    references: str | os.PathLike[str] | None = None,
    methods: Sequence[str] = METHODS,
    config: Mapping[str, Any] | None = None,
    sets: int = 100,
    pool: int = 1000,
    judges: Mapping[str, str] | None = None,
) -> Study:
    """Run or resume the study in `output`, on `sets` sets of every size, drawn from `pool` of the input's images.

    A method is a preset with any overrides, as in `paper+choose_by=perplexity`. `config` has settings for them all.
    """
    if not 1 <= sets <= pool or not max(SET_SIZES) < pool <= MAX_POOL_SIZE:
        raise ZsvcError(f"--pool must be from {max(SET_SIZES) + 1} to {MAX_POOL_SIZE:,}, and --sets from 1 to --pool.")
    settings = load_settings(config=config)
    settings_by_method = _plan_methods(methods, config or {})
    options = EvaluationOptions(judges=judges or {})
    clip_spec = options.get_model_spec("clip")
    input_url = files.make_absolute(os.fspath(input))
    references_url = None if references is None else files.make_absolute(os.fspath(references))
    # What the sets depend on. They are built once, so that every method and every resume captions the same ones.
    parameters = {"input": input_url, "references": references_url, "judge": clip_spec.model, "sets": sets}
    parameters.update(pool=pool, seed=settings.seed)
    parameters |= {field.name: getattr(settings, field.name) for field in fields(CorpusSettings)}

    directory = OutputDirectory(output, STUDY_FORMAT)
    sets_url = files.join(directory.url, SETS_NAME)
    with use_retry_policy(RetryPolicy(settings.store_patience_s)):
        _add_missing_manifest(directory)
        with directory.lock() as manifest:
            if manifest:
                directory.check_resume(manifest["parameters"], parameters)
            table = read_table(sets_url)
            if table is None:
                table = build_sets(input_url, references_url, settings, clip_spec, sets, pool)
                directory.write_manifest({"parameters": parameters})
                write_table(sets_url, table)
            return _run_methods(directory, table, settings_by_method, options.judges)


def _add_missing_manifest(directory: OutputDirectory) -> None:
    """Migrate a study that was written without a manifest: its parameters are in the metadata of its sets."""
    if directory.read_manifest() is None:
        table = read_table(files.join(directory.url, SETS_NAME))
        if table is not None and b"study" in table.schema.metadata:
            directory.write_manifest({"parameters": json.loads(table.schema.metadata[b"study"])})


def _plan_methods(methods: Sequence[str], config: Mapping[str, Any]) -> dict[str, Settings]:
    """Every method's settings, by the name of its run."""
    settings_by_method: dict[str, Settings] = {}
    for method in methods:
        preset, *assignments = re.split(r"\+(?=\w+=)", method.strip())
        settings = load_settings(preset, {**config, **dict(map(parse_assignment, assignments))})
        name = re.sub(r"[^\w.+=]+", "-", files.redact(method.strip()), flags=re.ASCII)[:200]
        if not name or name.lower() in map(str.lower, settings_by_method):
            raise ZsvcError(f"The method {name!r} has no name, or the same name as another. Give each once.")
        # The corpus settings describe the study's input, not the list of sets that a method captions.
        settings_by_method[name] = replace(settings, **asdict(CorpusSettings()))
    if not settings_by_method:
        raise ZsvcError("The study needs a method, such as `default`.")
    return settings_by_method


def _run_methods(
    directory: OutputDirectory, sets: pa.Table, settings_by_method: dict[str, Settings], judges: Mapping[str, str]
) -> Study:
    results: list[pa.Table] = []
    points: list[dict[str, Any]] = []
    legends: dict[str, str] = {}
    with ray_session():
        for number, (method, settings) in enumerate(settings_by_method.items(), 1):
            logger.info("Method %d of %d: %s", number, len(settings_by_method), method)
            run_url = files.join(directory.url, "runs", method)
            run = caption_corpus(files.join(directory.url, SETS_NAME), run_url, settings)
            evaluation = evaluate_captions(run.url, None, settings, metrics="clip_score,perplexity", judges=judges)
            if evaluation.errors:
                raise ZsvcError(f"{method}: {' '.join(describe_errors(evaluation.errors))}")
            scores = evaluation.scores
            results.append(_join_results(method, sets, run, scores))
            points += compute_curves(method, sets, scores)
            legends[method] = f"{method} ({scores.label})" if scores.label else method

    study = Study(directory.url, pa.concat_tables(results), pa.Table.from_pylist(points, CURVES))
    directory.write_bytes("curves.png", render_png(plot_curves(study.curves, study.results, legends)))
    write_table(files.join(directory.url, "results.parquet"), study.results)
    write_table(files.join(directory.url, "curves.parquet"), study.curves)
    return study


def _join_results(method: str, sets: pa.Table, run: Run, scores: Scores) -> pa.Table:
    rows = sets.select(["id", "size", "homogeneity"]).append_column("method", pa.repeat(method, len(sets)))
    rows = rows.join(run.captions().to_table(columns=["id", "caption"]), "id")
    rows = rows.join(scores.to_table().select(["id", "clip_score", "perplexity"]), "id")
    return rows.sort_by("id").replace_schema_metadata()
