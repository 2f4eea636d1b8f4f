"""Each item is stored exactly once and for its current content, through lost messages, kills and edits of the input."""

import hashlib
import itertools
import json
import pickle
import random
import shutil
import zipfile
from contextlib import suppress
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import zsvc
from testkit.servers import serve_files
from tests.runtime.simulation import Killed, Simulation, write_media
from zsvc import schema
from zsvc.corpus.run_media import MediaChangedError, RunMedia
from zsvc.errors import ItemError, ZsvcError
from zsvc.runtime.run_manifest import format_summary
from zsvc.store import files
from zsvc.store.parts import SEGMENTS
from zsvc.store.urls import strip_queries
from zsvc.workflows import caption


def get_expected_captions(contents):
    expected = {}
    for name, content in contents.items():
        for id, data in content.items() if isinstance(content, dict) else [(name, content)]:
            text, segment_count = data.split()
            if not text.startswith("un"):
                expected[id] = [f"{text} {segment} 0" for segment in range(int(segment_count))]
    return expected


def make_contents(rng):
    def make_items(ids):
        return {id: f"{id} {rng.choice([1, 1, 3])}" for id in ids}

    return make_items(f"{index}.mp4" for index in range(5)) | {"a.tar": make_items("pqr"), "b.tar": make_items("xy")}


def mutate_contents(rng, contents, version):
    """The files to write again: some with the same content, some replaced, and shards that exchange an item."""

    def mutate(data):
        return rng.choice(
            [data, f"{data.split()[0]}{version} {rng.choice([1, 2])}", "undecodable 1"][: 2 + (rng.random() < 0.3)]
        )

    changes = {name: mutate(data) for name, data in contents.items() if isinstance(data, str) and rng.random() < 0.7}
    shards = {name: {id: mutate(data) for id, data in contents[name].items()} for name in ("a.tar", "b.tar")}
    origin, destination = rng.sample(list(shards.values()), 2)
    if len(origin) > 1:
        moved_id = rng.choice(list(origin))
        destination[moved_id] = origin.pop(moved_id)
    return changes | shards | {f"new-{version}.mp4": f"new{version} 2"}


@pytest.mark.parametrize("seed", range(6))
def test_repeated_reordered_and_lost_messages_give_each_item_once(seed, simulation, media):
    rng = random.Random(seed)
    healthy = make_contents(rng)
    broken = {"1.mp4": "undecodable 2", "2.mp4": "unsearchable 2", "b.tar": {"x": "undecodable 1", "y": "y 1"}}
    write_media(media, healthy | broken)

    def scramble(bundles):
        kept = [bundle for bundle in bundles * 2 if len(bundles) < 4 or rng.random() < 0.6]
        return rng.sample(kept, len(kept))

    simulation.deliver = scramble
    for _ in range(20):
        simulation.remaining_writes = rng.randrange(40)
        stored = simulation.read_captions()
        with suppress(Killed, ZsvcError):
            simulation.run_job(media, commit_interval_s=1e-9)
            break
        assert stored.items() <= simulation.read_captions().items() <= get_expected_captions(healthy | broken).items()

    simulation.deliver = lambda bundles: bundles
    simulation.remaining_writes = None
    simulation.run_job(media)
    assert simulation.read_captions() == get_expected_captions(healthy | broken)
    assert simulation.read_errors().keys() == {"1.mp4", "2.mp4", "x"}

    repaired = {"1.mp4": "one 1", "2.mp4": "two 3", "b.tar": {"x": "x 1", "y": "y 1"}}
    write_media(media, repaired)
    simulation.run_job(media)
    assert sorted(simulation.decoded) == ["one", "two", "x"]
    assert simulation.read_captions() == get_expected_captions(healthy | repaired)
    assert simulation.read_errors() == {}
    simulation.check_embeddings()
    assert zsvc.Run.open(simulation.run_url).list_parts(SEGMENTS) == []


@pytest.mark.parametrize("seed", range(3))
def test_a_kill_at_any_write_of_a_resume_leaves_no_item_twice_or_stale(seed, simulation, media, tmp_path, monkeypatch):
    """After each kill the input is either left, restored or edited again, and a second resume must complete the run."""
    rng = random.Random(seed)
    monkeypatch.setattr(caption, "PART_ROWS", 4)
    original = make_contents(rng)
    write_media(media, original)
    simulation.run_job(media)
    shutil.copytree(simulation.run_url, tmp_path / "original-run")
    shutil.copytree(media, tmp_path / "original-media")
    changes = mutate_contents(rng, original, "B")

    for write_count in itertools.count():
        for directory, copy in ((simulation.run_url, "original-run"), (media, "original-media")):
            shutil.rmtree(directory)
            shutil.copytree(tmp_path / copy, directory)
        contents = original | changes
        write_media(media, changes)
        simulation.remaining_writes = write_count
        with suppress(Killed):
            simulation.run_job(media)
            break
        versions = [get_expected_captions(original), get_expected_captions(contents)]
        for id, captions in simulation.read_captions().items():
            assert captions in [version.get(id) for version in versions]

        if write_count % 3 == 1:
            shutil.copytree(tmp_path / "original-media", media, dirs_exist_ok=True)  # with its modification times
            contents |= original
        elif write_count % 3 == 2:
            later_changes = mutate_contents(rng, contents, "C")
            write_media(media, later_changes)
            contents |= later_changes
        simulation.remaining_writes = None
        run = simulation.run_job(media)
        assert simulation.read_captions() == get_expected_captions(contents), write_count
        assert run.info["counts"]["captioned"] == len(get_expected_captions(contents))
        assert run.info["job"]["missing"] == 0
        simulation.check_embeddings()
    assert write_count > 12
    assert simulation.read_captions() == get_expected_captions(contents)


@pytest.mark.parametrize("store", ["local", "s3"])
def test_only_changed_content_is_captioned_again(store, request, tmp_path, monkeypatch, media, caplog):
    root = request.getfixturevalue("bucket") if store == "s3" else str(tmp_path / "store")
    simulation = Simulation(f"{root}/run", monkeypatch)

    def upload(contents):
        write_media(media, contents)
        for name in contents:
            files.write_bytes(f"{root}/input/{name}", (media / name).read_bytes())

    contents = {"a.mp4": "a 1", "b.mp4": "b 2", "c.mp4": "c 1", "s.tar": {"x": "x 1", "y": "y 1", "z": "z 1"}}
    upload(contents)
    first_job_id = simulation.run_job(f"{root}/input").info["job"]["id"]
    upload(contents)
    simulation.run_job(f"{root}/input")
    assert simulation.decoded == []

    upload({"b.mp4": "B 1", "s.tar": {"w": "w 1", "y": "Y 1", "x": "x 1"}})
    files.remove(f"{root}/input/c.mp4")
    run = simulation.run_job(f"{root}/input")
    assert sorted(simulation.decoded) == ["B", "Y", "w"]
    assert simulation.read_captions() == {
        id: [f"{text} 0 0"] for id, text in zip(["a.mp4", "b.mp4", "c.mp4", *"wxyz"], "aBcwxYz", strict=True)
    }
    simulation.check_embeddings()
    summary = format_summary(run)
    assert "Captioned 3 items in this job (2 had changed), 0 failed" in summary and "holds 7 of 7 items" in summary
    assert "c.mp4: missing" in summary and "2 items, such as 'c.mp4', 'z'" in caplog.text
    rows = {row["id"]: row for row in run.captions().to_table().to_pylist()}
    assert {id for id, row in rows.items() if row["job_id"] != first_job_id} == {"b.mp4", "w", "y"}
    assert RunMedia(run).resolve(rows["x"]) == [b"x 1"]  # at its new offset

    run = simulation.run_job(f"{root}/input")
    assert simulation.decoded == []
    assert pq.read_table(files.open_read(f"{run.url}/missing.parquet"))["id"].to_pylist() == ["c.mp4", "z"]


def write_manifest(path, rows, header="id,path,start_s,end_s"):
    path.write_text("\n".join([header, *rows]) + "\n")
    return path


def test_a_numbered_manifest_is_followed_through_an_insertion_and_a_deletion(simulation, media):
    write_media(media, {f"{name}.mp4": f"{name} 1" for name in "abcd"})
    for names in ("abc", "adbc", "dbc"):
        manifest = write_manifest(media / "list.csv", [f"{index},{name}.mp4,," for index, name in enumerate(names)])
        run = simulation.run_job(manifest)
        assert simulation.read_captions() == {str(index): [f"{name} 0 0"] for index, name in enumerate(names)}
        assert run.info["job"]["missing"] == 0


def test_a_manifest_row_is_captioned_again_for_a_new_span_but_not_for_a_copy(simulation, media):
    write_media(media, {"a.mp4": "a 1", "copy.mp4": "a 1", "b.mp4": "b 1", "c.mp4": "c 1"})
    simulation.run_job(write_manifest(media / "list.csv", ["a,a.mp4,,", "b,b.mp4,1,5", "c,c.mp4,1,5"]))
    (media / "a.mp4").unlink()
    run = simulation.run_job(write_manifest(media / "list.csv", ["a,copy.mp4,,", "b,b.mp4,2,5", "c,c.mp4,1,6"]))
    assert sorted(simulation.searched) == ["b 0 2", "c 0 1"]
    rows = run.captions().to_table().sort_by("id").to_pylist()
    assert [(Path(row["uri"]).name, row["span"]) for row in rows] == [
        ("copy.mp4", None),
        ("b.mp4", "2.0,5.0"),
        ("c.mp4", "1.0,6.0"),
    ]


@pytest.mark.parametrize("in_shard", [False, True])
@pytest.mark.parametrize("is_replaced", [False, True])
def test_finished_segments_are_reused_only_for_the_same_content(simulation, media, in_shard, is_replaced):
    def write_video(text):
        write_media(media, {"a.tar": {"video": text}} if in_shard else {"video.mp4": text})

    def fail_after_three(bundles):
        yield from bundles[:3]
        simulation.deliver = lambda _: []

    write_video("old 5")
    simulation.deliver = fail_after_three
    with pytest.raises(ZsvcError, match="keep failing: some results never arrived"):
        simulation.run_job(media, batch_size=1)  # a segment in each bundle
    assert simulation.read_captions() == {}

    text = "new" if is_replaced else "old"
    write_video(f"{text} 5")
    simulation.deliver = lambda bundles: bundles
    simulation.run_job(media)
    expected = [f"{text} {segment} 0" for segment in range(5)]
    assert simulation.searched == expected[0 if is_replaced else 3 :]
    assert list(simulation.read_captions().values()) == [expected]
    simulation.check_embeddings()


def test_a_damaged_shard_keeps_its_whole_items_and_is_read_again(simulation, media):
    write_media(media, {"a.tar": {"x": "x 1", "y": "y 1"}})
    whole = (media / "a.tar").read_bytes()
    (media / "a.tar").write_bytes(whole[:1100])
    simulation.run_job(media)
    assert (simulation.read_captions().keys(), simulation.read_errors().keys()) == ({"x"}, {"a.tar"})
    (media / "a.tar").write_bytes(whole)
    simulation.run_job(media)
    assert simulation.decoded == ["y"]
    assert (simulation.read_captions().keys(), simulation.read_errors()) == ({"x", "y"}, {})


def test_a_duplicate_id_in_shards_is_named_by_every_job(simulation, media):
    write_media(media, {"a.tar": {"x": "x 1"}, "b.tar": {"y": "y 1", "x": "other 1"}})
    for _ in range(2):
        with pytest.raises(ZsvcError, match=r"duplicate id 'x'.*b\.tar"):
            simulation.run_job(media)
        assert simulation.read_captions()["x"] == ["x 0 0"]


def test_items_are_stored_once_when_a_new_directory_of_shards_changes_their_ids(simulation, media):
    for name in ("one", "two"):
        (media / name).mkdir()
        write_media(media, {f"{name}/0.tar": {"x": f"{name} 1"}})
        run = simulation.run_job(media)
    assert simulation.read_captions() == {"one/x": ["one 0 0"], "two/x": ["two 0 0"]}
    rows = run.captions().to_table().sort_by("id").to_pylist()
    assert [RunMedia(run).resolve(row) for row in rows] == [[b"one 1"], [b"two 1"]]


def test_embedded_media_is_followed_by_content(simulation, media):
    def write_archive(**texts):
        with zipfile.ZipFile(media / "clips.zip", "w") as archive:
            for name, text in texts.items():
                archive.writestr(f"{name}.mp4", text)

    write_archive(a="a 1", b="b 1")
    simulation.run_job(media / "clips.zip")
    write_archive(b="B 1", a="a 1")
    simulation.run_job(media / "clips.zip")
    assert simulation.decoded == ["B"] and simulation.read_captions() == {"a.mp4": ["a 0 0"], "b.mp4": ["B 0 0"]}


def test_metadata_follows_the_manifest_and_a_bad_row_is_an_error(simulation, media):
    write_media(media, {"a.mp4": "a 1", "b.mp4": "b 1"})
    header = "id,path,start_s,end_s,views"
    simulation.run_job(write_manifest(media / "list.csv", ["a,a.mp4,,,1", "b,b.mp4,1,2,2"], header))
    run = simulation.run_job(write_manifest(media / "list.csv", ["a,a.mp4,,,7", "b,b.mp4,2,2,2"], header))
    assert simulation.decoded == [] and simulation.read_errors().keys() == {"b"}
    (row,) = run.captions().to_table().to_pylist()
    assert json.loads(row["metadata"]) == {"views": 7}
    assert zsvc.Run.open(run.url).metadata_schema == pa.schema({"views": pa.int64()})


def downgrade_run(url, rename_id=lambda id: id):
    """Leave what a release without content digests stored."""
    for table, columns in (("captions", schema.CAPTIONS.names[:10]), ("embeddings", schema.EMBEDDINGS.names)):
        for path in Path(url, table).iterdir():
            part = pq.read_table(path, columns=columns)
            rows = [
                row | {"id": rename_id(row["id"]), "uri": strip_queries(row.get("uri", ""))} for row in part.to_pylist()
            ]
            pq.write_table(pa.Table.from_pylist(rows, part.schema), path)
    info = json.loads(Path(url, "run.json").read_text())
    for key in ("job", "metadata_schema", "has_redacted_uris"):
        del info[key]
    Path(url, "run.json").write_text(json.dumps(info))


def test_a_run_without_digests_resumes_and_follows_changed_locations(simulation, media):
    write_media(media, {f"{name}.mp4": f"{name} 1" for name in "abc"})
    simulation.run_job(write_manifest(media / "list.csv", ["0,a.mp4,,", "1,b.mp4,,", "2,a.mp4,4,9"]))
    downgrade_run(simulation.run_url)
    run = simulation.run_job(write_manifest(media / "list.csv", ["0,a.mp4,,", "1,c.mp4,,", "2,a.mp4,5,9", "3,b.mp4,,"]))
    assert simulation.read_captions() == {"0": ["a 0 0"], "1": ["c 0 0"], "2": ["a 0 5"], "3": ["b 0 0"]}
    assert sorted(simulation.searched) == ["a 0 5", "b 0 0", "c 0 0"]
    assert all(pq.read_schema(path).names == schema.CAPTIONS.names for path in Path(run.url, "captions").iterdir())
    simulation.check_embeddings()


@pytest.fixture
def server(media):
    """Serves `media`, also as /get?id=NAME, to requests that have the current signature."""
    with serve_files(media) as server:
        yield server


def write_signed_manifest(server, media, signature):
    server.signature = signature
    urls = [f"{server.url}/get?id={name}.mp4&X-Amz-Signature={signature}" for name in ("red", "blue")]
    urls.append(f"{server.url}/green.mp4?unheard_of={signature}")
    return write_manifest(media / "list.csv", urls, header="url")


def test_signed_urls_keep_their_identity_and_are_found_again(simulation, media, server):
    write_media(media, {f"{name}.mp4": f"{name} 1" for name in ("red", "blue", "green")})
    simulation.run_job(write_signed_manifest(server, media, "FIRST-SECRET"))
    run = simulation.run_job(write_signed_manifest(server, media, "SECOND-SECRET"))
    assert simulation.decoded == [] and run.info["job"]["missing"] == 0
    rows = run.captions().to_table().sort_by("caption").to_pylist()
    assert "SECRET" not in str(rows) + str(run.info)

    run_media = pickle.loads(pickle.dumps(RunMedia(run)))
    (media / "list.csv").unlink()  # as on a worker that cannot see it
    assert [run_media.resolve(row) for row in rows] == [[b"blue 1"], [b"green 1"], [b"red 1"]]
    with pytest.raises(ItemError, match="the run's input is needed too"):
        RunMedia(run).resolve(rows[0])
    write_media(media, {"blue.mp4": "navy 1", "green.mp4": "green 1"})
    assert run_media.resolve(rows[1]) == [b"green 1"]
    with pytest.raises(MediaChangedError, match="has changed since it was captioned"):
        run_media.resolve(rows[0])


def test_ids_that_an_earlier_release_made_from_queries_are_not_captioned_again(simulation, media, server):
    def get_legacy_id(id):
        query = id.partition("?")[2]
        return f"{server.url}/get#{hashlib.sha256(query.encode()).hexdigest()[:12]}"

    write_media(media, {"red.mp4": "red 1", "blue.mp4": "blue 1"})
    manifest = write_manifest(media / "list.csv", [f"{server.url}/get?id={id}.mp4" for id in ("red", "blue")], "url")
    simulation.run_job(manifest)
    expected = simulation.read_captions()
    downgrade_run(simulation.run_url, get_legacy_id)
    simulation.run_job(manifest)
    assert simulation.decoded == [] and simulation.read_captions() == expected
    simulation.check_embeddings()
