"""`caption_corpus` in this process: the real driver, workers and store, with stand-ins for Ray, decoding and the model.

A media file's bytes are "TEXT SEGMENT_COUNT". Each segment's caption is then "TEXT SEGMENT START", so a test can tell
which content a stored row was made from.
"""

import itertools
import os
from collections import Counter
from concurrent.futures import Future
from contextlib import contextmanager, nullcontext
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow.parquet as pq

import zsvc
from zsvc.corpus.shards import write_shard
from zsvc.errors import ItemError
from zsvc.runtime import actors, driver
from zsvc.runtime.messages import encode_bundle
from zsvc.runtime.nodes import Node
from zsvc.runtime.stages import ResultStream, StageActor
from zsvc.settings import Settings
from zsvc.store import files, lock
from zsvc.store.parts import read_part
from zsvc.workflows import caption

MODIFICATION_TIMES = itertools.count(10**9)


def write_media(directory, contents):
    """`contents` gives a file's text, or for a shard {id: text}. Each file gets a new modification time."""
    for name, content in contents.items():
        if isinstance(content, dict):
            write_shard(str(directory / name), [(id, {"mp4": text.encode()}) for id, text in content.items()])
        else:
            (directory / name).write_text(content)
        os.utime(directory / name, (0, next(MODIFICATION_TIMES)))


class Killed(BaseException):
    pass


class Simulation:
    capacity = 1
    description = {"precision": "float32"}  # noqa: RUF012
    seconds = {"search": 1.0}  # noqa: RUF012

    def __init__(self, run_url, monkeypatch):
        self.run_url = str(run_url)
        self.deliver = lambda bundles: bundles  # may reorder, repeat and drop them
        self.remaining_writes = None  # once it is 0, every write raises `Killed`
        self.decoded = []  # the texts that the latest job decoded
        self.searched = []  # the captions that it generated
        monkeypatch.setattr("zsvc.media.DecoderProcess", lambda _: self)
        monkeypatch.setattr(actors, "load_captioner", lambda *_, **__: self)
        monkeypatch.setattr(actors, "fetch_models", lambda _: {})
        monkeypatch.setattr(actors, "_describe_hardware", lambda _: {})
        monkeypatch.setattr(caption, "fetch_models", lambda _: {})
        monkeypatch.setattr(caption, "get_image_size", lambda _: 1)
        monkeypatch.setattr(caption, "get_package_versions", dict)
        monkeypatch.setattr(driver, "ray_session", nullcontext)
        monkeypatch.setattr(driver, "count_cluster_nodes", lambda: Counter([Node(2, 0, 0)]))
        monkeypatch.setattr(driver, "run_stages", self._run_stages)
        monkeypatch.setattr("zsvc.runtime.stages.mark_actor_downloading", nullcontext)
        monkeypatch.setattr(lock, "RACE_WINDOW_S", 0)
        monkeypatch.setattr("os.fsync", lambda _: None)
        write_names = ["open_write"] if files.is_local(self.run_url) else ["open_write", "write_bytes"]
        for name in [*write_names, "remove"]:
            monkeypatch.setattr(files, name, self._count_writes(getattr(files, name)))

    def run_job(self, input, **settings):
        self.decoded = []
        self.searched = []
        return zsvc.caption_corpus(input, self.run_url, Settings(method="published", max_failed_share=1, **settings))

    def read_captions(self):
        """{id: its captions in order}, as any Parquet reader sees them. No (id, segment) may repeat."""
        rows = self._read_table("captions")
        captions = {}
        for row in sorted(rows, key=lambda row: (row["id"], row["segment"])):
            assert row["segment"] == len(captions.setdefault(row["id"], []))
            captions[row["id"]].append(row["caption"])
        return captions

    def read_errors(self):
        rows = self._read_table("errors")
        errors = {row["id"]: row["message"] for row in rows}
        assert len(errors) == len(rows)
        return errors

    def check_embeddings(self):
        """Each caption has exactly one embedding, made from the same content."""
        captions = [(row["id"], row["segment"], row["caption"]) for row in self._read_table("captions")]
        embeddings = [
            (
                row["id"],
                row["segment"],
                "".join(chr(int(code)) for vector in row["keyframe_embeddings"] for code in vector),
            )
            for row in self._read_table("embeddings")
        ]
        assert sorted(embeddings) == sorted(captions)

    def decode(self, sources, size, start_s, end_s, crop):
        data = sources[0] if isinstance(sources[0], bytes) else Path(sources[0]).read_bytes()
        text, segment_count = data.decode().split()
        self.decoded.append(text)
        flags = ["blank"] if text == "blank" else []
        signals = SimpleNamespace(width=4, height=2, fps=3, motion=0.5, brightness=0.25, sharpness=1, flags=flags)
        for segment in range(int(segment_count)):
            frames = np.frombuffer(f"{text} {segment} {start_s or 0:g}".encode(), np.uint8)
            times = {"start_s": (start_s or 0) + segment, "end_s": (start_s or 0) + segment + 1, "times_s": [0]}
            yield SimpleNamespace(segment=segment, frames=frames, is_video=True, signals=signals, **times)
        if text.startswith("undecodable"):
            raise ItemError("decode", "truncated")

    def submit(self, id, pixels, times_s, is_video, segment, metadata, uri):
        future = Future()
        text = pixels.tobytes().decode()
        self.searched.append(text)
        if text.startswith("unsearchable") and segment == 0:
            future.set_exception(RuntimeError("the model failed"))
            return future
        columns = {"origin": "generated", "clip_score": 1, "confidence": 0.5, "keyframe_times_s": [0], "sentences": []}
        future.set_result(SimpleNamespace(caption=text, keyframe_embeddings=pixels[None].astype("f4"), **columns))
        return future

    @contextmanager
    def _run_stages(self, inputs, stages):
        tables = map(encode_bundle, inputs)
        for stage in stages:
            actor = StageActor(stage, retry_timeout_s=0)
            tables = [output for table in tables for output in actor(table)]
        results = ResultStream(self.deliver(tables), buffer_size=1)
        try:
            yield results
        finally:
            results.close()

    def _count_writes(self, write):
        def write_or_die(url, *arguments):
            if self.remaining_writes is not None and url.startswith(self.run_url) and not url.endswith(lock.LOCK_NAME):
                if not self.remaining_writes:
                    raise Killed
                self.remaining_writes -= 1
            return write(url, *arguments)

        return write_or_die

    def _read_table(self, table):
        url = files.join(self.run_url, table)
        if files.is_local(url):
            return pq.read_table(url).to_pylist() if any(Path(url).glob("*.parquet")) else []
        return [row for name in files.list_names(url) for row in read_part(files.join(url, name)).to_pylist()]
