"""An input's own columns are ordinary typed columns in every format."""

import json
from datetime import UTC, date, datetime
from decimal import Decimal

import pandas
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pycocotools.coco import COCO

from testkit.stored_runs import make_row, write_run, write_video
from zsvc import export_captions
from zsvc.store.run import encode_schema

ROW_COUNT = 7  # `datasets` infers types from the first five rows, in which these columns are null
VALUES = {
    "title": ("007", pa.string()),
    "views": (2**60 + 1, pa.int64()),
    "rank": (3, pa.int8()),
    "rating": (4.5, pa.float32()),
    "is_verified": (True, pa.bool_()),
    "tags": (["a", "b"], pa.list_(pa.string())),
    "author": ({"name": "Zoë", "ages": [1]}, pa.struct({"name": pa.string(), "ages": pa.list_(pa.int32())})),
    "uploaded_on": (date(2020, 2, 29), pa.date32()),
    "uploaded_at": (datetime(2020, 2, 29, 1, 2, 3, 4, UTC), pa.timestamp("us", "UTC")),
}
SCHEMA = pa.schema({name: data_type for name, (_, data_type) in VALUES.items()})
METADATA = {name: value for name, (value, _) in VALUES.items()}


@pytest.fixture
def run(tmp_path):
    video = write_video(tmp_path / "a.mp4")
    rows = [make_row(f"{index}.mp4", uri=video) for index in range(ROW_COUNT - 1)]
    rows.append(make_row("last.mp4", uri=video, metadata=METADATA))
    return write_run(tmp_path / "run", rows, metadata_schema=encode_schema(SCHEMA))


@pytest.mark.parametrize("format_name", ["parquet", "jsonl", "videofolder", "webdataset"])
def test_datasets_loads_the_values_with_their_types(run, out, load_dataset, format_name):
    export_captions(run, out, format_name)
    dataset = load_dataset(out)["train"]
    is_nested = format_name == "webdataset"
    schema = pa.schema(dataset.data.schema.field("json").type) if is_nested else dataset.data.schema
    records = list(dataset["json"] if is_nested else dataset)
    assert [schema.field(name).type for name in VALUES] == SCHEMA.types
    assert {name: records[-1][name] for name in VALUES} == METADATA
    assert {records[0][name] for name in VALUES} == {None}


def test_csv_and_coco_hold_the_values(run, tmp_path):
    export_captions(run, tmp_path / "out.csv", where="uploaded_on < '2021-01-01' AND author.name = 'Zoë'")
    (record,) = pandas.read_csv(tmp_path / "out.csv", dtype={"title": str}).to_dict("records")
    assert (record["title"], record["views"], record["uploaded_on"]) == ("007", 2**60 + 1, "2020-02-29")
    assert json.loads(record["author"]) == METADATA["author"]
    export_captions(run, tmp_path / "out.json")
    annotation = COCO(tmp_path / "out.json").anns[ROW_COUNT]
    assert (annotation["views"], annotation["tags"], annotation["is_verified"]) == (2**60 + 1, ["a", "b"], True)


@pytest.mark.parametrize("format_name", ["videofolder", "webdataset"])
def test_a_name_that_collides_is_changed_and_no_value_is_lost(tmp_path, out, load_dataset, format_name):
    names = {
        "caption": "metadata_metadata_caption",
        "metadata_caption": "metadata_caption",
        "Width": "metadata_Width",
        "title": "title",
        "TITLE": "metadata_TITLE",
        "video": "metadata_video",
        "media": "metadata_media",
        "file_name": "file_name_",
        "original_file_name": "original_file_name_",
        "": "metadata_",
    }
    metadata = {key: f"value of {key}" for key in names} | {"origin_file": {"file_name": "a.mp4"}}
    run = write_run(tmp_path / "run", [make_row("a.mp4", uri=write_video(tmp_path / "a.mp4"), metadata=metadata)])
    export_captions(run, out, format_name, where="width = 96 AND metadata_width = 'value of Width'")
    (record,) = load_dataset(out)["train"]
    record = record.get("json", record)
    assert {key: record[name] for key, name in names.items()} == {key: f"value of {key}" for key in names}
    assert json.loads(record["origin_file"]) == {"file_name": "a.mp4"}
    assert (record["caption"], record["width"]) == ("A dog runs.", 96)


@pytest.mark.parametrize(
    ("declared_type", "values", "expected"),
    [
        (None, [1, None, 2.5], [1.0, None, 2.5]),
        (None, [1, "007", [2]], ["1", "007", "[2]"]),
        (None, [2**60 + 1, 0.5], [str(2**60 + 1), "0.5"]),
        (None, [{"a": 1}, {"b": "x"}], [{"a": 1, "b": None}, {"a": None, "b": "x"}]),
        (None, [{}, {}], ["{}", "{}"]),
        (None, [[], [1]], [[], [1]]),
        (pa.int64(), [1, 2.5], [1.0, 2.5]),
        (pa.int64(), ["007", 8], ["007", "8"]),
        (pa.uint64(), [2**63 + 1], [2**63 + 1]),
        (pa.decimal128(5, 2), [Decimal("1.10"), None], [Decimal("1.10"), None]),
    ],
    ids=str,
)
def test_a_column_gets_a_type_that_holds_the_values_of_every_part(tmp_path, declared_type, values, expected):
    """Fields of shards have no declared type, and a resumed run's manifest may have changed."""
    rows = [make_row(str(index), metadata={"value": value}) for index, value in enumerate(values)]
    schema = pa.schema({"value": declared_type} if declared_type else {})
    run = write_run(tmp_path / "run", rows, part_rows=1, metadata_schema=encode_schema(schema))
    export_captions(run, tmp_path / "out.parquet")
    assert pq.read_table(tmp_path / "out.parquet")["value"].to_pylist() == expected
