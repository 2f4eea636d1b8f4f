"""WebDataset shards: each caption with its media."""

import json
from collections.abc import Iterator
from itertools import chain
from typing import IO, Any

import pyarrow as pa

from zsvc.corpus.ids import MEDIA_EXTENSIONS, VIDEO_EXTENSIONS, get_extension
from zsvc.corpus.shards import Sample, make_sample, write_shard
from zsvc.errors import ItemError
from zsvc.export.directory import ExportDirectory
from zsvc.export.media import MediaRow, map_in_threads
from zsvc.export.media_writer import MediaWriter, make_clip_relative
from zsvc.export.selection import Selection
from zsvc.export.serialization import Feature, describe_features, encode_json, to_records
from zsvc.store import files

SHARD_SAMPLES = 10_000
SHARD_BYTES = 10**9
_SAMPLE_FIELDS = {  # that a sample's JSON has besides the row's columns
    "source_id": pa.string(),
    "zsvc_format": pa.int64(),
    "media": pa.list_(pa.string()),
    "references": pa.list_(pa.string()),
}
_UNDECODED_EXTENSIONS = ("bin", "heic", "heif")  # Pillow cannot open them without a plugin


class WebDatasetWriter(MediaWriter):
    usage = MediaWriter.usage + '\nwebdataset.WebDataset(sorted(glob.glob("shards/*.tar")))'
    copied_extensions = MEDIA_EXTENSIONS

    def __init__(self, selection: Selection, directory: ExportDirectory) -> None:
        super().__init__(selection, directory)
        self._member_suffixes: set[str] = set()  # such as "json", "mp4" and "0.png"

    def write_split(self, split: str | None) -> list[str]:
        names: list[str] = []
        prefix = f"{split}-" if split else ""
        samples = self._iter_samples(split)
        for first_sample in samples:
            names.append(f"shards/{prefix}{len(names):05d}.tar")
            write_shard(self.directory.stage_file(names[-1]), _take_one_shard(chain([first_sample], samples)))
        return names

    def get_features(self) -> list[Feature]:
        """`datasets` would infer them from five samples, and then refuse or drop media of any other type."""
        columns = make_clip_relative(self.selection.rows.schema.empty_table()).schema
        sample_json = pa.struct([*columns, *_SAMPLE_FIELDS.items()])
        fields = {"__key__": pa.string(), "__url__": pa.string(), "txt": pa.string(), "json": sample_json}
        media_suffixes = sorted(self._member_suffixes - fields.keys())
        media_features = [{"name": suffix, "dtype": _get_media_dtype(suffix)} for suffix in media_suffixes]
        return describe_features(pa.schema(fields)) + media_features

    def _iter_samples(self, split: str | None) -> Iterator[Sample]:
        for batch, media_rows in self.iter_batches(split):
            records = json.loads(encode_json(to_records(batch)))
            results = map_in_threads(lambda: self._open_media, media_rows)
            for result, record, row in zip(results, records, media_rows, strict=True):
                if isinstance(result, ItemError):
                    self.remove_row(row, result)
                    continue
                key, members = _make_sample(record, result)
                self._member_suffixes.update(members)
                yield key, members

    def _open_media(self, row: MediaRow) -> list[tuple[str, IO[bytes]]]:
        if cached_name := self.get_cached_name(row):
            return [("mp4", files.open_read(files.join(self.directory.clip_cache_url, cached_name)))]
        return self.open_whole_media(row)


def _make_sample(record: dict[str, Any], media: list[tuple[str, IO[bytes]]]) -> Sample:
    source_id = record.pop("id")
    sample_id = f"{source_id}#{record['segment']}" if record["segment"] else source_id
    names = [f"media.{extension}" for extension, _ in media]
    return make_sample(sample_id, names, [stream for _, stream in media], **record, source_id=source_id)


def _take_one_shard(samples: Iterator[Sample]) -> Iterator[Sample]:
    """Each sample's streams are closed once the consumer has written it."""
    byte_count = 0
    for sample_count, (key, members) in enumerate(samples, 1):
        yield key, members
        for member in members.values():
            if isinstance(member, bytes):
                byte_count += len(member)
            else:
                byte_count += member.tell()
                member.close()
        if sample_count == SHARD_SAMPLES or byte_count >= SHARD_BYTES:
            return


def _get_media_dtype(suffix: str) -> str:
    extension = get_extension(f"media.{suffix}")
    if extension in _UNDECODED_EXTENSIONS:
        return "binary"
    return "video" if extension in VIDEO_EXTENSIONS else "image"
