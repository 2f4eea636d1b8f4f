"""The image-set study of Tewel et al. (2022): caption quality as the images that share a caption grow less similar."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from zsvc.evaluation.bootstrap import compute_interval
from zsvc.evaluation.metrics import METRICS
from zsvc.evaluation.scores import Scores

SET_SIZES = (1, 2, 3, 4)
MEASURES = ("clip_score", "perplexity_pooled")  # pooled, since one garbled caption would dominate a mean
MAX_BINS = 5
MIN_SETS_PER_BIN = 4

CURVES = pa.schema(
    [
        ("method", pa.string()),
        ("size", pa.int32()),
        ("homogeneity", pa.float64()),  # the bin's mean
        ("metric", pa.string()),
        ("value", pa.float64()),
        ("interval", pa.list_(pa.float64())),  # [low, high] at 95%; null for one set
        ("sets", pa.int64()),
    ]
)


def compute_affinity(image_embeddings: np.ndarray, reference_embeddings: Sequence[np.ndarray]) -> np.ndarray:
    """[i, j] is the mean CLIP-S of image i's references on image j. The embeddings are unit vectors."""
    return np.stack([2.5 * np.maximum(0, texts @ image_embeddings.T).mean(axis=0) for texts in reference_embeddings])


def compute_homogeneity(affinity: np.ndarray, members: Sequence[int]) -> float:
    """The mean score of every image's references on the set's other images. A single image is scored on itself."""
    return float(np.mean([affinity[i, j] for i in members for j in members if i != j or len(members) == 1]))


def sample_sets(
    affinity: np.ndarray, set_size: int, set_count: int, generator: np.random.Generator
) -> list[tuple[int, ...]]:
    """Distinct sets, from closely related to unrelated. Needs more images than `set_size`, and at least `set_count`.

    Images drawn at random are nearly always unrelated. So a set is one image and a sample of its k nearest
    neighbours, where k is log-uniform.
    """
    image_count = len(affinity)
    sets: dict[tuple[int, ...], None] = {}
    while len(sets) < set_count:
        anchor = int(generator.integers(image_count))
        ranking = np.argsort(-(affinity[anchor] + affinity[:, anchor]), kind="stable")
        neighbor_count = int(np.exp(generator.uniform(np.log(max(set_size - 1, 1)), np.log(image_count))))
        neighbors = ranking[ranking != anchor][: max(neighbor_count, set_size - 1)]
        others = generator.choice(neighbors, set_size - 1, replace=False)
        sets[tuple(sorted([anchor, *others.tolist()]))] = None
    return list(sets)


def compute_curves(method: str, sets: pa.Table, scores: Scores) -> Iterator[dict[str, Any]]:
    """Rows of `CURVES`. The sets of a size are divided into equal-frequency bins of homogeneity."""
    rows = sets.sort_by("homogeneity").to_pylist()
    for metric in MEASURES:
        statistics_by_id = dict(zip(*scores.compute_statistics(metric), strict=True))
        compute_value = METRICS[metric].compute_value
        for set_size in SET_SIZES:
            rows_of_size = [row for row in rows if row["size"] == set_size]
            bin_count = np.clip(len(rows_of_size) // MIN_SETS_PER_BIN, 1, MAX_BINS)
            for bin_rows in np.array_split(np.array(rows_of_size), bin_count):
                if statistics := [statistics_by_id[row["id"]] for row in bin_rows if row["id"] in statistics_by_id]:
                    yield {
                        "method": method,
                        "size": set_size,
                        "homogeneity": float(np.mean([row["homogeneity"] for row in bin_rows])),
                        "metric": metric,
                        "value": float(compute_value(np.sum(statistics, axis=0))),
                        "interval": list(compute_interval(statistics, compute_value)) if len(statistics) > 1 else None,
                        "sets": len(statistics),
                    }
