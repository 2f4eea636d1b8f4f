"""The export job: select rows, cut clips on Ray if the format needs any, and write a dataset."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from os import PathLike, fspath

import pyarrow as pa

from zsvc.corpus.run_media import RunMedia
from zsvc.errors import ItemError, ZsvcError
from zsvc.export import duplicates
from zsvc.export.card import make_card
from zsvc.export.directory import ExportDirectory, open_export_directory
from zsvc.export.formats import DIRECTORY_WRITERS, FILE_WRITERS, is_single_file, resolve_format
from zsvc.export.media_writer import MediaWriter
from zsvc.export.rows import ExportRows, is_finished
from zsvc.export.selection import Selection
from zsvc.export.source_splits import complete_fractions
from zsvc.export.tables import write_jsonl_batches
from zsvc.store import files
from zsvc.store.run import Run

logger = logging.getLogger(__name__)

DUPLICATES_NAME = "duplicates.jsonl"
CLIPS_PER_CALL = 4
_RUN_TABLES = ("captions", "embeddings", "errors", "scores")


@dataclass(frozen=True)
class Export:
    url: str
    format: str
    rows: int
    removed: dict[str, int]  # row counts by filter, in the order applied
    splits: dict[str, int]  # row counts by split; empty without splits


def export_captions(
    run: Run | str | PathLike[str],
    out: str | PathLike[str],
    format: str | None = None,
    *,
    where: str | Sequence[str] = (),
    minimum: Mapping[str, float] | None = None,
    maximum: Mapping[str, float] | None = None,
    drop_duplicates: bool = False,
    duplicate_threshold: float | None = None,
    splits: Mapping[str, float] | None = None,
    split_by: str | None = None,
    keep_blank: bool = False,
    allow_unfinished: bool = False,
    input: str | PathLike[str] | None = None,
) -> Export:
    """Write a directory with a card, or one file when `out` ends in .parquet, .jsonl, .csv or .json."""
    run = run if isinstance(run, Run) else Run.open(run)
    url = files.make_absolute(fspath(out))
    format = resolve_format(format, url)
    split_fractions = complete_fractions(splits or {})
    if split_by is not None and not split_fractions:
        raise ZsvcError("--split-by has no effect without a split. Add one, such as --split test=0.1.")
    if duplicate_threshold is not None and not 0 < duplicate_threshold <= 1:
        raise ZsvcError(f"the duplicate threshold is a cosine above 0 and up to 1, not {duplicate_threshold:g}")
    if drop_duplicates and duplicate_threshold is None:
        duplicate_threshold = duplicates.DEFAULT_THRESHOLD
    _check_run(run, url, allow_unfinished)
    if is_single_file(url):
        _check_absent(url, has_duplicates=duplicate_threshold is not None)

    with nullcontext() if is_single_file(url) else open_export_directory(url) as directory:
        media = RunMedia(run, None if input is None else fspath(input))
        selection = Selection(ExportRows(run, media, split_fractions, split_by))
        selection.drop_uncaptioned(keep_blank)
        if not DIRECTORY_WRITERS[format].accepts_images:
            selection.drop_images()
        selection.apply_limits(minimum or {}, maximum or {})
        for condition in [where] if isinstance(where, str) else where:
            selection.apply_condition(condition)
        selection.check_not_empty()
        duplicate_rows = None
        if duplicate_threshold is not None:
            duplicate_rows = duplicates.drop_duplicates(selection, duplicate_threshold, _map_on_ray)
        if directory is None:
            _write_file(selection, format, url, duplicate_rows)
        else:
            _write_directory(selection, format, directory, duplicate_rows)

    split_counts = selection.count_splits()
    for split, count in split_counts.items():
        if not count:
            logger.warning("No source video fell in the %s split, so the export has no such split.", split)
    return Export(files.redact(url), format, len(selection), selection.removed, split_counts)


def _check_run(run: Run, url: str, allow_unfinished: bool) -> None:
    if any(f"{url}/".startswith(f"{run.url}/{table}/") for table in _RUN_TABLES):
        raise ZsvcError(f"{files.redact(url)} is among the run's own tables. Choose another path.")
    if not is_finished(run) and not allow_unfinished:
        raise ZsvcError(
            f"{files.redact(run.url)} is unfinished: its job is still running, or was stopped. Finish it with the same "
            "`zsvc caption` command, or add --allow-unfinished to export the captions that it has."
        )


def _check_absent(url: str, has_duplicates: bool) -> None:
    for file_url in [url, f"{url}.{DUPLICATES_NAME}"] if has_duplicates else [url]:
        with files.translate_errors("write", file_url):
            if files.exists(file_url):
                raise ZsvcError(f"{files.redact(file_url)} exists. Remove it, or choose another name.")


def _write_file(selection: Selection, format: str, url: str, duplicate_rows: pa.Table | None) -> None:
    _check_absent(url, has_duplicates=duplicate_rows is not None)  # again, since selecting the rows can take long
    with files.translate_errors("write", url):
        FILE_WRITERS[format](selection, url)
        if duplicate_rows is not None:
            write_jsonl_batches([duplicate_rows], f"{url}.{DUPLICATES_NAME}")


def _write_directory(
    selection: Selection, format: str, directory: ExportDirectory, duplicate_rows: pa.Table | None
) -> None:
    writer = DIRECTORY_WRITERS[format](selection, directory)
    if isinstance(writer, MediaWriter):
        writer.prepare_media(_map_on_ray)
    data_files = {}
    splits: list[str | None] = [*selection.rows.split_names] or [None]
    for split in splits:
        if len(selection.get_row_indices(split)):
            data_files[split or "train"] = writer.write_split(split)
    selection.check_not_empty()  # the media of every row may have failed
    if duplicate_rows is not None:
        write_jsonl_batches([duplicate_rows], directory.stage_file(DUPLICATES_NAME))
    summary = {"format": format, "rows": len(selection), "removed": selection.removed}
    directory.commit(make_card(writer, data_files), summary)


def _map_on_ray[R, T](create_function: Callable[[], Callable[[R], T]], rows: Iterable[R]) -> Iterator[T | ItemError]:
    from zsvc.runtime.stages import map_rows  # an export that needs no workers does not import Ray

    return map_rows(create_function, rows, name="Export", rows_per_call=CLIPS_PER_CALL)
