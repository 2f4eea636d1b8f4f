import csv
import datetime
import json
import logging
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.corpus.inputs import (
    list_metadata,
    list_sources,
    open_input,
    write_file,
)
from zsvc import schema
from zsvc.corpus import load_references, tables


def test_csv_types_are_inferred_from_all_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "BATCH_ROWS", 1)
    text = "path,views,score,zip,ok,late,empty\na.mp4,120,1,01234,true,1,\nb.mp4,,2.5,99999,FALSE,x,\n"
    manifest = write_file(tmp_path / "m.csv", text)
    assert [row["metadata"] for row in list_sources(manifest)] == [
        '{"views": 120, "score": 1.0, "zip": "01234", "ok": true, "late": "1", "empty": null}',
        '{"views": null, "score": 2.5, "zip": "99999", "ok": false, "late": "x", "empty": null}',
    ]
    types = [str(field.type) for field in open_input(manifest).metadata_schema]
    assert types == ["int64", "double", "string", "bool", "string", "string"]


def test_json_and_parquet_keep_their_own_types(tmp_path):
    values = {"code": "7", "size": 2**60, "score": 0.5, "tags": ["a"], "camera": {"iso": 100}}
    assert list_metadata(write_file(tmp_path / "m.json", [{"path": "a.mp4", **values}])) == [values]
    table = pa.Table.from_pylist([{"path": "a.mp4", **values, "day": datetime.date(2024, 1, 2), "nan": float("nan")}])
    pq.write_table(table, tmp_path / "m.parquet")
    assert list_metadata(tmp_path / "m.parquet") == [values | {"day": "2024-01-02", "nan": None}]
    assert open_input(tmp_path / "m.parquet").metadata_schema == table.schema.remove(0)


@pytest.mark.parametrize("batch_rows", [1, 2])
def test_a_column_of_mixed_types_becomes_text(tmp_path, monkeypatch, batch_rows):
    monkeypatch.setattr(tables, "BATCH_ROWS", batch_rows)
    manifest = write_file(tmp_path / "m.json", [{"path": "a.mp4", "note": [1]}, {"path": "b.mp4", "note": "x"}])
    assert list_metadata(manifest) == [{"note": "[1]"}, {"note": "x"}]


@pytest.mark.parametrize("alphabet", ['ab"\\é🐕,{', 'a"\\\n\t\x01'])
def test_any_text_is_encoded_as_json_would(tmp_path, alphabet):
    generator = random.Random(0)
    titles = ["x" + "".join(generator.choices(alphabet, k=8)) + "x" for _ in range(50)]
    with (tmp_path / "m.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("path", 'a "title"'), *((f"{n}.mp4", title) for n, title in enumerate(titles))])
    assert list_metadata(tmp_path / "m.csv") == [{'a "title"': title} for title in titles]


def test_nested_values_are_redacted(tmp_path):
    record = {"path": "a.mp4", "links": [{"url": "https://user:SECRET@h.example/a.jpg"}]}
    assert (
        json.dumps(list_metadata(write_file(tmp_path / "m.json", [record])))
        == '[{"links": [{"url": "https://h.example/a.jpg"}]}]'
    )


def test_the_log_says_how_each_column_is_used(tmp_path, caplog):
    manifest = write_file(tmp_path / "m.csv", "path,title,description\na.mp4,Counter,Subscribe!\n")
    with caplog.at_level(logging.INFO, "zsvc"):
        assert list_metadata(manifest) == [{"title": "Counter", "description": "Subscribe!"}]
    assert "'path' as paths (uri_column); 'description' as references (caption_column); 'title'" in caplog.text


def test_the_log_omits_the_columns_of_references_as_a_run_stores_them(tmp_path, caplog):
    path = tmp_path / "references.parquet"
    pq.write_table(pa.table([["a"], [["a dog"]]], schema=schema.REFERENCES), path)
    with caplog.at_level(logging.INFO, "zsvc"):
        assert load_references(str(path)).get("a") == ["a dog"]
    assert not caplog.text
