import dataclasses
import json
import subprocess
import sys
from pathlib import Path
from typing import Any, Literal

import fsspec
import pytest
from pydantic import BaseModel

from zsvc import ZsvcError, load_settings
from zsvc.cli.options import load_cli_settings
from zsvc.settings.field import setting
from zsvc.settings.load import build_settings, validate_config
from zsvc.settings.presets import PRESETS
from zsvc.settings.training import CaptionerSettings


@pytest.mark.parametrize(
    ("assignment", "value"),
    [
        ("fps=5e-1", 0.5),
        ("max_bytes=2e9", 2_000_000_000),
        ("seed=010", 10),
        ("prompts=[Image of, 'Yes, a', no]", ("Image of", "Yes, a", "no")),
        ("prompts=Photo: #1 of", ("Photo: #1 of",)),
        ("split=2017", "2017"),
        ("batch_size=null", None),
        ("pixel_aspect=off", False),
        ("segment_by = None", "none"),
    ],
)
def test_a_value_is_read_as_its_setting_needs(assignment, value):
    assert getattr(load_cli_settings(None, None, [assignment]), assignment.partition("=")[0].strip()) == value


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("sentence=3", "Unknown setting 'sentence'. Did you mean 'sentences'"),
        ("sample-top-k=3", "Did you mean 'sample_top_k'"),
        ("config=x", "Unknown setting 'config'"),
        ("preset=papr", "Did you mean 'paper'"),
        ("seed=true", "seed='true'.*integer"),
        ("seed=1.5e0", "seed='1.5e0'.*integer"),
        ("seed=1.2.3e4", "seed='1.2.3e4'.*integer"),
        ("fps=nan", "fps='nan'.*finite"),
        ("fps=100", "fps='100'.*above 0, at most 60"),
        ("decoder=opencv", "decoder='opencv'.*'pyav' or 'decord'"),
        ("prompts=[]", "at least 1"),
        ("prompts=[a", "not YAML"),
        ("sentences", "key=value"),
    ],
)
def test_a_bad_assignment_names_the_key_the_value_and_what_is_allowed(assignment, message):
    with pytest.raises(ZsvcError, match=message):
        load_cli_settings(None, None, [assignment])


def test_python_callers_cannot_pass_true_for_a_number():
    with pytest.raises(ZsvcError, match="seed=True"):
        load_settings(seed=True)


def test_a_rule_between_settings_is_reported_as_a_user_error():
    with pytest.raises(ZsvcError, match=r"^Bad settings: .*batch_size.*micro_batch"):
        build_settings(CaptionerSettings, {"batch_size": "10", "micro_batch": "4"})


def test_every_invalid_value_is_reported_at_once():
    with pytest.raises(ZsvcError, match=r"(?s)(?=.*seed='x')(?=.*fps=0)(?=.*'sed')"):
        load_settings(fps=0, sed=1, seed="x")


class DatasetSection(BaseModel):
    input: str
    split: Literal["train", "test"] = "test"


@dataclasses.dataclass
class ToleranceSection:
    speed: float = setting(0.2, "The allowed slowdown.", le=1)


class NestedConfig(BaseModel):
    datasets: dict[str, DatasetSection] = {}
    tolerances: ToleranceSection | None = None
    sweep: dict[str, list[Any]] = {}


def test_nested_sections_are_coerced_like_settings():
    values = {"datasets": {"a": {"input": Path("x"), "split": "TRAIN"}}, "tolerances": {"speed": "5e-1"}}
    config = validate_config(NestedConfig, {**values, "sweep": {"split": ["", "None"]}}, "n.yaml")
    assert config.datasets == {"a": DatasetSection(input="x", split="train")}
    assert config.tolerances == ToleranceSection(0.5)
    assert config.sweep == {"split": ["", "None"]}


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"datasets": {"a": {"input": "x", "splt": "test"}}}, "setting 'datasets.a.splt'. Did you mean 'split'"),
        ({"datasets": {"a": {}}}, "Missing setting 'datasets.a.input'"),
        ({"tolerances": {"sped": 1}}, "setting 'tolerances.sped'. Did you mean 'speed'"),
        ({"tolerances": {"speed": 2}}, "tolerances.speed=2: .* Allowed: at most 1. The allowed slowdown"),
        ({"tolerances": {"speed": True}}, "tolerances.speed=True"),
    ],
)
def test_an_error_in_a_nested_section_names_the_file_and_the_path(values, message):
    with pytest.raises(ZsvcError, match=f"^Bad configuration in n.yaml:\n.*{message}"):
        validate_config(NestedConfig, values, "n.yaml")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("c.yaml", "\ufeffpreset: Released\r\nseed: 3  # why\r\nsentences: 5\r\n"),
        ("c.json", '{\n\t"preset": "released", "seed": 3.0, "sentences": 5}'),
    ],
)
def test_set_beats_the_file_which_beats_the_preset(name, text):
    fsspec.filesystem("memory").pipe(name, text.encode())
    assert load_cli_settings(None, f"memory://{name}", ["sentences=7"]) == load_settings(
        "released", seed=3, sentences=7
    )
    assert load_cli_settings("paper", f"memory://{name}", None) == load_settings("paper", seed=3, sentences=5)


@pytest.mark.parametrize(
    ("text", "message"),
    [("seed: 1\nseed: 2", "'seed' is given twice"), ("seed=1", "key: value"), ("seed: 1\n  fps: 2", "line 2")],
)
def test_a_bad_file_names_the_cause(tmp_path, text, message):
    with pytest.raises(ZsvcError, match="does not exist"):
        load_settings(config=tmp_path / "c.yaml")
    (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(ZsvcError, match=message):
        load_settings(config=tmp_path / "c.yaml")


@pytest.mark.parametrize("preset", PRESETS)
def test_settings_survive_json(preset):
    settings = load_settings(preset, split="test", prompts=["é", ""])
    stored = json.loads(json.dumps(dataclasses.asdict(settings)))
    assert load_settings(**stored) == load_settings(config=stored) == settings


def test_loading_imports_nothing_heavy():
    code = "import sys, zsvc; zsvc.load_settings(seed=1); print({'torch', 'ray', 'pyarrow'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_a_validation_error_has_no_credentials():
    with pytest.raises(ZsvcError, match=r"s3://bucket/n\.yaml") as error:
        validate_config(NestedConfig, {"sweep": "s3://user:hunter2@bucket/x"}, "s3://user:hunter2@bucket/n.yaml")
    assert "hunter2" not in str(error.value)
