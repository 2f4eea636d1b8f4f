import json
import subprocess
import sys
import threading
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pytest

from testkit.servers import start_process, wait_until
from zsvc import schema
from zsvc.errors import ZsvcError
from zsvc.store import files, lock
from zsvc.store.retry import RetryPolicy, get_retry_policy, use_retry_policy
from zsvc.store.run import Run
from zsvc.store.writer import open_writer

HOLD_LOCK = "import sys; from zsvc.store.lock import Lock\nwith Lock(sys.argv[1]): print(flush=True); input()"


@pytest.fixture(params=["local", "s3"])
def url(request, tmp_path):
    return str(tmp_path / "run=1 [a]") if request.param == "local" else request.getfixturevalue("bucket") + "/run"


def test_a_run_reads_back_and_hides_embeddings_that_have_no_captions(url):
    with open_writer(url) as writer:
        writer.write_info(input="https://u:hunter2@host/x?sig=hunter2", settings={"prompts": ["A"]})
        for name in ("a", "b"):
            writer.write_part("embeddings", f"{name}.parquet", pa.Table.from_pylist([{"id": name}], schema.EMBEDDINGS))
        writer.write_part("captions", "a.parquet", pa.Table.from_pylist([{"id": "a"}], schema.CAPTIONS))
        writer.keep_readable("errors", schema.ERRORS)
    run = Run.open(url)
    assert run.info["input"] == "https://host/x" and run.settings.prompts == ("A",) and run.references_url is None
    assert run.captions().to_table()["id"].to_pylist() == run.embeddings().to_table()["id"].to_pylist() == ["a"]
    assert run.errors().count_rows() == 0
    if files.is_local(url):
        assert list(pd.read_parquet(Path(url, "errors")).columns) == schema.ERRORS.names


@pytest.mark.parametrize("name", ["thesis.txt", "run.json", "captions/mine.parquet"])
def test_a_directory_that_is_not_a_run_is_left_unchanged(url, name):
    files.write_bytes(f"{url}/{name}", b'{"mine": 1}')
    with pytest.raises(ZsvcError, match="not a run directory"), open_writer(url):
        pass
    with pytest.raises(ZsvcError, match="is a file"), open_writer(f"{url}/{name}"):
        pass
    assert files.list_names(url) == [name.split("/")[0]] and files.read_bytes(f"{url}/{name}") == b'{"mine": 1}'


def test_a_run_from_a_later_release_is_refused(tmp_path):
    (tmp_path / "run.json").write_text('{"format_version": 99, "settings": {}}')
    with pytest.raises(ZsvcError, match="newer zsvc"):
        Run.open(tmp_path)


def test_the_lock_refuses_a_second_job_but_not_the_rerun_of_a_killed_one(url, monkeypatch):
    monkeypatch.setattr(
        lock.Lock, "_wait_for_heartbeat", lambda *_: pytest.fail("a holder on this machine needs no polling")
    )
    with start_process([sys.executable, "-c", HOLD_LOCK, url], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        with pytest.raises(ZsvcError, match=f"another job.*{holder.pid}"), open_writer(url):
            pass
    assert files.list_names(url) == [lock.LOCK_NAME]
    with open_writer(url) as writer:
        writer.write_info(settings={})
    assert files.list_names(url) == ["run.json"]


def test_a_job_elsewhere_holds_the_lock_only_while_it_sends_heartbeats(url, monkeypatch):
    monkeypatch.setattr(lock, "HEARTBEAT_INTERVAL_S", 0.1)
    monkeypatch.setattr(lock, "_get_pid_namespace", iter(["one machine", "another", "a third"]).__next__)
    with open_writer(url) as first:
        with pytest.raises(ZsvcError, match="another job is writing"), open_writer(url):
            pass
        first.directory._lock._released.set()  # disconnected: it keeps running, but its heartbeat stops
        first.directory._lock._heartbeats.result()
        monkeypatch.setattr(lock, "HEARTBEAT_TIMEOUT_S", 0.3)
        with open_writer(url) as second:
            second.write_info(settings={}, input="second")
            with pytest.raises(ZsvcError, match="taken over"):
                first.write_info(settings={}, input="first")
    assert json.loads(files.read_bytes(f"{url}/run.json"))["input"] == "second"


def test_an_unknown_setting_is_an_error(tmp_path):
    (tmp_path / "run.json").write_text('{"format_version": 1, "settings": {"seed": 1, "future_key": 1}}')
    with pytest.raises(ZsvcError, match="does not know: future_key"):
        _ = Run.open(tmp_path).settings


def test_arrows_threads_and_the_heartbeat_use_the_jobs_retry_policy(bucket, monkeypatch):
    def record_policy(url, *arguments, **options):
        policies.add((url.rpartition("/")[2], threading.current_thread() is main_thread, id(get_retry_policy())))
        return read_bytes(url, *arguments, **options)

    policies = set()
    main_thread = threading.current_thread()
    read_bytes = files.read_bytes
    monkeypatch.setattr(files, "read_bytes", record_policy)
    monkeypatch.setattr(lock, "HEARTBEAT_INTERVAL_S", 0.05)
    policy = RetryPolicy(timeout_s=7)
    with use_retry_policy(policy), open_writer(f"{bucket}/run") as writer:
        writer.write_part("captions", "a.parquet", pa.Table.from_pylist([{"id": "a"}], schema.CAPTIONS))
        writer.run.captions().to_table()
        wait_until(lambda: {(".lock", False), ("a.parquet", False)} <= {entry[:2] for entry in list(policies)}, 30)
    assert {policy_id for *_, policy_id in policies} == {id(policy)}
