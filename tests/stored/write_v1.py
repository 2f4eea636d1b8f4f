"""Writes tests/stored/v1 with release 876e5a5, whose module and parameter names this script therefore uses.

Run it with the Python of an environment in which that commit is installed: `python tests/stored/write_v1.py`.
The directory is a record of what users have stored, so do not write it again to make a test pass.
"""

import json
import os
import shutil
import signal
from contextlib import suppress
from pathlib import Path
from unittest import mock

import av
import numpy as np
import open_clip
from PIL import Image
from safetensors.numpy import load_file
from transformers import DetrConfig, DetrForObjectDetection, GPT2Config, GPT2LMHeadModel, ResNetConfig
from weights import SHAPES_NAME, WEIGHTS_NAMES, write_weights

import zsvc
from zsvc.pipeline.committer import Committer
from zsvc.pipeline.messages import Caption
from zsvc.pipeline.session import ray_session

ROOT = Path("/tmp/zsvc-stored-v1")  # the prefix of every stored path; relocation.py replaces it
MEDIA = ROOT / "corpus/media"
SHARDS = ROOT / "corpus/shards"
REFERENCES = {
    "0.png": ("train", ["a dog on a table", "the dog is on the table"]),
    "1.png": ("train", ["a cat on a bench", "the cat is on the bench"]),
    "2.png": ("train", ["a dog on a boat", "the dog is in the boat"]),
    "3.png": ("val", ["a cat on a table", "the cat is on the table"]),
    "4.png": ("test", ["a dog on a table", "a horse on a bench"]),
    "video.mp4": ("test", ["a bird in a car", "the bird is in the car"]),
}
CLIP_MODEL = str(ROOT / "models/clip")
SEARCH_SETTINGS = {
    "language_model": str(ROOT / "models/language"),
    "clip_model": CLIP_MODEL,
    "sentences": 2,
    "candidates": 8,
    "max_tokens": 6,
}
SEGMENT_SETTINGS = {"segment_by": "window", "segment_s": 2}
CAPTIONER_SETTINGS = {
    "width": 8,
    "heads": 2,
    "head_width": 4,
    "layers": 1,
    "feed_forward": 8,
    "memory_slots": 2,
    "min_count": 1,
    "batch_size": 2,
    "micro_batch": 2,
    "learning_rate": 0.02,
    "warmup_steps": 2,
    "beams": 2,
    "max_tokens": 8,
    "epochs": 8,
    "patience": 8,
    "test_split": "test",
}


def write_models():
    backbone = ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], out_features=["stage1"])
    detector_sizes = {"encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
    detector_config = DetrConfig(
        backbone_config=backbone, num_queries=2, id2label={0: "dog"}, d_model=32, **detector_sizes
    )
    models = {
        "language": GPT2LMHeadModel(GPT2Config(n_layer=2, n_head=2, n_embd=32)),
        "detector": DetrForObjectDetection(detector_config),
    }
    tensors = {}
    for role, model in models.items():
        model.save_pretrained(ROOT / "models" / role)
        tensors[role] = load_file(ROOT / "models" / role / WEIGHTS_NAMES[role])
    clip_config = {
        "embed_dim": 32,
        "quick_gelu": True,
        "vision_cfg": {"image_size": 64, "patch_size": 32, "layers": 2, "width": 32, "head_width": 16},
        "text_cfg": {"context_length": 77, "vocab_size": 49408, "layers": 2, "width": 32, "heads": 2},
    }
    Path(CLIP_MODEL).mkdir()
    Path(CLIP_MODEL, "open_clip_config.json").write_text(json.dumps({"model_cfg": clip_config}))
    tensors["clip"] = open_clip.CLIP(**clip_config).state_dict()
    for role, state in tensors.items():
        shapes = {name: list(state[name].shape) for name in sorted(state)}
        (ROOT / "models" / role / SHAPES_NAME).write_text(json.dumps(shapes))
    write_weights(ROOT / "models")


def make_image(seed):
    pixels = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), np.uint8)
    return Image.fromarray(pixels).resize((64, 64), Image.Resampling.NEAREST)


def write_inputs():
    MEDIA.mkdir(parents=True)
    for index in range(5):
        make_image(index).save(MEDIA / f"{index}.png")
    with av.open(MEDIA / "video.mp4", "w") as container:
        stream = container.add_stream("mpeg4", rate=3, width=64, height=64)
        for frame_index in range(12):
            container.mux(stream.encode(av.VideoFrame.from_image(make_image(10 + frame_index // 6))))
        container.mux(stream.encode())
    rows = [{"id": id, "split": split, "references": captions} for id, (split, captions) in REFERENCES.items()]
    (ROOT / "references.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    zsvc.pack_shards(str(MEDIA), str(SHARDS), references=str(ROOT / "references.jsonl"), shard_items=3)
    (MEDIA / "broken.png").write_bytes(b"not an image")


def write_interrupted_run(input_directory, name, preset, finished_ids, partial_id):
    """Press Ctrl-C once the results of `finished_ids`, and segment 0 of `partial_id`, have reached the driver.

    Other results are withheld, as if they were still in transit, so that the interruption is the same each time.
    """
    accept = Committer.accept
    pending_ids = {*finished_ids, partial_id}

    def accept_until_interrupted(committer, message):
        is_first_segment = isinstance(message, Caption) and message.row["segment"] == 0
        if message.id not in finished_ids and not (message.id == partial_id and is_first_segment):
            return
        accept(committer, message)
        if pending_ids and (message.id.endswith(".tar") or is_first_segment):
            pending_ids.discard(message.id)
            if not pending_ids:
                signal.raise_signal(signal.SIGINT)

    settings = zsvc.load_settings(preset, **SEARCH_SETTINGS, **SEGMENT_SETTINGS)
    with mock.patch.object(Committer, "accept", accept_until_interrupted), suppress(KeyboardInterrupt):
        zsvc.caption_corpus(input_directory, ROOT / "runs" / name, settings)


def write_nightly_history():
    config = {
        "output": str(ROOT / "nightly"),
        "datasets": {"cards": {"input": str(MEDIA), "references": str(ROOT / "references.jsonl")}},
        "presets": ["paper"],
        "variants": {"bank": {"bank": str(ROOT / "bank")}},
        "settings": SEARCH_SETTINGS,
        "metrics": ["rouge_l", "cider", "clip_score"],
        "judges": {"clip": CLIP_MODEL},
    }
    (ROOT / "nightly.json").write_text(json.dumps(config, indent=2))
    night = zsvc.run_nightly(ROOT / "nightly.json", night="first")
    assert night.passed, night.problems


def write_outputs():
    references = ROOT / "references.jsonl"
    zsvc.build_bank(references, ROOT / "bank", zsvc.load_settings(clip_model=CLIP_MODEL, split="train"))
    zsvc.make_splits(references, ROOT / "splits", train="train", test="test")

    settings = zsvc.load_settings(**SEARCH_SETTINGS, **SEGMENT_SETTINGS)
    run = zsvc.caption_corpus(MEDIA, ROOT / "runs/finished", settings, references)
    zsvc.evaluate_captions(run.url, metrics=["rouge_l", "cider", "clip_score"], judges={"clip": CLIP_MODEL})
    zsvc.write_report(run.url)
    zsvc.export_captions(run.url, ROOT / "export")

    write_interrupted_run(MEDIA, "interrupted-default", "default", {"0.png", "1.png"}, "video.mp4")
    finished_ids = {"media/0.png", "shards/00000.tar", "0.png", "1.png", "2.png", "3.png"}
    write_interrupted_run(ROOT / "corpus", "interrupted-paper", "paper", finished_ids, "media/video.mp4")

    detector_settings = {"detector": str(ROOT / "models/detector"), "detector_size": 32, "region_threshold": 0}
    zsvc.extract_features(MEDIA, ROOT / "features", clip_model=CLIP_MODEL, **detector_settings)
    zsvc.train_captioner(ROOT / "features", references, ROOT / "checkpoint", **CAPTIONER_SETTINGS)
    write_nightly_history()


if __name__ == "__main__":
    os.environ["ZSVC_COMMIT"] = "876e5a5"
    ROOT.mkdir()
    write_models()
    write_inputs()
    with ray_session():
        write_outputs()
    regenerated_files = shutil.ignore_patterns(*WEIGHTS_NAMES.values(), "tokenizer.json")
    shutil.copytree(ROOT, Path(__file__).with_name("v1"), ignore=regenerated_files)
    shutil.rmtree(ROOT)
