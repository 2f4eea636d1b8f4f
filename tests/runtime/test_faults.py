"""One job from a bucket to a bucket, while the store and the actors fail."""

import itertools
import json
import time
from collections import Counter

import fsspec.config
import pytest

import zsvc
from testkit.flaky_store import FlakyStore
from testkit.servers import ACCESS_KEY, find_free_port, kill_process_tree
from tests.runtime.jobs import count_rows, find_descendants, make_image, make_options, read_errors, start_caption_job
from zsvc.corpus.shards import write_shard
from zsvc.errors import ZsvcError
from zsvc.runtime.actors import DecodeWorker
from zsvc.runtime.messages import CompressedSources, Source
from zsvc.store import files
from zsvc.store.retry import RetryPolicy, use_retry_policy
from zsvc.store.run import Run


def upload_shard(bucket, name, ids, broken=()):
    samples = [
        (id, {"png": b"?" if id in broken else make_image(len(id)), "txt": f"this is {id}".encode()}) for id in ids
    ]
    write_shard(f"{bucket}/shards/{name}.tar", samples)
    return ids


def pop_downloaded_shards(store):
    shards = {path.rpartition("/")[2] for method, path in store.served if method == "GET" and path.endswith(".tar")}
    store.served.clear()
    return shards


def test_a_job_survives_its_store_and_its_actors_and_resumes_by_shard(tiny, tmp_path, bucket, s3_server):
    ids = [
        id
        for index in range(4)
        for id in upload_shard(bucket, index, [f"{index}.{i}" for i in range(15)], broken=["2.7"])
    ]
    run = f"{bucket}/run"
    command = [f"{bucket}/shards", run, *make_options(**tiny, max_tokens=6, commit_interval_s=0.2, batch_size=2)]
    with FlakyStore(s3_server.port) as store:
        environment = {"AWS_ENDPOINT_URL": store.url, "FSSPEC_S3": json.dumps({"config_kwargs": {"read_timeout": 3}})}

        def stall_second_upload(method, path):
            return "stall" if method == "PUT" and "/captions/" in path and count_rows(run) else None

        store.fault = stall_second_upload
        with start_caption_job(tmp_path, *command, **environment) as job:
            job.wait_until(lambda: store.faults)
            kill_process_tree(job.pid)
        saved = count_rows(run)
        assert saved and len(Run.open(run).list_parts("embeddings")) > len(Run.open(run).list_parts("captions"))

        store.fault = lambda *_: None
        store.faults.clear()
        with start_caption_job(tmp_path, *command, **environment) as job:
            job.wait_until(lambda: "Starting" in job.output)
            fault_sequence = itertools.chain(
                [None, "stall"], itertools.cycle([*[None] * 17, "throttle", None, None, "truncate"])
            )
            store.fault = next_fault = lambda *_: next(fault_sequence)
            job.wait_until(lambda: count_rows(run) > saved)
            store.fault = lambda *_: "drop"
            actors = find_descendants(job.pid, "(Search)") + find_descendants(job.pid, "(Decode)")
            for actor in actors:
                actor.kill()
            time.sleep(5)
            assert actors and len(count_rows(run)) < len(ids) - 1
            store.fault = next_fault
            assert job.wait() == 0, job.output
        assert set(store.faults) == {"stall", "throttle", "truncate", "drop"} and "Traceback" not in job.output
        assert count_rows(run) == Counter((id, 0) for id in ids if id != "2.7") and list(read_errors(run)) == ["2.7"]
        assert pop_downloaded_shards(store) == {"0.tar", "1.tar", "2.tar", "3.tar"}

        upload_shard(bucket, 2, [f"2.{i}" for i in range(15)])
        ids += upload_shard(bucket, 4, ["new"])
        store.fault = lambda *_: None
        with start_caption_job(tmp_path, *command, **environment) as job:
            assert job.wait() == 0, job.output
        assert pop_downloaded_shards(store) == {"2.tar", "4.tar"}
    assert count_rows(run) == Counter((id, 0) for id in ids) and read_errors(run) == {}
    assert Run.open(run).list_parts("embeddings") == Run.open(run).list_parts("captions")
    references = zsvc.load_references(files.join(run, "references.parquet"))
    assert all(references.get(id) == [f"this is {id}"] for id in ids)


def test_a_worker_without_access_to_the_input_stops_the_job_and_fails_no_item(bucket, s3_server, monkeypatch):
    def read_item(name):
        with use_retry_policy(RetryPolicy(timeout_s=0)):
            return next(worker([CompressedSources([Source(name, [f"{bucket}/{name}"])])]))[0]

    files.write_bytes(f"{bucket}/known.png", make_image(0))
    worker = DecodeWorker(zsvc.Settings(), 32, bundle_size=1, probe_uri=f"{bucket}/known.png")
    assert "not found" in read_item("absent.png").failure.message
    faults = {"could not be reached": {"endpoint_url": f"http://127.0.0.1:{find_free_port()}"}}
    if s3_server.checks_secrets:
        faults["check the credentials"] = {"key": ACCESS_KEY, "secret": "wrong"}
    for reason, storage_options in faults.items():
        monkeypatch.setitem(fsspec.config.conf, "s3", storage_options)
        with pytest.raises(ZsvcError, match=f"cannot reach the input.*{reason}"):
            read_item("known.png")
