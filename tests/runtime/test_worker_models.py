"""Which models the workers load, and the state that they report meanwhile."""

import threading
from collections import Counter

import pytest

import zsvc
from testkit.servers import wait_until
from tests.runtime.simulation import Simulation
from zsvc.models import catalog, hub
from zsvc.runtime import dataset_stages
from zsvc.runtime.captioners import make_paths_absolute
from zsvc.runtime.monitor import ActorCounts, Pool, WorkerMonitor
from zsvc.runtime.nodes import Node
from zsvc.runtime.stages import Stage, run_stages
from zsvc.store.files import RAY_WORKING_DIRECTORY
from zsvc.workflows import features

OLD_COMMIT = "a" * 40
NEW_COMMIT = "b" * 40


@pytest.fixture
def moving_hub(tiny, tmp_path, monkeypatch):
    """`org/encoder`, whose `main` moves after its first request. Yields the revisions that were requested."""

    def fetch_snapshot(repository, revision, patterns):
        revisions.append(revision)
        main_commit = OLD_COMMIT if len(revisions) == 1 else NEW_COMMIT
        return tmp_path / (main_commit if revision == "main" else revision)

    revisions = []
    for commit in (OLD_COMMIT, NEW_COMMIT):
        (tmp_path / commit).symlink_to(tiny["clip_model"])
    monkeypatch.setattr(catalog, "fetch_snapshot", fetch_snapshot)
    monkeypatch.setattr(catalog, "fetch_model_files", catalog.fetch_model_files.__wrapped__)  # as in a new process
    return revisions


def test_feature_workers_and_resumes_load_the_recorded_commit(moving_hub, tmp_path, monkeypatch):
    class ConstantGrid:
        def pool_grid(self, side):
            return [[0.0]]

    simulation = Simulation(tmp_path / "features", monkeypatch)
    monkeypatch.setattr(features, "load_encoder", lambda name, *_: catalog.fetch_clip_files(name))
    monkeypatch.setattr(features, "embed_grids", lambda _, items, __: [ConstantGrid() for _ in items])
    (tmp_path / "media").mkdir()
    for name in ("first.mp4", "second.mp4"):
        (tmp_path / "media" / name).write_text("text 1")
        result = zsvc.extract_features(tmp_path / "media", simulation.run_url, clip_model="org/encoder", detector=None)
        assert result.new == 1
    assert set(moving_hub[1:]) == {OLD_COMMIT}


def test_the_stages_for_a_dataset_load_the_commit_that_the_driver_fetched(moving_hub, monkeypatch):
    monkeypatch.setattr("zsvc.runtime.resources.count_cluster_nodes", lambda: Counter([Node(2, 0, 0)]))
    monkeypatch.setattr(dataset_stages, "add_stages", lambda _, stages: stages)
    _, search_stage = zsvc.caption_dataset(None, zsvc.load_settings("fast", clip_model="org/encoder"))
    settings, models = search_stage.create_worker.args
    assert (settings.clip_model, models["clip"]["revision"]) == (f"org/encoder@{OLD_COMMIT}", OLD_COMMIT)


def test_workers_get_absolute_paths_except_in_the_working_directory_that_ray_copies(tmp_path, monkeypatch):
    settings = zsvc.Settings(checkpoint="trained", clip_model="models/clip", language_model="org/model")
    (tmp_path / "models/clip").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    resolved = make_paths_absolute(settings)
    assert (resolved.checkpoint, resolved.clip_model) == (f"{tmp_path}/trained", f"{tmp_path}/models/clip")
    assert resolved.language_model == "org/model"
    assert make_paths_absolute(zsvc.Settings(bank="s3://bucket/bank")).bank == "s3://bucket/bank"

    working_directory = tmp_path / RAY_WORKING_DIRECTORY.strip("/") / "package"
    (working_directory / "models/clip").mkdir(parents=True)
    monkeypatch.chdir(working_directory)
    assert make_paths_absolute(settings) == settings


def test_a_worker_is_downloading_while_it_fetches_from_the_hub_and_then_loading(ray_session, tmp_path):
    def create_worker():
        hub._download_snapshot = lambda *_: wait_until((tmp_path / "downloaded").exists)
        hub.fetch_snapshot("org/uncached", "main", ["*"])
        threading.Event().wait()

    stage = Stage(name="Fetching", create_worker=create_worker, actor_count=1, resources={"num_cpus": 0})
    monitor = WorkerMonitor("captioning", timeout_s=60)
    monitor.start_pools({stage.name: Pool(role="model", resources=stage.resources)}, 0, Counter())
    with run_stages([[0]], [stage]) as results:
        wait_until(lambda: results.count_actors() == {stage.name: ActorCounts(downloading=1)})
        monitor.update(results.count_actors())
        assert monitor.get_progress(0, Counter()).state == "downloading the models"
        (tmp_path / "downloaded").touch()
        wait_until(lambda: results.count_actors() == {stage.name: ActorCounts(starting=1)})
