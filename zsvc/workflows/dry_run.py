"""`zsvc caption --dry-run`: what a job would do and cost, from a sample. It leaves the run directory untouched."""

import logging
import random
from collections import Counter
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from os import PathLike

from zsvc.corpus import read_shard
from zsvc.errors import ZsvcError
from zsvc.runtime.completion_index import CompletionIndex
from zsvc.runtime.messages import Source
from zsvc.runtime.monitor import Pool, WorkerMonitor
from zsvc.runtime.nodes import Node, count_cluster_nodes, count_resources
from zsvc.runtime.pipeline import Pipeline
from zsvc.runtime.progress import Progress, escape_unprintable, format_duration
from zsvc.runtime.resources import PoolPlan, plan_pools
from zsvc.runtime.run_manifest import check_resume
from zsvc.runtime.sample import Measurement, SampleWorker
from zsvc.runtime.session import ray_session
from zsvc.runtime.stages import Stage, run_stages
from zsvc.settings import Settings
from zsvc.settings.load import load_settings
from zsvc.store import files
from zsvc.store.artifact import OutputDirectory
from zsvc.store.retry import RetryPolicy, use_retry_policy
from zsvc.store.run import RUN_FORMAT
from zsvc.store.writer import RunWriter
from zsvc.text import format_count
from zsvc.workflows.caption import CaptionJob

logger = logging.getLogger(__name__)

GPU_SAMPLE_SIZE = 256
CPU_SAMPLE_SIZE = 16
SLOW_CPU_SAMPLE_SIZE = 4  # for methods that take minutes for a batch


@dataclass(frozen=True, kw_only=True)
class JobEstimate:
    """`plan` and `sample` are None when nothing is left to caption."""

    pending_count: int
    stored_count: int
    shard_count: int  # if it is not 0, `pending_count` assumes that all shards are the size of one
    plan: PoolPlan | None = None
    sample: Measurement | None = None
    wall_s: float = 0.0
    cpu_hours: float = 0.0
    gpu_hours: float = 0.0


def estimate_job(input: str | PathLike[str], run: str | PathLike[str], settings: Settings | None = None) -> JobEstimate:
    """What `caption_corpus` would do with the same arguments. Items that changed since an earlier job do not count."""
    settings = settings or load_settings()
    with use_retry_policy(RetryPolicy(settings.store_patience_s)), CompletionIndex() as index:
        job = CaptionJob.open(str(input), settings)
        settings = job.settings
        directory = OutputDirectory(run, RUN_FORMAT)
        writer = RunWriter(directory, directory.read_manifest() or {})  # it holds no lock, and is only read
        check_resume(writer, job.input_url, settings)
        with files.translate_errors("read", str(input)):
            index.add_sources(job.corpus.batches())
        for note in job.corpus.get_notes():
            logger.info(note)
        if writer.run.info:
            index.add_stored_items(writer)
        pending_count, shard_count = index.count_sources(pending=True)
        # A run's items all cost the same, and adjacent ones are read together.
        sources = list(islice(index.iterate_pending(), GPU_SAMPLE_SIZE)) if job.source_run else _sample_sources(index)
        if shard := next((source for source in sources if source.is_shard and not source.error), None):
            shard_size = sum(1 for _ in read_shard(shard.uris[0], settings.max_bytes))
            pending_count += max(0, shard_count * shard_size - index.count_members())
        estimate = JobEstimate(pending_count=pending_count, stored_count=index.stored_count, shard_count=shard_count)
        if not pending_count:
            return estimate

        models = job.fetch_models(writer.run)
        check_resume(writer, job.input_url, settings, models)
        pipeline = job.make_pipeline(models)
        with ray_session():
            nodes = count_cluster_nodes()
            plan = pipeline.adjust_plan(plan_pools(settings, pending_count, nodes))
            sample = _measure_sample(pipeline, plan, sources, settings.worker_timeout_s)
    return extrapolate_sample(estimate, sample, plan, nodes)


def _sample_sources(index: CompletionIndex) -> list[Source]:
    """A seeded random sample of the pending sources, in random order."""
    generator = random.Random(0)
    source_count = sum(index.count_sources(pending=True))
    indices = set(generator.sample(range(source_count), min(source_count, GPU_SAMPLE_SIZE)))
    sources = [
        replace(source, complete_ids=set())
        for source_index, source in enumerate(index.iterate_pending())
        if source_index in indices
    ]
    generator.shuffle(sources)
    return sources


def _measure_sample(pipeline: Pipeline, plan: PoolPlan, sources: list[Source], timeout_s: float) -> Measurement:
    """On one actor with a model worker's resources, since the driver's machine may have no GPU."""
    sample_size = GPU_SAMPLE_SIZE
    if plan.device == "cpu":
        sample_size = SLOW_CPU_SAMPLE_SIZE if pipeline.is_slow_on_cpu else CPU_SAMPLE_SIZE
    stage = Stage(
        name="Sample",
        create_worker=partial(SampleWorker, pipeline, plan, sample_size),
        actor_count=1,
        resources=plan.model_resources,
    )
    monitor = WorkerMonitor(f"captioning up to {sample_size} items", timeout_s)
    monitor.start_pools({stage.name: Pool(role="model", resources=stage.resources)}, 0, Counter())
    with run_stages([sources], [stage]) as results, Progress("Sampled") as progress:
        while not (messages := results.poll(1.0)):
            if messages is None:
                raise ZsvcError("the sample's result never arrived from its worker. Try again.")
            monitor.update(results.count_actors())
            progress.update(0, None, note=monitor.get_progress(0, Counter()).format_state())
        sample: Measurement = messages[0]
        progress.clear()
    if len(sample.errors) >= sample.item_count:
        reason = "\n".join(["no item of the sample could be captioned:", *_format_errors(sample)])
        raise ZsvcError(reason)
    return sample


def extrapolate_sample(estimate: JobEstimate, sample: Measurement, plan: PoolPlan, nodes: Counter[Node]) -> JobEstimate:
    """The stages overlap, so the time is that of the slower one, unless together they need more than all CPUs."""
    scale = estimate.pending_count / sample.item_count
    _, cpu_count = count_resources(nodes)
    cpu_s = scale * (sample.decode.cpu_s + sample.model.cpu_s)
    decode_s = scale * sample.decode.wall_s / plan.decoder_count
    gpu_count = plan.model_count * plan.model_resources.get("num_gpus", 0)
    model_s = scale * sample.model.wall_s / (gpu_count or plan.model_count)  # the sample had its GPU to itself
    wall_s = sample.load.wall_s + max(decode_s, model_s, cpu_s / cpu_count)
    return replace(
        estimate,
        plan=plan,
        sample=sample,
        wall_s=wall_s,
        cpu_hours=(cpu_s + plan.model_count * sample.load.cpu_s) / 3600,
        gpu_hours=gpu_count * wall_s / 3600,
    )


def _format_errors(sample: Measurement) -> list[str]:
    return [escape_unprintable(f"  {id}: {message}") for id, message in list(sample.errors.items())[:3]]


def format_estimate(estimate: JobEstimate) -> str:
    pending = format_count(estimate.pending_count)
    if estimate.shard_count:
        pending = f"about {pending} ({format_count(estimate.shard_count, 'shard')}, of which one was counted)"
    lines = [f"To caption: {pending}. Already in the run: {estimate.stored_count:,}."]
    plan = estimate.plan
    sample = estimate.sample
    if plan and sample:
        item_cpu_s = (sample.decode.cpu_s + sample.model.cpu_s) / sample.item_count
        lines += [
            f"Workers: {plan.model_count} model and {plan.decoder_count} decode, on {plan.device}.",
            f"Sample: {format_count(sample.item_count)}, {len(sample.errors)} failed, "
            f"{item_cpu_s:.2f} CPU-seconds an item.",
            *_format_errors(sample),
            f"Estimate: {format_duration(estimate.wall_s)}, {estimate.cpu_hours:,.2f} CPU-hours, "
            f"{estimate.gpu_hours:,.2f} GPU-hours.",
        ]
    return "\n".join([*lines, "Nothing was written."])
