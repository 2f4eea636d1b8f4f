"""The driver within one job, on the simulated pipeline."""

import threading

import pytest

from tests.runtime.simulation import write_media
from zsvc.errors import ZsvcError
from zsvc.runtime.stages import WorkersFailedError
from zsvc.store.writer import RunWriter


def test_a_blank_item_skips_the_model_and_every_row_has_its_signals(simulation, media):
    write_media(media, {"a.mp4": "a 1", "black.mp4": "blank 1"})
    run = simulation.run_job(media)
    assert simulation.searched == ["a 0 0"]
    rows = run.captions().to_table().sort_by("id").to_pylist()
    assert [(row["caption"], row["flags"], row["confidence"]) for row in rows] == [
        ("a 0 0", [], 0.5),
        ("", ["blank"], None),
    ]
    assert all((row["width"], row["height"], row["fps"], row["motion"]) == (4, 2, 3, 0.5) for row in rows)
    assert all(row["captioned_at"] and row["job_id"] == run.info["job"]["id"] for row in rows)
    simulation.check_embeddings()


def test_results_are_accepted_while_a_part_is_uploaded(simulation, media, monkeypatch):
    all_delivered = threading.Event()
    write_items = RunWriter.write_items

    def write_after_delivery(*arguments):
        assert all_delivered.wait(60), "the upload blocked the consumer"
        write_items(*arguments)

    def deliver(bundles):
        yield from bundles
        all_delivered.set()

    monkeypatch.setattr(RunWriter, "write_items", write_after_delivery)
    write_media(media, {f"{index}.mp4": "a 1" for index in range(10)})
    simulation.deliver = deliver
    simulation.run_job(media, commit_interval_s=1e-9)
    assert len(simulation.read_captions()) == 10


def test_failing_workers_are_restarted_once(simulation, media, caplog):
    def fail(_):
        raise RuntimeError("\x1b[36mthe node\x1b[39m is gone")
        yield

    write_media(media, {"a.mp4": "a 1"})
    simulation.deliver = fail
    with pytest.raises(ZsvcError, match="keep failing: the node is gone") as raised:
        simulation.run_job(media)
    assert not isinstance(raised.value, WorkersFailedError)
    assert caplog.text.count("Restarting the workers") == 1
