"""The pools that a GPU gets, on a Ray that is told that it has one. The model itself runs on the CPU."""

from dataclasses import replace

import zsvc
from tests.runtime.jobs import count_rows, make_image
from zsvc.runtime import driver
from zsvc.runtime.resources import plan_pools


def test_ray_schedules_the_pools_planned_for_a_gpu(tiny, tmp_path, monkeypatch):
    def plan_with_cpu_device(*arguments):
        plan = plan_pools(*arguments)
        assert plan.device == "cuda" and plan.model_resources["num_gpus"] == 0.5 and plan.bundle_size > 1
        return replace(plan, device="cpu")

    monkeypatch.setenv("RAY_OVERRIDE_RESOURCES", '{"GPU": 1, "CPU": 2}')
    monkeypatch.setattr(driver, "plan_pools", plan_with_cpu_device)
    for index in range(50):
        (tmp_path / f"{index}.png").write_bytes(make_image(index))
    zsvc.caption_corpus(tmp_path, tmp_path / "run", zsvc.load_settings("paper", tiny, max_tokens=2, model_workers=2))
    assert count_rows(tmp_path / "run") == {(f"{index}.png", 0): 1 for index in range(50)}
