import json
import random
import tarfile

import pyarrow as pa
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
from zsvc.corpus import read_shard, resolve_media
from zsvc.corpus.tar_shards import SAMPLE_FORMAT_VERSION
from zsvc.errors import ItemError
from zsvc.store import files

MEMBERS = [
    ("./a.v2.mp4", b"first" * 200),
    ("./a.v2.jpg", b"its thumbnail"),
    ("./a.v2.txt", b"one\ntwo\n"),
    ("./._a.v2.mp4", b"a resource fork"),
    ("dir/007.JPG", b"second"),
    ("dir/007.json", json.dumps({"caption": "three"}).encode()),
    ("é" * 120 + ".png", b"third"),
    ("README.md", b"no item"),
]
ITEMS = {"a.v2": ([b"first" * 200], ["one", "two"]), "dir/007": ([b"second"], ["three"]), "é" * 120: ([b"third"], [])}


def save_shard(tmp_path, data, name="0.tar"):
    (tmp_path / name).write_bytes(data)
    return str(tmp_path / name)


@pytest.mark.parametrize(("seed", "name"), list(enumerate(["0.tar", "0.TAR", "0.tar.gz", "0.tgz"])))
def test_members_may_come_in_any_order_and_keys_may_hold_dots(tmp_path, seed, name):
    members = random.Random(seed).sample(MEMBERS, len(MEMBERS))
    items = list(read_shard(save_shard(tmp_path, make_tar(members, "w:gz" if "gz" in name else "w"), name)))
    assert {item.id: (item.media, item.references) for item in items} == ITEMS
    assert all(resolve_media(item.uri) == item.media for item in items)


def test_a_shard_as_video2dataset_writes_it(tmp_path):
    caption = "A dog\nin snow"
    with webdataset.TarWriter(str(tmp_path / "0.tar")) as writer:
        for key, kind in [("000000001", "mp4"), ("000000001", "m4a"), ("000000002", "m4a")]:
            fields = json.dumps({"caption": caption, "key": key, "status": "success"})
            writer.write({"__key__": key, kind: kind.encode(), "txt": caption, "json": fields})
    video, sound = read_shard(str(tmp_path / "0.tar"))
    assert (video.id, video.media, video.references) == ("000000001", [b"mp4"], [caption])
    assert video.metadata == {"key": "000000001", "status": "success"}
    assert (sound.id, sound.media) == ("000000002", [])
    assert "no video or image" in sound.error


def test_a_hard_link_has_the_bytes_of_its_file(tmp_path):
    (create_files(tmp_path / "in", "a.jpg") / "b.jpg").hardlink_to(tmp_path / "in/a.jpg")
    with tarfile.open(tmp_path / "0.tar", "w") as tar:
        tar.add(tmp_path / "in", ".")
    items = list(read_shard(str(tmp_path / "0.tar")))
    assert {item.id: item.media + resolve_media(item.uri) for item in items} == dict.fromkeys("ab", [b"a.jpg"] * 2)


def test_a_shard_cut_anywhere_is_reported_and_gives_only_intact_items(tmp_path):
    data = make_tar([(f"{number}.mp4", bytes([number + 1]) * 700) for number in range(3)])
    for size in range(0, 3 * 1536 + 1, 128):
        items = []
        with pytest.raises(ItemError, match=r"truncated|not a tar file"):
            items.extend(read_shard(save_shard(tmp_path, data[:size])))
        intact_numbers = [number for number in range(3) if number * 1536 + 512 + 700 <= size]
        assert [item.media for item in items if not item.error] == [
            [bytes([number + 1]) * 700] for number in intact_numbers
        ]
    with pytest.raises(ItemError, match="truncated"):
        list(read_shard(save_shard(tmp_path, make_tar(MEMBERS, "w:gz")[:-6], "0.tgz")))


def test_a_missing_shard_an_oversized_item_and_a_later_format_are_errors(tmp_path):
    with pytest.raises(ItemError, match="not found"):
        list(read_shard(str(tmp_path / "absent.tar")))
    items = list(read_shard(save_shard(tmp_path, make_tar(MEMBERS)), max_bytes=100))
    assert [(item.id, item.media) for item in items if "above the limit" in (item.error or "")] == [("a.v2", [])]
    later = json.dumps({"zsvc_format": SAMPLE_FORMAT_VERSION + 1}).encode()
    with pytest.raises(ItemError, match="newer zsvc"):
        list(read_shard(save_shard(tmp_path, make_tar([("a.json", later)]))))
    with pytest.raises(ItemError, match="no video or image"):
        list(read_shard(save_shard(tmp_path, make_tar([("a.npy", b"features"), ("a.json", b"{}")]))))


def test_a_remote_member_is_fetched_alone_and_found_again_after_a_rewrite(bucket, monkeypatch):
    members = [("big.mp4", bytes(2**20)), ("small.jpg", b"small"), ("after.mp4", bytes(2**20))]
    files.write_bytes(f"{bucket}/0.tar", make_tar(members))
    uri = list(read_shard(f"{bucket}/0.tar"))[1].uri
    fetched = []
    read_bytes = files.read_bytes
    monkeypatch.setattr(files, "read_bytes", lambda *args: fetched.append(read_bytes(*args)) or fetched[-1])
    assert resolve_media(uri) == [b"small"]
    assert 0 < sum(map(len, fetched)) < 2**18
    files.write_bytes(f"{bucket}/0.tar", make_tar(members[1:]))
    assert resolve_media(uri) == [b"small"]


def test_a_dot_may_begin_the_name_of_a_field(tmp_path):
    members = {
        "0.input.jpg": "a", "0.output.txt": "first", "0.json": '{"size": 3}',
        "1.input.jpg": "b", "1.mask.png": "c", "1.txt": "second",
        "2.left.jpg": "d", "2.txt": "third",
        "3.mp4": "e", "3.txt": "fourth", "3.v2.mp4": "f",
    }  # fmt: skip
    items = list(read_shard(save_shard(tmp_path, make_tar((name, text.encode()) for name, text in members.items()))))
    assert [(item.id, item.references) for item in items] == [
        ("0", ["first"]), ("1", ["second"]), ("1.mask", []), ("2", ["third"]), ("3", ["fourth"]), ("3.v2", []),
    ]  # fmt: skip
    assert items[0].metadata == {"size": 3}


@pytest.mark.parametrize(("last_key", "expected"), [("1", ["a/0", "a/1", "b/2", "b/1"]), ("3", ["0", "1", "2", "3"])])
def test_keys_get_their_directory_only_when_they_repeat(tmp_path, last_key, expected):
    write_file(tmp_path / "a/0.tar", make_tar([("0.jpg", b"w"), ("1.jpg", b"x")]))
    write_file(tmp_path / "b/0.tgz", make_tar([("2.jpg", b"y"), (f"{last_key}.jpg", b"z")], "w:gz"))
    items = list_shard_items(tmp_path)
    assert [item.id for item in items] == expected
    assert [resolve_media(item.uri) for item in items] == [[b"w"], [b"x"], [b"y"], [b"z"]]


def test_parquet_as_the_datasets_library_writes_it(tmp_path):
    for split in ("train", "test"):
        images = [{"bytes": f"{split}{index}".encode(), "path": f"{index}.png"} for index in range(5)]
        table = pa.table({"image": images, "text": list("abcde"), "title": list("vwxyz"), "label": range(5)})
        pq.write_table(table, tmp_path / f"{split}-00000-of-00001.parquet", row_group_size=2)
    items = list_shard_items(tmp_path, split="test")
    assert (items[3].id, items[3].media, items[3].references) == ("3.png", [b"test3"], ["d"])
    assert items[3].metadata == {"title": "y", "label": 3}
    assert all(resolve_media(item.uri) == item.media for item in items)
    assert len({item.id for item in list_shard_items(tmp_path)}) == 10
    assert list_shard_items(tmp_path, caption_column="title")[0].references == ["v"]
    assert open_input(tmp_path).metadata_schema == pa.schema({"title": pa.string(), "label": pa.int64()})


def test_parquet_as_video2dataset_writes_it(tmp_path):
    columns = {"key": ["000", "001"], "status": ["success", "failed_to_download"], "clips": [[[60.0, 65.0]]] * 2}
    columns |= {"url": ["https://h.example/a.mp4"] * 2, "txt": ["A dog", ""], "m4a": [b"sound", None]}
    pq.write_table(pa.table({**columns, "mp4": [b"....ftypisom", None]}), tmp_path / "00000.parquet")
    clip, failure = list_shard_items(tmp_path / "00000.parquet")
    assert (clip.id, clip.media, clip.references, clip.start_s) == ("000", [b"....ftypisom"], ["A dog"], None)
    assert clip.metadata == {"status": "success", "clips": [[60, 65]], "url": "https://h.example/a.mp4"}
    assert clip.uri.endswith(".mp4")
    assert "no bytes" in failure.error


def test_parquet_rows_without_unique_names_are_numbered_and_a_path_without_bytes_is_a_manifest(tmp_path):
    image_sets = [[{"bytes": b"a", "path": None}, {"bytes": b"b", "path": None}], [{"bytes": b"c", "path": None}]]
    pq.write_table(pa.table({"images": image_sets}), tmp_path / "sets.parquet")
    items = list_shard_items(tmp_path / "sets.parquet")
    assert [(item.id, resolve_media(item.uri)) for item in items] == [("sets/0", [b"a", b"b"]), ("sets/1", [b"c"])]
    video_type = pa.struct({"bytes": pa.binary(), "path": pa.string()})
    pq.write_table(pa.table({"video": pa.array([{"path": "a.mp4"}], video_type)}), tmp_path / "paths.parquet")
    assert list_sources(tmp_path / "paths.parquet")[0]["uris"] == [f"{tmp_path}/a.mp4"]
