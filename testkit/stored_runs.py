"""Run directories as caption jobs write them, made with the real writer and schema but without models."""

import hashlib
import json
from dataclasses import asdict
from datetime import UTC, datetime, timedelta
from itertools import batched
from pathlib import Path

import av
import numpy as np
import pyarrow as pa

from zsvc import load_settings, schema
from zsvc.corpus import References
from zsvc.corpus.metadata import to_json_value
from zsvc.evaluation.scores import MetricProvenance, Scores
from zsvc.splits.pairs import PairOptions
from zsvc.splits.table import SPLITS, Splits
from zsvc.store.fingerprint import MediaContent
from zsvc.store.writer import open_writer
from zsvc.studies.history import link_run, write_night

COLOURS = [(220, 30, 30), (30, 200, 30), (30, 30, 220)]
EMBEDDING_WIDTH = 32


def make_row(item_id, caption="A dog runs.", clip_score=0.7, **fields):
    """A video's row in `captions/`, with its `keyframe_embeddings`. By default its media does not exist.

    `metadata` is a dict. If `uri` is a local file, the row records its content.
    """
    sentences = [("Image of a blur.", 0.5), (f"Image of {caption}", clip_score), ("Image of a thing.", 0.3)]
    row = {
        "id": item_id,
        "uri": f"/missing/{item_id}",
        "segment": 0,
        "start_s": 0.0,
        "end_s": 3.0,
        "caption": caption,
        "origin": "generated",
        "clip_score": clip_score,
        "keyframe_times_s": [0.0, 1.5],
        "sentences": [{"text": text, "tokens": 4, "clip_score": score, "log_prob": -9.0} for text, score in sentences],
        "flags": [],
        "width": 96,
        "height": 64,
        "fps": 10.0,
        "motion": 0.05,
        "brightness": 0.4,
        "sharpness": 0.1,
        "job_id": "0123456789ab",
        "captioned_at": datetime(2026, 3, 1, 12, tzinfo=UTC),
        **fields,
    }
    if "metadata" in fields:
        row["metadata"] = json.dumps(to_json_value(fields["metadata"]))
    if Path(row["uri"]).is_file():
        content = MediaContent([row["uri"]])
        row = {"fingerprint": content.fingerprint, "digest": content.compute_digest(), **row}
    embedding = make_embedding(f"{item_id}#{row['segment']}")
    return {"keyframe_embeddings": [embedding] * len(row["keyframe_times_s"]), **row}


def make_image_row(item_id, *arguments, **fields):
    image_fields = {"start_s": None, "end_s": None, "keyframe_times_s": [0.0], "fps": None, "motion": None}
    return make_row(item_id, *arguments, **image_fields | fields)


def make_blank_row(item_id, **fields):
    blank_fields = {"flags": ["blank"], "keyframe_times_s": [], "sentences": [], "motion": 0.0, "brightness": 0.0}
    return make_row(item_id, "", None, **blank_fields | fields)


def make_embedding(name):
    """A unit vector that is equal for equal names, and nearly orthogonal for different ones."""
    rng = np.random.default_rng(list(hashlib.sha256(name.encode()).digest()))
    vector = rng.normal(size=EMBEDDING_WIDTH)
    return (vector / np.linalg.norm(vector)).tolist()


def make_run_info(item_count, row_count, failed_count=0, settings=None):
    """The run.json of a finished job. `settings` override the defaults; without any, the preset is `paper`."""
    base_settings = load_settings("paper", {"sentences": 3, "seed": 7}) if settings is None else load_settings()
    found_count = item_count + failed_count
    counts = {"expected": found_count, "found": found_count, "captioned": item_count, "failed": failed_count}
    return {
        "input": "/data/clips",
        "settings": asdict(base_settings) | (settings or {}),
        "models": {
            "language": {"name": "gpt2-medium", "revision": "6dcaa7a"},
            "clip": {"name": "timm/vit_base_patch32_clip_224.openai", "revision": "a6f597a"},
        },
        "packages": {"python": "3.14.0", "zsvc": "0.1.0"},
        "hardware": {"cpu": "AMD EPYC", "gpu": None, "threads": 1, "device": "cpu", "model_workers": 1},
        "has_redacted_uris": False,
        "status": "finished",
        "counts": counts | {"rows": row_count},
        "seconds": {"wall": 100.0, "read_and_decode": 20.0, "embed": 45.0, "search": 150.0},
    }


def write_run(url, rows, errors=(), references=None, part_rows=3, settings=None, **info):
    """`errors` are (id, stage, message). `info` replaces keys of run.json."""
    item_count = len({row["id"] for row in rows})
    with open_writer(str(url)) as writer:
        writer.write_info(**make_run_info(item_count, len(rows), len(errors), settings) | info)
        for index, part in enumerate(batched(rows, part_rows, strict=False)):
            name = f"part-{index:07d}.parquet"
            writer.write_part("embeddings", name, pa.Table.from_pylist(list(part), schema.EMBEDDINGS))
            writer.write_part("captions", name, pa.Table.from_pylist(list(part), schema.CAPTIONS))
        if errors:
            error_rows = [
                {"id": item_id, "uri": f"/data/{item_id}", "stage": stage, "message": message}
                for item_id, stage, message in errors
            ]
            writer.write_part("errors", "part-0000000.parquet", pa.Table.from_pylist(error_rows, schema.ERRORS))
        writer.keep_readable("captions", schema.CAPTIONS)
        if references:
            with writer.write_table("references.parquet", schema.REFERENCES) as table:
                table.write_table(References(references).to_table())
    return str(url)


def write_scores(run_url, item_ids, segments=None, failed_ids=(), **metrics):
    """Store one value of each metric for each id, and return the summary's rows."""
    scores = Scores(pa.array(item_ids), pa.array(segments or [0] * len(item_ids), pa.int32()))
    for name, values in metrics.items():
        scores.columns[name] = np.array(values, float)
        scores.failed[name] = np.array([item_id in failed_ids for item_id in item_ids])
        scores.origins[name] = MetricProvenance(len(set(item_ids)))
    return scores.write(f"{run_url}/scores").to_pylist()


def write_splits(directory, captions, pair_counts):
    """`captions` are (id, text), and `pair_counts` has the training count of each one's noun pair."""
    rows = [
        {"id": item_id, "caption": text, "subset": PairOptions().get_subset(count), "pair_count": count}
        for (item_id, text), count in zip(captions, pair_counts, strict=True)
    ]
    Splits(pa.Table.from_pylist(rows, SPLITS), {"reading": asdict(PairOptions())}).write(str(directory))
    return str(directory)


def write_nightly_run(output_directory, nights, rows, other_runs=(), **run_options):
    """Write a history and its last night's run, and return that run's URL.

    `nights` has {metric: (value, status)} for each night. Each of `other_runs` overrides a night's first history row.
    """
    for index, measures in enumerate(nights):
        started = datetime(2026, 3, 1, tzinfo=UTC) + timedelta(index)
        night = f"{started:%Y-%m-%d}"
        history_rows = []
        for metric, (value, status) in measures.items():
            row = {"night": night, "started": started, "commit": f"c0ffee{index}"}
            row |= {"dataset": "msvd", "variant": "paper", "label": "", "basis": ""}
            row |= {"metric": metric, "value": value, "interval": [value * 0.95, value * 1.05], "status": status}
            if status != "new":
                row["baseline_night"] = f"{started - timedelta(1):%Y-%m-%d}"
                row["change"] = value - nights[index - 1][metric][0]
                row["p_value"] = 0.004
            history_rows.append(row)
        history_rows += [history_rows[0] | overrides for overrides in other_runs]
        write_night(str(output_directory), night, history_rows)
    run_url = write_run(f"{output_directory}/runs/{night}/msvd/paper", rows, **run_options)
    link_run(run_url, night, "msvd", "paper")
    return run_url


def write_video(path, frames=None, fps=10, crf=23):
    """H.264 without keyframes at cuts. By default it shows red, green and blue for one second each."""
    if frames is None:
        frames = [np.full((64, 96, 3), colour, np.uint8) for colour in COLOURS for _ in range(fps)]
    with av.open(str(path), "w") as output:
        stream = output.add_stream("libx264", fps, options={"sc_threshold": "0", "preset": "veryfast", "crf": str(crf)})
        stream.codec_context.height, stream.codec_context.width, _ = frames[0].shape
        for frame in frames:
            output.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
        output.mux(stream.encode())
    return str(path)
