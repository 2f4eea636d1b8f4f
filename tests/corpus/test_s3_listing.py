"""A manifest's fingerprints come from a listing of S3 where that is faster, and equal those of single requests."""

import random

import pytest

import zsvc
from tests.runtime.simulation import Simulation
from zsvc.corpus import s3_listing
from zsvc.corpus.corpus import SourceRow
from zsvc.store import files
from zsvc.store.fingerprint import make_fingerprint


@pytest.fixture(autouse=True)
def small_pages(monkeypatch):
    monkeypatch.setattr(s3_listing, "PAGE_KEYS", 6)
    monkeypatch.setattr(s3_listing, "MIN_REQUESTED_KEYS_PER_PAGE", 2)


def list_fingerprints(urls):
    sources = [SourceRow(str(index), [url]) for index, url in enumerate(urls)]
    s3_listing.add_listed_fingerprints(sources)
    return [source.fingerprint for source in sources]


def list_requested_media(store):
    return [(method, path.rpartition("/")[2]) for method, path in store.served if path.endswith(".mp4")]


def test_listed_fingerprints_are_those_of_single_requests(bucket):
    names = [f"{directory}{name}.mp4" for directory in ("", "a/", "a b/", "a-/") for name in ("1", "10", "é", "+", "%")]
    for name in names:
        files.write_bytes(f"{bucket}/{name}", name.encode())
    expected = {f"{bucket}/{name}": make_fingerprint(files.get_info(f"{bucket}/{name}")) for name in names}
    assert list_fingerprints(expected) == list(expected.values())

    rng = random.Random(0)
    candidates = [*expected, f"{bucket}/absent.mp4", f"{bucket}/a", "/local/1.mp4"]
    for _ in range(30):
        urls = rng.choices(candidates, k=rng.randrange(1, 30))
        for url, fingerprint in zip(urls, list_fingerprints(urls), strict=True):
            assert fingerprint in (None, expected.get(url))


def test_keys_that_are_far_apart_cost_one_page(bucket, flaky_store):
    urls = [f"{bucket}/{index:02}.mp4" for index in range(40)]
    for url in urls:
        files.write_bytes(url, b"x")
    flaky_store.served.clear()
    assert not any(list_fingerprints(urls[::8])[1:])
    assert len(flaky_store.served) == 1


def test_a_bucket_that_cannot_be_listed_gives_no_fingerprints(s3_server):
    assert list_fingerprints([f"s3://no-such-bucket/{index}.mp4" for index in range(3)]) == [None] * 3


def test_a_resume_and_pack_request_only_the_changed_files_of_a_manifest(bucket, flaky_store, tmp_path, monkeypatch):
    names = [f"{letter}.mp4" for letter in "hgfedcba"]
    for name in names:
        files.write_bytes(f"{bucket}/media/{name}", f"{name[0]} 1".encode())
    manifest = tmp_path / "list.csv"
    manifest.write_text("id,path\n" + "".join(f"{name[0]},{bucket}/media/{name}\n" for name in names))
    simulation = Simulation(str(tmp_path / "run"), monkeypatch)
    simulation.run_job(str(manifest))
    zsvc.pack_shards(str(manifest), str(tmp_path / "shards"))
    files.write_bytes(f"{bucket}/media/c.mp4", b"C 1")

    flaky_store.served.clear()
    assert zsvc.pack_shards(str(manifest), str(tmp_path / "shards")).replaced == 1
    assert {name for _, name in list_requested_media(flaky_store)} == {"c.mp4"}

    flaky_store.served.clear()
    simulation.run_job(str(manifest))
    assert simulation.decoded == ["C"]
    assert len({name for _, name in list_requested_media(flaky_store)} - {"c.mp4"}) <= 1  # the check of access
