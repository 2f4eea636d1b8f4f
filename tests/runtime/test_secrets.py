"""Every command on signed URLs: no output and no log may hold the signature or the password."""

import json
import tarfile

import pyarrow.parquet as pq
import pytest

from testkit.servers import serve_files
from tests.runtime.jobs import make_image, make_options, make_video
from zsvc.cli.main import main

pytestmark = pytest.mark.usefixtures("ray_session")

SECRET = "HUNTER2HUNTER2"
CAPTIONS = ["a dog in a car", "a cat on a bed", "a dog on a bed", "a man in a boat"]
TRAINING = {"width": 8, "heads": 2, "head_width": 4, "layers": 1, "feed_forward": 8, "memory_slots": 2, "min_count": 1}


def read_all_text(path):
    """A file's bytes, and its values where they are compressed."""
    text = path.read_bytes().decode("latin-1")
    if path.suffix == ".parquet":
        table = pq.ParquetFile(path).read()
        text += f"{table.to_pylist()} {table.schema.metadata}"
    return text


def make_set_options(**settings):
    return make_options(**settings)[2:]  # without a preset


def test_no_command_stores_or_logs_a_secret(tiny, tmp_path, capfd):
    def run_command(*arguments, may_fail=False):
        with pytest.raises(SystemExit) as raised:
            main(["--verbose", *map(str, arguments)])
        assert may_fail or raised.value.code == 0, (arguments, raised.value.code)
        printed = str(raised.value.code) + "".join(capfd.readouterr())
        assert SECRET not in printed, arguments
        return printed

    media = tmp_path / "media"
    output = tmp_path / "output"
    media.mkdir()
    for index in range(3):
        (media / f"{index}.png").write_bytes(make_image(index))
    (media / "video.mp4").write_bytes(make_video(2))
    with serve_files(media) as server:
        with_password = server.url.replace("://", f"://user:{SECRET}@")
        urls = [
            f"{server.url}/get?id=0.png&X-Amz-Signature={SECRET}",
            f"{server.url}/get?id=1.png&unheard_of={SECRET}",
            f"{with_password}/2.png?sig={SECRET}",
            f"{server.url}/video.mp4?token={SECRET}",
            f"{server.url}/absent.png?sig={SECRET}",
        ]
        server.signature = SECRET
        manifest = media / "list.csv"
        rows = [f"{url},{CAPTIONS[index % 4]},{url}" for index, url in enumerate(urls)]
        manifest.write_text("\n".join(["url,caption,origin_page", *rows]))
        signed_manifest = f"{with_password}/list.csv?sig={SECRET}"
        encoder = make_set_options(clip_model=tiny["clip_model"])
        judge = f"clip={tiny['clip_model']}"
        run = output / "run"

        run_command("bank", signed_manifest, output / "bank", *encoder)
        run_command("pack", signed_manifest, output / "shards", "--references", signed_manifest, may_fail=True)
        run_command("caption", manifest, run, "--references", signed_manifest, *make_options(**tiny, max_tokens=3))
        metrics = ["--metrics", "clip_score,vocabulary", "--judge", judge]
        printed = run_command("evaluate", run, "--references", signed_manifest, "--media", signed_manifest, *metrics)
        assert "could not read" not in printed
        run_command("report", run)
        for name in ("parquet", "webdataset"):
            run_command("export", run, output / name, "--format", name)
        run_command("splits", signed_manifest, output / "splits", "--test-share", 0.5)
        run_command("features", signed_manifest, output / "features", *encoder, *make_set_options(detector=None))
        training = make_set_options(
            **TRAINING, epochs=1, batch_size=2, micro_batch=2, validation_share=0.3, skip_missing=True
        )
        run_command("train", "captioner", output / "features", signed_manifest, output / "model", *training)
        sets_options = ["--references", signed_manifest, "--judge", tiny["clip_model"], *make_options(**tiny)]
        run_command("sets", signed_manifest, output / "sets", *sets_options, may_fail=True)
        nightly = {
            "datasets": {"signed": {"input": signed_manifest, "references": signed_manifest}},
            "presets": ["paper"],
            "settings": {**tiny, "max_tokens": 3},
            "metrics": ["vocabulary"],
        }
        (media / "nightly.json").write_text(json.dumps(nightly))
        run_command("nightly", f"{server.url}/nightly.json?sig={SECRET}", "--output", output / "nightly", may_fail=True)

    paths = [path for path in output.rglob("*") if path.is_file()]
    assert [path for path in paths if SECRET in read_all_text(path) + str(path)] == []
    written = {path.relative_to(output).parts[0] for path in paths}
    assert written >= {"bank", "shards", "run", "parquet", "webdataset", "splits", "features", "model", "nightly"}
    exported = set()
    for path in (output / "webdataset").rglob("*.tar"):
        with tarfile.open(path) as shard:
            exported |= {shard.extractfile(member).read() for member in shard}
    assert exported >= {make_image(index) for index in range(3)}
