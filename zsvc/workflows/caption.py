"""The caption job: check the arguments, list the input, and run the driver."""

import logging
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from functools import partial
from importlib.util import find_spec
from itertools import batched, chain
from os import PathLike
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from zsvc import schema
from zsvc.corpus import Corpus, load_references, open_corpus
from zsvc.corpus.stored_run import find_source_run, open_stored_run
from zsvc.errors import ZsvcError
from zsvc.models.catalog import pin_revisions
from zsvc.runtime.access import find_probe_uri
from zsvc.runtime.actors import DecodeWorker, SearchWorker
from zsvc.runtime.captioners import crops_frames, fetch_models, get_image_size, make_paths_absolute
from zsvc.runtime.completion_index import CompletionIndex
from zsvc.runtime.driver import Driver
from zsvc.runtime.pipeline import Pipeline
from zsvc.runtime.run_manifest import (
    MISSING_TABLE,
    StatusRecorder,
    check_resume,
    format_first_errors,
    get_package_versions,
    get_recorded_models,
)
from zsvc.settings import Settings
from zsvc.settings.load import load_settings
from zsvc.store import files
from zsvc.store.artifact import to_stored_json
from zsvc.store.retry import RetryPolicy, use_retry_policy
from zsvc.store.run import RUN_FORMAT, Run, encode_schema
from zsvc.store.writer import RunWriter, open_writer
from zsvc.text import format_count
from zsvc.workflows import recaption

logger = logging.getLogger(__name__)

PART_ROWS = 10_000


@dataclass(frozen=True)
class CaptionJob:
    """A job's opened input and its settings. `source_run` is set when the input is a run."""

    input_url: str
    settings: Settings
    corpus: Corpus
    source_run: Run | None = None

    @classmethod
    def open(cls, input: str, settings: Settings) -> CaptionJob:
        with files.translate_errors("read", input):
            if source_run := find_source_run(input):
                settings = recaption.inherit_settings(settings, source_run)
                return cls(source_run.url, settings, open_stored_run(source_run), source_run)
            if settings.decoder == "decord" and not find_spec("decord"):
                raise ZsvcError("decoder=decord, but decord is not installed here: use decoder=pyav")
            corpus = open_corpus(input, settings)
        return cls(files.make_absolute(input), settings, corpus)

    @property
    def expected_count(self) -> int | None:
        """A run's failed and absent items count, so that the new run's coverage is that of the original input."""
        return self.source_run.info.get("counts", {}).get("expected") if self.source_run else self.corpus.expected

    def fetch_models(self, run: Run) -> dict[str, Any]:
        """What `run` is to record as `models`."""
        settings = pin_revisions(self.settings, get_recorded_models(run))
        if self.source_run is None:
            return fetch_models(settings)
        models = fetch_models(recaption.pin_encoder(settings, self.source_run))
        return {**models, "embeddings": recaption.describe_embeddings(self.source_run)}

    def find_probe_uri(self, index: CompletionIndex) -> str | None:
        return files.join(self.input_url, RUN_FORMAT.manifest_name) if self.source_run else find_probe_uri(index)

    def describe_media(self, index: CompletionIndex) -> dict[str, Any]:
        """The keys of run.json by which `RunMedia` finds the media."""
        if self.source_run is None:
            return {"input": self.input_url, "has_redacted_uris": index.has_redacted_uris}
        return {key: value for key, value in self.source_run.info.items() if key in ("input", "has_redacted_uris")}

    def make_pipeline(self, models: dict[str, Any]) -> Pipeline:
        """The workers load the revisions in `models`, wherever the hub's branches point by the time they start."""
        settings = make_paths_absolute(pin_revisions(self.settings, models))
        pipeline = Pipeline(
            verb="Captioned",
            working_state="captioning",
            decode_worker=partial(DecodeWorker, settings, get_image_size(settings), crop=crops_frames(settings)),
            model_stage_name="Search",
            model_worker=partial(SearchWorker, settings, models),
            part_rows=PART_ROWS,
            is_slow_on_cpu=settings.method in ("published", "zerocap", "vlm"),
        )
        return recaption.replace_stages(pipeline, self.source_run) if self.source_run else pipeline


def caption_corpus(
    input: str | PathLike[str],
    run: str | PathLike[str],
    settings: Settings | None = None,
    references: str | PathLike[str] | None = None,
) -> Run:
    """Caption everything in `input` that the run directory `run` does not hold yet, or that has changed.

    If `input` is a run, its items are captioned from its stored embeddings, without their media.
    Raises `ZsvcError` when the job cannot start or continue, when nothing succeeded, or when too many items failed.
    """
    start_time = time.monotonic()
    settings = settings or load_settings()
    with use_retry_policy(RetryPolicy(settings.store_patience_s)):
        job = CaptionJob.open(str(input), settings)
        settings = job.settings
        corpus = job.corpus
        given_references = None if references is None else load_references(str(references))

        with open_writer(str(run)) as writer, CompletionIndex() as index:
            check_resume(writer, job.input_url, settings)
            with files.translate_errors("read", job.input_url):
                index.add_sources(corpus.batches())
            probe_uri = job.find_probe_uri(index)
            models = job.fetch_models(writer.run)
            check_resume(writer, job.input_url, settings, models)
            for note in corpus.get_notes():
                logger.info(note)

            record_status = StatusRecorder(writer, job.expected_count, start_time)
            pipeline = job.make_pipeline(models)
            driver = Driver(pipeline, writer, index, settings, record_status, record_status.record_progress)
            record_status(
                "running",
                driver.get_statistics(),
                **job.describe_media(index),
                settings=asdict(settings),
                models=models,
                packages=get_package_versions(),
                metadata_schema=encode_schema(_merge_schemas(corpus.metadata_schema, writer.run.metadata_schema)),
            )
            uses_input_references = references is None and "references" not in writer.run.info
            if references is not None:
                writer.write_info(references=files.make_absolute(str(references)))
            if references is not None or uses_input_references:  # otherwise an earlier job's stay
                _write_references(writer, corpus.iterate_reference_tables(given_references))

            driver.run(probe_uri)
            _write_missing_items(writer, index)
            if uses_input_references and index.count_members():
                _write_references(writer, chain(corpus.iterate_reference_tables(), index.iterate_member_references()))
        _check_failures(writer.run, settings)
        return writer.run


def _merge_schemas(current: pa.Schema, earlier: pa.Schema) -> pa.Schema:
    """Items that have left the input keep fields that it no longer has."""
    return pa.schema([*current, *(field for field in earlier if field.name not in current.names)])


def _write_references(writer: RunWriter, tables: Iterator[pa.Table]) -> None:
    first_table = next(tables, None)
    if first_table is None:
        return
    with writer.write_table("references.parquet", schema.REFERENCES) as parquet:
        for table in chain([first_table], tables):
            parquet.write_table(_redact_references(table.cast(schema.REFERENCES)))


def _redact_references(table: pa.Table) -> pa.Table:
    texts = (table["id"], pc.list_flatten(table["references"]))
    if any(pc.any(pc.match_substring_regex(column, "://.*[?@=]")).as_py() for column in texts):
        return pa.Table.from_pydict(to_stored_json(table.to_pydict()), schema.REFERENCES)
    return table


def _write_missing_items(writer: RunWriter, index: CompletionIndex) -> None:
    if not index.missing_count:
        writer.directory.remove_file(MISSING_TABLE)
        return
    with writer.write_table(MISSING_TABLE, schema.MISSING) as parquet:
        for items in batched(index.iterate_missing(), 50_000, strict=False):
            parquet.write_table(pa.Table.from_pylist(list(map(vars, items)), schema.MISSING))


def _check_failures(run: Run, settings: Settings) -> None:
    captioned_count = run.info["counts"]["captioned"]
    failed_count = run.info["counts"]["failed"]
    total_count = captioned_count + failed_count
    if not captioned_count:
        reason = f"nothing was captioned: {failed_count:,} failed"
    elif failed_count > settings.max_failed_share * total_count:
        reason = (
            f"{failed_count:,} failed of {format_count(total_count)}, over max_failed_share={settings.max_failed_share}"
        )
    else:
        return
    raise ZsvcError("\n".join([f"{reason}. See {files.redact(run.url)}/errors", *format_first_errors(run)]))
