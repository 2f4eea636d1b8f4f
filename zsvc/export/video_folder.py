"""The VideoFolder layout of `datasets`: for each split, a directory of clips with a `metadata.parquet`."""

import re
from collections.abc import Iterator
from functools import partial

import pyarrow as pa

from zsvc.corpus.ids import strip_extension
from zsvc.errors import ItemError
from zsvc.export.media import MediaRow, map_in_threads
from zsvc.export.media_writer import COPY_THREAD_COUNT, MediaWriter, make_clip_relative
from zsvc.export.tables import write_parquet_batches
from zsvc.store import files
from zsvc.store.fingerprint import compute_digest, copy_with_digest


class VideoFolderWriter(MediaWriter):
    accepts_images = False
    copied_extensions = ("mp4", "mkv", "avi", "mpeg", "mov")  # those that `datasets` recognizes as video

    def write_split(self, split: str | None) -> list[str]:
        directory = split or "train"
        schema = make_clip_relative(self.selection.rows.schema.empty_table()).schema
        schema = schema.insert(0, pa.field("file_name", pa.string()))
        url = self.directory.stage_file(f"{directory}/metadata.parquet")
        write_parquet_batches(self._stage_clips(split, directory), schema, url)
        return [f"{directory}/**"] if len(self.selection.get_row_indices(split)) else []

    def _stage_clips(self, split: str | None, directory: str) -> Iterator[pa.Table]:
        """Yield the metadata of the clips that were staged."""
        for batch, media_rows in self.iter_batches(split):
            file_names: list[str | None] = []
            results = map_in_threads(lambda: partial(self._stage_clip, directory), media_rows, COPY_THREAD_COUNT)
            for result, row in zip(results, media_rows, strict=True):
                if isinstance(result, ItemError):
                    self.remove_row(row, result)
                    file_names.append(None)
                else:
                    file_names.append(result)
            column = pa.array(file_names, pa.string())
            yield batch.add_column(0, "file_name", column).filter(column.is_valid())

    def _stage_clip(self, directory: str, row: MediaRow) -> str:
        if cached_name := self.get_cached_name(row):
            file_name = make_file_name(row["id"], row["segment"], "mp4")
            self.directory.stage_cached_clip(f"{directory}/{file_name}", cached_name)
            return file_name
        ((extension, source),) = self.open_whole_media(row)
        file_name = make_file_name(row["id"], row["segment"], extension)
        url = self.directory.stage_file(f"{directory}/{file_name}")
        with source, files.open_write(url) as target:
            self.directory.record_digest(url, copy_with_digest(source, target))
        return file_name


def make_file_name(item_id: str, segment: int, extension: str) -> str:
    """`talks/a.mp4` gives `3f/talks_a-3f9c0e1b27d4-000.mp4`. The 256 directories keep each one small."""
    digest = compute_digest(item_id.encode())[:12]
    stem = re.sub(r"[^A-Za-z0-9]+", "_", strip_extension(item_id))[-60:].strip("_") or "clip"
    return f"{digest[:2]}/{stem}-{digest}-{segment:03d}.{extension}"
