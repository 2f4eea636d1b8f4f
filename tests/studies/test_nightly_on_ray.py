"""`zsvc nightly` from media to its exit status, with tiny models."""

import pandas as pd
import pytest
from PIL import Image

from tests.evaluation.corpora import run_command, write_image, write_json


@pytest.mark.slow
def test_a_sweep_is_plotted_a_repeated_night_resumes_and_a_regression_fails(ray_session, tiny, tmp_path, capsys):
    media_directory = tmp_path / "media"
    media_directory.mkdir()
    for number in range(8):
        write_image(media_directory / f"{number}.png", number)
    references = write_json(tmp_path / "references.json", {number: ["a test card"] for number in range(8)})
    output_directory = tmp_path / "out"

    def run_night(name, seeds):
        config = {
            "datasets": {"cards": {"input": str(media_directory), "references": references}},
            "presets": ["paper"],
            "settings": {**tiny, "sentences": 1, "max_tokens": 4, "seed": seeds[0]},
            "sweep": {"seed": seeds},
            "metrics": "rouge_l",
            "tolerances": {"speed": 1},
            "floors": {"rouge_l": 0},  # the models are random
        }
        config_url = write_json(tmp_path / "config.json", config)
        return run_command("nightly", config_url, "--output", output_directory, "--night", name)

    def read_values(metric):
        history = pd.read_parquet(output_directory / "history")
        return history.set_index(["metric", "night", "variant"])["value"][metric].to_dict()

    assert run_night("first", [0, 1]) == 0
    plot_paths = output_directory.glob("plots/first/cards-paper-seed*.png")
    assert [Image.open(path).format for path in plot_paths] == ["PNG", "PNG"]
    parts = sorted(output_directory.glob("runs/first/*/*/captions/*"))
    speeds = read_values("items_per_s")

    # The first night's captions become the references, so any other seed is worse.
    captions = pd.read_parquet(output_directory / "runs/first/cards/paper/captions")
    write_json(tmp_path / "references.json", dict(zip(captions["id"], captions["caption"], strict=True)))
    assert run_night("first", [0, 1]) == 0
    assert sorted(output_directory.glob("runs/first/*/*/captions/*")) == parts
    assert read_values("items_per_s") == speeds and min(speeds.values()) > 0
    assert read_values("rouge_l")["first", "paper"] == 1

    assert "cards, paper: rouge_l regressed" in run_night("second", [1])
    assert "Night second FAILED" in capsys.readouterr().out
    assert "Night second got worse" in (output_directory / "runs/second/cards/paper/report.html").read_text()
