"""What run.json records of a run, which jobs may therefore resume it, and the summary of the latest job."""

import platform
import time
from collections import Counter
from contextlib import suppress
from dataclasses import asdict, fields
from importlib import metadata
from typing import Any

from zsvc.errors import ZsvcError
from zsvc.runtime.monitor import JobProgress
from zsvc.runtime.progress import escape_unprintable, format_duration
from zsvc.runtime.tracker import JobStatistics
from zsvc.settings import Settings
from zsvc.settings.job import JobSettings
from zsvc.settings.media import DecoderSettings
from zsvc.store import files
from zsvc.store.artifact import to_stored_json
from zsvc.store.parts import EMPTY_PART, SEGMENTS, read_part
from zsvc.store.run import Run
from zsvc.store.writer import RunWriter
from zsvc.text import format_count

MISSING_TABLE = "missing.parquet"
_PACKAGES = ("zsvc", "torch", "transformers", "open_clip_torch", "ray", "pyarrow", "av", "decord", "pillow", "numpy")
_MUTABLE_SETTINGS = {field.name for field in (*fields(JobSettings), *fields(DecoderSettings))} | {"preset"}


def get_package_versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


def _has_captions(run: Run) -> bool:
    return "settings" in run.info and bool({*run.list_parts("captions"), *run.list_parts(SEGMENTS)} - {EMPTY_PART})


def get_recorded_models(run: Run) -> dict[str, Any]:
    """The models that a resume must load, by role. Empty for a run that holds no captions yet."""
    return run.info.get("models", {}) if _has_captions(run) else {}


def check_resume(writer: RunWriter, input: str, settings: Settings, models: dict[str, Any] | None = None) -> None:
    """Refuse to mix captions that were made in different ways. A run that holds none yet accepts any job."""
    run = writer.run
    if input == run.url and "settings" in run.info:
        raise ZsvcError(f"{files.redact(run.url)} is both INPUT and RUN. Caption a run into a new directory.")
    if not _has_captions(run):
        return
    if run.settings.method == "plain" and not run.settings.checkpoint and "inventory" not in run.info["models"]:
        raise ZsvcError(
            f"{files.redact(run.url)} was captioned by the default method of zsvc 0.1, which has been replaced, so it "
            "cannot be resumed. It still opens, evaluates and exports. Caption the input into a new run directory."
        )
    source_run_url = run.info.get("models", {}).get("embeddings", {}).get("name")
    stored = {**to_stored_json(asdict(run.settings)), "the input": source_run_url or run.info.get("input")}
    current = {**asdict(settings), "the input": input}
    for role, model in (models or {}).items():
        key = f"the {role} model's revision"
        stored[key] = run.info.get("models", {}).get(role)
        current[key] = model
    writer.directory.check_resume(stored, current, ignore=_MUTABLE_SETTINGS)


class StatusRecorder:
    """Writes a job's status and statistics to run.json. `expected_count` is from the input's manifest or split."""

    def __init__(self, writer: RunWriter, expected_count: int | None, start_time: float) -> None:
        self._writer = writer
        self._expected_count = expected_count
        self._start_time = start_time
        self._earlier_seconds = dict(writer.run.info.get("seconds", {}))

    def __call__(self, status: str, statistics: JobStatistics, **other_fields: Any) -> None:
        wall_s = time.monotonic() - self._start_time
        seconds: Any = Counter(self._earlier_seconds)
        seconds.update(statistics.worker_seconds)
        seconds["wall"] += wall_s if statistics.has_work else 0
        counts = {
            "expected": self._expected_count or statistics.found_count,
            "found": statistics.found_count,
            "captioned": statistics.stored_count,
            "failed": statistics.failed_count,
            "rows": statistics.row_count,
        }
        job = {
            "id": statistics.job_id,
            "captioned": statistics.new_count,
            "changed": statistics.changed_count,
            "missing": statistics.missing_count,
            "seconds": round(wall_s, 3),
            "progress": asdict(statistics.progress),
            "stop_reason": statistics.stop_reason,
        }
        self._writer.write_info(
            **other_fields,
            **{"hardware": self._writer.run.info.get("hardware", {}), **statistics.model_info},
            status=status,
            counts=counts,
            seconds={stage: round(value, 3) for stage, value in seconds.items()},
            job=job,
        )

    def record_progress(self, progress: JobProgress) -> None:
        self._writer.write_info(job={**self._writer.run.info["job"], "progress": asdict(progress)})


def format_first_errors(run: Run, count: int = 3) -> list[str]:
    rows = run.read_first_rows("errors", count, ["id", "message"])
    return [escape_unprintable(f"  {row['id']}: {row['message']}") for row in rows]


def _format_job_captions(run: Run, count: int) -> list[str]:
    """Up to `count` of the latest job's rows, from the last parts that it wrote."""
    rows: list[dict[str, Any]] = []
    for name in reversed(run.list_parts("captions")[-count:]):
        part_rows = read_part(files.join(run.url, "captions", name), ["id", "caption", "job_id"]).to_pylist()
        rows = [row for row in part_rows if row.get("job_id") == run.info["job"]["id"]] + rows
        if not 0 < len(rows) < count:
            break
    return [escape_unprintable(f"  {row['id']}: {row['caption']}") for row in rows[:count]]


def format_summary(run: Run, sample_count: int = 5) -> str:
    """What the latest job did, and what the run holds now."""
    counts = run.info["counts"]
    job = run.info["job"]
    url = files.redact(run.url)
    segments = f" in {counts['rows']:,} segments" if counts["rows"] != counts["captioned"] else ""
    total = f"{counts['captioned']:,} of {format_count(counts['found'])}{segments}"
    outcome = f"{counts['failed']:,} failed, in {format_duration(job['seconds'])}"

    lines = _format_job_captions(run, sample_count)
    if job["captioned"] == counts["captioned"] and not job["changed"]:
        lines.append(f"Captioned {total}, {outcome}. The captions are in {url}/captions")
    else:
        changed = f" ({job['changed']:,} had changed)" if job["changed"] else ""
        lines.append(f"Captioned {format_count(job['captioned'])} in this job{changed}, {outcome}.")
        lines.append(f"The run holds {total}. The captions are in {url}/captions")
    if counts["expected"] > counts["found"]:
        lines.append(f"Expected {format_count(counts['expected'])} and found {counts['found']:,}.")
    if job["missing"]:
        lines.append(
            f"No longer in the input, or not readable: {format_count(job['missing'], 'captioned item')}. "
            f"The captions stay, and {url}/{MISSING_TABLE} has the ids."
        )
        ids = read_part(files.join(run.url, MISSING_TABLE), ["id"])["id"][:3].to_pylist()
        lines += [escape_unprintable(f"  {id}: missing") for id in ids]
    if counts["failed"]:
        lines.append(f"The failures are in {url}/errors; the same command tries them again.")
        lines += format_first_errors(run)
    return "\n".join(lines)
