"""Streams Parquet files with embedded media, as `datasets`, img2dataset and video2dataset write them."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from zsvc.corpus.columns import TableOptions, find_columns, normalize_name
from zsvc.corpus.ids import AUDIO_EXTENSIONS, MEDIA_EXTENSIONS, VIDEO_EXTENSIONS, get_extension, is_media
from zsvc.corpus.metadata import MetadataEncoder
from zsvc.corpus.opening import get_file_name, open_file
from zsvc.corpus.rows import RowReader, normalize_split_name
from zsvc.corpus.shard_item import ShardItem, check_item_size, join_uris
from zsvc.corpus.tables import Chunk, contains_binary, open_parquet, read_parquet_chunks
from zsvc.errors import ItemError
from zsvc.store.files import redact

_MEDIA_BATCH_ROWS = 4
_SIGNATURES = {
    "jpg": rb"\xff\xd8",
    "png": rb"\x89PNG",
    "gif": rb"GIF8",
    "webp": rb"RIFF....WEBP",
    "avi": rb"RIFF....AVI",
    "avif": rb"....ftypavi",
    "heic": rb"....ftyp(hei|mif1)",
    "mp4": rb"....ftyp",
    "mkv": rb"\x1a\x45\xdf\xa3",
}


def find_media_column(parquet: pq.ParquetFile, options: TableOptions) -> str | None:
    """The column of embedded videos or images; None for a manifest, which only names its files."""
    schema = parquet.schema_arrow
    names = [column.name for column in schema if contains_binary(column.type)]
    if override := options.overrides.get("uri"):
        candidates = find_columns(names, "uri", override)
    else:
        candidates = sorted(filter(_rank_media_name, names), key=_rank_media_name, reverse=True)
        if not candidates and not find_columns(schema.names, "uri"):
            candidates = [name for name in names if name not in (*AUDIO_EXTENSIONS, "audio")]
    if not candidates:
        return None
    first_cell = next(_read_cells(parquet, candidates[0]), None)
    is_reference = isinstance(first_cell, dict) and first_cell.get("path") and not first_cell.get("bytes")
    return None if is_reference else candidates[0]


def _rank_media_name(name: str) -> int:
    """2 for a column of videos, 1 for other media and 0 for other names."""
    name = re.sub(r"(?<=.)(bytes|data|blob)$", "", normalize_name(name))
    if name in (*VIDEO_EXTENSIONS, "video", "videos", "clip"):
        return 2
    return int(name in (*MEDIA_EXTENSIONS, "bytes", "content") or bool(find_columns([name], "uri")))


def read_parquet_rows(
    url: str, options: TableOptions, encoder: MetadataEncoder, quiet: bool = True
) -> tuple[str, list[dict[str, Any]]]:
    """The media column's name, and the file's items as rows of `RowBatch.items` with unique ids. Reads no media."""
    with open_file(url) as file:
        parquet = open_parquet(file)
        media_column = find_media_column(parquet, options)
        if media_column is None:
            raise ValueError("it has no column of embedded videos or images")
        is_downloaded = {"key", "status"} <= set(parquet.schema_arrow.names)  # video2dataset has cut its clips
        use_times = False if is_downloaded and options.use_times is None else options.use_times
        options = TableOptions({**options.overrides, "uri": media_column}, use_times)
        chunks = (_add_path_column(chunk, media_column) for chunk in read_parquet_chunks(parquet))
        batches = list(RowReader(options, encoder, quiet).read_batches(url, chunks))
    rows = []
    for batch in batches:
        items = batch.items.set_column(batch.items.schema.get_field_index("id"), "id", batch.make_ids())
        if "metadata" in items.schema.names:
            items = items.drop_columns("metadata").append_column("metadata", encoder.encode(items["metadata"]))
        rows += items.to_pylist()
    ids = {row["id"] for row in rows}
    if None in ids or len(ids) < len(rows):
        for row in rows:
            row["id"] = f"{get_file_name(url).rpartition('.')[0]}/{row['row'] - 1}{row['span_suffix']}"
    return media_column, rows


def _add_path_column(chunk: Chunk, name: str) -> Chunk:
    return replace(chunk, columns={name: pa.nulls(chunk.row_count, pa.string()), **chunk.columns})


def read_parquet_shard(
    url: str, max_bytes: int | None, options: TableOptions, split: str | None
) -> Iterator[ShardItem]:
    media_column, rows = read_parquet_rows(url, options, MetadataEncoder())
    with open_file(url) as file:
        cells = _read_cells(open_parquet(file), media_column)
        cell_count = 0
        media: list[bytes] = []
        for row in rows:
            while cell_count < row["row"]:  # the spans of one row share its media
                media = _extract_media(next(cells))
                cell_count += 1
            if split and normalize_split_name(row["split"] or "") != normalize_split_name(split):
                continue
            names = [f"{index}.{_guess_extension(data, row['paths'])}" for index, data in enumerate(media)]
            uris = [f"{url}#{cell_count - 1}/{media_column}/{name}" for name in names or ["0.bin"]]
            item = ShardItem(row["id"], join_uris(uris), [], row["references"], row["start_s"], row["end_s"])
            item.metadata = json.loads(row.get("metadata") or "null")
            item.error = row["error"] or check_item_size(sum(map(len, media)), max_bytes)
            if not media:
                item.error = f"row {row['row']} has no bytes in the column {media_column!r}"
            if not item.error:
                item.media = media
            yield item


def read_parquet_member(url: str, row_index: int, column: str, media_index: int) -> bytes:
    with open_file(url) as file:
        parquet = open_parquet(file)
        for group_index in range(parquet.num_row_groups):
            row_count = parquet.metadata.row_group(group_index).num_rows
            if row_index < row_count and column in parquet.schema_arrow.names:
                (cell,) = islice(_read_cells(parquet, column, [group_index]), row_index, row_index + 1)
                if media := _extract_media(cell)[media_index:]:
                    return media[0]
                break
            row_index -= row_count
    raise ItemError("read", f"the item is no longer in {redact(url)}")


def _read_cells(parquet: pq.ParquetFile, column: str, row_groups: list[int] | None = None) -> Iterator[Any]:
    for batch in parquet.iter_batches(_MEDIA_BATCH_ROWS, row_groups, [column], use_threads=False):
        for cell in batch[column]:
            yield cell.as_py()


def _extract_media(cell: Any) -> list[bytes]:
    """A cell holds bytes, a struct with `bytes`, or a list of either for an image set."""
    if isinstance(cell, list):
        return [data for element in cell for data in _extract_media(element)]
    data = cell.get("bytes") if isinstance(cell, dict) else cell
    return [data] if data else []


def _guess_extension(data: bytes, paths: list[str]) -> str:
    """The decoder needs no name, but `pack` and exports name the file."""
    if len(paths) == 1 and is_media(paths[0]):
        return get_extension(paths[0])
    return next((extension for extension, pattern in _SIGNATURES.items() if re.match(pattern, data, re.DOTALL)), "bin")
