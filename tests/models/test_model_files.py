import pytest
import torch

from zsvc import ZsvcError
from zsvc.models.cache import load_or_compute
from zsvc.models.catalog import fetch_language_files


def test_a_missing_model_is_a_clear_error(tmp_path):
    with pytest.raises(ZsvcError, match="has no config"):
        fetch_language_files(str(tmp_path))
    with pytest.raises(ZsvcError, match="could not be fetched"):
        fetch_language_files(str(tmp_path / "mistyped"))


def test_a_cached_tensor_is_computed_once_and_again_if_corrupt(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    values = iter(torch.arange(9.0))

    def load_value(*inputs):
        return load_or_compute("weights", inputs, lambda: next(values).clone()).item()

    assert [load_value("a"), load_value("a"), load_value("b")] == [0, 0, 1]
    for path in (tmp_path / "zsvc").iterdir():
        path.write_bytes(b"truncated")
    assert [load_value("a"), load_value("a")] == [2, 2]
