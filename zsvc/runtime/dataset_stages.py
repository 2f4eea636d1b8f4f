"""The caption job's stages, for a user's own Ray Data pipeline."""

from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from zsvc import schema
from zsvc.errors import ZsvcError
from zsvc.models.catalog import pin_revisions
from zsvc.runtime.actors import DecodeWorker, SearchWorker, make_decode_stage, make_model_stage
from zsvc.runtime.captioners import crops_frames, fetch_models, get_image_size, make_paths_absolute
from zsvc.runtime.messages import CompressedSources, Failure, Fatal, ItemEnd, SegmentResult, Source, encode_metadata
from zsvc.runtime.resources import plan_pools
from zsvc.runtime.stages import add_stages
from zsvc.settings import Settings
from zsvc.settings.load import load_settings
from zsvc.store import files
from zsvc.store.parts import make_unique_name
from zsvc.store.retry import RetryPolicy, use_retry_policy

if TYPE_CHECKING:
    from ray.data import Dataset

OUTPUT_ROWS = schema.CAPTIONS.append(pa.field("error", pa.string()))
_SOURCE_COLUMNS = ("id", "uri", "start_s", "end_s")


def caption_dataset(dataset: Dataset, settings: Settings | None = None) -> Dataset:
    """Add captioning to your own Ray Data pipeline.

    `dataset` has a `uri` column (a path, a URL, or a list of images) and optionally `id`, `start_s` and `end_s`; its
    other columns go into `metadata`. The result has a row for each segment, with the columns of `captions/`, and one
    for each failure, with `error` set.
    """
    settings = settings or load_settings()
    with use_retry_policy(RetryPolicy(settings.store_patience_s)):
        models = fetch_models(settings)
        settings = make_paths_absolute(pin_revisions(settings, models))
        plan = plan_pools(settings)
        decode_stage = make_decode_stage(
            partial(DecodeWorker, settings, get_image_size(settings), crop=crops_frames(settings)), plan
        )
        search_stage = make_model_stage("Search", partial(SearchWorker, settings, models), plan)
        decode_stage = replace(decode_stage, read_table=_read_sources)
        search_stage = replace(search_stage, write_table=partial(_write_rows, make_unique_name()))
        return add_stages(dataset, [decode_stage, search_stage])


def _is_json_type(column_type: pa.DataType) -> bool:
    """False for bytes and tensors, at any depth."""
    types = pa.types
    is_binary = types.is_binary(column_type) or types.is_large_binary(column_type)
    if is_binary or types.is_fixed_size_binary(column_type) or isinstance(column_type, pa.BaseExtensionType):
        return False
    return all(_is_json_type(column_type.field(index).type) for index in range(column_type.num_fields))


def _read_sources(table: pa.Table) -> list[CompressedSources]:
    if "uri" not in table.column_names:
        raise ZsvcError(f"caption_dataset needs a `uri` column; the dataset has {', '.join(table.column_names)}")
    sources = []
    for row in table.select([field.name for field in table.schema if _is_json_type(field.type)]).to_pylist():
        id, uri, start_s, end_s = (row.pop(name, None) for name in _SOURCE_COLUMNS)
        uris = (uri if isinstance(uri, list) else [uri]) or [None]
        error = None if all(uris) else "the row has no uri"
        uris = [uri or "" for uri in uris]
        id = files.redact(uris[0] if id is None else str(id))
        sources.append(Source(id, uris, start_s=start_s, end_s=end_s, metadata=encode_metadata(row), error=error))
    return [CompressedSources(sources)]


def _write_rows(job_id: str, messages: list[Any]) -> pa.Table:
    rows = []
    job_columns = {"job_id": job_id, "captioned_at": datetime.now(UTC)}
    for message in messages:
        outcome = message.failure if isinstance(message, ItemEnd) else message
        if isinstance(outcome, Fatal):
            raise ZsvcError(outcome.message)
        if isinstance(outcome, SegmentResult):
            rows.append(outcome.row | vars(outcome.item) | job_columns)
        elif isinstance(outcome, Failure):
            rows.append(vars(outcome.item) | {"error": f"{outcome.stage}: {outcome.message}"})
    return pa.Table.from_pylist(rows, OUTPUT_ROWS)
