import errno
import os
import random
from urllib.parse import urlsplit

import fsspec
import pytest
from google.api_core import exceptions as google_errors

from testkit.servers import find_free_port
from zsvc.errors import ZsvcError
from zsvc.store import files
from zsvc.store.retry import RetryPolicy, call_with_retry, use_retry_policy


@pytest.fixture(params=["local", "s3"])
def directory(request, tmp_path):
    return str(tmp_path / "a b#c?d") if request.param == "local" else request.getfixturevalue("bucket") + "/a b"


def test_files_appear_whole_or_not_at_all(directory):
    url = files.join(directory, "deep", "file")
    assert not files.exists(url) and files.list_names(directory) == []
    files.write_bytes(url, b"first")
    with pytest.raises(RuntimeError), files.open_write(url) as stream:
        stream.write(b"half")
        raise RuntimeError
    assert files.read_bytes(url) == b"first"
    with files.open_write(url) as stream:
        stream.write(b"second")
        assert files.read_bytes(url) == b"first"
    assert files.read_bytes(url, 1, 3) == b"ec"
    assert files.list_names(files.join(directory, "deep")) == ["file"]
    files.remove(url)
    assert not files.exists(url)


def test_a_full_disk_is_named_and_leaves_the_old_file(tmp_path, monkeypatch):
    def raise_disk_full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    url = str(tmp_path / "file")
    files.write_bytes(url, b"first")
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(ZsvcError, match="No space left"), files.translate_errors("write", url):
        files.write_bytes(url, b"second")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"first"]


@pytest.mark.parametrize("fault", ["throttle", "stall", "drop", "truncate"])
def test_transient_faults_are_retried(bucket, flaky_store, fault):
    data = random.Random(0).randbytes(300_000)
    files.write_bytes(f"{bucket}/file", data)
    with files.open_read(f"{bucket}/file", block_size=100_000) as stream:
        head = stream.read(10)
        flaky_store.fault = lambda *_: (
            fault if len(flaky_store.faults) < 5 else None
        )  # more than s3fs retries by itself
        assert head + stream.read() == data
    flaky_store.fault = lambda *_: "drop" if len(flaky_store.faults) < 8 else None
    files.write_bytes(f"{bucket}/copy", data)
    assert len(flaky_store.faults) == 8 and files.read_bytes(f"{bucket}/copy") == data


def test_reading_a_whole_file_is_one_request(bucket, flaky_store):
    files.write_bytes(f"{bucket}/file", b"content")
    flaky_store.served.clear()
    assert files.read_bytes(f"{bucket}/file") == b"content"
    assert [method for method, _ in flaky_store.served] == ["GET"]


def test_a_large_file_is_uploaded_in_small_parts(bucket, flaky_store):
    data = random.Random(0).randbytes(2 * files.S3_PART_BYTES + 1)
    with files.open_write(f"{bucket}/file") as stream:
        stream.write(data)
    assert sum("partNumber=" in path for _, path in flaky_store.served) == 3
    assert files.read_bytes(f"{bucket}/file") == data


def test_the_timeout_covers_a_whole_outage_and_the_store_then_recovers(bucket, flaky_store):
    policy = RetryPolicy(timeout_s=1.5)
    files.write_bytes(f"{bucket}/file", b"x")
    flaky_store.fault = lambda *_: "drop"
    attempt_counts = []
    for _ in range(2):
        flaky_store.faults.clear()
        with pytest.raises(files.StoreUnavailableError, match="could not be reached"), use_retry_policy(policy):
            files.exists(f"{bucket}/file")
        attempt_counts.append(len(flaky_store.faults))
    assert attempt_counts[1] < attempt_counts[0]
    flaky_store.fault = lambda *_: None
    assert files.exists(f"{bucket}/file")


def test_a_signed_address_is_read_as_given(bucket, s3_server):
    files.write_bytes(f"{bucket}/a b+c.mp4", b"clip")
    parameters = {"Bucket": urlsplit(bucket).netloc, "Key": "a b+c.mp4"}
    url = s3_server.create_client().generate_presigned_url("get_object", parameters)
    assert files.read_bytes(url) == files.open_read(url).read() == b"clip"


def test_an_unreachable_address_is_reported_without_its_secrets():
    with pytest.raises(files.StoreUnavailableError) as raised, use_retry_policy(RetryPolicy(timeout_s=0)):
        files.get_info(f"http://ann:hunter2@127.0.0.1:{find_free_port()}/a.mp4?sig=hunter2")
    assert "hunter2" not in str(raised.value)


def test_wrong_credentials_are_not_retried(bucket, s3_server, flaky_store, monkeypatch):
    if not s3_server.checks_secrets:
        pytest.skip("moto accepts any secret: install MinIO")
    monkeypatch.setitem(fsspec.config.conf["s3"], "key", "someone")
    monkeypatch.setitem(fsspec.config.conf["s3"], "secret", "wrong")
    with pytest.raises(ZsvcError, match="credentials"), files.translate_errors("write", bucket):
        files.write_bytes(f"{bucket}/file", b"x")
    assert len(flaky_store.served) == 1


def make_google_error(status):
    return google_errors.from_http_status(status, "failed")


def make_azure_error(status):
    azure_errors = pytest.importorskip("azure.core.exceptions")
    error = azure_errors.HttpResponseError("failed")
    error.status_code = status  # as it is copied from a response
    return error


@pytest.mark.parametrize("make_error", [make_google_error, make_azure_error])
@pytest.mark.parametrize(("status", "reason"), [(429, None), (503, None), (403, "credentials"), (400, "failed")])
def test_gcs_and_azure_errors_are_retried_or_reported_by_status(make_error, status, reason):
    errors = [make_error(status)]

    def read_file():
        with files.translate_errors("read", "gs://bucket/file"):
            return call_with_retry("gs://bucket/file", fail_once)

    def fail_once():
        if errors:
            raise errors.pop()
        return b"data"

    if reason is None:
        assert read_file() == b"data"
    else:
        with pytest.raises(ZsvcError, match=reason):
            read_file()
