"""Captions a sample in several ways, and scores them side by side.

python -m benchmarks.quality DATA CACHE SAMPLE ROW...

DATA is ZSVC_SHARED/data. A ROW is a preset with any changes, such as `default,learning_rate=0`, or a JSON file of
{id, caption} records from any captioner. Each row is compared with the first, item by item.
"""

import argparse
import json
from functools import cache
from pathlib import Path

import numpy as np
import torch
from scipy.stats import mannwhitneyu
from torch.nn.functional import normalize

from benchmarks.samples import SAMPLES, Sample
from zsvc import load_settings
from zsvc.evaluation.bootstrap import compute_interval, compute_paired_difference
from zsvc.evaluation.metrics.models import METRIC_MODELS
from zsvc.evaluation.metrics.recall import compute_recall
from zsvc.media import decode
from zsvc.models.encoders import load_encoder

RECALL_MODEL = METRIC_MODELS["siglip"]  # SigLIP 1, which guides no method
DIGITS = {"CIDEr": 0, "Supported": 2, "Content words": 1, "Recall": 2}


@cache
def load_recall_encoder():
    return load_encoder(RECALL_MODEL.model, precision="auto")


def embed_for_recall(sample):
    path = sample.cache_directory / f"{sample.name}.recall.npy"
    if not path.exists():
        settings = load_settings(frames_per_segment=RECALL_MODEL.frames)
        segments = (next(decode([str(media)], settings, crop=False)) for media in sample.paths)
        means = [load_recall_encoder().embed_frames(segment.frames).mean(dim=0) for segment in segments]
        np.save(path, normalize(torch.stack(means)).numpy())
    return np.load(path)


def load_records(sample, row):
    records = json.loads(Path(row).read_text()) if Path(row).is_file() else sample.caption(row)
    records_by_id = {record["id"]: record for record in records}
    return [records_by_id[path.name] for path in sample.paths]


def score_records(sample, records):
    captions = [record["caption"] for record in records]
    recall = compute_recall(load_recall_encoder().embed_texts(captions).numpy(), embed_for_recall(sample))
    return {**sample.score_texts(captions, sample.references), "Recall": recall}


def format_estimate(value, interval, digits):
    return f"{value:.{digits}f} ({interval[0]:.{digits}f} to {interval[1]:.{digits}f})"


def format_difference(before, after, digits):
    difference = compute_paired_difference(before, after)
    return format_estimate(difference.value, difference.interval, digits)


def describe_confidence(confidence, is_supported):
    positives = confidence[is_supported]
    negatives = confidence[~is_supported]
    auroc = mannwhitneyu(positives, negatives).statistic / len(positives) / len(negatives)
    thirds = np.array_split(np.argsort(confidence), 3)
    bins = ", ".join(f"{confidence[third].mean():.2f} -> {is_supported[third].mean():.2f}" for third in thirds)
    return f"AUROC {auroc:.2f}; mean confidence -> supported, by third: {bins}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("cache", type=Path)
    parser.add_argument("sample", choices=SAMPLES)
    parser.add_argument("rows", nargs="+")
    arguments = parser.parse_args()
    sample = Sample(arguments.sample, arguments.data, arguments.cache)
    first_scores = None
    for row in arguments.rows:
        records = load_records(sample, row)
        scores = score_records(sample, records)
        print(f"{sample.name}, {len(records)} items: {row}")
        for name, values in scores.items():
            change = f"; change {format_difference(first_scores[name], values, DIGITS[name])}" if first_scores else ""
            print(f"  {name}: {format_estimate(values.mean(), compute_interval(values), DIGITS[name])}{change}")
        if records[0].get("confidence") is not None:
            confidence = np.array([record["confidence"] for record in records])
            print(f"  Confidence: {describe_confidence(confidence, scores['Supported'] > 0)}")
        if "cpu_s" in records[0]:
            print(f"  CPU-seconds an item: {records[0]['cpu_s']:.2f}", flush=True)
        first_scores = first_scores or scores


if __name__ == "__main__":
    main()
