"""What the soak and partition benchmarks share: a store that can be killed, a generated input, and the run's check."""

import json
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from testkit.servers import ACCESS_KEY, MINIO, SECRET_KEY, wait_until
from testkit.tiny_models import write_tiny_models
from testkit.videos import encode_image, encode_video
from zsvc import Run
from zsvc.corpus.shards import write_shard
from zsvc.store import files
from zsvc.store.fingerprint import compute_digest

BUCKET = "s3://benchmark"
SEGMENT_S = 2
SHARD_ITEM_COUNT = 10
_DISABLED_FEATURES = dict.fromkeys(["MINIO_UPDATE", "MINIO_BROWSER", "MINIO_CALLHOME_ENABLE"], "off")


class Store:
    """MinIO with the bucket BUCKET. This process and its later children use it for s3:// URLs."""

    def __init__(self, directory: Path, host: str, port: int) -> None:
        if not MINIO:
            sys.exit("This benchmark needs `minio` on PATH, as from conda-forge's minio-server.")
        (directory / "data" / BUCKET.removeprefix("s3://")).mkdir(parents=True)
        self._command = [MINIO, "server", directory / "data", "-S", directory / "certs", "--address", f"{host}:{port}"]
        for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_S3"))]:
            del os.environ[name]
        os.environ.update(
            AWS_ENDPOINT_URL=f"http://{host}:{port}",
            AWS_ACCESS_KEY_ID=ACCESS_KEY,
            AWS_SECRET_ACCESS_KEY=SECRET_KEY,
            AWS_DEFAULT_REGION="us-east-1",
            AWS_EC2_METADATA_DISABLED="true",
        )

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()

    def start(self) -> None:
        credentials = {"MINIO_ROOT_USER": ACCESS_KEY, "MINIO_ROOT_PASSWORD": SECRET_KEY}
        environment = {**os.environ, **_DISABLED_FEATURES, **credentials}
        self._process = subprocess.Popen(
            self._command, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )
        wait_until(lambda: files.exists(BUCKET))

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()


class ExpectedItem(NamedTuple):
    digest: str
    segment_count: int  # 0 for a file that must fail


def write_config(directory: Path, **settings: object) -> Path:
    """The default preset with tiny random models."""
    path = directory / "config.json"
    values = {"segment_by": "window", "segment_s": SEGMENT_S, "sentences": 2, "generations": 1, "max_tokens": 6}
    path.write_text(json.dumps({**write_tiny_models(directory), **values, **settings}))
    return path


def write_input(url: str, item_count: int, seed: int) -> dict[str, ExpectedItem]:
    """Images, videos of up to 4 segments and a few damaged files. Half are in shards. Returns them by id."""
    generator = np.random.default_rng(seed)

    def make_frame() -> np.ndarray:
        return generator.integers(0, 256, (8, 8, 3), np.uint8).repeat(8, axis=0).repeat(8, axis=1)

    expected = {}
    samples = []
    for index in range(item_count):
        segment_count = 1
        suffix = generator.choice(["png", "mp4"])
        if index % 25 == 24:
            segment_count = 0
            content = generator.bytes(100)
        elif suffix == "png":
            content = encode_image(make_frame())
        else:
            segment_count = int(generator.integers(1, 5))
            content = encode_video([make_frame() for _ in range(3 * SEGMENT_S * segment_count)], rate=3)
        if index % 2:
            id = f"member-{index}"
            samples.append((id, {suffix: content}))
        else:
            id = f"file-{index}.{suffix}"
            files.write_bytes(f"{url}/{id}", content)
        expected[id] = ExpectedItem(compute_digest(content), segment_count)
    for start in range(0, len(samples), SHARD_ITEM_COUNT):
        write_shard(f"{url}/shard-{start}.tar", samples[start : start + SHARD_ITEM_COUNT])
    return expected


def check_stored_items(url: str, expected: dict[str, ExpectedItem]) -> set[str]:
    """The captioned ids. Each must have every segment once, made from its own media, and with an embedding."""
    run = Run.find(url)
    if run is None:
        return set()
    rows = run.captions().to_table(["id", "segment", "digest"]).to_pylist()
    ids = {row["id"] for row in rows}
    keys = Counter((row["id"], row["segment"]) for row in rows)
    expected_keys = Counter((id, segment) for id in ids for segment in range(expected[id].segment_count))
    assert keys == expected_keys, f"extra rows: {keys - expected_keys}; absent rows: {expected_keys - keys}"
    assert all(row["digest"] == expected[row["id"]].digest for row in rows), "a row has another item's digest"
    embedding_rows = run.embeddings().to_table(["id", "segment"]).to_pylist()
    assert Counter((row["id"], row["segment"]) for row in embedding_rows) == keys, "the embeddings differ"
    return ids


def check_finished_run(url: str, expected: dict[str, ExpectedItem]) -> None:
    """Every item is in the run exactly once: with captions, or as an error if it is damaged."""
    damaged_ids = {id for id, item in expected.items() if not item.segment_count}
    absent_ids = expected.keys() - damaged_ids - check_stored_items(url, expected)
    run = Run.open(url)
    errors = run.errors().to_table().to_pylist()
    assert not absent_ids, f"no captions for {sorted(absent_ids)}; errors: {errors}"
    assert Counter(row["id"] for row in errors) == Counter(damaged_ids), f"unexpected errors: {errors}"
    assert run.list_parts("embeddings") == run.list_parts("captions")
    assert run.info["status"] == "finished"
    counts = run.info["counts"]
    assert (counts["found"], counts["failed"]) == (len(expected), len(damaged_ids)), counts
