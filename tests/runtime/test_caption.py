"""`zsvc caption` on one machine. Starting a job is slow, so one run is taken through several jobs."""

import ipaddress
import json
import os
import shutil
import signal
import socket
from collections import Counter
from contextlib import suppress
from pathlib import Path
from select import select
from types import SimpleNamespace

import fsspec.config
import pandas as pd
import psutil
import pytest

import zsvc
from testkit.servers import ACCESS_KEY, find_free_port, wait_until
from tests.runtime.jobs import count_rows, make_image, make_options, make_video, read_errors, start_caption_job
from zsvc import schema
from zsvc.errors import ZsvcError

IMAGES = [f"{index:02}.png" for index in range(40)]
ALL_ROWS = Counter([(id, 0) for id in IMAGES] + [("videos/long.mp4", index) for index in range(6)])

# The program, on a disk that hangs halfway through the second part of the captions.
HANGS_MID_WRITE = """
import os, sys, time
from pathlib import Path
from zsvc.cli.main import main

def fsync(descriptor, captions=Path(sys.argv[2], "captions")):
    if any(captions.glob("part-*")) and any(os.path.samefile(descriptor, path) for path in captions.glob(".*")):
        os.ftruncate(descriptor, 100)
        print("Captioned half a part", flush=True)
        time.sleep(600)

os.fsync = fsync
main(["caption", *sys.argv[1:]])
"""


def list_socket_addresses(pid):
    addresses = set()
    for process in [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]:
        with suppress(psutil.Error):
            addresses |= {
                (connection.status, end.ip)
                for connection in process.net_connections()
                for end in (connection.laddr, connection.raddr)
                if end
            }
    return addresses


def has_exited(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


@pytest.fixture(scope="module")
def history(tiny, tmp_path_factory):
    """A job that is killed in mid-write, a second that is interrupted, and a third that finishes."""
    directory = tmp_path_factory.mktemp("history")
    media = directory / "media"
    run = directory / "run"
    (media / "videos").mkdir(parents=True)
    for index, name in enumerate(IMAGES):
        (media / name).write_bytes(make_image(index))
    (media / "videos/long.mp4").write_bytes(make_video(12))
    (media / "00-broken.mp4").write_bytes(b"not a video")
    (directory / "references.json").write_text(json.dumps({"01": ["a test card"]}))
    settings = {**tiny, "segment_by": "window", "segment_s": 2, "commit_interval_s": 0.1, "batch_size": 2}
    settings["max_tokens"] = 6
    command = [media, run, *make_options(**settings)]
    history = SimpleNamespace(directory=directory, media=media, run=run, settings=settings, addresses=set())

    references = ["--references", directory / "references.json"]
    with start_caption_job(directory, *command, *references, program=["-c", HANGS_MID_WRITE]) as job:
        job.wait_until(lambda: "Starting" in job.output)
        with start_caption_job(directory, *command) as second_job:
            history.second_job = second_job.wait(), second_job.output
        job.wait_until(lambda: history.addresses.update(list_socket_addresses(job.pid)) or "half a part" in job.output)
        history.libraries = [mapping.path for mapping in psutil.Process(job.pid).memory_maps()]
        children = psutil.Process(job.pid).children(recursive=True)
        job.process.kill()
        wait_until(lambda: all(map(has_exited, children)))
    history.after_kill = count_rows(run)
    history.parts = {path: path.read_bytes() for path in run.glob("captions/*.parquet")}
    history.partial_files = list(run.glob("captions/.*"))
    history.read_after_kill = pd.read_parquet(run / "captions")

    with start_caption_job(directory, *command) as job:
        job.wait_until(lambda: len(count_rows(run)) > len(history.after_kill))
        children = psutil.Process(job.pid).children(recursive=True)
        os.killpg(job.pid, signal.SIGINT)  # as a terminal does on Ctrl-C
        history.interrupted = job.wait(), job, zsvc.Run.open(run).info, count_rows(run)
        wait_until(lambda: all(map(has_exited, children)))

    with socket.create_server(("127.0.0.1", 0)) as proxy:  # receives any web request that would leave the machine
        url = f"http://127.0.0.1:{proxy.getsockname()[1]}"
        web = {"http_proxy": url, "https_proxy": url, "no_proxy": "127.0.0.1,localhost"}
        with start_caption_job(
            directory, *command, *make_options(batch_size=16, decode_workers=2, model_workers=2), **web
        ) as job:
            history.finished = job.wait(), job
        history.went_online = bool(select([proxy], [], [], 0)[0])
    return history


def test_every_item_is_there_once_after_a_kill_and_an_interruption(history):
    assert history.finished[0] == 0, history.finished[1].output
    assert history.partial_files and len(history.read_after_kill) == len(history.after_kill)
    assert 0 < len(history.after_kill) < len(history.interrupted[3]) < len(ALL_ROWS)
    assert count_rows(history.run) == ALL_ROWS
    assert all(path.read_bytes() == data for path, data in history.parts.items())
    assert list(read_errors(history.run)) == ["00-broken.mp4"]
    assert not list(history.run.rglob(".*"))


def test_the_run_directory_describes_itself(history):
    run = zsvc.Run.open(history.run)
    assert run.info["counts"] == {"expected": 42, "found": 42, "captioned": 41, "failed": 1, "rows": 46}
    assert run.info["status"] == "finished" and run.info["models"]["clip"]["revision"] and run.info["packages"]["ray"]
    assert all(run.info["seconds"][stage] > 0 for stage in ("wall", "read_and_decode", "embed", "search"))
    assert run.settings.batch_size == 16 and run.embeddings().count_rows() == 46
    captions = pd.read_parquet(history.run / "captions")
    assert list(captions.columns) == schema.CAPTIONS.names and captions.caption.str.len().min() > 0
    assert sorted(captions[captions.id == "videos/long.mp4"].start_s) == pytest.approx([0, 2, 4, 6, 8, 10])
    assert zsvc.load_references(run.references_url).get("01.png") == ["a test card"]


def test_the_output_is_progress_and_a_summary_without_rays_messages(history):
    output = history.finished[1].output
    assert "items/s" in output and " left, " in output and "The run holds 41 of 42 items in 46 segments" in output
    new_count = 41 - history.interrupted[2]["counts"]["captioned"]
    assert f"Captioned {new_count} items in this job, 1 failed" in output
    assert history.finished[1].foreign_lines == []


def test_ctrl_c_is_clean(history):
    status, job, info, rows = history.interrupted
    assert status == 130 and "interrupted" in job.output and job.foreign_lines == []
    assert info["status"] == "stopped" and info["counts"]["rows"] == len(rows)


def test_a_second_job_is_refused(history):
    assert history.second_job[0] == 1 and "another job is writing" in history.second_job[1]


def test_embedded_ray_uses_only_loopback_and_writes_nothing_under_home(history):
    assert any(status == psutil.CONN_LISTEN for status, _ in history.addresses)
    assert [ip for _, ip in history.addresses if not ipaddress.ip_address(ip.removeprefix("::ffff:")).is_loopback] == []
    assert not history.went_online
    assert not [path for path in (history.directory / "home").iterdir() if "ray" in path.name]


def test_the_driver_does_not_load_torch(history):
    assert any("_raylet" in path for path in history.libraries) and not any(
        "libtorch" in path for path in history.libraries
    )


@pytest.fixture
def no_ray(monkeypatch):
    monkeypatch.setattr("zsvc.runtime.driver.ray_session", lambda: pytest.fail("Ray was started"))


def test_a_run_is_not_resumed_with_other_settings_input_or_models(history, tmp_path, no_ray):
    def get_error_message(media=history.media, **changes):
        with pytest.raises(ZsvcError) as raised:
            zsvc.caption_corpus(media, history.run, zsvc.load_settings("paper", history.settings, **changes))
        return str(raised.value)

    before = (history.run / "run.json").read_bytes()
    assert "seed was 0, now 1" in get_error_message(seed=1)
    assert "the input was" in get_error_message(history.media / "videos")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("zsvc.workflows.caption.fetch_models", lambda _: {"clip": {"revision": "newer"}})
        assert "clip model's revision" in get_error_message()
    assert (history.run / "run.json").read_bytes() == before


def test_a_complete_run_starts_nothing_and_drops_the_errors_of_deleted_files(history, tmp_path, no_ray):
    shutil.copytree(history.run, tmp_path / "moved")
    broken = (history.media / "00-broken.mp4").rename(tmp_path / "aside")
    try:
        run = zsvc.caption_corpus(
            history.media, tmp_path / "moved", zsvc.load_settings("paper", history.settings, max_pixels=10**6)
        )
    finally:
        broken.rename(history.media / "00-broken.mp4")
    assert count_rows(run.url) == ALL_ROWS and run.info["counts"]["failed"] == 0
    assert list(pd.read_parquet(Path(run.url, "errors")).columns) == schema.ERRORS.names and read_errors(run.url) == {}


@pytest.mark.parametrize(
    ("input", "run", "changes", "reason"),
    [
        ("absent", "run", {}, "absent"),
        ("twice.csv", "run", {}, "(?i)duplicate.*same"),
        ("media", "media", {}, "not a run directory"),
        ("media", "twice.csv/run", {}, "cannot write"),
        ("media", "run", {"clip_model": "media"}, "open_clip_config.json"),
        ("media", "run", {"sentences": 0}, "at least 1"),
        ("media", "run", {"split": "test"}, "no annotation file"),
    ],
)
def test_invalid_arguments_fail_before_ray_starts(tiny, tmp_path, monkeypatch, no_ray, input, run, changes, reason):
    monkeypatch.chdir(tmp_path)
    Path("media").mkdir()
    Path("media/a.png").write_bytes(make_image(0))
    Path("twice.csv").write_text("id,path\nsame,media/a.png\nsame,media/b.png\n")
    with pytest.raises(ZsvcError, match=reason):
        zsvc.caption_corpus(input, run, zsvc.load_settings("paper", tiny, **changes))
    assert sorted(map(str, Path().rglob("*"))) == ["media", "media/a.png", "twice.csv"]


def test_wrong_credentials_fail_before_ray_starts(tiny, tmp_path, bucket, s3_server, monkeypatch, no_ray):
    if not s3_server.checks_secrets:
        pytest.skip("moto accepts any secret: install MinIO")
    monkeypatch.setitem(fsspec.config.conf, "s3", {"key": ACCESS_KEY, "secret": "hunter2-wrong"})
    (tmp_path / "a.png").write_bytes(make_image(0))
    (tmp_path / "list.csv").write_text(f"path\n{bucket}/a.png\n")
    for input, run in (
        (bucket, tmp_path / "run"),
        (tmp_path / "list.csv", tmp_path / "run"),
        (tmp_path, f"{bucket}/run"),
    ):
        with pytest.raises(ZsvcError, match="check the credentials") as raised:
            zsvc.caption_corpus(input, run, zsvc.load_settings("paper", tiny))
        assert "hunter2" not in str(raised.value)


def test_a_bucket_or_a_store_that_is_not_there_fails_before_ray_starts(tiny, tmp_path, s3_server, monkeypatch, no_ray):
    (tmp_path / "a.png").write_bytes(make_image(0))
    with pytest.raises(ZsvcError, match="cannot write s3://no-such-bucket/run"):
        zsvc.caption_corpus(tmp_path, "s3://no-such-bucket/run", zsvc.load_settings("paper", tiny))
    monkeypatch.setitem(fsspec.config.conf, "s3", {"endpoint_url": f"http://127.0.0.1:{find_free_port()}"})
    for input, run in (("s3://silent/clips", tmp_path / "run"), (tmp_path, "s3://silent/run")):
        with pytest.raises(ZsvcError, match=r"s3://silent/.* could not be reached"):
            zsvc.caption_corpus(input, run, zsvc.load_settings("paper", tiny, store_patience_s=0))


def test_the_default_preset_resumes_after_a_kill(tiny, tmp_path):
    media = tmp_path / "media"
    run = tmp_path / "run"
    media.mkdir()
    for index, name in enumerate(IMAGES):
        (media / name).write_bytes(make_image(index))
    (media / "video.mp4").write_bytes(make_video(4))
    command = [media, run, *make_options(**tiny, preset="default", commit_interval_s=0.01, batch_size=1)]
    with start_caption_job(tmp_path, *command, program=["-c", HANGS_MID_WRITE]) as job:
        job.wait_until(lambda: "half a part" in job.output)
    stored_parts = {path: path.read_bytes() for path in run.glob("captions/*.parquet")}
    assert 0 < len(count_rows(run)) <= len(IMAGES)
    with start_caption_job(tmp_path, *command) as job:
        assert job.wait() == 0, job.output
    assert count_rows(run) == Counter((id, 0) for id in [*IMAGES, "video.mp4"])
    assert all(path.read_bytes() == data for path, data in stored_parts.items())


def test_a_temporary_directory_that_ray_cannot_use_is_named(tiny, tmp_path):
    (tmp_path / "a.png").write_bytes(make_image(0))
    with start_caption_job(
        tmp_path, tmp_path / "a.png", tmp_path / "run", *make_options(**tiny), RAY_TMPDIR=__file__
    ) as job:
        assert job.wait() == 1 and "RAY_TMPDIR" in job.output and job.foreign_lines == []
