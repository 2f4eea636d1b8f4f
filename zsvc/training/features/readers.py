"""Reads features one item at a time, from a `zsvc features` directory, a bottom-up TSV file or an M2 HDF5 file."""

import base64
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import fields
from functools import cached_property
from typing import IO, Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from zsvc.corpus.detection import read_text_lines
from zsvc.corpus.listing import is_directory
from zsvc.corpus.opening import get_file_name, translate_read_errors
from zsvc.errors import ZsvcError
from zsvc.settings.media import DecoderSettings, MediaSettings
from zsvc.store import files
from zsvc.store.artifact import ArtifactFormat, OutputDirectory
from zsvc.training.features.extraction import Features

FEATURES_MANIFEST = "features.json"
# The settings that change an item's features. The input may change, so that one directory can hold several splits.
RECORDED_SETTINGS = (
    *(field.name for field in fields(MediaSettings) if field.name not in DecoderSettings.__dataclass_fields__),
    *("clip_model", "precision", "keyframe_threshold"),
    *("grid_side", "detector", "detector_size", "detector_keyframes", "region_threshold"),
)
FEATURES_FORMAT = ArtifactFormat(
    kind="features",
    manifest_name=FEATURES_MANIFEST,
    keys=(*RECORDED_SETTINGS, "clip_revision", "detector_revision"),
    required_keys=("clip_model", "clip_revision"),
)

_MATRIX_TYPE = pa.list_(pa.list_(pa.float16()))
_INDEX_COLUMNS = {
    "id": pa.string(),
    "segment": pa.int32(),
    "uri": pa.string(),
    "shard": pa.string(),
    "start_s": pa.float64(),
    "end_s": pa.float64(),
}
_VALUE_COLUMNS = {
    "grid": _MATRIX_TYPE,
    "regions": _MATRIX_TYPE,  # null without a detector
    "labels": pa.list_(pa.string()),
}
FEATURES = pa.schema(_INDEX_COLUMNS | _VALUE_COLUMNS)
_READ_BLOCK_BYTES = 2**16
_TSV_FIELD_COUNT = 6

type TimeSpan = tuple[float | None, float | None]  # start_s, end_s


def upgrade_features_manifest(manifest: Mapping[str, Any]) -> dict[str, Any]:
    """Add the settings that earlier releases did not record, with the values that they implied."""
    return {"frames_per_segment": None, "frame_directory_fps": MediaSettings.frame_directory_fps, **manifest}


def list_parts(directory_url: str) -> list[str]:
    return [name for name in files.list_names(directory_url) if name.startswith("part-") and name.endswith(".parquet")]


def _read_index(url: str) -> list[dict[str, Any]]:
    """A part's rows, without their feature values."""
    with translate_read_errors(url):
        return pq.read_table(files.open_read(url, _READ_BLOCK_BYTES), columns=list(_INDEX_COLUMNS)).to_pylist()


def serialize_part(rows: list[dict[str, Any]]) -> bytes:
    """Parquet with one row group per item, for random access, and a checksum on each page."""
    columns = []
    for field in FEATURES:
        values = [row[field.name] for row in rows]
        columns.append(_build_matrix_column(values) if field.type == _MATRIX_TYPE else values)
    sink = pa.BufferOutputStream()
    table = pa.table(columns, FEATURES)
    pq.write_table(
        table, sink, row_group_size=1, use_dictionary=False, write_statistics=False, write_page_checksum=True
    )
    return sink.getvalue().to_pybytes()


def _build_matrix_column(matrices: list[Any]) -> pa.Array:
    if matrices[0] is None:
        return pa.nulls(len(matrices), _MATRIX_TYPE)
    stacked = np.concatenate(matrices)
    vectors = pa.FixedSizeListArray.from_arrays(stacked.ravel(), stacked.shape[1])
    offsets = np.cumsum([0, *map(len, matrices)])
    return pa.ListArray.from_arrays(offsets, vectors).cast(_MATRIX_TYPE)


def _read_matrix(cell: pa.ListScalar) -> np.ndarray | None:
    return cell.values.flatten().to_numpy().reshape(len(cell), -1) if cell.is_valid else None


class FeatureKey(NamedTuple):
    id: str
    segment: int = 0

    def __str__(self) -> str:
        return f"{self.id}#{self.segment}" if self.segment else self.id


class FeatureReader[Location](ABC):
    """The constructor indexes the items. A reader can be pickled."""

    manifest: dict[str, Any] | None = None  # features.json; None for a TSV or HDF5 file

    def __init__(self, url: str, max_regions: int) -> None:
        self.url = url
        self.max_regions = max_regions
        self.locations: dict[FeatureKey, Location] = {}
        self.spans: dict[FeatureKey, TimeSpan] = {}
        with translate_read_errors(url):
            for key, location in self._list_items():
                if self.locations.setdefault(key, location) != location:
                    raise ValueError(f"it has the id {str(key)!r} twice")
            if not self.locations:
                raise ValueError("it has no features")

    def read(self, key: FeatureKey) -> Features:
        with translate_read_errors(self.url):
            try:
                features = self._read_item(self.locations[key])
                _validate_features(features)
            except (ValueError, TypeError, KeyError, OSError) as error:
                if files.is_permission_error(error):
                    raise
                raise ValueError(f"the item {str(key)!r} is corrupt: {error}. Extract or copy the file again") from None
        regions = None if features.regions is None else features.regions[: self.max_regions]
        labels = features.labels and features.labels[: self.max_regions]
        return Features(features.grid, regions, labels)

    def __getstate__(self) -> dict[str, Any]:
        """Omit the values of cached properties, which hold open files and their metadata."""
        cls = type(self)
        return {
            name: value
            for name, value in vars(self).items()
            if not isinstance(getattr(cls, name, None), cached_property)
        }

    @abstractmethod
    def _list_items(self) -> Iterator[tuple[FeatureKey, Location]]: ...

    @abstractmethod
    def _read_item(self, location: Location) -> Features: ...


def _validate_features(features: Features) -> None:
    for matrix in (features.captioner_input, features.generator_input):
        if matrix.ndim != 2 or not matrix.size:
            raise ValueError(f"its features have the shape {matrix.shape}, not rows × width")
        if not np.isfinite(matrix).all():
            raise ValueError("a feature is not a finite number")
    region_count = len(features.generator_input)
    if features.labels is not None and len(features.labels) != region_count:
        raise ValueError(f"it has {region_count} regions and {len(features.labels)} labels")


class DirectoryReader(FeatureReader[tuple[str, int]]):
    """The output of `zsvc features`. A location is a part's name and a row group's index."""

    @cached_property
    def _part_metadata(self) -> dict[str, pq.FileMetaData]:
        return {}

    def _list_items(self) -> Iterator[tuple[FeatureKey, tuple[str, int]]]:
        manifest = OutputDirectory(self.url, FEATURES_FORMAT).read_manifest()
        if manifest is None:
            raise ValueError(
                f"it has no {FEATURES_MANIFEST} that zsvc wrote. Run `zsvc features`, or name a .tsv or .hdf5 file"
            )
        self.manifest = upgrade_features_manifest(manifest)
        for part_name in list_parts(self.url):
            for row_group, row in enumerate(_read_index(files.join(self.url, part_name))):
                key = FeatureKey(row["id"], row["segment"])
                self.spans[key] = (row["start_s"], row["end_s"])
                yield key, (part_name, row_group)

    def _read_item(self, location: tuple[str, int]) -> Features:
        part_name, row_group = location
        with files.open_read(files.join(self.url, part_name), _READ_BLOCK_BYTES) as stream:
            part = pq.ParquetFile(stream, metadata=self._part_metadata.get(part_name), page_checksum_verification=True)
            self._part_metadata[part_name] = part.metadata
            row = part.read_row_group(row_group, list(_VALUE_COLUMNS), use_threads=False)
        return Features(_read_matrix(row["grid"][0]), _read_matrix(row["regions"][0]), row["labels"][0].as_py())


class BottomUpTsvReader(FeatureReader[tuple[int, int]]):
    """The fields are image_id, image_w, image_h, num_boxes, boxes and features. A location is a line's byte range."""

    def _list_items(self) -> Iterator[tuple[FeatureKey, tuple[int, int]]]:
        with files.open_read(self.url) as stream:
            end = 0
            for line_number, line in enumerate(stream, 1):
                end += len(line)
                if not line.strip():
                    continue
                field_count = line.count(b"\t") + 1
                if field_count != _TSV_FIELD_COUNT:
                    raise ValueError(
                        f"line {line_number:,} has {field_count} tab-separated fields, "
                        f"not the bottom-up format's {_TSV_FIELD_COUNT}"
                    )
                id = line[: line.index(b"\t")].decode("utf-8-sig").strip(' "')
                if id != "image_id":
                    yield FeatureKey(id), (end - len(line), end)

    def _read_item(self, location: tuple[int, int]) -> Features:
        line = files.read_bytes(self.url, *location)
        *_, count_field, boxes_field, features_field = (field.strip(b' "\r\n') for field in line.split(b"\t"))
        box_count = int(count_field)
        corners = _decode_float32(boxes_field)
        values = _decode_float32(features_field)
        if not box_count or len(corners) != 4 * box_count or len(values) % box_count:
            raise ValueError(f"num_boxes is {box_count}, but it has {len(corners)} corners and {len(values)} values")
        return Features(None, values.reshape(box_count, -1))


def _decode_float32(field: bytes) -> np.ndarray:
    if field.startswith(b"b'"):  # Python 3 ports of the extraction script write the repr of the bytes
        field = field[2:-1]
    return np.frombuffer(base64.b64decode(field, validate=True), "<f4")


class Hdf5Reader(FeatureReader[str]):
    """Datasets ID_features, and optionally ID_grid and ID_cls_prob, whose column 0 is the background class."""

    def __init__(self, url: str, max_regions: int, class_names_url: str | None) -> None:
        self._class_names = _read_class_names(class_names_url) if class_names_url else None
        super().__init__(url, max_regions)

    @cached_property
    def _file(self) -> Any:
        import h5py

        source: str | IO[bytes] = self.url if files.is_local(self.url) else files.open_read(self.url, _READ_BLOCK_BYTES)
        return h5py.File(source, "r", locking=False)

    def _list_items(self) -> Iterator[tuple[FeatureKey, str]]:
        try:
            ids = [name.removesuffix("_features") for name in self._file if name.endswith("_features")]
        except (OSError, RuntimeError, KeyError) as error:
            raise ValueError(f"it is corrupt, truncated or not HDF5 ({error})") from None
        return ((FeatureKey(id), id) for id in ids)

    def _read_item(self, id: str) -> Features:
        regions = np.asarray(self._file[f"{id}_features"], np.float32)
        grid = np.asarray(self._file[f"{id}_grid"], np.float32) if f"{id}_grid" in self._file else None
        if self._class_names is None:
            return Features(grid, regions)
        class_count = len(self._class_names)
        probabilities = self._file.get(f"{id}_cls_prob")
        if probabilities is None or probabilities.shape[1:] != (class_count + 1,):
            actual = "is missing" if probabilities is None else f"has the shape {probabilities.shape}"
            raise ZsvcError(
                f"class_names has {class_count:,} names, so {id}_cls_prob in {files.redact(self.url)} needs "
                f"{class_count + 1:,} columns, but it {actual}. Use the detector's class list, or unset class_names."
            )
        return Features(grid, regions, [self._class_names[index] for index in probabilities[:, 1:].argmax(axis=1)])


def _read_class_names(url: str) -> list[str]:
    """One class per line; synonyms after a comma are ignored."""
    with translate_read_errors(url):
        names = [line.partition(",")[0].strip().lower() for line in read_text_lines(url)]
    return names[1:] if names[:1] == ["__background__"] else names


def open_features(url: str, max_regions: int = 50, class_names_url: str | None = None) -> FeatureReader:
    url = files.make_absolute(url)
    with translate_read_errors(url):
        files.get_info(url)  # raises if it does not exist
    if is_directory(url):
        return DirectoryReader(url, max_regions)
    name = get_file_name(url).lower()
    if name.endswith((".hdf5", ".h5")):
        return Hdf5Reader(url, max_regions, class_names_url)
    if name.rstrip("0123456789").rstrip(".").endswith(".tsv"):  # the published files end in .tsv.0, .tsv.1
        return BottomUpTsvReader(url, max_regions)
    raise ZsvcError(
        f"{files.redact(url)} is not a directory from `zsvc features`, or an uncompressed .tsv or .hdf5 file."
    )
