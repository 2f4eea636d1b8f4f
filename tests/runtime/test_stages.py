"""Jobs called from Python, on a Ray that the caller owns."""

import errno
import json
import os
import signal
from urllib.parse import urlsplit

import pandas as pd
import psutil
import pytest
from PIL import Image

import zsvc
from testkit.flaky_store import FlakyStore
from testkit.servers import wait_until
from tests.runtime.jobs import count_rows, find_descendants, make_image, make_options, make_video, read_errors
from zsvc import schema
from zsvc.cli.main import main
from zsvc.errors import ItemError, ZsvcError
from zsvc.runtime.stages import map_rows
from zsvc.store import files
from zsvc.store.retry import RetryPolicy, get_retry_policy, use_retry_policy

pytestmark = pytest.mark.usefixtures("ray_session")


def test_rows_are_mapped_in_order_with_item_errors_as_results_and_the_callers_retry_timeout():
    def create_function():
        def describe_number(number):
            if number == 3:
                raise ItemError("read", "unreadable")
            if number == 9:
                raise ZsvcError("cannot read https://host/a.mp4?sig=hunter2")
            return number, get_retry_policy().timeout_s

        return describe_number

    with use_retry_policy(RetryPolicy(7)):
        results = map_rows(create_function, range(10), rows_per_call=2)
        first_results = [next(results) for _ in range(8)]
    assert first_results.pop(3).message == "unreadable"
    assert first_results == [(number, 7) for number in range(8) if number != 3]
    with pytest.raises(ZsvcError, match=r"^cannot read https://host/a\.mp4$"):
        next(results)


def test_the_stages_caption_a_users_own_dataset(tiny, tmp_path):
    import ray.data

    (tmp_path / "a.png").write_bytes(make_image(0))
    (tmp_path / "b.mp4").write_bytes(make_video(4))
    Image.new("RGB", (64, 48)).save(tmp_path / "black.png")
    names = ["a.png", "b.mp4", "absent.png", "black.png"]
    dataset = ray.data.from_items(
        [{"id": name, "uri": str(tmp_path / name), "views": 3, "raw": b"?"} for name in names]
    )
    captioned = zsvc.caption_dataset(dataset, zsvc.load_settings("paper", tiny, segment_by="window", segment_s=2))
    rows = sorted(captioned.take_all(), key=lambda row: (row["id"], row["segment"]))
    assert [(row["id"], row["segment"], bool(row["caption"]), bool(row["error"])) for row in rows] == [
        ("a.png", 0, True, False),
        ("absent.png", None, False, True),
        ("b.mp4", 0, True, False),
        ("b.mp4", 1, True, False),
        ("black.png", 0, False, False),
    ]
    assert "blank" in rows[-1]["flags"] and (rows[-1]["width"], rows[-1]["height"]) == (64, 48)
    assert json.loads(rows[0]["metadata"]) == {"views": 3} and rows[0]["digest"] and rows[0]["job_id"]
    assert captioned.context.execution_no_progress_timeout_s == -1
    assert ray.data.DataContext.get_current().execution_no_progress_timeout_s > 0


def test_a_crash_and_a_hang_cost_a_row_each_and_signatures_are_not_stored(tiny, tmp_path, bucket, s3_server, capfd):
    def sign_url(key):
        parameters = {"Bucket": urlsplit(bucket).netloc, "Key": key}
        return s3_server.create_client().generate_presigned_url("get_object", parameters)

    def crash_decoder(*_):
        for child in find_descendants(os.getpid(), "zsvc.media.child"):
            if any(socket.raddr and socket.raddr.port == proxy.server_port for socket in child.net_connections()):
                child.rlimit(psutil.RLIMIT_CORE, (0, 0))
                child.send_signal(signal.SIGSEGV)
                return "drop"
        return None

    files.write_bytes(f"{bucket}/good.png", make_image(0))
    files.write_bytes(f"{bucket}/crashes.mp4", bytes(33 * 2**20))  # so large that the decoder streams it
    os.mkfifo(tmp_path / "hangs.mp4")
    with FlakyStore(s3_server.port) as proxy:
        proxy.fault = crash_decoder
        crashing_url = s3_server.create_client(proxy.server_port).generate_presigned_url(
            "get_object", {"Bucket": urlsplit(bucket).netloc, "Key": "crashes.mp4"}
        )
        uris = [crashing_url, str(tmp_path / "hangs.mp4"), sign_url("absent.png"), sign_url("good.png")]
        files.write_bytes(f"{bucket}/list.csv", pd.DataFrame({"url": uris}).to_csv(index=False).encode())
        settings = zsvc.load_settings("paper", tiny, decode_timeout_s=8)
        with pytest.raises(ZsvcError, match="3 failed of 4 items") as raised:
            zsvc.caption_corpus(sign_url("list.csv"), tmp_path / "run", settings)
    errors = {id.rpartition("/")[2]: message for id, message in read_errors(tmp_path / "run").items()}
    assert "crashed" in errors["crashes.mp4"] and "hung" in errors["hangs.mp4"] and "not found" in errors["absent.png"]
    assert len(count_rows(tmp_path / "run")) == 1
    tables = [pd.read_parquet(path).to_csv() for path in (tmp_path / "run").rglob("*.parquet")]
    all_text = "".join([*tables, (tmp_path / "run/run.json").read_text(), str(raised.value), *capfd.readouterr()])
    assert "good.png" in all_text and "Signature" not in all_text and "zsvc-test-key" not in all_text


def test_a_full_disk_ends_the_job_in_one_line_and_keeps_what_was_written(tiny, tmp_path, monkeypatch):
    def fail_after_first_part(_):
        if any(run.glob("captions/part-*")):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    media = tmp_path / "media"
    run = tmp_path / "run"
    media.mkdir()
    for index in range(12):
        (media / f"{index}.png").write_bytes(make_image(index))
    command = ["caption", str(media), str(run), *make_options(**tiny, batch_size=1, commit_interval_s=0.01)]
    monkeypatch.setattr(os, "fsync", fail_after_first_part)
    with pytest.raises(SystemExit, match=r"^zsvc: cannot write .*: No space left[^\n]*$"):
        main(command)
    assert 0 < len(count_rows(run)) < 12 and not list(run.rglob(".*"))
    wait_until(lambda: not find_descendants(os.getpid(), "(Search)"), timeout_s=60)  # the caller's Ray is left free


def test_gpus_that_cannot_exist_are_refused_and_the_empty_run_is_readable(tiny, tmp_path):
    import ray

    if ray.cluster_resources().get("GPU"):
        pytest.skip("this machine has a GPU")
    (tmp_path / "a.png").write_bytes(make_image(0))
    with pytest.raises(ZsvcError, match="needs a GPU"):
        zsvc.caption_corpus(tmp_path, tmp_path / "run", zsvc.load_settings("paper", tiny, device="cuda"))
    assert list(pd.read_parquet(tmp_path / "run/captions").columns) == schema.CAPTIONS.names
    assert pd.read_parquet(tmp_path / "run/errors").empty


def test_a_model_that_cannot_load_ends_the_job_with_its_reason(tiny, tmp_path):
    (tmp_path / "a.png").write_bytes(make_image(0))
    (tmp_path / "lm").mkdir()
    (tmp_path / "lm/config.json").write_text("{}")
    (tmp_path / "lm/model.safetensors").write_text("damaged")
    settings = zsvc.load_settings("paper", tiny, language_model=str(tmp_path / "lm"))
    with pytest.raises(ZsvcError, match="cannot load the models"):
        zsvc.caption_corpus(tmp_path, tmp_path / "run", settings)
