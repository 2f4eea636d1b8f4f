import datasets
import pytest


@pytest.fixture
def load_dataset(tmp_path, monkeypatch):
    """Loads an export with `datasets`. Videos stay encoded, since decoding them needs torchcodec."""
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)

    def load_splits(directory):
        splits = datasets.load_dataset(str(directory), cache_dir=str(tmp_path / "datasets-cache"))
        for name, feature in next(iter(splits.values())).features.items():
            if isinstance(feature, datasets.Video):
                splits = splits.cast_column(name, datasets.Video(decode=False))
        return splits

    return load_splits


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"
