"""Time and the driver's memory as a corpus grows, and the cost of planning a resume.

python -m benchmarks.scale [--items 2 2000 20000] [--rows 1000000]
"""

import argparse
import json
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pyarrow as pa
from PIL import Image

from benchmarks.usage import CAPTION, measure
from testkit.tiny_models import write_tiny_models
from zsvc import caption_corpus, load_settings, schema
from zsvc.runtime.captioners import fetch_models
from zsvc.store.fingerprint import MediaContent
from zsvc.store.parts import make_part_name
from zsvc.store.writer import open_writer
from zsvc.workflows.caption import PART_ROWS

IMAGE_COUNT = 64


def write_manifest(directory: Path, row_count: int) -> Path:
    indices = pd.Series(range(row_count))
    table = {"id": indices.astype(str).str.zfill(9), "path": (indices % IMAGE_COUNT).astype(str) + ".png"}
    path = directory / f"{row_count}.csv"
    pd.DataFrame({**table, "caption": "a dog runs on the beach"}).to_csv(path, index=False)
    return path


def write_earlier_run(run: Path, manifest: Path, config: Path, done_count: int) -> None:
    settings = load_settings(config=config)
    contents = {}
    for path in manifest.parent.glob("*.png"):
        content = MediaContent([str(path)])
        contents[path.name] = {"uri": str(path), "fingerprint": content.fingerprint, "digest": content.compute_digest()}
    done = pd.read_csv(manifest, dtype=str).sample(done_count, random_state=0)
    with open_writer(str(run)) as writer:
        writer.write_info(input=str(manifest), settings=asdict(settings), models=fetch_models(settings))
        for start in range(0, done_count, PART_ROWS):
            part = done[start : start + PART_ROWS]
            rows = [{"id": row.id, "job_id": "earlier", **contents[row.path]} for row in part.itertuples()]
            writer.write_part("captions", make_part_name(), pa.Table.from_pylist(rows, schema.CAPTIONS))


def plan_job(manifest: str, run: str, config: str) -> None:
    """All that a job does until its workers would start."""
    with mock.patch("zsvc.runtime.stages.add_stages", side_effect=SystemExit):
        caption_corpus(manifest, run, load_settings(config=config))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--items", type=int, nargs="*", default=[2, 2000, 20_000])
    parser.add_argument("--rows", type=int, nargs="*", default=[1_000_000])
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name).resolve()
        config = directory / "tiny.json"
        cheapest = {"preset": "paper", "precision": "float32", "sentences": 1, "max_tokens": 1, "candidates": 4}
        config.write_text(json.dumps({**write_tiny_models(directory), **cheapest}))
        for index, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (IMAGE_COUNT, 64, 64, 3), np.uint8)):
            Image.fromarray(pixels).save(directory / f"{index}.png")

        print(f"{'':42} wall s   CPU s  driver: CPU s  peak MB")
        line = "{:42} {wall_s:6.1f} {cpu_s:7.1f} {own_cpu_s:14.1f} {own_peak_mb:8.0f}"
        for item_count in arguments.items:
            manifest = write_manifest(directory, item_count)
            usage = measure(*CAPTION, manifest, directory / f"run-{item_count}", "--config", config)
            assert f"Captioned {item_count:,} of {item_count:,} items" in usage.output, usage.output
            print(line.format(f"{item_count:,} items", **asdict(usage)), flush=True)
        for row_count in arguments.rows:
            manifest = write_manifest(directory, row_count)
            for done_count in (row_count // 10, row_count - row_count // 100):
                run = directory / f"resume-{row_count}-{done_count}"
                write_earlier_run(run, manifest, config, done_count)
                usage = measure(sys.executable, "-m", __spec__.name, "plan", manifest, run, config)
                assert f"{row_count - done_count:,} items left" in usage.output, usage.output
                print(line.format(f"planning {row_count:,} rows, {done_count:,} done", **asdict(usage)), flush=True)


if __name__ == "__main__":
    plan_job(*sys.argv[2:]) if sys.argv[1:2] == ["plan"] else main()
