"""Each format without media, read back by the library that its users read it with."""

import csv
import html
import io
import json
import subprocess
import sys

import av
import pandas
import pyarrow.parquet as pq
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from pycocotools.coco import COCO

from testkit.stored_runs import make_image_row, make_row, write_run, write_scores, write_video
from zsvc import export_captions
from zsvc.export import rows, tables
from zsvc.export.subtitles import make_file_names

UNUSUAL_CAPTIONS = ['Un "café", s’il; vous 猫', "Two\nlines\r\u2028<b>&amp;", "=1+1", "NA"]
ROWS = [
    *(make_image_row(f"{index}.jpg", caption) for index, caption in enumerate(UNUSUAL_CAPTIONS)),
    make_row("a.b/long.mp4", "First.", 0.8, flags=["static"]),
    make_row("a.b/long.mp4", "Second.", 0.9, segment=1, start_s=3.0, end_s=7.25),
]


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setattr(rows, "BATCH_ROWS", 2)
    monkeypatch.setattr(tables, "PART_ROWS", 5)
    url = write_run(tmp_path / "run", ROWS)
    write_scores(url, ["a.b/long.mp4", "a.b/long.mp4"], [1, 0], cider=[0.25, 0.5])
    return url


@pytest.mark.parametrize("format_name", ["parquet", "jsonl"])
def test_datasets_loads_the_directory(run, out, load_dataset, format_name):
    export_captions(run, out, format_name)
    columns = load_dataset(out)["train"].to_dict()
    for name in "id", "uri", "segment", "start_s", "end_s", "caption", "keyframe_times_s", "flags", "captioned_at":
        assert columns[name] == [row[name] for row in ROWS]
    assert columns["clip_score"] == pytest.approx([row["clip_score"] for row in ROWS])
    assert columns["cider"] == [None] * 4 + [0.5, 0.25]


@pytest.mark.parametrize("format_name", ["parquet", "jsonl"])
def test_datasets_loads_the_splits_that_have_rows(tmp_path, out, load_dataset, format_name):
    run = write_run(tmp_path / "run", [make_row(f"{index}.mp4") for index in range(20)], part_rows=20)
    result = export_captions(run, out, format_name, splits={"validation": 1e-6, "test": 0.4})
    assert result.splits["validation"] == 0
    splits = {name: list(dataset["split"]) for name, dataset in load_dataset(out).items()}
    assert splits == {name: [name] * result.splits[name] for name in ("train", "test")}


def test_datasets_refuses_a_copy_that_lacks_a_part(run, out, load_dataset):
    export_captions(run, out)
    (out / "data/train-00001-of-00002.parquet").unlink()
    with pytest.raises(FileNotFoundError):
        load_dataset(out)


def test_the_card_states_models_settings_and_filters_but_no_credentials(tmp_path, out):
    run = write_run(tmp_path / "run", ROWS, settings={"prompts": ["```\n<script>"]})
    condition = "uri || '`' <>\n'https://me:hunter2@127.0.0.1/a'"
    export_captions(run, out, minimum={"clip_score": 0.75}, where=condition)
    card = (out / "README.md").read_text()
    assert "name: gpt2-medium\n  revision: 6dcaa7a" in card
    assert "| Removed: `clip_score < 0.75` | 4 |" in card
    assert "| Removed: `` not (uri \\|\\| '`' <> 'https://127.0.0.1/a') `` | 0 |\n| Exported | 2 |" in card
    assert yaml.safe_load(card.split("````yaml")[1].split("````")[0])["prompts"] == ["```\n<script>"]
    assert "hunter2" not in card + (out / ".zsvc-export.json").read_text()
    assert "unfinished" not in card


@pytest.mark.parametrize(
    ("name", "read_labels"),
    [
        ("out.parquet", lambda path: pq.read_table(path)["run_label"].to_pylist()),
        ("out.jsonl", lambda path: pandas.read_json(path, lines=True)["run_label"]),
        ("out.csv", lambda path: pandas.read_csv(path)["run_label"]),
        ("out.json", lambda path: [annotation["run_label"] for annotation in COCO(path).anns.values()]),
    ],
)
def test_a_one_file_export_keeps_the_runs_label(tmp_path, name, read_labels):
    export_captions(write_run(tmp_path / "run", ROWS, settings={"checkpoint": "/trained/coco"}), tmp_path / name)
    assert list(read_labels(tmp_path / name)) == ["from a trained checkpoint"] * len(ROWS)


def test_jsonl_has_one_line_for_each_row_and_short_numbers(tmp_path):
    run = write_run(tmp_path / "run", [*ROWS, make_row("nan.mp4", clip_score=float("nan"))])
    export_captions(run, tmp_path / "captions.jsonl")
    lines = (tmp_path / "captions.jsonl").read_text().splitlines()
    assert [json.loads(line)["clip_score"] for line in lines] == [0.7] * 4 + [0.8, 0.9, None]


def test_pandas_reads_the_csv(run, out):
    export_captions(run, out, "CSV")
    table = pandas.read_csv(out / "captions.csv", keep_default_na=False)
    assert list(table["id"]) == [row["id"] for row in ROWS]
    assert list(table["caption"]) == [*UNUSUAL_CAPTIONS[:2], "'=1+1", "NA", "First.", "Second."]
    assert json.loads(table["keyframe_times_s"][5]) == [0, 1.5]
    assert json.loads(table["flags"][4]) == ["static"]


def test_csv_cells_never_start_a_formula(tmp_path):
    formulas = ['=HYPERLINK("x")', "+1", "-4wsuPCjDBc_5_15", "@SUM(A1)", "\t=1", "\r=1", "  =1", "＝1"]
    texts = [*formulas, "a;=1", "1-2"]
    run = write_run(tmp_path / "run", [make_row(text, text, -0.25, uri=text, metadata={"=A1": text}) for text in texts])
    export_captions(run, tmp_path / "out.csv")
    data = (tmp_path / "out.csv").read_bytes()
    records = list(csv.DictReader(io.StringIO(data.decode("utf-8-sig"), newline="")))
    for column in "id", "uri", "caption", "'=A1":
        assert [record[column] for record in records] == [*(f"'{text}" for text in formulas), "a;=1", "1-2"]
    assert data.startswith(b"\xef\xbb\xbf")
    assert b'"a;=1"' in data
    assert records[0]["clip_score"] == "-0.25"


def test_pycocotools_reads_the_coco_json(run, out):
    export_captions(run, out, "coco")
    coco = COCO(out / "captions.json")
    images = [(image["file_name"], image["start_s"], coco.imgToAnns[n][0]["caption"]) for n, image in coco.imgs.items()]
    assert images == [(row["id"], row["start_s"], row["caption"]) for row in ROWS]
    assert coco.dataset["info"]["settings"]["seed"] == 7
    assert len(coco.loadRes(coco.dataset["annotations"]).anns) == len(ROWS)


def test_coco_images_keep_their_own_numbers(tmp_path):
    item_ids = ["val2017/000000000139.jpg", "COCO_val2014_000000391895.jpg", "42"]
    export_captions(write_run(tmp_path / "run", list(map(make_image_row, item_ids))), tmp_path / "out.json")
    assert COCO(tmp_path / "out.json").getImgIds() == [139, 391895, 42]


def test_ffmpeg_reads_the_cues_of_each_video_in_order(tmp_path, out):
    last_row = make_row("a.b/long.mp4", "Blank\n\nline --> <i>a & b</i>", segment=2, start_s=3599.9996, end_s=3661.5)
    run = write_run(tmp_path / "run", [last_row, *ROWS, make_row("other.webm", "Café.")])
    result = export_captions(run, out, "vtt")
    assert (result.rows, result.removed) == (4, {"an image, which has no times": 4})
    cues = {}
    for path in (out / "subtitles").rglob("*.vtt"):
        with av.open(str(path)) as container:
            packets = [packet for packet in container.demux() if packet.size]
            cues[path.name] = [(cue.pts, cue.duration, html.unescape(bytes(cue).decode())) for cue in packets]
    assert cues == {
        "long.vtt": [(0, 3000, "First."), (3000, 4250, "Second."), (3_600_000, 61_500, "Blank line --> <i>a & b</i>")],
        "other.vtt": [(0, 3000, "Café.")],
    }
    assert "<i>" not in (out / "subtitles/a.b/long.vtt").read_text()


@settings(derandomize=True, deadline=None, database=None)
@given(
    st.sets(st.lists(st.sampled_from(["a", "A", "/", "..", "\\", ".mp4", ".mov", ".vtt", "é" * 99, ":"])).map("".join))
)
def test_subtitle_names_are_distinct_and_inside_the_directory(item_ids):
    names = [name.casefold() for name in make_file_names(sorted(item_ids))]
    assert len(set(names)) == len(item_ids)
    for name in names:
        assert all(part and part[0] != "." and len(part.encode()) < 256 for part in name.split("/"))
        assert not any(other.startswith(f"{name}/") for other in names)


def test_an_export_that_cuts_nothing_imports_neither_ray_nor_torch(tmp_path, out):
    run = write_run(tmp_path / "run", [make_row("a.mp4", uri=write_video(tmp_path / "a.mp4"))])
    script = (
        "import sys, zsvc; zsvc.export_captions(*sys.argv[1:], 'videofolder', drop_duplicates=True); "
        "print({'ray', 'torch'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", script, run, out], text=True).strip() == "set()"
