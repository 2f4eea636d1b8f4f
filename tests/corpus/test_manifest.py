import csv
import gzip
import json
import random

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.corpus.inputs import (
    create_files,
    list_ids,
    list_sources,
    write_file,
)
from zsvc import ZsvcError, load_settings
from zsvc.corpus import json_text, open_corpus, opening, tables
from zsvc.store import files

RECORDS = [
    {"id": "007", "path": "clips/a b.mp4", "start": 1.5, "end": 62.0, "caption": "A dog, running"},
    {"id": "NA", "path": "s3://b/é.jpg", "start": None, "end": None, "caption": "Rain"},
]
CLEAN_CSV = 'id,path,start,end,caption\n007,clips/a b.mp4,1.5,62,"A dog, running"\nNA,s3://b/é.jpg,,,Rain\n'
SAVED_FORMS = {
    "clean.csv": CLEAN_CSV,
    "excel.CSV": "\ufeff" + CLEAN_CSV.replace("\n", "\r\n") + ",,,,\r\n\r\n",
    "title.csv": "Videos\nExported: today,,\n\n" + CLEAN_CSV,
    "german.csv": "sep=;\nID;File Path;Start;End;Caption\n007;clips\\a b.mp4;1,5;1:02;A dog, running\n"
    "NA;s3://b/é.jpg;;;Rain",
    "padded.csv": 'caption , key , url , start_s, end_s\n"A dog, running", 007 , ./clips/a b.mp4 , 1.5, 62\n'
    "Rain, NA, s3://b/é.jpg\n",
    "joined.csv": CLEAN_CSV.replace("\nNA", "\nid,path,start,end,caption\nNA"),
    "tabs.tsv": "Report\t2024\nid\tvideo\tstart\tend\ttext\n007\tclips/a b.mp4\t1.5\t62\tA dog, running\n"
    "NA\ts3://b/é.jpg\t\t\tRain\n",
    "lines.jsonl": "\n\n".join(map(json.dumps, RECORDS)),
    "lines.json": "\n".join(map(json.dumps, RECORDS)),
    "array.json": json.dumps({"version": 1, "data": RECORDS}),
    "windows.csv": CLEAN_CSV.encode("cp1252"),
    "unicode.csv": CLEAN_CSV.encode("utf-16"),
    "unicode.json": json.dumps(RECORDS, ensure_ascii=False).encode("utf-16"),
    "windows.jsonl": "\n".join(json.dumps(record, ensure_ascii=False) for record in RECORDS).encode("cp1252"),
    "packed.csv.gz": gzip.compress(CLEAN_CSV.encode()),
    "packed.csv.zst": pa.compress(CLEAN_CSV.encode(), "zstd", asbytes=True),
    "typed.parquet": pd.DataFrame(RECORDS).to_parquet(),
}


@pytest.mark.parametrize("name", SAVED_FORMS)
def test_every_way_of_saving_gives_the_same_rows(tmp_path, name):
    corpus = open_corpus(write_file(tmp_path / name, SAVED_FORMS[name]), load_settings())
    assert [row for batch in corpus.batches() for row in batch.select(range(5)).to_pylist()] == [
        {"id": "007", "uris": [f"{tmp_path}/clips/a b.mp4"], "is_shard": False, "start_s": 1.5, "end_s": 62.0},
        {"id": "NA", "uris": ["s3://b/é.jpg"], "is_shard": False, "start_s": None, "end_s": None},
    ]
    assert corpus.expected == 2
    assert dict(corpus.load_references().items()) == {"007": ["A dog, running"], "NA": ["Rain"]}


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ("id,path\na,1.mp4\nb,2.mp4\na,3.mp4\n", r"Duplicate ids .*'a' \(2 times\)"),
        ("path,caption\n1.mp4,a dog, running\n", "line 2 has 3 cells"),
        ('path,caption\n1.mp4,"a dog\n2.mp4,rain\n', "quote is left open"),
        ("path,start,end\n1.mp4,5,2\n", "row 1: it runs from 5"),
        ('path,start\n1.mp4,"1,500"\n', "'1,500' is ambiguous"),
        ("path,start\n1.mp4,soon\n", "'soon' is not a time"),
        ("path,path\n1.mp4,2.mp4\n1.mp4,2.mp4\n", "Duplicate ids"),
        ("id,where\na,1.mp4\n", "only id, where; set uri_column"),
        ("id,path\n", "has no rows"),
        ("", "is empty"),
        ("path,caption\n1.mp4,собака бежит по пляжу\n".encode("cp1251"), "not UTF-8"),
    ],
)
def test_a_bad_manifest_fails_on_opening_with_the_cause(tmp_path, contents, message):
    with pytest.raises(ZsvcError, match=message):
        open_corpus(write_file(tmp_path / "m.csv", contents), load_settings())


def test_an_infinite_start_in_json_is_not_taken_for_none(tmp_path):
    with pytest.raises(ZsvcError, match="runs from inf"):
        list_ids(write_file(tmp_path / "m.jsonl", '{"path": "1.mp4", "start": Infinity}'))


def test_a_cut_or_broken_file_is_not_read_as_a_shorter_one(tmp_path):
    with pytest.raises(ZsvcError, match="truncated"):
        list_ids(write_file(tmp_path / "m.csv.gz", SAVED_FORMS["packed.csv.gz"][:-12]))
    _, cut_row = list_sources(write_file(tmp_path / "m.jsonl", '{"path": "a.mp4"}\n{"path": "b.m'))
    assert "line 2 is not one JSON object" in cut_row["error"]


@pytest.mark.parametrize(
    ("name", "contents"),
    [
        ("m.jsonl", '{"id": 1, "images": ["a, b.jpg", "c.png"]}'),
        ("m.csv", 'id,images\n1,"[""a, b.jpg"", ""c.png""]"'),
        ("m.csv", "id,images\n1,\"['a, b.jpg' 'c.png']\""),
        ("m.csv", 'id,images\n1,"a, b.jpg; c.png"'),
        ("m.csv", 'id,image_1,image_2,image_3\n1,"a, b.jpg",c.png,'),
        ("m.parquet", pd.DataFrame({"id": [1.0], "paths": [["a, b.jpg", "c.png"]]}).to_parquet()),
    ],
)
def test_a_row_with_several_images_is_one_item(tmp_path, name, contents):
    (row,) = list_sources(write_file(tmp_path / name, contents))
    assert (row["id"], row["uris"]) == ("1", [f"{tmp_path}/a, b.jpg", f"{tmp_path}/c.png"])


def test_without_an_id_the_path_and_times_are_the_id_and_hold_no_credentials(tmp_path):
    signed = "https://me:secret@host.example/a.mp4?signature=secret"
    text = (
        f"url,start,end\nx.mp4,0,2.5\nx.mp4,2.5,\n{signed},,\nhttps://h.example/get?n=1,,\nhttps://h.example/get?n=2,,"
    )
    sources = list_sources(write_file(tmp_path / "m.csv", text))
    assert [row["id"] for row in sources[:3]] == ["x.mp4#t=0,2.5", "x.mp4#t=2.5,", "https://host.example/a.mp4"]
    assert sources[2]["uris"] == [signed]
    assert len(sources) == 5


def test_a_plain_list_may_name_shards_and_start_at_the_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(create_files(tmp_path, "clips/one, two.mp4", "lists/.keep"))
    sources = list_sources(write_file(tmp_path / "lists/all.txt", "clips/one, two.mp4\n\nclips/0.tar"))
    assert [(row["uris"], row["is_shard"]) for row in sources] == [
        ([f"{tmp_path}/clips/one, two.mp4"], False),
        ([f"{tmp_path}/clips/0.tar"], True),
    ]
    assert list_ids(write_file(tmp_path / "shards.txt", "0.tar\n1.tar\n")) == ["0.tar", "1.tar"]


def test_settings_choose_the_columns_the_directory_and_the_split(tmp_path):
    url = write_file(tmp_path / "m.csv", "n,where,split\n1,a.mp4,train\n2,b.mp4,Validation\n")
    (row,) = list_sources(url, id_column="n", uri_column="where", media_folder="s3://b/media/", split="val")
    assert (row["id"], row["uris"]) == ("2", ["s3://b/media/b.mp4"])
    with pytest.raises(ZsvcError, match="it has train, val"):
        list_sources(url, uri_column="where", split="test")
    with pytest.raises(ZsvcError, match="no column 'nope'"):
        list_sources(url, uri_column="where", id_column="nope")


def test_a_remote_manifest_in_parts_resolves_paths_in_its_store(bucket):
    for part in "ab":
        with files.open_write(f"{bucket}/lists/{part}.parquet") as stream:
            pq.write_table(pa.table({"path": [f"../clips/{part}.mp4"]}), stream)
    assert [row["uris"] for row in list_sources(f"{bucket}/lists")] == [[f"{bucket}/clips/{part}.mp4"] for part in "ab"]


@pytest.mark.parametrize("delimiter", ",;\t|")
def test_whatever_a_csv_writer_quotes_is_read_back_across_batches(tmp_path, monkeypatch, delimiter):
    monkeypatch.setattr(tables, "BATCH_ROWS", 7)
    generator, alphabet = random.Random(0), 'ab é,;|#[]"\n' + "\t" * (delimiter != "\t")
    captions = {f"{number:03d}": ["x" + "".join(generator.choices(alphabet, k=12)) + "x"] for number in range(100)}
    with (tmp_path / "m.csv").open("w", newline="", encoding="utf-8") as file:
        table = [["id", "caption", "path"], *([id, text, f"{id}.mp4"] for id, (text,) in captions.items())]
        csv.writer(file, delimiter=delimiter).writerows(table)
    assert dict(open_corpus(tmp_path / "m.csv", load_settings()).load_references().items()) == captions


def test_stray_quotes_in_tab_separated_text_swallow_no_rows(tmp_path):
    captions = ["plain"] * 300 + ['"an open quote', "between", 'a record of 12"', '"Stop" it says']
    text = "path\tcaption\n" + "".join(f"{number}.mp4\t{caption}\n" for number, caption in enumerate(captions))
    references = open_corpus(write_file(tmp_path / "m.tsv", text), load_settings()).load_references()
    assert [caption for (caption,) in references.values()] == captions


def test_an_invalid_row_is_an_error_row_and_the_others_are_read(tmp_path):
    text = "path,start,end\na.mp4,0,0\na.mp4,soon,3\na.mp4,later,3\n,1,2\na.mp4,1,2,3\n,,\nb.mp4,1,3\n"
    sources = list_sources(write_file(tmp_path / "m.csv", text))
    expected_errors = ["runs from 0", "'soon' is not a time", "'later' is not a time", "has no path", "has 4 cells"]
    assert all(error in source["error"] for error, source in zip(expected_errors, sources[:-1], strict=True))
    assert (sources[-1]["id"], sources[-1]["error"]) == ("b.mp4#t=1,3", None)
    assert all(source["uris"] for source in sources)
    records = [{"id": ["x", "y"], "path": "a.mp4"}, 7, {"id": "z", "path": "b.mp4"}]
    assert [bool(source["error"]) for source in list_sources(write_file(tmp_path / "m.json", records))] == [
        True,
        True,
        False,
    ]


@pytest.mark.parametrize("batch_rows", [1, 8192])
@pytest.mark.parametrize(
    ("name", "contents", "expected"),
    [
        ("m.jsonl", '{"path": "a.mp4"}\n{"url": "b.mp4"}\n{"video": "c.mp4"}', ["a.mp4", "b.mp4", "c.mp4"]),
        ("m.csv", "image,video\na.jpg,\n,b.mp4\n", ["a.jpg", "b.mp4"]),
        ("m.csv", "id,frames,url\nx,100,a.mp4\n", ["a.mp4"]),
        ("m.csv", "id,video,url\nx,Intro,a.mp4\n", ["a.mp4"]),
        ("m.csv", "id,frame_dir\nx,frames/clip1\n", ["frames/clip1"]),
        ("m.txt", "c.h264\nclip1\na.mp4\n", ["c.h264", "clip1", "a.mp4"]),
        ("m.txt", "My best videos\n\na.mp4\n", ["a.mp4"]),
        ("m.txt", "frames/clip1\nframes/clip2\n", ["frames/clip1", "frames/clip2"]),
    ],
)
def test_every_row_gets_its_path(tmp_path, monkeypatch, batch_rows, name, contents, expected):
    monkeypatch.setattr(tables, "BATCH_ROWS", batch_rows)
    sources = list_sources(write_file(tmp_path / name, contents))
    assert [source["uris"] for source in sources] == [[f"{tmp_path}/{path}"] for path in expected]


def test_files_in_one_subdirectory_are_located_but_not_in_two(tmp_path):
    manifest = write_file(create_files(tmp_path, "videos/a.mp4") / "m.csv", "path\na.mp4\n")
    assert list_sources(manifest)[0]["uris"] == [f"{tmp_path}/videos/a.mp4"]
    create_files(tmp_path, "copies/a.mp4")
    with pytest.raises(ZsvcError, match="set media_folder"):
        list_sources(manifest)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("padding", range(4))
def test_the_encoding_sample_may_end_inside_a_character(tmp_path, monkeypatch, encoding, padding):
    monkeypatch.setattr(opening, "ENCODING_SAMPLE_BYTES", 64)
    monkeypatch.setattr("zsvc.text.ENCODING_SAMPLE_BYTES", 64)
    caption = "x" * padding + "é🐕" * 30
    manifest = write_file(tmp_path / "m.csv", f"path,caption\na.mp4,{caption}\n".encode(encoding))
    assert open_corpus(manifest, load_settings()).load_references().get("a.mp4") == [caption]


@pytest.mark.parametrize("name", ["m.json", "m.jsonl"])
def test_json_past_its_limits_is_refused(tmp_path, monkeypatch, name):
    nested = "[" * 100_000 + "]" * 100_000
    with pytest.raises(ZsvcError, match="deeper than the limit of 64"):
        list_sources(write_file(tmp_path / name, f'{{"id": 1, "path": "a.mp4", "tags": {nested}}}'))
    manifest = write_file(tmp_path / name, {"id": 1, "path": "a.mp4", "title": '\\"' + "[" * 100})
    assert list_ids(manifest) == ["1"]
    monkeypatch.setattr(json_text, "MAX_JSON_BYTES", 100)
    monkeypatch.setattr(tables, "MAX_LINE_CHARACTERS", 100)
    with pytest.raises(ZsvcError, match="above the limit of 100"):
        list_sources(manifest)
