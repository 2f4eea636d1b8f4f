"""The formats that hold media. One test cuts clips on Ray; the others cut them with the same code in threads."""

import io
import json
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import av
import numpy as np
import pytest
import webdataset
from PIL import Image

from testkit.stored_runs import COLOURS, make_image_row, make_row, write_run, write_video
from zsvc import ZsvcError, export_captions, write_report
from zsvc.corpus import join_uris, read_shard
from zsvc.corpus.shards import make_sample, write_shard
from zsvc.export import shards
from zsvc.export.media import map_in_threads
from zsvc.store import files
from zsvc.store.fingerprint import compute_digest
from zsvc.workflows import export

GONE = "its media is gone or does not decode"
CHANGED = "its media has changed since it was captioned"


@pytest.fixture
def cut_in_threads(monkeypatch):
    monkeypatch.setattr(export, "_map_on_ray", map_in_threads)


def make_segment_rows(video):
    """One row for each of the three colours of a default video."""
    rows = []
    for index in range(3):
        times = {"start_s": index, "end_s": index + 1, "keyframe_times_s": [index + 0.5]}
        rows.append(make_row(Path(video).name, f"Part {index}.", uri=video, segment=index, **times))
    return rows


def check_clip(file, colour):
    with av.open(file) as container:
        frames = np.array([frame.to_ndarray(format="rgb24") for frame in container.decode()])
        assert container.duration / av.time_base == pytest.approx(1, abs=0.01)
    assert frames.shape == (10, 64, 96, 3)
    assert np.abs(frames - np.array(colour)).max() < 10


def read_samples(directory):
    paths = sorted(map(str, directory.glob("shards/*.tar")))
    return [
        sample | {"json": json.loads(sample["json"])} for sample in webdataset.WebDataset(paths, shardshuffle=False)
    ]


def test_ray_cuts_a_videofolder_that_datasets_loads(ray_session, tmp_path, out, load_dataset):
    whole = write_video(tmp_path / "whole.mkv")
    rows = [*make_segment_rows(write_video(tmp_path / "long.mp4")), make_row("whole.mkv", uri=whole)]
    rows += [make_row("gone.mp4", start_s=1.0), make_image_row("a.jpg")]
    result = export_captions(write_run(tmp_path / "run", rows), out, "videofolder")
    assert result.removed == {"an image, which has no times": 1, GONE: 1}
    *segments, last = load_dataset(out)["train"]
    for index, (record, colour) in enumerate(zip(segments, COLOURS, strict=True)):
        check_clip(record["video"]["path"], colour)
        assert record["caption"] == f"Part {index}."
        assert (record["source_start_s"], record["keyframe_times_s"]) == (index, [0.5])
    assert Path(last["video"]["path"]).read_bytes() == Path(whole).read_bytes()
    assert {path.name for path in out.iterdir()} == {".zsvc-export.json", "README.md", "train"}


@pytest.mark.parametrize("format_name", ["videofolder", "webdataset"])
def test_splits_of_clips_load(cut_in_threads, tmp_path, out, load_dataset, format_name):
    rows = []
    for index in range(8):
        frames = [np.full((16, 16, 3), 30 * index, np.uint8)] * 30
        rows += make_segment_rows(write_video(tmp_path / f"{index}.mp4", frames))[:2]
    rows = [row | {"metadata": json.dumps({"video_id": row["id"]})} for row in rows]
    result = export_captions(write_run(tmp_path / "run", rows), out, format_name, splits={"test": 0.5})
    assert load_dataset(out).num_rows == result.splits
    assert min(result.splits.values()) > 0


def test_an_interrupted_export_cuts_only_the_remaining_clips(tmp_path, out, monkeypatch, load_dataset):
    run = write_run(tmp_path / "run", make_segment_rows(write_video(tmp_path / "long.mp4")))
    cut_segments = []

    def cut_two_clips(create_function, rows):
        cut_clip = create_function()
        for row in rows:
            if len(cut_segments) == 2:
                raise KeyboardInterrupt
            cut_segments.append(row["segment"])
            yield cut_clip(row)

    monkeypatch.setattr(export, "_map_on_ray", cut_two_clips)
    with pytest.raises(KeyboardInterrupt):
        export_captions(run, out, "videofolder")
    cut_segments.clear()
    export_captions(run, out, "videofolder")
    assert cut_segments == [2]
    for record, colour in zip(load_dataset(out)["train"], COLOURS, strict=True):
        check_clip(record["video"]["path"], colour)


def test_clips_in_a_bucket_are_not_read_back_for_their_digests(cut_in_threads, tmp_path, bucket, flaky_store):
    rows = make_segment_rows(write_video(tmp_path / "long.mp4"))
    rows.append(make_row("whole.mp4", uri=write_video(tmp_path / "whole.mp4")))
    export_captions(write_run(tmp_path / "run", rows), f"{bucket}/out", "videofolder")
    assert [path for method, path in flaky_store.served if method == "GET" and path.endswith(".mp4")] == []
    recorded = json.loads(files.read_bytes(f"{bucket}/out/.zsvc-export.json"))["files"]
    assert sum(name.endswith(".mp4") for name in recorded) == 4
    assert recorded == {name: [compute_digest(f"{bucket}/out/{name}")] for name in recorded}


def test_a_video_that_datasets_does_not_recognize_is_encoded(cut_in_threads, tmp_path, out, load_dataset):
    (tmp_path / "frames").mkdir()
    for index in range(10):
        Image.new("RGB", (96, 64), COLOURS[0]).save(tmp_path / f"frames/{index}.png")
    video = write_video(tmp_path / "a.ts", [np.full((64, 96, 3), COLOURS[0], np.uint8)] * 10)
    rows = [make_row("a.ts", uri=video, end_s=1.0), make_row("frames", uri=str(tmp_path / "frames"), end_s=1.0)]
    export_captions(write_run(tmp_path / "run", rows, settings={"frame_directory_fps": 10}), out, "videofolder")
    first, second = load_dataset(out)["train"]
    check_clip(first["video"]["path"], COLOURS[0])
    check_clip(second["video"]["path"], COLOURS[0])


def test_webdataset_pairs_each_caption_with_its_media(tmp_path, out, monkeypatch):
    monkeypatch.setattr(shards, "SHARD_SAMPLES", 2)
    video = write_video(tmp_path / "my.clip#1.mp4")
    image = tmp_path / "a.png"
    Image.new("RGB", (8, 8), "red").save(image)
    write_shard(str(tmp_path / "in.tar"), [make_sample("packed", ["a.png"], [image.read_bytes()])])
    rows = [
        make_row("my.clip#1.mp4", "Whole.", uri=video),
        make_row("gone.mp4"),
        make_image_row("set", "Two.", uri=join_uris([str(image)] * 2)),
        make_image_row("packed", "Café.", uri=next(read_shard(str(tmp_path / "in.tar"))).uri),
    ]
    result = export_captions(write_run(tmp_path / "run", rows), out, "webdataset")
    assert (result.rows, result.removed) == (3, {GONE: 1})
    whole, image_set, packed = read_samples(out)
    assert (whole["mp4"], whole["txt"], whole["json"]["id"]) == (Path(video).read_bytes(), b"Whole.", "my.clip#1.mp4")
    assert image_set["0.png"] == image_set["1.png"] == packed["png"] == image.read_bytes()
    assert packed["txt"].decode() == "Café."
    assert packed["__url__"].endswith("00001.tar")


def test_webdataset_has_a_clip_for_each_segment(cut_in_threads, tmp_path, out):
    rows = make_segment_rows(write_video(tmp_path / "long.mp4"))
    export_captions(write_run(tmp_path / "run", rows), out, "webdataset")
    for index, (sample, colour) in enumerate(zip(read_samples(out), COLOURS, strict=True)):
        check_clip(io.BytesIO(sample["mp4"]), colour)
        assert (sample["txt"].decode(), sample["json"]["source_start_s"]) == (f"Part {index}.", index)
    items = read_shard(str(out / "shards/00000.tar"))
    assert [(item.id, item.start_s) for item in items] == [(f"long.mp4{suffix}", None) for suffix in ("", "#1", "#2")]


@pytest.mark.parametrize("jpeg_count", [2, 7], ids=["within the inferred samples", "after them"])
def test_datasets_loads_a_webdataset_of_mixed_formats(tmp_path, out, load_dataset, jpeg_count):
    Image.new("RGB", (8, 8), "red").save(tmp_path / "a.jpg")
    Image.new("RGB", (8, 8), "blue").save(tmp_path / "no-extension", "PNG")
    video = write_video(tmp_path / "a.mp4")
    rows = [make_image_row(str(index), uri=str(tmp_path / "a.jpg")) for index in range(jpeg_count)]
    rows += [make_image_row("blue", uri=str(tmp_path / "no-extension")), make_row("a.mp4", uri=video)]
    export_captions(write_run(tmp_path / "run", rows), out, "webdataset")
    *jpegs, png, mp4 = load_dataset(out)["train"]
    assert [record["jpg"].size for record in jpegs] == [(8, 8)] * jpeg_count
    assert png["png"].getpixel((0, 0)) == (0, 0, 255)
    assert mp4["mp4"]["bytes"] == Path(video).read_bytes()


def test_webdataset_without_any_media_is_an_error(tmp_path, out):
    with pytest.raises(ZsvcError, match="media is gone"):
        export_captions(write_run(tmp_path / "run", [make_row("a.mp4"), make_image_row("a.jpg")]), out, "webdataset")
    assert not out.exists()


@pytest.mark.parametrize("format_name", ["videofolder", "webdataset"])
def test_media_that_differs_from_what_was_captioned_is_never_used(cut_in_threads, tmp_path, out, format_name):
    whole, long, touched = (write_video(tmp_path / name) for name in ("whole.mp4", "long.mp4", "touched.mp4"))
    rows = [make_row("whole.mp4", uri=whole), *make_segment_rows(long), make_row("touched.mp4", uri=touched)]
    run = write_run(tmp_path / "run", rows)
    for path in whole, long:
        write_video(path, [np.zeros((64, 96, 3), np.uint8)] * 30)
    Path(touched).touch()
    result = export_captions(run, out, format_name)
    assert (result.rows, result.removed) == (1, {CHANGED: 4})
    page = Path(write_report(run)).read_text()
    assert page.count("has changed since it was captioned") == 4
    assert page.count("data:image/webp") == 2


class SignedUrlHandler(SimpleHTTPRequestHandler):
    def send_head(self):
        return super().send_head() if self.path.endswith("Signature=hunter2") else self.send_error(403)

    def log_message(self, *_):
        pass


@pytest.fixture
def server_url(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SignedUrlHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_media_behind_a_signed_url_is_exported_without_the_signature(cut_in_threads, tmp_path, out, server_url):
    video = write_video(tmp_path / "a.mp4")
    signed_url = f"{server_url}/a.mp4?X-Amz-Signature=hunter2"
    manifest = tmp_path / "manifest.csv"
    manifest.write_text(f"id,path\na.mp4,{signed_url}\n")
    content = {"uri": join_uris([signed_url]), "digest": compute_digest(video), "fingerprint": None}
    rows = [row | content for row in make_segment_rows(video)]
    run = write_run(tmp_path / "run", rows, input=str(manifest), has_redacted_uris=True)
    export_captions(run, out, "webdataset")
    check_clip(io.BytesIO(read_samples(out)[1]["mp4"]), COLOURS[1])
    report = Path(write_report(run, out / "report.html"))
    assert report.read_text().count("data:image/webp") == 3
    assert not any(b"hunter2" in path.read_bytes() for path in out.rglob("*") if path.is_file())

    moved_manifest = manifest.copy(tmp_path / "moved.csv")
    manifest.write_text(f"id,path\na.mp4,{server_url}/a.mp4?X-Amz-Signature=expired\n")
    with pytest.raises(ZsvcError, match="access denied"):
        export_captions(run, tmp_path / "other", "webdataset")
    assert export_captions(run, tmp_path / "other", "webdataset", input=moved_manifest).rows == 3
