"""The samples that caption quality is measured on, and captioning them with a cache of the results."""

import json
import re
import time
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import torch

from zsvc import load_references, load_settings
from zsvc.evaluation.metrics.ngram import Cider
from zsvc.evaluation.metrics.supported import count_content_words, is_supported
from zsvc.media import decode
from zsvc.runtime.captioners import crops_frames, get_image_size, load_captioner
from zsvc.search.events.records import Item
from zsvc.settings.load import parse_assignment

_MSRVTT_TEST = "msrvtt/annotations/test_videodatainfo.json.gz"
_COCO = "coco/annotations/captions_val2017.json.gz"
_FLICKR8K = "flickr8k/Flickr8k.token.txt"
# Each sample's files, the part of them that it takes, its references, and CIDEr's documents.
SAMPLES = {
    "msrvtt-tune": ("msrvtt/videos_tune/*", slice(None), ["msrvtt/references_tune.json"], _MSRVTT_TEST),
    "coco-tune": ("coco/val2017/*", slice(100), ["coco/references.json"], _COCO),
    "flickr8k-tune": ("flickr8k/images/*", slice(100), [_FLICKR8K], _FLICKR8K),
    "msrvtt": ("msrvtt/videos_report/*", slice(None), ["msrvtt/references_report.json"], _MSRVTT_TEST),
    "msvd": (
        "msvd/videos*/*",
        slice(None),
        ["msvd/references.json", "msvd/references_extra.json"],
        "msvd/annotations/sents_test_lc_nopunc.txt",
    ),
    "flickr8k": ("flickr8k/images/*", slice(100, 500), [_FLICKR8K], _FLICKR8K),
    "coco": ("coco/val2017/*", slice(100, None), ["coco/references.json"], _COCO),
}


@dataclass
class Sample:
    name: str
    data_directory: Path
    cache_directory: Path

    def __post_init__(self):
        self.cache_directory.mkdir(parents=True, exist_ok=True)

    @cached_property
    def paths(self):
        pattern, part, _, _ = SAMPLES[self.name]
        return sorted(self.data_directory.glob(pattern))[part]

    @cached_property
    def references(self):
        """A list of captions for each path."""
        sources = [load_references(str(self.data_directory / name)) for name in SAMPLES[self.name][2]]
        return [next(filter(None, (source.get(path.name) for source in sources))) for path in self.paths]

    @cached_property
    def _cider(self):
        return Cider(list(load_references(str(self.data_directory / SAMPLES[self.name][3])).values()))

    def score_texts(self, captions, references):
        return {
            "CIDEr": 100 * self._cider(captions, references),
            "Supported": np.array(list(map(is_supported, captions, references, strict=True)), float),
            "Content words": np.array(list(map(count_content_words, captions)), float),
        }

    def caption(self, variant):
        """A record for each path. `variant` is a preset with any changes, such as `default,learning_rate=0`."""
        path = self.cache_directory / (re.sub(r"[^\w.=,-]", "_", f"{self.name}.{variant}") + ".json")
        if not path.exists():
            preset, *assignments = variant.split(",")
            settings = load_settings(preset, dict(map(parse_assignment, assignments)))
            path.write_text(json.dumps(_caption_files(self.paths, settings)))
        return json.loads(path.read_text())

    def list_items(self):
        """The default's embedding of each path, so that the method can run again without the encoder's cost."""
        return [
            Item(record["id"], 0, record["is_video"], torch.tensor(record["embedding"]))
            for record in self.caption("default")
        ]


def _caption_files(paths, settings):
    captioner = load_captioner(settings, threads=1)
    start_s = time.process_time()
    pending = []
    for path in paths:
        segment = next(decode([str(path)], settings, get_image_size(settings), crop=crops_frames(settings)))
        pending.append(
            (segment.is_video, captioner.submit(path.name, segment.frames, segment.times_s, segment.is_video))
        )
    results = [(is_video, future.result()) for is_video, future in pending]
    cpu_s = (time.process_time() - start_s) / len(paths)
    captioner.close()
    return [
        {
            "id": path.name,
            "caption": result.caption,
            "confidence": result.confidence,
            "cpu_s": cpu_s,
            "is_video": is_video,
            "embedding": result.keyframe_embeddings.mean(axis=0).tolist(),
        }
        for path, (is_video, result) in zip(paths, results, strict=True)
    ]
