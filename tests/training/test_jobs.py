"""`zsvc features`, `zsvc train` and `zsvc caption --set checkpoint=`, on real Ray."""

import inspect
import json
import threading

import psutil
import pytest
import torch
from safetensors.torch import load_file

import zsvc
from testkit.servers import wait_until
from testkit.stored_runs import make_image_row, make_row, write_run
from tests.runtime.jobs import make_image, make_video
from tests.training.synthetic_data import SMALL_SETTINGS, SyntheticDataset, make_settings
from zsvc.cli.main import main
from zsvc.errors import ZsvcError
from zsvc.models.language import LanguageModel
from zsvc.models.tuning import get_untuned_label
from zsvc.settings.baselines import MAGIC_START
from zsvc.store import files
from zsvc.training.captioner_task import CaptionerTask
from zsvc.training.data.preparation import prepare_training_data
from zsvc.training.features.readers import FeatureKey, open_features
from zsvc.training.loop import TrainingLoop, read_resume_file
from zsvc.training.model_directory import CHECKPOINT_FILE, PREDICTIONS_FILE, RESUME_FILE

pytestmark = pytest.mark.usefixtures("ray_session")


def run_command(*arguments, **settings):
    options = [f"--set={key}={json.dumps(value)}" for key, value in settings.items()]
    with pytest.raises(SystemExit, match=r"^0$"):
        main([*map(str, arguments), *options])


def write_media(parent_directory):
    directory = parent_directory / "media"
    directory.mkdir()
    for index in range(6):
        (directory / f"{index}.png").write_bytes(make_image(index + 10))
    (directory / "video.mp4").write_bytes(make_video(4))
    return directory


def write_detector(directory):
    from transformers import DetrConfig, DetrForObjectDetection, ResNetConfig

    backbone = ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], out_features=["stage1"])
    sizes = {"encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8, "d_model": 32}
    config = DetrConfig(backbone_config=backbone, num_queries=2, id2label={0: "dog"}, **sizes)
    DetrForObjectDetection(config).save_pretrained(directory)
    return str(directory)


def write_teacher_run(directory, captions, segment_s=2):
    rows = []
    for (id, segment), caption in captions.items():
        start_s = segment * segment_s
        span = {"start_s": start_s, "end_s": start_s + segment_s} if id.endswith(".mp4") else {}
        make_item_row = make_row if span else make_image_row
        rows.append(make_item_row(id, caption, segment=segment, **span))
    write_run(str(directory), rows)
    return str(directory)


def test_ray_train_creates_the_callback_that_embedded_training_removes():
    from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

    assert "PlacementGroupCleanerCallback(" in inspect.getsource(DataParallelTrainer._create_default_callbacks)


@pytest.mark.slow
def test_two_workers_with_one_killed_produce_the_same_weights_as_one_worker(tmp_path):
    dataset = SyntheticDataset(tmp_path)
    single_directory = tmp_path / "single"
    distributed_directory = tmp_path / "distributed"
    # Dropout, the switcher and the generator's masks are all enabled.
    overrides = {"class_names": dataset.class_names_path, "epochs": 3, "self_critical_epochs": 1, "test_split": "test"}
    settings = make_settings(**overrides)
    data = prepare_training_data(dataset.hdf5_path, dataset.captions_path, None, settings)
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)  # as in each of the two workers
    TrainingLoop(CaptionerTask(data, settings, torch.device("cpu")), settings, str(single_directory)).run()
    torch.set_num_threads(thread_count)
    states_at_kill = []

    def kill_worker():
        wait_until((distributed_directory / RESUME_FILE).exists)
        children = psutil.Process().children(recursive=True)
        next(child for child in children if "RayTrainWorker" in " ".join(child.cmdline())).kill()
        _, state = read_resume_file(str(distributed_directory / RESUME_FILE))
        states_at_kill.append(state)

    def train_captioner(**changes):
        values = SMALL_SETTINGS | overrides | changes
        return zsvc.train_captioner(dataset.hdf5_path, dataset.captions_path, distributed_directory, **values)

    threading.Thread(target=kill_worker, daemon=True).start()
    manifest = train_captioner(workers=2)
    assert [state.stage for state in states_at_kill] == [0]
    assert manifest["status"] == "finished"
    assert [entry["step"] for entry in manifest["history"]] == [4, 8, 12, 2]
    for name in (RESUME_FILE, CHECKPOINT_FILE):
        torch.testing.assert_close(load_file(distributed_directory / name), load_file(single_directory / name))
    assert (distributed_directory / PREDICTIONS_FILE).read_text() == (single_directory / PREDICTIONS_FILE).read_text()

    with pytest.raises(ZsvcError, match="width was 16, now 32"):
        train_captioner(width=32)
    dataset.write_captions(dataset.rows[1:])
    with pytest.raises(ZsvcError, match="training_items was 30, now 29"):
        train_captioner()
    caption_settings = zsvc.load_settings(checkpoint=distributed_directory)
    with pytest.raises(ZsvcError, match="trained on a TSV or HDF5 file"):
        zsvc.caption_corpus(write_media(tmp_path), tmp_path / "run", caption_settings)


def test_captioner_trains_on_the_segments_of_a_run_and_captions_media(tiny, tmp_path, bucket, capsys):
    media_directory = write_media(tmp_path)
    features_url = f"{bucket}/features"
    model_url = f"{bucket}/model"
    (media_directory / "corrupt.png").write_bytes(b"not an image")
    media_settings = {"clip_model": tiny["clip_model"], "segment_by": "window", "segment_s": 2}
    detector_settings = {"detector": write_detector(tmp_path / "detr"), "detector_size": 32, "region_threshold": 0}
    feature_settings = media_settings | detector_settings
    run_command("features", media_directory, features_url, **feature_settings, grid_side=2)
    assert "7 items (7 new), 1 failed" in capsys.readouterr().out
    reader = open_features(features_url)
    assert (reader.manifest["fps"], reader.manifest["frames_per_segment"]) == (3, None)
    features = reader.read(FeatureKey("0.png"))
    assert (features.grid.shape, features.regions.shape, features.labels) == ((5, 32), (3, 32), ["", "dog", "dog"])
    (media_directory / "corrupt.png").unlink()
    assert zsvc.extract_features(media_directory, features_url, **feature_settings, grid_side=2).new == 0
    with pytest.raises(ZsvcError, match="grid_side was 2, now 3"):
        zsvc.extract_features(media_directory, features_url, **feature_settings, grid_side=3)

    captions = {(f"{index}.png", 0): f"a dog in a {noun}" for index, noun in enumerate(["car", "boat", "bed", "box"])}
    captions |= {("video.mp4", 0): "the film starts", ("video.mp4", 1): "it is over"}
    teacher_run = write_teacher_run(tmp_path / "teacher", captions)
    validation_path = tmp_path / "validation.json"
    validation_path.write_text(json.dumps({"4": ["a dog in a car"], "5": ["it is over"]}))
    data = prepare_training_data(features_url, teacher_run, str(validation_path), make_settings())
    assert {item.key: item.captions[0] for item in data.items["training"]} == captions
    mismatched_run = write_teacher_run(tmp_path / "mismatched", captions, segment_s=3)
    with pytest.raises(ZsvcError, match="segmented differently"):
        prepare_training_data(features_url, mismatched_run, str(validation_path), make_settings())

    held_out_rows = [{"id": 4, "split": "val", "caption": "a dog"}, {"id": 5, "split": "test", "caption": "a dog"}]
    validation_path.write_text(json.dumps(held_out_rows))
    training_settings = SMALL_SETTINGS | {"epochs": 1, "test_split": "test"}
    arguments = [features_url, teacher_run, model_url, "--validation", validation_path]
    run_command("train", "captioner", *arguments, **training_settings)

    caption_settings = zsvc.load_settings(**media_settings, checkpoint=model_url)
    run = zsvc.caption_corpus(media_directory, tmp_path / "run", caption_settings)
    rows = {(row["id"], row["segment"]): row for row in run.captions().to_table().to_pylist()}
    assert rows.keys() == {*captions, ("4.png", 0), ("5.png", 0)}
    assert set(run.info["models"]) == {"captioner", "clip"}
    (prediction,) = json.loads(files.read_bytes(f"{model_url}/{PREDICTIONS_FILE}"))
    assert rows["5.png", 0]["caption"] == prediction["caption"]
    assert len(rows["video.mp4", 1]["sentences"]) == 3
    assert rows["video.mp4", 1]["keyframe_times_s"][0] == 2
    with pytest.raises(ZsvcError, match="another CLIP model"):
        zsvc.caption_corpus(media_directory, tmp_path / "wrong", zsvc.load_settings(checkpoint=model_url))


@pytest.mark.slow
def test_tuned_language_model_loads_and_reproduces_its_validation_loss(tiny, tmp_path):
    dataset = SyntheticDataset(tmp_path)
    model_directory = str(tmp_path / "tuned")
    settings = {"steps": 12, "validate_every": 4, "batch_size": 4, "micro_batch": 4, "learning_rate": 0.03}
    manifest = zsvc.train_language(
        dataset.captions_path, model_directory, language_model=tiny["language_model"], **settings
    )
    first, _, last = manifest["history"]
    assert manifest["best"] == last
    assert last["validation_cross_entropy"] < first["validation_cross_entropy"] - 1
    assert last["contrastive"] > 0

    model = LanguageModel.load(model_directory, gradients=False)
    assert model.tokenizer.decode([model.start_token]) == MAGIC_START
    assert not get_untuned_label(model_directory)
    captions = [caption for item in dataset.items if item.split == "val" for caption in item.captions]
    sequences = [[model.start_token, *model.encode(caption), model.end_token] for caption in captions]
    hidden = torch.cat([model.forward_sequence(tokens[:-1]).hidden[0] for tokens in sequences])
    targets = [token for tokens in sequences for token in tokens[1:]]
    logits = model.build_head()(hidden)
    loss = torch.nn.functional.cross_entropy(logits, torch.tensor(targets))
    assert float(loss) == pytest.approx(last["validation_cross_entropy"], abs=1e-3)
