"""`zsvc caption --dry-run`. Only the last test starts Ray."""

from collections import Counter
from contextlib import nullcontext

import pytest

from tests.runtime.jobs import make_image, make_options
from zsvc import Settings, ZsvcError
from zsvc.cli.main import main
from zsvc.corpus.shards import write_shard
from zsvc.runtime.nodes import Node
from zsvc.runtime.resources import plan_pools
from zsvc.runtime.sample import Cost, Measurement
from zsvc.workflows import dry_run
from zsvc.workflows.dry_run import JobEstimate, estimate_job, extrapolate_sample

SETTINGS = Settings(method="published", max_failed_share=1)


@pytest.fixture
def simulation(simulation, media, monkeypatch):
    monkeypatch.setattr(dry_run, "ray_session", nullcontext)
    monkeypatch.setattr(dry_run, "count_cluster_nodes", lambda: Counter([Node(2, 0, 0)]))
    monkeypatch.setattr(dry_run, "run_stages", simulation._run_stages)
    return simulation


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_a_resume_counts_only_new_items_and_changes_no_file(simulation, tmp_path):
    media = tmp_path / "media"
    (media / "old.mp4").write_text("old 1")
    simulation.run_job(media)
    assert estimate_job(media, simulation.run_url, SETTINGS).plan is None
    (media / "broken.mp4").write_text("undecodable 1")
    with pytest.raises(ZsvcError, match=r"no item of the sample .*\n  broken.mp4: truncated"):
        estimate_job(media, simulation.run_url, SETTINGS)
    (media / "new.mp4").write_text("new 3")
    original_files = read_files(tmp_path)
    estimate = estimate_job(media, simulation.run_url, SETTINGS)
    assert (estimate.pending_count, estimate.stored_count, estimate.sample.item_count) == (2, 1, 2)
    assert estimate.sample.errors == {"broken.mp4": "truncated"}
    assert read_files(tmp_path) == original_files


def test_the_items_in_shards_are_counted_from_one_shard(simulation, tmp_path):
    for shard in range(3):
        samples = [(f"{shard}-{index}", {"mp4": b"text 1"}) for index in range(10)]
        write_shard(f"{tmp_path}/media/{shard}.tar", samples)
    estimate = estimate_job(tmp_path / "media", simulation.run_url, SETTINGS)
    assert (estimate.pending_count, estimate.sample.item_count) == (30, dry_run.SLOW_CPU_SAMPLE_SIZE)


@pytest.mark.parametrize(
    ("node", "decode_s", "model_cost", "expected"),
    [
        (Node(2, 0, 0), 10, Cost(wall_s=10, cpu_s=20), (1.5, 3, 0)),  # limited by the CPUs
        (Node(32, 2, 0), 10, Cost(wall_s=10, cpu_s=10), (0.5, 2, 1)),  # by 2 GPUs
        (Node(32, 2, 0), 290, Cost(wall_s=10, cpu_s=10), (1, 30, 2)),  # by 29 decode workers
    ],
)
def test_the_time_is_that_of_the_limiting_resource(node, decode_s, model_cost, expected):
    nodes = Counter([node])
    sample = Measurement(item_count=10, decode=Cost(wall_s=decode_s, cpu_s=decode_s), model=model_cost)
    estimate = JobEstimate(pending_count=3600, stored_count=0, shard_count=0)
    estimate = extrapolate_sample(estimate, sample, plan_pools(SETTINGS, 3600, nodes), nodes)
    assert (estimate.wall_s / 3600, estimate.cpu_hours, estimate.gpu_hours) == pytest.approx(expected)


def test_the_command_describes_a_manifest_and_creates_no_run(tiny, tmp_path, capfd):
    (tmp_path / "a.png").write_bytes(make_image(0))
    (tmp_path / "list.csv").write_text("key,path\n" + "".join(f"{index},a.png\n" for index in range(50)))
    with pytest.raises(SystemExit, match=r"^0$"):
        main(["caption", f"{tmp_path}/list.csv", f"{tmp_path}/run", "--dry-run", *make_options(**tiny, max_tokens=2)])
    output, log = capfd.readouterr()
    assert "To caption: 50 items" in output and "0 failed" in output and "CPU-hours" in output
    assert "Columns of" in log
    assert not (tmp_path / "run").exists()
