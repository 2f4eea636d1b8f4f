import functools
import http.server
import random
import threading
import zipfile
from collections import Counter

import pytest

from tests.corpus.inputs import (
    create_files,
    list_ids,
    list_metadata,
    list_sources,
    make_tar,
    open_input,
    write_file,
)
from zsvc import ZsvcError, load_settings
from zsvc.corpus import UniqueIds, open_corpus, read_shard, resolve_media, s3_listing
from zsvc.store import files
from zsvc.store.fingerprint import make_fingerprint

MEDIA_NAMES = ["-dash.mp4", "A.MP4", "[x] b.Jpg", "sub/deep/猫 é.webm", "sub/z.mp4"]
OTHER_NAMES = ["._A.MP4", ".hidden.mp4", ".git/a.mp4", "__MACOSX/b.mp4", "notes.txt", "song.mp3"]


@pytest.fixture(params=["local", "s3", "memory"])
def directory(request, tmp_path):
    root = {"local": str(tmp_path), "memory": f"memory://{tmp_path.name}"}.get(request.param)
    url = f"{root or request.getfixturevalue('bucket')}/clips [2020]"
    for name in MEDIA_NAMES + OTHER_NAMES:
        files.write_bytes(f"{url}/{name}", name.encode())
    return url


def test_a_directory_gives_its_media_by_relative_path(directory):
    corpus = open_corpus(directory + "/", load_settings())
    sources = [row for batch in corpus.batches() for row in batch.to_pylist()]
    assert [row["id"] for row in sources] == MEDIA_NAMES
    assert [files.read_bytes(row["uris"][0]).decode() for row in sources] == MEDIA_NAMES
    assert [row["fingerprint"] for row in sources] == [
        make_fingerprint(files.get_info(row["uris"][0])) for row in sources
    ]
    assert "1 .mp3" in corpus.get_notes()[0]


def test_globs_match_in_any_case_and_a_name_that_exists_is_no_glob(directory):
    assert list_ids(f"{directory}/*.mp4") == ["-dash.mp4", "A.MP4"]
    assert list_ids(f"{directory}/**/*.{{mp4,webm}}") == [name for name in MEDIA_NAMES if "Jpg" not in name]
    assert list_ids(f"{directory}/S?B/*") == ["sub/z.mp4"]
    assert list_ids(f"{directory}/[x] b.Jpg") == ["[x] b.Jpg"]
    with pytest.raises(ZsvcError, match="no videos, images or shards"):
        list_ids(f"{directory}/*.avi")
    with pytest.raises(ZsvcError, match="not found"):
        list_ids(f"{directory}/absent")


def test_a_bucket_is_listed_past_its_first_page(bucket, monkeypatch):
    monkeypatch.setattr(s3_listing, "PAGE_KEYS", 2)
    names = [f"{number}.jpg" for number in range(5)]
    for name in names:
        files.write_bytes(f"{bucket}/{name}", b"x")
    assert list_ids(bucket) == names


def test_relative_inputs_give_uris_that_hold_anywhere(tmp_path, monkeypatch):
    monkeypatch.chdir(create_files(tmp_path, "a.mp4"))
    for url in (".", "a.mp4", "*.mp4", f"file://{tmp_path}"):
        assert [(row["id"], row["uris"]) for row in list_sources(url)] == [("a.mp4", [str(tmp_path / "a.mp4")])]


def test_links_are_followed_but_not_in_cycles(tmp_path):
    create_files(tmp_path, "in/a.mp4", "elsewhere/b.mp4")
    (tmp_path / "in/more").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "in/loop").symlink_to(tmp_path / "in")
    assert list_ids(tmp_path / "in") == ["a.mp4", "more/b.mp4"]


def test_shards_are_listed_without_their_sidecars(tmp_path):
    create_files(tmp_path, *(f"0000{n}{suffix}" for n in range(2) for suffix in (".tar", ".parquet", "_stats.json")))
    assert [(row["id"], row["is_shard"]) for row in list_sources(tmp_path)] == [
        ("00000.tar", True),
        ("00001.tar", True),
    ]
    assert list_ids(tmp_path / "{00000..00002}.tar") == [
        "00000.tar",
        "00001.tar",
        "00002.tar",
    ]  # a gap must be reported
    with pytest.raises(ZsvcError, match=r"00005\.tar: not found"):
        list_ids(tmp_path / "{00005..00006}.tar")


def test_a_web_server_gives_manifests_and_shards(tmp_path):
    (tmp_path / "m.csv").write_text("path\nclips/a.mp4\n")
    (tmp_path / "0.tar").write_bytes(make_tar([("k.txt", b"text"), ("k.jpg", b"picture")]))
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        base_url = f"http://127.0.0.1:{server.server_port}"
        try:
            assert list_sources(f"{base_url}/m.csv?token=secret")[0]["uris"] == [f"{base_url}/clips/a.mp4"]
            first, second = list_sources(f"{base_url}/{{0..1}}.tar?token=secret")
            assert (first["id"], second["id"]) == ("0.tar", "1.tar")
            (item,) = read_shard(first["uris"][0])
            assert "secret" not in item.uri
            assert item.media == resolve_media(item.uri) == [b"picture"]
        finally:
            server.shutdown()


@pytest.mark.parametrize("seed", range(5))
def test_unique_ids_agrees_with_counting(seed):
    generator = random.Random(seed)
    unique_ids = UniqueIds()
    all_ids = []
    for _ in range(8):
        batch = [f"é{generator.randrange(2000)}" for _ in range(generator.randrange(60))]
        unique_ids.add(batch)
        all_ids += batch
    assert unique_ids.count_duplicates() == {id: count for id, count in Counter(all_ids).items() if count > 1}


def test_a_zip_archive_is_read_like_a_directory(tmp_path):
    with zipfile.ZipFile(tmp_path / "clips.v2.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for name in ("v/a.mp4", "v/a.txt", "v/b.jpg", "__MACOSX/v/._a.mp4"):
            archive.writestr(name, f"about {name}")
    sources = list_sources(tmp_path / "clips.v2.zip")
    assert [(row["id"], resolve_media(row["uris"][0])) for row in sources] == [
        ("v/a.mp4", [b"about v/a.mp4"]),
        ("v/b.jpg", [b"about v/b.jpg"]),
    ]
    assert open_input(tmp_path / "clips.v2.zip").load_references().get("v/a.mp4") == ["about v/a.txt"]
    assert list_ids(tmp_path) == list_ids(tmp_path / "*.zip") == ["clips.v2.zip/v/a.mp4", "clips.v2.zip/v/b.jpg"]


def test_sidecars_give_references_and_metadata(directory):
    files.write_bytes(f"{directory}/A.txt", "Un café.\nA cup.\n".encode("utf-16"))
    files.write_bytes(f"{directory}/-dash.txt", b"0 0.5 0.5 0.1 0.1\n")
    files.write_bytes(f"{directory}/sub/z.json", b'{"caption": "A zebra.", "views": 7}')
    corpus = open_input(directory)
    assert dict(corpus.load_references().items()) == {"A.MP4": ["Un café.", "A cup."], "sub/z.mp4": ["A zebra."]}
    assert list_metadata(directory)[-1] == {"views": 7}
    assert str(corpus.metadata_schema) == "views: int64"


def test_metadata_tables_describe_the_files_beside_them(tmp_path, caplog):
    create_files(tmp_path, "train/a.mp4", "train/unlisted.mp4", "test/a.mp4")
    write_file(tmp_path / "test/metadata.csv", "file_name,text,score\na.mp4,third,2\ngone.mp4,fourth,3\n")
    write_file(
        tmp_path / "train/metadata.jsonl",
        '{"file_name": "a.mp4", "text": "first", "score": 0.5}\n{"file_name": "a.mp4", "text": "second", "score": 0.5}',
    )
    assert list_ids(tmp_path) == ["test/a.mp4", "train/a.mp4", "train/unlisted.mp4"]
    assert "test/gone.mp4" in caplog.text
    assert dict(open_input(tmp_path).load_references().items()) == {
        "test/a.mp4": ["third"],
        "train/a.mp4": ["first", "second"],
    }
    assert list_metadata(tmp_path) == [{"score": 2.0}, {"score": 0.5}, None]
