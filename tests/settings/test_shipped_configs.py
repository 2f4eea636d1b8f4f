"""The configuration files in jobs/."""

import pytest
import yaml

from testkit.servers import ROOT
from zsvc import Settings
from zsvc.settings.load import build_settings, read_config
from zsvc.settings.training import CaptionerSettings

KIND_BY_NAME = {
    "coco": Settings,
    "msrvtt": Settings,
    "msvd": Settings,
    "train_coco": CaptionerSettings,
    "train_flickr8k": CaptionerSettings,
}


@pytest.mark.parametrize("name", KIND_BY_NAME)
def test_every_value_of_a_file_reaches_the_settings(name):
    path = ROOT / f"jobs/{name}.yaml"
    settings = build_settings(KIND_BY_NAME[name], read_config(path))
    expected = yaml.safe_load(path.read_text())
    assert {key: getattr(settings, key) for key in expected} == expected
    assert settings != KIND_BY_NAME[name]()
