"""Embedded media and invalid rows reach a run's tables, and the run finds the media again."""

import io
import json
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import zsvc
from zsvc.corpus.run_media import RunMedia

pytestmark = pytest.mark.usefixtures("ray_session")


def make_png(seed):
    buffer = io.BytesIO()
    Image.fromarray(np.random.default_rng(seed).integers(0, 256, (32, 32, 3), np.uint8)).save(buffer, "png")
    return buffer.getvalue()


def read_results(run):
    """id -> (media, metadata)."""
    media = RunMedia(run)
    rows = run.captions().to_table().to_pylist()
    return {row["id"]: (media.resolve(row), json.loads(row["metadata"])) for row in rows}


def test_parquet_files_whose_ids_repeat(tiny, tmp_path):
    (tmp_path / "data").mkdir()
    for seed in range(2):
        table = pa.table({"image": [{"bytes": make_png(seed), "path": "a.png"}], "text": ["noise"], "seed": [seed]})
        pq.write_table(table, tmp_path / f"data/{seed}.parquet")
    run = zsvc.caption_corpus(tmp_path / "data", tmp_path / "run", zsvc.load_settings(**tiny))
    assert read_results(run) == {f"{seed}.parquet/a.png": ([make_png(seed)], {"seed": seed}) for seed in range(2)}
    assert zsvc.load_references(run.references_url).get("1.parquet/a.png") == ["noise"]


def test_a_manifest_inside_a_zip_archive_with_an_invalid_row(tiny, tmp_path):
    with zipfile.ZipFile(tmp_path / "data.zip", "w") as archive:
        archive.writestr("data/m.csv", "id,path,views\nx,a.png,7\ny,,8\n")
        archive.writestr("data/a.png", make_png(0))
    settings = zsvc.load_settings(**tiny, max_failed_share=0.5)
    run = zsvc.caption_corpus(f"zip://data/m.csv::{tmp_path}/data.zip", tmp_path / "run", settings)
    assert read_results(run) == {"x": ([make_png(0)], {"views": 7})}
    assert run.errors().to_table().select(["id", "message"]).to_pylist() == [
        {"id": "y", "message": "row 2: it has no path"}
    ]
