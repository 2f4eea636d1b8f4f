"""What an export does to the directory or file that it writes."""

import json
import os
import shutil
from pathlib import Path

import fsspec
import pyarrow.parquet as pq
import pytest

from testkit.servers import ROOT
from testkit.stored_runs import make_row, write_run, write_scores, write_video
from zsvc import ZsvcError, export_captions
from zsvc.export import tables
from zsvc.export.directory import ExportDirectory
from zsvc.export.rows import ExportRows
from zsvc.store import files

ROWS = [make_row(f"{index}.mp4", clip_score=index / 10) for index in range(4)]
MANIFEST_AND_CARD = {".zsvc-export.json", "README.md"}


@pytest.fixture
def run(tmp_path):
    return write_run(tmp_path / "run", ROWS)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out [v1]"  # a glob pattern, if it were treated as one


def read_tree(directory):
    return {str(path.relative_to(directory)): path.is_file() and path.read_bytes() for path in directory.rglob("*")}


def change_last_byte(path):
    """An edit that keeps the size and the modification time."""
    status = path.stat()
    path.write_bytes(path.read_bytes()[:-1] + b"!")
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def test_exporting_again_leaves_no_stale_file_and_keeps_the_users_files(run, out):
    export_captions(run, out, "vtt")
    (out / "LICENSE").write_text("mine")
    (out / "README.md").touch()
    export_captions(run, out, "jsonl")
    assert set(read_tree(out)) == {*MANIFEST_AND_CARD, "captions.jsonl", "LICENSE"}


@pytest.mark.parametrize("name", ["README.md", "captions.csv"])
def test_an_edit_of_the_same_length_is_never_overwritten(run, out, name):
    export_captions(run, out, "csv")
    change_last_byte(out / name)
    before = read_tree(out)
    with pytest.raises(ZsvcError, match=f"{name} .* was edited"):
        export_captions(run, out, "csv")
    assert read_tree(out) == before


def test_an_edit_during_the_next_export_is_not_overwritten(run, out, monkeypatch):
    export_captions(run, out, "csv")
    iter_batches = ExportRows.iter_batches

    def edit_then_iter_batches(rows, row_indices):
        (out / "captions.csv").write_text("mine")
        return iter_batches(rows, row_indices)

    monkeypatch.setattr(ExportRows, "iter_batches", edit_then_iter_batches)
    with pytest.raises(ZsvcError, match="was edited"):
        export_captions(run, out, "csv")
    assert (out / "captions.csv").read_text() == "mine"


def test_a_users_file_with_the_name_of_an_exported_one_is_never_replaced(run, out):
    export_captions(run, out)
    (out / "captions.csv").write_text("mine")
    before = read_tree(out)
    with pytest.raises(ZsvcError, match="not part of an export"):
        export_captions(run, out, "csv")
    assert read_tree(out) == before


def test_the_files_of_a_version_1_export_are_kept_because_an_edit_cannot_be_detected(run, out):
    shutil.copytree(ROOT / "tests/stored/v1/export", out)
    change_last_byte(out / "README.md")
    edited_card = (out / "README.md").read_bytes()
    export_captions(run, out)
    assert [path.read_bytes() for path in out.glob(".zsvc-replaced-*/README.md")] == [edited_card]
    assert len(pq.read_table(out / "data")) == len(ROWS)


def test_a_full_disk_leaves_the_earlier_export_or_nothing(run, out, tmp_path, monkeypatch):
    export_captions(run, out)
    before = read_tree(out)
    iter_batches = ExportRows.iter_batches

    def fail_after_one_batch(rows, row_indices):
        yield next(iter_batches(rows, row_indices))
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(ExportRows, "iter_batches", fail_after_one_batch)
    for target in out, tmp_path / "new", tmp_path / "new.csv":
        with pytest.raises(ZsvcError, match="No space left"):
            export_captions(run, target, "csv")
    assert read_tree(out) == before
    assert {path.name for path in tmp_path.iterdir()} == {"run", out.name}


def test_an_export_killed_during_the_swap_does_not_load_and_the_next_repairs_it(
    run, tmp_path, monkeypatch, load_dataset
):
    out = tmp_path / "out"
    export_captions(run, out, "csv")
    move_file = ExportDirectory._move_file
    monkeypatch.setattr(tables, "PART_ROWS", 1)

    def fail_on_third_part(directory, source, target):
        if "00002-of" in target:
            raise KeyboardInterrupt
        move_file(directory, source, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(ExportDirectory, "_move_file", fail_on_third_part)
        patch.setattr(ExportDirectory, "remove_staging", lambda _: None)  # a killed process cleans nothing up
        export_captions(run, out)
    with pytest.raises(FileNotFoundError, match="unfinished"):
        load_dataset(out)
    export_captions(run, out, minimum={"clip_score": 0.3})
    assert set(read_tree(out)) == {*MANIFEST_AND_CARD, "data", "data/train-00000-of-00001.parquet"}


def test_a_second_export_to_the_same_directory_is_refused_while_the_first_runs(run, out, monkeypatch):
    iter_batches = ExportRows.iter_batches

    def export_again_then_iter_batches(rows, row_indices):
        with pytest.raises(ZsvcError, match="another job"):
            export_captions(run, out, "csv")
        return iter_batches(rows, row_indices)

    monkeypatch.setattr(ExportRows, "iter_batches", export_again_then_iter_batches)
    export_captions(run, out, "jsonl")
    assert set(read_tree(out)) == {*MANIFEST_AND_CARD, "captions.jsonl"}


def test_from_a_bucket_to_a_bucket(bucket, tmp_path):
    files.write_bytes(f"{bucket}/a.mp4", Path(write_video(tmp_path / "a.mp4")).read_bytes())
    run = write_run(f"{bucket}/run", [make_row(row["id"], uri=f"{bucket}/a.mp4") for row in ROWS])
    write_scores(run, ["1.mp4", "2.mp4"], cider=[1, 1])
    out = f"{bucket}/out"
    filesystem, path = files.resolve_filesystem(out)
    for format_name, name in ("webdataset", "shards/00000.tar"), ("jsonl", "captions.jsonl"):
        assert export_captions(run, out, format_name, minimum={"cider": 1}).rows == 2
        assert set(filesystem.find(path)) == {f"{path}/{expected}" for expected in (*MANIFEST_AND_CARD, name)}
    lines = files.read_bytes(f"{out}/captions.jsonl").splitlines()
    assert [json.loads(line)["id"] for line in lines] == ["1.mp4", "2.mp4"]
    with pytest.raises(ZsvcError, match="not a zsvc export"):
        export_captions(run, bucket)


def test_to_another_file_system(run, tmp_path):
    out = f"memory://{tmp_path.name}/out"
    export_captions(run, out, "vtt")
    export_captions(run, out, "csv")
    names = {path.rpartition("/")[2] for path in fsspec.filesystem("memory").find(out)}
    assert names == {*MANIFEST_AND_CARD, "captions.csv"}
