"""The features job: decode as for captions, then compute CLIP's grid and a detector's regions."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from os import PathLike
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from zsvc import schema
from zsvc.corpus import open_corpus
from zsvc.errors import ZsvcError
from zsvc.models.catalog import fetch_clip_files, fetch_detector_files, pin_revision
from zsvc.models.encoders import load_encoder
from zsvc.runtime.access import find_probe_uri
from zsvc.runtime.actors import DecodeWorker
from zsvc.runtime.captioners import check_revision, get_image_size, make_paths_absolute
from zsvc.runtime.completion_index import CompletionIndex
from zsvc.runtime.driver import Driver
from zsvc.runtime.messages import SegmentFrames, SegmentResult, describe_error
from zsvc.runtime.pipeline import Pipeline
from zsvc.runtime.resources import PoolPlan
from zsvc.settings.training import FeatureSettings
from zsvc.store import files
from zsvc.store.artifact import OutputDirectory
from zsvc.store.parts import STORED_ROWS, Edits, ItemWriter, Row, apply_edits, conform_table, read_part
from zsvc.store.retry import RetryPolicy, use_retry_policy
from zsvc.store.threads import create_thread_pool
from zsvc.text import format_count
from zsvc.training.features.detector import Detector
from zsvc.training.features.extraction import detect_regions, embed_grids
from zsvc.training.features.readers import (
    FEATURES_FORMAT,
    RECORDED_SETTINGS,
    list_parts,
    serialize_part,
    upgrade_features_manifest,
)
from zsvc.training.features.settings import load_feature_settings

logger = logging.getLogger(__name__)

BUNDLE_SIZE = 16
PART_ROWS = 512
# The manifest's key of each model's revision, which a resume compares instead of the model's name.
_REVISION_KEYS = {"clip_model": "clip_revision", "detector": "detector_revision"}
# Stored after the columns that training reads. `input` is that of the job, since one directory may hold several.
_PROVENANCE = pa.schema([*schema.CONTENT, *map(schema.CAPTIONS.field, ("metadata", "job_id")), ("input", pa.string())])


@dataclass
class ExtractionResult:
    url: str
    items: int = 0
    new: int = 0
    failed: dict[str, str] = field(default_factory=dict)  # id: reason
    missing: list[str] = field(default_factory=list)  # ids that have features, but have left the input


class ExtractWorker:
    def __init__(self, settings: FeatureSettings, expected_revisions: dict[str, str], *, plan: PoolPlan) -> None:
        for key, revision in _fetch_revisions(settings).items():
            check_revision(getattr(settings, key), revision, expected_revisions[key])
        self._settings = settings
        self._thread = create_thread_pool(1)  # only one thread uses torch, for the reason that `CaptionService` gives
        self._run_on_thread(self._load_models, plan)

    def __call__(self, messages: list[Any]) -> Iterator[list[Any]]:
        segments = [message for message in messages if isinstance(message, SegmentFrames)]
        other_messages = [message for message in messages if not isinstance(message, SegmentFrames)]
        results = self._run_on_thread(self._extract_segments, segments) if segments else []
        yield [*results, *other_messages]

    def _run_on_thread(self, function: Any, argument: Any) -> Any:
        try:
            return self._thread.submit(function, argument).result()
        except Exception as error:
            raise ZsvcError(f"cannot extract features: {describe_error(error)}") from error

    def _load_models(self, plan: PoolPlan) -> None:
        import torch

        settings = self._settings
        device = torch.device(plan.device)
        torch.set_num_threads(plan.thread_count or torch.get_num_threads())
        self._encoder = load_encoder(settings.clip_model, device, settings.precision)
        self._detector = None
        if settings.detector:
            options = (settings.precision, settings.detector_size, settings.region_threshold)
            self._detector = Detector(settings.detector, device, *options)

    def _extract_segments(self, segments: list[SegmentFrames]) -> list[SegmentResult]:
        settings = self._settings
        frames = [(segment.values, segment.is_video) for segment in segments]
        grids = embed_grids(self._encoder, frames, settings.keyframe_threshold)
        detections: list[Any] = [(None, None) for _ in segments]
        if self._detector:
            pixels = [segment.values for segment in segments]
            detections = detect_regions(self._detector, pixels, grids, settings.detector_keyframes)
        results = []
        for segment, keyframe_grids, (regions, labels) in zip(segments, grids, detections, strict=True):
            columns = {"grid": keyframe_grids.pool_grid(settings.grid_side), "regions": regions, "labels": labels}
            results.append(SegmentResult(segment.item, segment.row | columns))
        return results


class FeatureWriter(ItemWriter):
    errors_table = "_resume/errors"

    def __init__(self, directory: OutputDirectory, input_url: str) -> None:
        super().__init__(directory)
        self._input = files.redact(input_url)

    def read_stored_rows(self) -> Iterator[tuple[str, pa.Table]]:
        columns = STORED_ROWS.append(_PROVENANCE.field("input"))
        for name in list_parts(self.directory.url):
            table = conform_table(read_part(files.join(self.directory.url, name), columns.names), columns)
            is_foreign = pc.not_equal(table["input"], self._input).fill_null(True)
            table = table.drop_columns("is_foreign").append_column("is_foreign", is_foreign)
            yield name, table.select(STORED_ROWS.names)

    def write_items(self, name: str, rows: list[Row]) -> None:
        table = pq.ParquetFile(pa.BufferReader(serialize_part(rows))).read()
        provenance = pa.Table.from_pylist([row | {"input": self._input} for row in rows], _PROVENANCE)
        self._write_features(name, pa.table(table.columns + provenance.columns, table.column_names + _PROVENANCE.names))

    def edit_items(self, name: str, edits: Edits) -> None:
        table = apply_edits(read_part(files.join(self.directory.url, name)), edits)
        if len(table):
            self._write_features(name, table)
        else:
            self.directory.remove_file(name)

    def _write_features(self, name: str, table: pa.Table) -> None:
        """A row group for each row, for random access, and a checksum on each page."""
        with self.directory.open_write(name) as stream:
            pq.write_table(
                table, stream, row_group_size=1, use_dictionary=False, write_statistics=False, write_page_checksum=True
            )


def extract_features(input: str | PathLike[str], output: str | PathLike[str], /, **values: Any) -> ExtractionResult:
    """Add to `output` the features of every item in `input` that is new or has changed. `values` are settings."""
    settings = load_feature_settings(values)
    directory = OutputDirectory(output, FEATURES_FORMAT)
    with use_retry_policy(RetryPolicy(settings.store_patience_s)), CompletionIndex() as index:
        with files.translate_errors("read", str(input)):
            corpus = open_corpus(str(input), settings)
            index.add_sources(corpus.batches())
        for note in corpus.get_notes():
            logger.info(note)
        probe_uri = find_probe_uri(index)

        with directory.lock() as stored_manifest:
            has_features = stored_manifest and list_parts(directory.url)
            recorded = upgrade_features_manifest(stored_manifest) if stored_manifest and has_features else {}
            revisions = _fetch_revisions(_pin_revisions(settings, recorded))
            manifest = {key: getattr(settings, key) for key in RECORDED_SETTINGS}
            manifest |= {revision_key: revisions.get(key) for key, revision_key in _REVISION_KEYS.items()}
            directory.check_resume(recorded, manifest, ignore=_REVISION_KEYS)
            directory.write_manifest(manifest)
            writer = FeatureWriter(directory, files.make_absolute(str(input)))
            pipeline = _make_pipeline(_pin_revisions(settings, manifest), revisions)
            Driver(pipeline, writer, index, settings).run(probe_uri)
            failed = {row["id"]: row["message"] for row in writer.read_rows(writer.errors_table, schema.ERRORS)}
        missing_ids = [item.id for item in index.iterate_missing()]
        result = ExtractionResult(directory.url, index.stored_count, index.new_count, failed, missing_ids)
    if not result.items or len(failed) > settings.max_failed_share * (result.items + len(failed)):
        examples = "".join(f"\n  {id!r}: {reason}" for id, reason in list(failed.items())[:3])
        raise ZsvcError(f"{format_count(len(failed))} failed, and {result.items:,} have features.{examples}")
    return result


def _fetch_revisions(settings: FeatureSettings) -> dict[str, str]:
    """Download the models if necessary, and return their revisions by setting."""
    revisions = {"clip_model": fetch_clip_files(settings.clip_model).revision}
    if settings.detector:
        revisions["detector"] = fetch_detector_files(settings.detector).revision
    return revisions


def _pin_revisions(settings: FeatureSettings, manifest: dict[str, Any]) -> FeatureSettings:
    changes: dict[str, Any] = {
        key: pin_revision(getattr(settings, key), manifest[key], manifest[revision_key])
        for key, revision_key in _REVISION_KEYS.items()
        if getattr(settings, key) and manifest.get(revision_key)
    }
    return replace(settings, **changes)


def _make_pipeline(settings: FeatureSettings, revisions: dict[str, str]) -> Pipeline:
    settings = make_paths_absolute(settings, ["detector"])
    return Pipeline(
        verb="Extracted",
        working_state="extracting",
        decode_worker=partial(DecodeWorker, settings, get_image_size(settings)),
        model_stage_name="Extract",
        model_worker=partial(ExtractWorker, settings, revisions),
        part_rows=PART_ROWS,
        adjust_plan=partial(replace, bundle_size=BUNDLE_SIZE, concurrent_calls=2),
    )
