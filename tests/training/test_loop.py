"""The training loop and its files, in this process and without Ray."""

import json
import shutil
from dataclasses import asdict

import numpy as np
import pytest
import torch

from tests.training.synthetic_data import SyntheticDataset, make_settings
from zsvc.errors import ZsvcError
from zsvc.settings.training import CaptionerSettings
from zsvc.store.artifact import OutputDirectory
from zsvc.training.batches import BatchSampler
from zsvc.training.captioner_task import CaptionerTask
from zsvc.training.checkpoint import Checkpoint
from zsvc.training.data.preparation import prepare_training_data
from zsvc.training.loop import TrainingLoop, read_resume_file
from zsvc.training.model_directory import CHECKPOINT_FILE, MODEL_FORMAT, RESUME_FILE, read_tensors, write_tensors

BASELINE_SETTINGS = {"generator": "none", "epochs": 1}


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return SyntheticDataset(tmp_path_factory.mktemp("dataset"))


@pytest.fixture(scope="module")
def baseline_directory(dataset, tmp_path_factory):
    directory = tmp_path_factory.mktemp("baseline")
    run_training(dataset, directory, **BASELINE_SETTINGS)
    return directory


def create_task(dataset, settings):
    data = prepare_training_data(dataset.hdf5_path, dataset.captions_path, None, settings)
    return CaptionerTask(data, settings, torch.device("cpu"))


def run_training(dataset, directory, on_progress=lambda progress: None, **overrides):
    settings = make_settings(class_names=dataset.class_names_path, **overrides)
    TrainingLoop(create_task(dataset, settings), settings, str(directory), on_progress).run()
    return read_resume_file(str(directory / RESUME_FILE))


def test_full_cycle_generalizes_to_an_unseen_noun_pair(dataset, tmp_path):
    overrides = {"epochs": 25, "patience": 25, "micro_batch": 16, "layers": 1, "dropout": 0, "test_split": "test"}
    _, state = run_training(dataset, tmp_path, **overrides)
    first, *_, last = state.history
    assert all(last[name] < first[name] / 2 for name in first if name.endswith(("_words", "_features")))
    assert last["switched_share"] == 1
    predictions = json.loads((tmp_path / "predictions.json").read_text())
    assert {"dog", "boat"} <= set(predictions[0]["caption"].split())


def test_interruptions_in_each_stage_do_not_change_the_final_weights(dataset, tmp_path):
    interruptions = {("cross_entropy", 3), ("cross_entropy", 5), ("self_critical", 2)}
    overrides = {"self_critical_epochs": 1, "self_critical_rate": 0.01}
    reported_steps = []

    def interrupt_once(progress):
        step = (progress.stage_name, progress.step)
        reported_steps.append(step)
        if step in interruptions:
            interruptions.remove(step)
            raise KeyboardInterrupt

    while interruptions:
        with pytest.raises(KeyboardInterrupt):
            run_training(dataset, tmp_path / "resumed", interrupt_once, save_interval_s=0, **overrides)
    tensors, state = run_training(dataset, tmp_path / "resumed", interrupt_once, **overrides)
    expected_tensors, expected_state = run_training(dataset, tmp_path / "uninterrupted", **overrides)
    torch.testing.assert_close(tensors, expected_tensors, rtol=0, atol=0)
    assert state == expected_state
    assert len(reported_steps) == 8 + 2 + 3 + 1  # both stages, the 3 interrupted steps again, and the final update


@pytest.mark.parametrize("overrides", [{"generator": "gan"}, {"switcher": "neighbour", "precision": "bfloat16"}])
def test_ablations_update_every_parameter(dataset, tmp_path, overrides):
    initial_weights = create_task(dataset, make_settings(**overrides)).model.named_parameters()
    tensors, _ = run_training(dataset, tmp_path, epochs=1, **overrides)
    assert not [name for name, weight in initial_weights if weight.numel() and weight.equal(tensors[f"model/{name}"])]


def test_training_stops_early_and_tuning_starts_from_the_best_checkpoint(dataset, tmp_path, monkeypatch):
    scores = iter([0.2, 0.5, 0.4, 0.5, 0.1])
    validated_weights = []

    def validate(task):
        validated_weights.append(task.model.captioner.output.weight.clone())
        return next(scores)

    monkeypatch.setattr(CaptionerTask, "validate", validate)
    tuning = {"self_critical_epochs": 1, "self_critical_rate": 1e-12}
    _, state = run_training(dataset, tmp_path, generator="none", epochs=9, patience=2, **tuning)
    assert [entry["stage"] for entry in state.history] == ["cross_entropy"] * 4 + ["self_critical"]
    best_weights = validated_weights[1]
    assert Checkpoint.load(str(tmp_path)).model.output.weight.equal(best_weights)
    assert not validated_weights[3].allclose(best_weights)
    torch.testing.assert_close(validated_weights[4], best_weights)


def test_default_learning_rate_follows_the_meshed_memory_schedule(dataset):
    task = create_task(dataset, CaptionerSettings(generator="none", layers=1))
    for step in (1, 5000, 10_000, 90_000):
        assert task.get_learning_rate(step) == pytest.approx(512**-0.5 * min(step**-0.5, step * 10_000**-1.5))


def test_micro_batch_losses_sum_to_the_batch_loss(dataset):
    task = create_task(dataset, make_settings(generator="none"))
    task.model.eval()
    batch = np.arange(7)

    def compute_loss(micro_batch):
        return task.stages[0].compute_losses(micro_batch, batch, None)["real_words"]

    torch.testing.assert_close(compute_loss(batch[:2]) + compute_loss(batch[2:]), compute_loss(batch))


@pytest.mark.parametrize("example_count", [1, 16, 17, 1100])
def test_each_epoch_is_a_new_permutation_of_the_examples(example_count):
    lengths = np.random.default_rng(example_count).integers(3, 20, example_count)
    sampler = BatchSampler(lengths, make_settings())

    def list_examples(epoch):
        steps = range(epoch * sampler.steps_per_epoch, (epoch + 1) * sampler.steps_per_epoch)
        return [index for step in steps for micro_batch in sampler.get_micro_batches(step) for index in micro_batch]

    assert sorted(list_examples(0)) == sorted(list_examples(1)) == list(range(example_count))
    assert list_examples(0) != list_examples(1) or example_count == 1


def test_truncated_checkpoint_is_reported_by_name(baseline_directory, tmp_path):
    (tmp_path / CHECKPOINT_FILE).write_bytes((baseline_directory / CHECKPOINT_FILE).read_bytes()[:-10])
    with pytest.raises(ZsvcError, match=f"{CHECKPOINT_FILE}: it is corrupt"):
        Checkpoint.load(str(tmp_path))


@pytest.mark.parametrize("section", ["tensors", "metadata", "settings"])
def test_checkpoint_with_an_unknown_key_is_refused(baseline_directory, tmp_path, section):
    tensors, metadata = read_tensors(str(baseline_directory / CHECKPOINT_FILE), ("settings", "features", "words"))
    sections = {"tensors": tensors, "metadata": metadata, "settings": metadata["settings"]}
    sections[section]["rotary"] = torch.ones(1) if section == "tensors" else True
    write_tensors(OutputDirectory(tmp_path, MODEL_FORMAT), CHECKPOINT_FILE, tensors, metadata)
    with pytest.raises(ZsvcError, match="does not know: rotary"):
        Checkpoint.load(str(tmp_path))


@pytest.mark.parametrize(
    ("extra_tensors", "extra_metadata"), [({"model/rotary": torch.ones(1)}, {}), ({}, {"rotary": True})]
)
def test_resume_file_with_an_unknown_key_is_refused(
    dataset, baseline_directory, tmp_path, extra_tensors, extra_metadata
):
    shutil.copytree(baseline_directory, tmp_path, dirs_exist_ok=True)
    tensors, state = read_resume_file(str(tmp_path / RESUME_FILE))
    directory = OutputDirectory(tmp_path, MODEL_FORMAT)
    write_tensors(directory, RESUME_FILE, tensors | extra_tensors, asdict(state) | extra_metadata)
    with pytest.raises(ZsvcError, match=r"does not know: .*rotary"):
        run_training(dataset, tmp_path, **BASELINE_SETTINGS)


def test_credentials_in_captions_ids_and_settings_are_not_stored(tmp_path):
    dataset = SyntheticDataset(tmp_path)
    url = "https://user:hunter2@example.com/a.jpg?signature=hunter2"
    dataset.write_captions([{**row, "references": [f"{row['references'][0]} {url}"]} for row in dataset.rows])
    settings = make_settings(**BASELINE_SETTINGS, test_split="test")
    data = prepare_training_data(dataset.tsv_path, dataset.captions_path, None, settings)
    data.items["test"][0] = data.items["test"][0]._replace(id=url)
    settings = make_settings(**BASELINE_SETTINGS, class_names=url)
    TrainingLoop(CaptionerTask(data, settings, torch.device("cpu")), settings, str(tmp_path / "model")).run()

    contents = {path.name: path.read_bytes() for path in (tmp_path / "model").iterdir()}
    assert b"example.com" in contents[CHECKPOINT_FILE] and b"example.com" in contents["predictions.json"]
    assert not [name for name, content in contents.items() if b"hunter2" in content]
