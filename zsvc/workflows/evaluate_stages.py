"""A metric model on Ray: CPU actors load frames or stored embeddings, and model actors score them."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import batched
from typing import Any

import numpy as np
import pyarrow as pa
from PIL import Image

from zsvc.corpus import resolve_media
from zsvc.corpus.run_media import RunMedia
from zsvc.errors import ZsvcError
from zsvc.evaluation.dataset import EvaluationDataset
from zsvc.evaluation.jpeg import decode_with_libjpeg9
from zsvc.evaluation.metrics import Columns
from zsvc.evaluation.metrics.models import STANDARD_FRAMES, Example, MetricModel, MetricModelSpec
from zsvc.evaluation.metrics.recall import assign_pools, compute_recall
from zsvc.media import DecodedSegment, DecoderProcess
from zsvc.runtime.progress import Progress
from zsvc.runtime.resources import PoolPlan, plan_pools
from zsvc.runtime.stages import ResultStream, Stage, run_stages
from zsvc.settings import Settings
from zsvc.store import files
from zsvc.store.parts import Row, read_part

BATCH_SIZE = 16


@dataclass
class RowResult:
    """A row's example or its scores, or else why it has none."""

    index: int
    value: Any = None
    error: str | None = None


class LoadExamples:
    """`run_media` is None for captions that are not a run's, whose media is not verified."""

    def __init__(
        self, spec: MetricModelSpec, settings: Settings, embeddings_url: str | None, run_media: RunMedia | None = None
    ) -> None:
        self._spec = spec
        self._embeddings_url = embeddings_url
        self._run_media = run_media
        self._decoder = DecoderProcess(replace(settings, **STANDARD_FRAMES, segment_by="none"))
        self._read_cached_embeddings = lru_cache(1)(self._read_embeddings)

    def __call__(self, tables: list[pa.Table]) -> Iterator[list[RowResult]]:
        rows = (row for table in tables for row in table.to_pylist())
        for batch in batched(rows, BATCH_SIZE, strict=False):
            yield [self._load_example(row) for row in batch]

    def _load_example(self, row: Row) -> RowResult:
        try:
            return RowResult(row["index"], Example(row["caption"], row["references"], **self.load_media(row)))
        except (ZsvcError, OSError) as error:
            return RowResult(row["index"], error=files.redact(f"{row['id']}: {error}"))

    def load_media(self, row: Row) -> dict[str, Any]:
        """The fields of `Example` that show the row's media."""
        spec = self._spec
        if spec.frames == 0:
            return {}
        if self._embeddings_url and (
            stored := self._read_cached_embeddings(row["part"]).get((row["id"], row["segment"]))
        ):
            return {"keyframe_embeddings": stored.values.flatten().to_numpy().reshape(len(stored), -1)}
        if row["uri"] is None:
            raise ZsvcError("its media was not found")
        sources = self._run_media.resolve(row) if self._run_media else resolve_media(row["uri"])

        def decode_row(size: int) -> DecodedSegment:
            (segment,) = self._decoder.decode(sources, size, row["start_s"], row["end_s"])
            return segment

        if spec.frames is None:
            segment = decode_row(spec.size)
            if segment.is_video:
                return {"frames": segment.frames, "is_video": True}
            return {"frames": np.stack(list(map(decode_with_libjpeg9, sources, segment.frames, strict=True)))}
        end_s = decode_row(16).end_s if row["end_s"] is None else row["end_s"]
        times_s = np.linspace(row["start_s"] or 0, end_s or 0, 2 * spec.frames + 1)[1::2].tolist()
        frames = self._decoder.frames_at(sources, times_s, spec.size if spec.crop else 2 * spec.size, spec.crop)
        images = [Image.fromarray(frame).resize((spec.size, spec.size), Image.Resampling.BICUBIC) for frame in frames]
        return {"frames": np.stack([np.asarray(image) for image in images])}

    def _read_embeddings(self, part_name: str) -> dict[tuple[str, int], pa.ListScalar]:
        url = f"{self._embeddings_url}/{part_name}"
        if not files.exists(url):
            return {}
        table = read_part(url)
        keys = zip(table["id"].to_pylist(), table["segment"].to_pylist(), strict=True)
        return dict(zip(keys, table["keyframe_embeddings"], strict=True))


class ScoreExamples:
    def __init__(self, spec: MetricModelSpec, plan: PoolPlan) -> None:
        self._spec = spec
        self._plan = plan
        self._model: MetricModel | None = None  # loaded by the first call, on the thread that runs it

    def __call__(self, results: list[RowResult]) -> Iterator[list[RowResult]]:
        loaded = [result for result in results if result.error is None]
        failed = [result for result in results if result.error is not None]
        try:
            columns = self._score_examples([result.value for result in loaded])
        except Exception as error:
            reason = str(error).strip().partition("\n")[0] or type(error).__name__
            outcome = "failed" if self._model else "did not load (--judge can name a directory that holds it)"
            raise ZsvcError(f"The model {self._spec.model!r} {outcome}: {reason}") from error
        scored = [
            RowResult(result.index, {name: values[position] for name, values in columns.items()})
            for position, result in enumerate(loaded)
        ]
        yield scored + failed

    def _score_examples(self, examples: list[Example]) -> Columns:
        if self._model is None:
            import torch

            torch.set_num_threads(self._plan.thread_count or torch.get_num_threads())
            self._model = self._spec.load(self._plan.device)
        return self._model.score(examples) if examples else {}


def run_metric_model(
    dataset: EvaluationDataset, spec: MetricModelSpec, settings: Settings, embeddings_url: str | None = None
) -> tuple[np.ndarray, Columns, list[str]]:
    """Score the captioned rows that are not blank on the connected Ray, from `embeddings_url` where it has them.

    Returns the indices of the rows that were scored, their columns, and why each of the others was not.
    """
    indices = np.flatnonzero(dataset.is_captioned & ~dataset.is_blank)
    if not len(indices):
        raise ZsvcError("Every row is blank, so there is nothing to score.")
    pool_by_row = np.zeros(len(dataset.rows), int)  # recall ranks a row among the others in its pool
    pool_by_row[indices] = assign_pools(len(indices))
    pending_by_pool = np.bincount(pool_by_row[indices])
    # In this order each stored part is read once, and only a few pools are unfinished at a time.
    sort_keys = dataset.rows["part"].dictionary_encode().combine_chunks().indices if embeddings_url else pool_by_row
    indices = indices[np.argsort(np.asarray(sort_keys)[indices], kind="stable")]

    scored_indices: list[int] = []
    errors: list[str] = []
    columns: dict[str, list[Any]] = defaultdict(list)
    pairs_by_pool: dict[int, dict[int, np.ndarray]] = defaultdict(dict)
    recall = np.zeros(len(dataset.rows))
    with (
        Progress(f"Scored with {spec.model}:") as progress,
        _start_stages(dataset, indices, spec, settings, embeddings_url) as results,
    ):
        for result in results:
            pool = pool_by_row[result.index]
            if result.error is not None:
                errors.append(result.error)
            else:
                scored_indices.append(result.index)
                if "pairs" in result.value:
                    pairs_by_pool[pool][result.index] = result.value.pop("pairs").copy()
                for name, value in result.value.items():
                    columns[name].append(value)
            pending_by_pool[pool] -= 1
            if not pending_by_pool[pool] and (pairs := pairs_by_pool.pop(pool, None)):
                recall[list(pairs)] = compute_recall(*np.stack(list(pairs.values()), axis=1))
            progress.update(len(scored_indices) + len(errors), len(indices), len(errors))
    arrays = {name: np.array(values) for name, values in columns.items()}
    return np.array(scored_indices, int), {**arrays, "siglip_recall": recall[scored_indices]}, errors


def _start_stages(
    dataset: EvaluationDataset,
    indices: np.ndarray,
    spec: MetricModelSpec,
    settings: Settings,
    embeddings_url: str | None,
) -> AbstractContextManager[ResultStream]:
    plan = plan_pools(settings, len(indices))
    references = pa.array([dataset.references[index] for index in indices], pa.list_(pa.string()))
    table = dataset.rows.take(indices).append_column("index", pa.array(indices)).append_column("references", references)
    rows_per_call = int(np.clip(len(indices) // (8 * plan.decoder_count), 4, 256))
    # `take` copies its rows. A slice would be pickled with the whole table's buffers.
    inputs = ([table.take(list(positions))] for positions in batched(range(len(table)), rows_per_call, strict=False))
    run_media = RunMedia(dataset.run) if dataset.run and spec.frames != 0 else None
    load_stage = Stage(
        name="LoadExamples",
        create_worker=partial(LoadExamples, spec, settings, embeddings_url, run_media),
        actor_count=plan.decoder_count,
        resources={"num_cpus": plan.decoder_cpus},
    )
    score_stage = Stage(
        name="ScoreExamples",
        create_worker=partial(ScoreExamples, spec, plan),
        actor_count=plan.model_count,
        resources=plan.model_resources,
    )
    return run_stages(inputs, [load_stage, score_stage])
