import json

import pandas as pd
import pytest

from tests.corpus.inputs import (
    create_files,
    list_ids,
    write_file,
)
from zsvc import ZsvcError, load_references, load_settings
from zsvc.corpus import References, get_source_video, load_caption_text, load_captions, open_corpus

CAPTIONS = {"007": ["A dog, running", '"Stop" it says'], "b.v2": ["Café"]}
ROWS = [(id, text) for id, texts in CAPTIONS.items() for text in texts]
FILES = {
    "map.json": json.dumps(CAPTIONS),
    "nested.json": json.dumps({id: [{"image_id": id, "caption": t} for t in texts] for id, texts in CAPTIONS.items()}),
    "rows.json": json.dumps([{"id": n, "image_id": id, "caption": text} for n, (id, text) in enumerate(ROWS)]),
    "lists.jsonl": "\n".join(json.dumps({"video": f"videos/{id}.mp4", "captions": t}) for id, t in CAPTIONS.items()),
    "long.csv": pd.DataFrame(ROWS, columns=["Video ID", "Sentence"]).to_csv(),
    "lists.csv": pd.DataFrame(CAPTIONS.items(), columns=["id", "references"]).to_csv(index=False),
    "wide.csv": 'id,caption 1,caption 2\n007,"A dog,\xa0running","""Stop"" it says"\nb.v2,Café,\n',
    "unquoted.tsv": "id\tcaption\n" + "".join(f"{id}\t{text}\n" for id, text in ROWS),
    "flickr.token.txt": "".join(f"{id}.jpg#{n}\t{text}\r\n" for n, (id, text) in enumerate(ROWS)),
    "lists.parquet": pd.DataFrame(CAPTIONS.items(), columns=["id", "references"]).to_parquet(),
}


@pytest.mark.parametrize("name", FILES)
def test_every_format_gives_the_same_references(tmp_path, name):
    references = load_references(write_file(tmp_path / name, FILES[name]))
    assert len(references) == 2
    assert {id: references.get(f"videos/{id}.MP4") for id in CAPTIONS} == CAPTIONS


def test_an_id_wins_over_a_stem_and_an_ambiguous_stem_matches_nothing():
    listed = {"a/1.mp4": ["a"], "b/1.mp4": ["b"], "c/2.mp4": [], "2": ["two"], "007": ["bond"]}
    listed |= {"COCO_val2014_000000000139.jpg": ["coco"]}
    stored = References({row["id"]: row["references"] for row in References(listed).to_table().to_pylist()})
    expected = {"a/1.mp4": ["a"], "all/b/1.avi": ["b"], "2.jpg": ["two"], "139": ["coco"], "000000000139.jpg": ["coco"]}
    expected |= dict.fromkeys(["1", "c/1.mp4", "c/2.mp4", "7", "2.v2"])
    assert {id: stored.get(id) for id in expected} == expected


def test_a_manifest_gives_references_by_id_and_by_path(tmp_path):
    references = load_references(write_file(tmp_path / "m.csv", "id,path,caption\nx,a.mp4,A\ny,b.mp4,B\nz,b.mp4,C\n"))
    assert [references.get(id) for id in ("x", "a.mp4", "b.mp4")] == [["A"], ["A"], None]


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("r.json", '{"a": ["x"], "a": ["y"]}', "'a' appears twice"),
        ("r.json", '{"a": ["x"],}', "not valid JSON near"),
        ("r.json", '{"annotations": [{"image_id": 1, "bbox": []}]}', "lacks 'caption'"),
        ("r.csv", "id,caption\n,orphan\n", "'orphan' has no id"),
        ("r.csv", "id,score\na,1\n", "no reference captions"),
        ("r.csv", "clip1,a dog runs\n", "needs a header"),
        ("r.csv", "foo,bar,baz\na.mp4,3,text\n", "no header"),
        ("r.txt", "a dog runs\tvid1\n", "a name, a tab and a caption"),
    ],
)
def test_bad_references_name_the_cause(tmp_path, name, contents, message):
    with pytest.raises(ZsvcError, match=message):
        load_references(write_file(tmp_path / name, contents))


def test_a_split_is_never_ignored(tmp_path):
    with pytest.raises(ZsvcError, match="names no splits"):
        load_references(write_file(tmp_path / "r.json", FILES["map.json"]), "train")


@pytest.mark.parametrize(
    ("name", "contents"),
    [
        ("coco.json", '[{"image_id": 139.0, "caption": "A dog", "id": 1}, {"image_id": 2, "caption": null, "id": 2}]'),
        ("map.json", '{"139": "A dog", "2": ""}'),
        ("both.jsonl", '{"id": 139, "prediction": "A dog", "caption": "truth"}\n{"id": "2", "prediction": ""}'),
        ("sheet.csv", "Results\n\nImage ID;Caption\n139;A dog\n2;\n;\n"),
    ],
)
def test_anyones_captions_are_read_with_the_empty_ones(tmp_path, name, contents):
    assert load_captions(write_file(tmp_path / name, contents)).to_pydict() == {
        "id": ["139", "2"],
        "caption": ["A dog", ""],
    }


@pytest.mark.parametrize(
    ("name", "contents"),
    [
        ("a.txt", "A dog, running\n\nRain\n"),
        ("a.json", '["A dog, running", "Rain"]'),
        ("a.csv", "text\nA dog, running\nRain"),
    ],
)
def test_caption_text_needs_no_ids(tmp_path, name, contents):
    assert load_caption_text(write_file(tmp_path / name, contents)) == [("A dog, running", None), ("Rain", None)]


def test_msvd_clips_of_one_video_have_one_source():
    assert get_source_video("clips/e-j59PqJjSM_405_416.avi") == get_source_video("e-j59PqJjSM_50_98") == "e-j59PqJjSM"
    assert get_source_video("holiday_video_2019.mp4") != get_source_video("holiday_video_2020.mp4")


def test_magics_file_holds_both_results_and_references(shared):
    url = shared / "data/metrics/magic_coco_outputs.json.gz"
    captions, references = load_captions(url), load_references(url)
    assert len(captions) == len(references) == 4982
    assert captions["caption"][0].as_py() not in references.get("391895")


def test_a_runs_reference_tables_are_keyed_so_that_its_ids_find_them(tmp_path):
    manifest = write_file(create_files(tmp_path, "a.mp4") / "m.csv", "id,path,caption\nx,a.mp4,A\ny,b.mp4,\n")
    (own,) = open_corpus(manifest, load_settings()).iterate_reference_tables()
    (given,) = open_corpus(tmp_path, load_settings()).iterate_reference_tables(load_references(manifest))
    assert own.to_pydict() == {"id": ["x", "y"], "references": [["A"], []]}
    assert given.to_pydict() == {"id": ["a.mp4", "b.mp4"], "references": [["A"], []]}


def load_stored_references(url, given):
    """The references as a run stores them and `evaluate` reads them back."""
    (table,) = open_corpus(url, load_settings()).iterate_reference_tables(load_references(given))
    return References(dict(zip(*table.to_pydict().values(), strict=True)))


def test_a_stem_never_matches_across_directories_that_disagree(tmp_path):
    references = References({"cats/001.mp4": ["cat"]})
    assert [references.get(id) for id in ("dogs/001.mp4", "x/cats/001.avi", "001")] == [None, ["cat"], ["cat"]]
    create_files(tmp_path, "in/cats/001.mp4", "in/dogs/001.mp4")
    by_path = write_file(tmp_path / "paths.json", {"cats/001.mp4": ["cat"]})
    assert load_stored_references(tmp_path / "in/dogs", by_path).get("001.mp4") is None
    assert load_stored_references(tmp_path / "in/cats", by_path).get("001.mp4") == ["cat"]
    stored = load_stored_references(tmp_path / "in", write_file(tmp_path / "stems.json", {"001": ["which?"]}))
    assert (stored.get("cats/001.mp4"), stored.get("dogs/001.mp4")) == (None, None)


def test_a_path_beats_a_row_number(tmp_path):
    table = write_file(tmp_path / "r.csv", "id,path,caption\n1,imgs/2.jpg,two\n2,imgs/1.jpg,one\n3,imgs/9.jpg,nine\n")
    references = load_references(table)
    names = ("imgs/1.jpg", "1.jpg", "2.png", "3.jpg", "1")
    assert [references.get(name) for name in names] == [["one"], ["one"], ["two"], None, ["two"]]
    stored = load_stored_references(create_files(tmp_path / "imgs", "1.jpg", "2.jpg", "3.jpg"), table)
    assert [stored.get(f"{number}.jpg") for number in (1, 2, 3)] == [["one"], ["two"], None]
    renumbered = write_file(tmp_path / "m.csv", "id,path\n1,imgs/1.jpg\n2,imgs/2.jpg\n3,imgs/3.jpg\n")
    stored = load_stored_references(renumbered, table)
    assert [stored.get(id) for id in "123"] == [["one"], ["two"], None]


def test_ids_that_number_the_captions_of_a_file_are_pooled(tmp_path):
    references = load_references(write_file(tmp_path / "r.csv", "id,path,caption\n1,a.mp4,A\n2,a.mp4,B\n3,1.mp4,C\n"))
    assert [references.get(id) for id in ("a.mp4", "1.mp4", "2.mp4")] == [["A", "B"], ["C"], None]


def test_each_span_of_a_file_has_its_own_references(tmp_path):
    table = write_file(tmp_path / "r.csv", "path,start,end,caption\na.mp4,0,2,first\na.mp4,6,9,last\n")
    manifest = write_file(tmp_path / "m.csv", "id,path,start_ms,end_ms\nx,a.mp4,6000,9000\ny,a.mp4,3000,4000\n")
    assert load_references(table).get("a.mp4") is None
    assert [load_stored_references(table, table).get(id) for id in list_ids(table)] == [["first"], ["last"]]
    assert [load_stored_references(manifest, table).get(id) for id in "xy"] == [["last"], None]


def test_signed_urls_match_after_signing_again_and_are_not_stored(tmp_path):
    text = "url,caption\nhttp://h.example/a.mp4?Signature={0},see http://h.example/x.jpg?token={0}\n"
    text += "http://user:{0}@h.example/b.mp4,bars\n"
    manifest = write_file(tmp_path / "m.csv", text.format("SECRET1"))
    for given in (
        write_file(tmp_path / "r.csv", text.format("SECRET2")),
        write_file(tmp_path / "r.json", dict(line.split(",") for line in text.format("SECRET3").splitlines()[1:])),
    ):
        stored = load_stored_references(manifest, given)
        assert [stored.get(id) for id in list_ids(manifest)] == [["see http://h.example/x.jpg"], ["bars"]]
        assert "SECRET" not in str(stored.listed)


@pytest.mark.parametrize("columns", ["id,segment,start_s,end_s", "id,number,start_frame,end_frame"])
def test_segments_and_unclear_times_stay_with_their_item(tmp_path, columns):
    table = write_file(tmp_path / "r.csv", f"{columns},caption\na,0,0,2,first\na,1,2,4,last\n")
    assert load_references(table).listed == {"a": ["first", "last"]}
