"""`zsvc features` follows its input's content as a caption run does."""

from types import SimpleNamespace

import numpy as np
import pyarrow.parquet as pq
import pytest

import zsvc
from tests.runtime.simulation import Simulation
from zsvc.errors import ZsvcError
from zsvc.training.features.readers import FeatureKey, open_features
from zsvc.workflows import features


@pytest.fixture
def simulation(tmp_path, monkeypatch):
    def embed_grids(_, items, __):
        return [
            SimpleNamespace(pool_grid=lambda _, pixels=pixels: pixels[None, :1].astype("f2")) for pixels, _ in items
        ]

    monkeypatch.setattr(features, "load_encoder", lambda *_: None)
    monkeypatch.setattr(features, "embed_grids", embed_grids)
    return Simulation(tmp_path / "features", monkeypatch)


def test_changed_items_are_extracted_again_and_another_inputs_are_left_alone(simulation, tiny, tmp_path):
    def extract(input_name, contents):
        directory = tmp_path / input_name
        directory.mkdir(exist_ok=True)
        for name, text in contents.items():
            (directory / name).write_text(text)
        return zsvc.extract_features(directory, simulation.run_url, clip_model=tiny["clip_model"], detector=None)

    def read_initial(id):
        return chr(int(np.ravel(open_features(simulation.run_url).read(FeatureKey(id)).grid)[0]))

    extract("train", {"a.mp4": "a 1", "b.mp4": "b 2", "c.mp4": "c 1"})
    result = extract("val", {"v.mp4": "v 1", "a.mp4": "a 1"})
    assert (result.items, result.new, result.missing) == (4, 1, [])

    (tmp_path / "train/c.mp4").unlink()
    result = extract("train", {"a.mp4": "a 1", "b.mp4": "Changed 1"})
    assert (result.items, result.new, result.missing) == (4, 1, ["c.mp4"])
    assert [read_initial(f"{name}.mp4") for name in "abcv"] == ["a", "C", "c", "v"]
    assert sum(pq.read_metadata(path).num_rows for path in tmp_path.glob("features/part-*")) == 4

    with pytest.raises(ZsvcError, match=r"duplicate id 'b\.mp4'.*another input"):
        extract("val", {"b.mp4": "other 1"})
    assert read_initial("b.mp4") == "C"
