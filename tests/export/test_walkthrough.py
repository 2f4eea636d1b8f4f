"""Runs every command and the Python of docs/walkthrough.md on the corpus that the page describes."""

import json
import re
import shlex
from pathlib import Path

import av
import datasets
import numpy as np
import pytest
import skimage.data
from PIL import Image

from testkit.servers import ROOT
from testkit.stored_runs import write_video
from zsvc import Run
from zsvc.cli.main import main
from zsvc.settings.presets import PRESETS

PAGE = (ROOT / "docs/walkthrough.md").read_text()
SHOT_FRAMES = 40


def read_blocks(languages):
    return "".join(re.findall(rf"```(?:{languages})\n(.*?)```", PAGE, re.S))


def make_shot(photograph, size=(160, 120)):
    """Four seconds of a slow pan."""
    windows = [Image.fromarray(photograph[:288, index : index + 384]) for index in range(SHOT_FRAMES)]
    return [np.asarray(window.resize(size)) for window in windows]


def write_corpus(directory):
    for name in "talks", "pets", "ads":
        (directory / name).mkdir(parents=True)
    (directory / "manifest.csv").write_text(read_blocks("csv"))
    write_video(directory / "talks/keynote.mp4", make_shot(skimage.data.astronaut()) + make_shot(skimage.data.coffee()))
    write_video(directory / "pets/cat.mkv", make_shot(skimage.data.cat()))
    write_video(directory / "pets/cat (small copy).mp4", make_shot(skimage.data.cat(), (80, 60)), crf=36)
    write_video(directory / "ads/rocket.mp4", make_shot(skimage.data.rocket()))
    write_video(directory / "black.mp4", [np.zeros((120, 160, 3), np.uint8)] * SHOT_FRAMES)
    (directory / "broken.mp4").write_text("not a video")


def test_the_walkthrough_ends_with_a_clean_dataset(ray_session, tiny, tmp_path, monkeypatch, load_dataset):
    write_corpus(tmp_path / "corpus")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(PRESETS, "default", {**PRESETS["default"], **tiny})
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets-cache")
    commands = re.findall(r"^(?:\$ )?zsvc (.*)", read_blocks("console|sh").replace("\\\n", " "), re.M)
    for command in commands:
        # Random models are confident of nothing, and give nearly equal embeddings to different clips.
        command = re.sub(r"confidence >= [\d.]+", "coalesce(confidence, 0) >= 0", command)
        command = command.replace("--drop-duplicates", "--duplicate-threshold 1")
        with pytest.raises(SystemExit, match=r"^0$"):
            main(shlex.split(command))
    exec(read_blocks("python"), {})

    assert Run.open("runs/corpus").errors().to_table()["id"].to_pylist() == ["broken.mp4"]
    (duplicate,) = map(json.loads, Path("dataset/duplicates.jsonl").read_text().splitlines())
    assert (duplicate["id"], duplicate["duplicate_of"]) == ("pets/cat (small copy).mp4", "pets/cat.mkv")
    records = [record for split in load_dataset("dataset").values() for record in split]
    assert sorted((record["id"], record["segment"], record["licence"], record["views"]) for record in records) == [
        ("pets/cat.mkv", 0, "CC0", 87),
        ("talks/keynote.mp4", 0, "CC-BY", 1200),
        ("talks/keynote.mp4", 1, "CC-BY", 1200),
    ]
    for record in records:
        with av.open(record["video"]["path"]) as container:
            frames = np.array([frame.to_ndarray(format="gray") for frame in container.decode()], float)
        assert len(frames) == SHOT_FRAMES
        assert np.abs(np.diff(frames, axis=0)).mean(axis=(1, 2)).max() < 15  # no frame of another shot
