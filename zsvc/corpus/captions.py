"""Reads captions that are not references: a system's results, and the text of a bank."""

import logging
from contextlib import closing

import pyarrow as pa

from zsvc.corpus.cells import extract_captions, redact_array
from zsvc.corpus.columns import TableOptions
from zsvc.corpus.datasets import is_dataset, load_annotations, require_captions
from zsvc.corpus.detection import DetectedFile, FileFormat, detect_format, read_text_lines
from zsvc.corpus.formats import read_annotations
from zsvc.corpus.ids import format_names
from zsvc.corpus.opening import translate_read_errors
from zsvc.corpus.references import References
from zsvc.corpus.tables import describe_roles, read_column_names, read_table
from zsvc.corpus.times import to_seconds_array
from zsvc.store.files import redact

logger = logging.getLogger(__name__)

_NAME_ROLES = ("id", "item", "uri", "name")


def load_captions(url: str, caption_column: str | None = None) -> pa.Table:
    """`id` and `caption` (empty for none), with `uri`, `start_s`, `end_s` and `segment` where the file has them.

    An id may repeat; the caller decides what that means.
    """
    url = str(url)
    file = detect_format(url, has_header=bool(caption_column))
    with translate_read_errors(url):
        if file.is_tabular:
            roles = (*_NAME_ROLES, "caption", "start_s", "end_s", "segment")
            batches = list(read_table(url, roles, {"caption": caption_column}, file.document))
            tables = list(map(_select_captions, batches))
            if batches:
                logger.info("Columns of %s: %s.", redact(url), describe_roles(batches[-1]))
        else:
            captions = read_annotations(file).captions
            rows = [{"id": id, "caption": text} for id, texts in captions.items() for text in texts or [""]]
            tables = [pa.Table.from_pylist(rows)] if rows else []
        if not tables:
            raise ValueError("it holds no captions")
        return pa.concat_tables(tables, promote_options="default")


def _select_captions(batch: pa.RecordBatch) -> pa.Table:
    columns = dict(zip(batch.schema.names, batch.columns, strict=True))
    id_roles = _NAME_ROLES if "uri" in columns else ("item", "id", "name")
    if "uri" in columns:
        columns["uri"] = pa.array(["|".join(uris) or None for uris in columns["uri"].to_pylist()], pa.string())
    ids = next((columns[role] for role in id_roles if role in columns), None)
    if ids is None or "caption" not in columns:
        raise ValueError(
            "it needs an id column (id, video_id, image_id or path) and a caption column (caption or prediction), "
            f"but has {format_names(read_column_names(batch), 30)}"
        )
    captions_without_id = columns["caption"].filter(ids.is_null()).drop_null()
    if len(captions_without_id):
        raise ValueError(f"the caption {captions_without_id[0].as_py()!r:.100} has no id")
    selected = {"id": redact_array(ids), "caption": columns["caption"].fill_null("")}
    for role in ("start_s", "end_s"):
        if role in columns:
            selected[role], errors = to_seconds_array(columns[role])
            if errors:
                raise ValueError(next(iter(errors.values())))
    if "uri" in columns:
        selected["uri"] = columns["uri"]
    if "segment" in columns:
        selected["segment"] = columns["segment"].cast(pa.int32())
    return pa.table(selected).filter(ids.is_valid())


def load_caption_text(url: str, split: str | None = None) -> list[tuple[str, str | None]]:
    """Every caption of any annotations with its source video; None for plain text, a list or a table without ids."""
    return pair_with_sources(load_captions_or_references(str(url), split))


def load_captions_or_references(
    url: str, split: str | None, options: TableOptions | None = None
) -> list[str] | References:
    """A list for captions without ids."""
    options = options or TableOptions(refuse_unclear_times=False)
    source = url if is_dataset(url) else detect_format(url, any(options.overrides.values()))
    if split is None and isinstance(source, DetectedFile):
        captions = _read_captions_without_ids(source, options)
        if captions is not None:
            return captions
    return require_captions(load_annotations(source, split, options).to_references(), url, split)


def pair_with_sources(captions: list[str] | References) -> list[tuple[str, str | None]]:
    if isinstance(captions, list):
        return [(text, None) for text in captions]
    pairs: list[tuple[str, str | None]] = []
    for id, texts in captions.items():
        source_video = captions.source_video(id)
        pairs += [(text, source_video) for text in texts]
    return pairs


def _read_captions_without_ids(file: DetectedFile, options: TableOptions) -> list[str] | None:
    if file.format is FileFormat.LINES:
        return extract_captions(list(read_text_lines(file.url)) if file.document is None else file.document)
    if file.format is not FileFormat.TABLE:
        return None
    captions = []
    with closing(read_table(file.url, (*_NAME_ROLES, "references"), options.overrides, file.document)) as batches:
        for batch in batches:
            if batch.schema.names != ["references"]:
                return None
            captions += batch["references"].flatten().to_pylist()
    return captions or None
