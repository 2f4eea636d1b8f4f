"""Thousands of distinct videos with references: each pans across one of Flickr8k's training photographs."""

import multiprocessing
from functools import partial

import numpy as np
from PIL import Image

from testkit.videos import encode_video
from zsvc import load_references

RATE = 25
FRAME_COUNT = 100
WIDTH = 320
HEIGHT = 240


def write_pan(directory, image_path):
    path = directory / f"{image_path.stem}.mp4"
    if not path.exists():
        with Image.open(image_path) as image:
            pixels = np.asarray(image.convert("RGB").resize((WIDTH + FRAME_COUNT, HEIGHT + FRAME_COUNT)))
        frames = (pixels[index : index + HEIGHT, index : index + WIDTH] for index in range(FRAME_COUNT))
        path.write_bytes(encode_video(frames, rate=RATE, codec_options={"preset": "veryfast", "crf": "23"}))
    return path


def write_pans(data_directory, directory, count):
    """Each video's path and its references. Videos that `directory` already holds are reused."""
    source_directory = data_directory / "flickr8k"
    references = load_references(str(source_directory / "Flickr8k.token.txt"))
    training_names = set((source_directory / "Flickr_8k.trainImages.txt").read_text().split())
    image_paths = sorted(path for path in source_directory.glob("images/*") if path.name in training_names)[-count:]
    directory.mkdir(parents=True, exist_ok=True)
    with multiprocessing.Pool() as pool:
        paths = pool.map(partial(write_pan, directory), image_paths)
    return [(path, references.get(image_path.name)) for path, image_path in zip(paths, image_paths, strict=True)]
