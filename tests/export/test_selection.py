"""Which rows an export keeps, and in which split."""

import json
import shlex
from collections import defaultdict
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

from testkit.stored_runs import make_blank_row, make_row, write_run, write_scores
from zsvc import ZsvcError, export_captions
from zsvc.cli.main import main

ROWS = [
    make_row("short.mp4", "A dog.", 0.75, confidence=0.7, metadata={"licence": "CC0", "views": 5}),
    make_row("poor.mp4", "A blur of things.", 0.4, confidence=0.2, metadata={"licence": "CC0", "views": 1000}),
    make_row("long.mp4", "A cat sits.", 0.7, end_s=9.0, confidence=0.5, flags=["static", "text"]),
    make_row("empty.mp4", " ", 0.9),
    make_blank_row("black.mp4"),
    make_row("best.mp4", "A dog runs on grass.", 0.85, confidence=0.9, metadata={"licence": "other", "views": 70}),
]


@pytest.fixture
def run(tmp_path):
    return write_run(tmp_path / "run", ROWS)


def read_stems(out):
    return [item_id.removesuffix(".mp4") for item_id in pq.read_table(out / "data")["id"].to_pylist()]


def test_the_command_prints_what_each_filter_removed(run, out, capsys):
    with pytest.raises(SystemExit, match=r"^0$"):
        main(["export", run, str(out), "--min", "clip_score=0.7", "--max", "words=9", "--where", "licence = 'CC0'"])
    assert [line.strip() for line in capsys.readouterr().out.splitlines()] == [
        "6 rows in the run",
        "1 removed: blank",
        "1 removed: empty caption",
        "1 removed: clip_score < 0.7",
        "0 removed: words > 9",
        "1 removed: not (licence = 'CC0')",
        "1 removed: (licence = 'CC0') is null",
        f"1 written as parquet to {out}",
    ]
    assert read_stems(out) == ["short"]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"minimum": {"words": 4}}, ["poor", "best"]),
        ({"minimum": {"duration_s": 5}}, ["long"]),
        ({"minimum": {"confidence": 0.7}}, ["short", "best"]),
        ({"maximum": {"clip_score": 0.7}}, ["poor", "long"]),
        ({"keep_blank": True}, ["short", "poor", "long", "black", "best"]),
        ({"where": "confidence >= 0.7"}, ["short", "best"]),
        ({"where": "views > 9"}, ["poor", "best"]),  # compared as numbers
        ({"where": "'text' NOT IN flags AND caption ILIKE '%DOG%' AND words < 3"}, ["short"]),
        ({"where": ["duration_s < 5", "cider > 1"]}, ["best"]),
        ({"where": "captioned_at > '2026-03-01 11:30' AND licence IS NULL"}, ["long"]),
    ],
    ids=str,
)
def test_filters(run, out, options, expected):
    write_scores(run, ["best.mp4", "long.mp4", "poor.mp4"], cider=[2, 2, 0])
    export_captions(run, out, **options)
    assert read_stems(out) == expected


def test_a_row_without_the_score_does_not_pass_its_filter(run, out):
    item_ids = ["best.mp4", "long.mp4", "short.mp4"]
    write_scores(run, item_ids, failed_ids={"long.mp4"}, perplexity=[20, 0, 90], clip_score=[1, 0, 0.5])
    result = export_captions(run, out, maximum={"perplexity": 50})
    assert result.removed == {"blank": 1, "empty caption": 1, "perplexity > 50": 1, "no perplexity": 2}
    (best,) = pq.read_table(out / "data").to_pylist()
    assert (best["clip_score"], best["evaluated_clip_score"], best["perplexity"]) == (pytest.approx(0.85), 1, 20)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("out", "--min clipscore=1", "Did you mean 'clip_score'"),
        ("out", "--min cider=1", "zsvc evaluate"),
        ("out", "--min 0.7", "such as confidence=0.5"),
        ("out", "--min words=1 --min words=2", "twice"),
        ("out", "--min clip_score=nan", "finite"),
        ("out", "--min clip_score=70", "all 6 rows were removed .*clip_score < 70: 4"),
        ("out", "--where 'license = 1'", "The columns are .* licence, views"),
        ("out", "--where confidence", "true or false"),
        ("out", "--where ''", "cannot use the --where"),
        ("out", "--where 'true; SET enable_external_access = true'", "more than one statement"),
        ("out", "--where 'true ORDER BY 1'", "cannot use the --where"),
        ("out", "--where 'views > avg(views) OVER ()'", "window functions"),
        ("out", "--where 'licence::INT > 0'", "Could not convert"),
        ("out", "--where \"EXISTS (FROM read_text('{run}/run.json'))\"", "disabled by configuration"),
        ("out", "--duplicate-threshold 95", "cosine"),
        ("out", "--split tests=0.1", "Did you mean 'test'"),
        ("out", "--split test=10", "below 1"),
        ("out", "--split train=0.5 --split test=0.1", "sum to 0.6"),
        ("out", "--split test=0.1 --split-by source", "It has licence, views"),
        ("out", "--split-by licence", "without a split"),
        ("out", "--format xml", "The formats are"),
        ("out.csv", "--format jsonl", "one .csv file"),
        ("out.tar", "--format webdataset", "Name a directory"),
        ("run", "", "not a zsvc export"),
        ("run/run.json", "", "exists"),
        ("run/captions/more.parquet", "", "run's own tables"),
        ("run/run.json/out", "", "cannot write"),
    ],
)
def test_a_mistake_is_explained_and_writes_nothing(run, tmp_path, name, options, message):
    before = {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}
    with pytest.raises(SystemExit, match=message):
        main(["export", run, str(tmp_path / name), *shlex.split(options.format(run=run))])
    assert {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")} == before


def test_an_empty_or_damaged_run_is_explained(run, tmp_path, out):
    with pytest.raises(ZsvcError, match="no captions"):
        export_captions(write_run(tmp_path / "empty", []), out)
    Path(run, "embeddings/part-0000001.parquet").unlink()
    with pytest.raises(ZsvcError, match="lacks 1 of"):
        export_captions(run, out, drop_duplicates=True)
    Path(run, "captions/part-0000001.parquet").write_text("damaged")
    with pytest.raises(ZsvcError, match=r"cannot read .*part-0000001"):
        export_captions(run, out)


@pytest.mark.parametrize("status", ["running", "stopped"])
def test_an_unfinished_run_is_exported_only_on_request_and_then_says_so(tmp_path, out, status):
    run = write_run(tmp_path / "run", ROWS, status=status)
    with pytest.raises(ZsvcError, match="--allow-unfinished"):
        export_captions(run, out)
    export_captions(run, out, allow_unfinished=True)
    assert "The run was unfinished" in (out / "README.md").read_text()
    export_captions(run, tmp_path / "out.parquet", allow_unfinished=True)
    assert set(pq.read_table(tmp_path / "out.parquet")["run_status"].to_pylist()) == {"unfinished"}


def make_source_rows(source):
    """Three rows of one source video, which the run shows in one of five ways."""
    match source % 5:
        case 0:
            return [make_row(f"{source}.mp4", segment=index) for index in range(3)]
        case 1:
            return [make_row(f"{source}-span{index}", uri=f"/missing/{source}.mp4") for index in range(3)]
        case 2:
            return [make_row(f"{source:011d}_{index}_9.avi") for index in range(3)]  # MSVD's names
        case 3:
            return [make_row(f"{source}-copy{index}.mp4", digest=f"{source:032x}") for index in range(3)]
        case _:
            metadata = {"url": f"https://example.com/watch/{source}"}
            return [make_row(f"{source}-cut{index}.mp4", metadata=metadata) for index in range(3)]


def read_splits(run, path, **options):
    export_captions(run, path, splits={"validation": 0.1, "test": 0.2}, **options)
    return {(row["id"], row["segment"]): row["split"] for row in pq.read_table(path).to_pylist()}


def test_no_source_is_in_two_splits_and_a_split_does_not_depend_on_other_rows(tmp_path):
    sources = [make_source_rows(source) for source in range(1000)]
    rows = [row for source_rows in sources for row in source_rows]
    np.random.default_rng(0).shuffle(rows)
    splits = read_splits(write_run(tmp_path / "run", rows, part_rows=700), tmp_path / "all.parquet")
    source_counts = defaultdict(int)
    for source_rows in sources:
        (split,) = {splits[row["id"], row["segment"]] for row in source_rows}
        source_counts[split] += 1
    assert source_counts == pytest.approx({"train": 700, "validation": 100, "test": 200}, abs=40)

    smaller_run = write_run(tmp_path / "smaller", rows[:1000], part_rows=700)
    assert read_splits(smaller_run, tmp_path / "some.parquet", where="segment = 0").items() <= splits.items()


def test_split_by_keeps_the_rows_with_one_value_together(tmp_path):
    rows = [make_row(f"{index}.mp4", metadata={"channel": index % 40}) for index in range(200)]
    splits = read_splits(write_run(tmp_path / "run", rows, part_rows=70), tmp_path / "out.parquet", split_by="channel")
    assert len({(json.loads(row["metadata"])["channel"], splits[row["id"], 0]) for row in rows}) == 40
    assert set(splits.values()) == {"train", "validation", "test"}
