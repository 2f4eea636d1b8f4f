import json
import os
import subprocess
import sys

import pyarrow.parquet as pq
import pytest
import webdataset

from tests.corpus.inputs import (
    create_files,
    list_shard_items,
    list_sources,
    make_tar,
    open_input,
    write_file,
)
from zsvc import ZsvcError, load_references, load_settings, pack_shards
from zsvc.cli.main import main
from zsvc.corpus import pack, pack_index, resolve_media
from zsvc.store import files

NAMES = ["a.b.mp4", "a.jpg", "a.mp4", "sub/__é x__.MOV"]


def test_zsvc_and_webdataset_read_back_ids_bytes_and_references(tmp_path):
    (tmp_path / "refs.json").write_text(json.dumps({"a.b": ["one\ntwo", "three"]}))
    input_directory = create_files(tmp_path / "in", *NAMES)
    output_directory = tmp_path / "out"
    result = pack_shards(input_directory, output_directory, references=tmp_path / "refs.json", shard_items=3)
    assert (result.items, result.shards, result.failed) == (4, 2, {})
    assert [(item.id, item.media) for item in list_shard_items(output_directory)] == [
        (name, [name.encode()]) for name in NAMES
    ]
    assert (
        list_shard_items(output_directory)[0].references
        == load_references(output_directory).get("a.b.mp4")
        == ["one\ntwo", "three"]
    )

    samples = list(webdataset.WebDataset(f"{output_directory}/{{00000..00001}}.tar", shardshuffle=False))
    assert [json.loads(sample["json"])["id"] for sample in samples] == NAMES
    assert [sample[name.rpartition(".")[2].lower()] for sample, name in zip(samples, NAMES, strict=True)] == [
        name.encode() for name in NAMES
    ]
    assert samples[0]["txt"] == b"one\ntwo"


def test_image_sets_and_times_survive_packing_to_a_bucket_and_packing_again(tmp_path, bucket):
    create_files(tmp_path, "a.jpg", "b.png", "v.mp4", "no-extension")
    text = "id,path,start,end,caption\nset,a.jpg|b.png,,,Two\n007,v.mp4,1,2,Part\nraw,no-extension,,,\n"
    (tmp_path / "m.csv").write_text(text)
    pack_shards(tmp_path / "m.csv", f"{bucket}/shards", shard_mb=1e-5)
    pack_shards(f"{bucket}/shards", tmp_path / "again")
    for url, shards in ((f"{bucket}/shards", 2), (tmp_path / "again", 1)):
        items = list_shard_items(url)
        assert len(list_sources(url)) == shards
        assert [(item.id, item.media, item.start_s, item.end_s, item.references) for item in items] == [
            ("set", [b"a.jpg", b"b.png"], None, None, ["Two"]),
            ("007", [b"v.mp4"], 1, 2, ["Part"]),
            ("raw", [b"no-extension"], None, None, []),
        ]
        assert resolve_media(items[0].uri) == [b"a.jpg", b"b.png"]


def test_a_second_call_retries_failures_and_adds_new_files_only(tmp_path):
    input_directory = create_files(tmp_path, "a.mp4", "c.mp4")
    (input_directory / "b.mp4").symlink_to(tmp_path / ".later")
    output_directory = input_directory / "shards"
    assert list(pack_shards(input_directory, output_directory).failed) == ["b.mp4"]
    first = (output_directory / "00000.tar").read_bytes()
    create_files(input_directory, ".later", "0.mp4")
    result = pack_shards(input_directory, output_directory)
    assert (result.kept, result.items, result.failed) == (2, 2, {})
    assert (output_directory / "00000.tar").read_bytes() == first
    (output_directory / "00001.parquet").unlink()
    assert pack_shards(input_directory, output_directory).items == 0
    assert [item.id for item in list_shard_items(output_directory)] == ["a.mp4", "c.mp4", "0.mp4", "b.mp4"]


def test_an_interruption_leaves_whole_shards_and_the_next_call_finishes(tmp_path, monkeypatch):
    input_directory = create_files(tmp_path / "in", *NAMES)
    output_directory = tmp_path / "out"
    make_sample = pack_index.make_sample

    def interrupt_second_shard(*arguments, **fields):
        if (output_directory / "00000.tar").exists():
            raise KeyboardInterrupt
        return make_sample(*arguments, **fields)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(pack_index, "make_sample", interrupt_second_shard)
        pack_shards(input_directory, output_directory, shard_items=2)
    assert [item.id for item in list_shard_items(output_directory)] == NAMES[:2]
    pack_shards(input_directory, output_directory, shard_items=2)
    assert [item.id for item in list_shard_items(output_directory)] == NAMES


def test_other_directories_inputs_and_splits_are_refused(tmp_path):
    input_directory = create_files(tmp_path / "in", "a.mp4", "b.mp4")
    with pytest.raises(ZsvcError, match="not a pack directory"):
        pack_shards(input_directory, create_files(tmp_path / "mine", "00000.tar"))
    (input_directory / "m.csv").write_text("path,split\na.mp4,test\nb.mp4,train\n")
    pack_shards(input_directory / "m.csv", tmp_path / "out", load_settings(split="test"))
    with pytest.raises(ZsvcError, match=r"input was .*split was 'test'"):
        pack_shards(input_directory, tmp_path / "out")
    assert [item.id for item in list_shard_items(tmp_path / "out", split="test")] == ["a.mp4"]
    with pytest.raises(ZsvcError, match="packed with the split 'test'"):
        list_sources(tmp_path / "out", split="train")


def test_duplicates_across_shards_are_named(tmp_path):
    for name in "xy":
        write_file(tmp_path / f"both/{name}.tar", make_tar([("a.mp4", name.encode())]))
    with pytest.raises(ZsvcError, match="'a' is in the input twice"):
        pack_shards(tmp_path / "both", tmp_path / "out")


def test_the_job_prints_its_counts_and_fails_when_most_items_do(tmp_path, request):
    (create_files(tmp_path, "a.mp4") / "m.csv").write_text("path\na.mp4\nb.mp4\nc.mp4\n")
    arguments = [str(tmp_path / "m.csv"), str(tmp_path / "out")]
    job = [sys.executable, request.config.rootpath / "jobs/pack.py", *arguments, "--set", "max_failed_share=0.9"]
    assert "1 item (1 new) in 1 shard, 2 failed" in subprocess.check_output(job, text=True)
    with pytest.raises(SystemExit, match="2 of 3 items could not be packed"):
        main(["pack", *arguments])


def read_contents(url):
    return [(item.id, *item.media) for item in list_shard_items(url)]


def test_a_replaced_file_is_packed_again_in_its_position_and_a_touched_one_is_not(tmp_path, monkeypatch):
    input_directory = create_files(tmp_path / "in", "a.mp4", "b.mp4", "c.mp4", "d.mp4")
    output_directory = tmp_path / "out"
    pack_shards(input_directory, output_directory, shard_items=2)
    second_shard_status = (output_directory / "00001.tar").stat()
    write_file(input_directory / "a.mp4", "other")
    for name in ("a.mp4", "c.mp4"):
        os.utime(input_directory / name, (1, 1))
    (input_directory / "d.mp4").unlink()
    result = pack_shards(input_directory, output_directory)
    assert (result.items, result.replaced, result.kept, result.shards) == (1, 1, 3, 2)
    assert "no longer in the input, and stay in the shards: d.mp4" in result.notes[-1]
    assert read_contents(output_directory) == [
        ("a.mp4", b"other"),
        ("b.mp4", b"b.mp4"),
        ("c.mp4", b"c.mp4"),
        ("d.mp4", b"d.mp4"),
    ]
    assert (output_directory / "00001.tar").stat().st_mtime_ns == second_shard_status.st_mtime_ns
    monkeypatch.setattr(pack, "open_media_file", lambda uri: pytest.fail(f"{uri} was read again"))
    assert pack_shards(input_directory, output_directory).items == 0


def test_a_row_inserted_in_a_numbered_manifest_moves_the_content_with_the_ids(tmp_path):
    create_files(tmp_path, "a.mp4", "b.mp4", "c.mp4")
    manifest = write_file(tmp_path / "m.csv", "id,path,caption\n1,a.mp4,A\n2,c.mp4,C\n")
    pack_shards(manifest, tmp_path / "out", shard_items=1)
    write_file(manifest, "id,path,caption\n1,a.mp4,corrected\n2,b.mp4,B\n3,c.mp4,C\n")
    assert pack_shards(manifest, tmp_path / "out").replaced == 2
    assert read_contents(tmp_path / "out") == [("1", b"a.mp4"), ("2", b"b.mp4"), ("3", b"c.mp4")]
    assert list(load_references(tmp_path / "out").values()) == [["corrected"], ["B"], ["C"]]


@pytest.mark.parametrize("step", ["write_shard", "pq.write_table"])
def test_an_interrupted_replacement_leaves_each_item_once(tmp_path, monkeypatch, step):
    input_directory = create_files(tmp_path / "in", "a.mp4", "b.mp4")
    output_directory = tmp_path / "out"
    pack_shards(input_directory, output_directory)
    write_file(input_directory / "a.mp4", "replacement")

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(f"zsvc.corpus.pack_index.{step}", interrupt)
        pack_shards(input_directory, output_directory)
    assert [item.id for item in list_shard_items(output_directory)] == ["a.mp4", "b.mp4"]
    create_files(input_directory, "a.mp4")
    pack_shards(input_directory, output_directory)
    assert read_contents(output_directory) == [("a.mp4", b"a.mp4"), ("b.mp4", b"b.mp4")]


def test_an_index_without_digests_is_rebuilt_from_its_shard(tmp_path):
    input_directory = create_files(tmp_path / "in", "a.mp4", "b.mp4")
    output_directory = tmp_path / "out"
    pack_shards(input_directory, output_directory)
    pq.write_table(
        pq.read_table(output_directory / "00000.parquet", columns=["id", "references"]),
        output_directory / "00000.parquet",
    )
    write_file(input_directory / "b.mp4", "other")
    assert pack_shards(input_directory, output_directory).items == 1
    assert read_contents(output_directory) == [("a.mp4", b"a.mp4"), ("b.mp4", b"other")]


def test_metadata_keeps_its_types_and_no_credential_is_stored(tmp_path, bucket):
    files.write_bytes(f"{bucket}/a.mp4", b"video")
    signed_url = "https://user:SECRET@h.example/a.mp4?X-Amz-Signature=SECRET"
    text = f"path,views,score,source_url,caption\n{bucket}/a.mp4,7,1.0,{signed_url},from {signed_url}\n"
    manifest = write_file(tmp_path / "m.csv", text)
    pack_shards(manifest, tmp_path / "out")
    pack_shards(tmp_path / "out", tmp_path / "again")
    (item,) = list_shard_items(tmp_path / "again")
    assert json.dumps(item.metadata) == '{"views": 7, "score": 1.0, "source_url": "https://h.example/a.mp4"}'
    assert open_input(tmp_path / "again").metadata_schema == open_input(manifest).metadata_schema
    assert not any(b"SECRET" in path.read_bytes() for path in (tmp_path / "out").iterdir())
    assert pack_shards(manifest, tmp_path / "out").items == 0
