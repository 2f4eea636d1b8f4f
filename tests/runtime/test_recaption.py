"""`zsvc caption OLD_RUN NEW_RUN`. The stages run in this process."""

import json
import shutil
from collections import Counter
from contextlib import nullcontext, suppress
from functools import partial
from itertools import count
from types import SimpleNamespace

import numpy as np
import pytest

import zsvc
from tests.runtime.jobs import make_image, make_video
from tests.runtime.simulation import Killed, Simulation
from tests.stored.relocation import restore_stored_data
from zsvc import Settings, ZsvcError
from zsvc.corpus.shards import write_shard
from zsvc.runtime import actors, driver
from zsvc.runtime.nodes import Node
from zsvc.workflows import caption, dry_run, recaption

MODELS = {"clip": {"name": "encoder", "revision": "1"}}
JOB_COLUMNS = ["job_id", "captioned_at"]


class RecaptionSimulation(Simulation):
    """`run_job` writes the old run, and `recaption` the new one. An embedding holds its caption's characters."""

    def __init__(self, directory, monkeypatch):
        super().__init__(directory / "runs", monkeypatch)
        self.media = directory / "media"
        self.media.mkdir()
        self.old_url = str(directory / "runs/old")
        self.new_url = str(directory / "runs/new")
        self.encoder = SimpleNamespace(**MODELS["clip"])
        monkeypatch.setattr(caption, "fetch_models", lambda _: MODELS)
        monkeypatch.setattr(actors, "fetch_models", lambda _: MODELS)
        monkeypatch.setattr(recaption, "fetch_clip_files", lambda _: self.encoder)

    def submit_embeddings(self, id, embeddings, times_s, is_video, segment, uri):
        return self.submit(id, embeddings[0].astype(np.uint8), times_s, is_video, segment, None, uri)

    def caption_media(self, contents, **settings):
        for name, text in contents.items():
            (self.media / name).write_text(text)
        self.run_url = self.old_url
        return self.run_job(self.media, **settings)

    def recaption(self, **settings):
        """The media is absent meanwhile."""
        hidden_media = self.media.rename(self.media.with_name("hidden"))
        self.run_url = self.new_url
        try:
            return self.run_job(self.old_url, **settings)
        finally:
            hidden_media.rename(self.media)


@pytest.fixture
def simulation(tmp_path, monkeypatch):
    return RecaptionSimulation(tmp_path, monkeypatch)


@pytest.fixture
def without_ray(monkeypatch):
    """The real decoder and models."""
    run_stages = partial(Simulation._run_stages, SimpleNamespace(deliver=lambda tables: tables))
    for module in (driver, dry_run):
        monkeypatch.setattr(module, "ray_session", nullcontext)
        monkeypatch.setattr(module, "count_cluster_nodes", lambda: Counter([Node(1, 0, 0)]))
        monkeypatch.setattr(module, "run_stages", run_stages)


def read_rows(dataset, excluded_columns=()):
    table = dataset.to_table().drop_columns(excluded_columns)
    return table.sort_by([("id", "ascending"), ("segment", "ascending")]).to_pylist()


def test_every_column_and_reference_is_kept_and_the_failed_items_count_as_expected(simulation):
    write_shard(f"{simulation.media}/0.tar", [("member", {"mp4": b"member 2", "txt": b"a reference"})])
    sidecars = {"a.json": json.dumps({"likes": 3}), "a.txt": "a dog"}
    old = simulation.caption_media({"a.mp4": "a 3", "b.mp4": "blank 1", "c.mp4": "undecodable 1", **sidecars}, fps=5)
    new = simulation.recaption(seed=1)
    assert simulation.decoded == [] and len(simulation.searched) == 5
    assert read_rows(new.captions(), JOB_COLUMNS) == read_rows(old.captions(), JOB_COLUMNS)
    simulation.check_embeddings()
    assert new.metadata_schema.names == ["likes"]
    references = zsvc.load_references(new.references_url)
    assert (references.get("a.mp4"), references.get("member")) == (["a dog"], ["a reference"])
    assert (new.settings.seed, new.settings.fps, new.info["input"]) == (1, 5, str(simulation.media))
    assert new.info["counts"] == {"expected": 4, "found": 3, "captioned": 3, "failed": 0, "rows": 6}


def test_unusable_settings_and_runs_are_refused_before_anything_is_written(simulation, tmp_path):
    simulation.caption_media({"a.mp4": "a 1"})
    refusals = {
        "vlm needs the frames": zsvc.load_settings("vlm"),
        "checkpoint needs the frames": Settings(checkpoint="trained"),
        "fps=7.0 cannot apply .* fps=3.0": zsvc.load_settings("paper", fps=7),
        "split=test cannot apply": zsvc.load_settings("paper", split="test"),
    }
    for reason, settings in refusals.items():
        with pytest.raises(ZsvcError, match=f"{reason}.*caption its input instead: {simulation.media}"):
            zsvc.caption_corpus(simulation.old_url, simulation.new_url, settings)
    with pytest.raises(ZsvcError, match="both INPUT and RUN"):
        simulation.run_job(simulation.old_url)
    simulation.encoder = SimpleNamespace(name="other", revision="2")
    with pytest.raises(ZsvcError, match=r"embeddings of encoder \(revision 1\), but the encoder is now other"):
        simulation.recaption()
    shutil.rmtree(tmp_path / "runs/old/embeddings")
    with pytest.raises(ZsvcError, match="holds no embeddings"):
        simulation.recaption()
    assert not (tmp_path / "runs/new").exists()


def test_a_lost_part_of_embeddings_fails_only_its_items(simulation, tmp_path):
    simulation.caption_media({"a.mp4": "a 1"})
    (first_part,) = (tmp_path / "runs/old/embeddings").iterdir()
    simulation.caption_media({"b.mp4": "b 1"})
    first_part.unlink()
    simulation.recaption()
    assert simulation.read_captions() == {"b.mp4": ["b 0 0"]}
    assert first_part.name in simulation.read_errors()["a.mp4"]


def test_the_new_run_does_not_resume_from_the_media(simulation):
    simulation.caption_media({"a.mp4": "a 1"})
    simulation.recaption()
    with pytest.raises(ZsvcError, match=f"the input was '{simulation.old_url}'"):
        simulation.run_job(simulation.media)


def test_the_same_settings_give_the_same_rows_and_the_new_run_evaluates_and_exports(without_ray, tiny, tmp_path):
    media = tmp_path / "media"
    media.mkdir()
    (media / "video.mp4").write_bytes(make_video(6))
    (media / "image.png").write_bytes(make_image(0))
    (media / "list.csv").write_text("id,path,start,end,likes\nv,video.mp4,1,5,3\ni,image.png,,,4\n")
    values = {**tiny, "max_tokens": 3, "precision": "float32"}
    old = zsvc.caption_corpus(
        media / "list.csv", tmp_path / "old", zsvc.load_settings("paper", values, segment_by="window", segment_s=2)
    )
    settings = zsvc.load_settings("paper", values)
    hidden_media = media.rename(tmp_path / "hidden")
    assert zsvc.estimate_job(old.url, tmp_path / "new", settings).sample.item_count == 2
    new = zsvc.caption_corpus(old.url, tmp_path / "new", settings)
    assert len(read_rows(new.captions())) == 3
    assert read_rows(new.captions(), JOB_COLUMNS) == read_rows(old.captions(), JOB_COLUMNS)
    assert read_rows(new.embeddings()) == read_rows(old.embeddings())

    shutil.rmtree(old.url)
    assert zsvc.evaluate_captions(new.url, metrics=["vocabulary"]).values["vocabulary"] > 0
    hidden_media.rename(media)
    zsvc.export_captions(new.url, tmp_path / "export", format="webdataset", where="likes = 4")
    assert any(make_image(0) in path.read_bytes() for path in (tmp_path / "export").rglob("*.tar"))


def test_a_run_of_version_0_1_is_captioned_again(without_ray, tmp_path):
    stored = tmp_path.resolve() / "stored"
    restore_stored_data(stored)
    old = zsvc.Run.open(stored / "runs/interrupted-paper")
    new = zsvc.caption_corpus(old.url, tmp_path / "new", old.settings)
    assert read_rows(new.embeddings()) == read_rows(old.embeddings()) != []
    assert new.info["engine"]["precision"] == old.info["engine"]["precision"]


def test_a_resume_follows_the_old_run(simulation):
    simulation.caption_media({"same.mp4": "same 2", "touched.mp4": "touched 1", "changed.mp4": "before 1"})
    simulation.recaption()
    old = simulation.caption_media({"touched.mp4": "touched 1", "changed.mp4": "after 2", "added.mp4": "added 1"})
    new = simulation.recaption()
    assert sorted(simulation.searched) == ["added 0 0", "after 0 0", "after 1 0"]
    assert read_rows(new.captions(), JOB_COLUMNS) == read_rows(old.captions(), JOB_COLUMNS)
    assert (new.info["job"]["changed"], new.info["job"]["missing"]) == (1, 0)


def test_a_job_that_is_killed_at_every_write_in_turn_stores_each_item_once(simulation):
    simulation.caption_media({"a.mp4": "a 3", "b.mp4": "b 1"})
    simulation.caption_media({"c.mp4": "c 2"})
    expected = simulation.read_captions()
    for write_count in count():
        simulation.remaining_writes = write_count
        with suppress(Killed):
            simulation.recaption(commit_interval_s=1e-9)
            break
    assert write_count > 2
    assert simulation.read_captions() == expected
    simulation.check_embeddings()
