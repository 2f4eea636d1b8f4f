"""A run's status, read from its directory alone. It imports neither Ray nor torch, and writes nothing."""

from os import PathLike
from typing import Any

from zsvc.report.error_groups import group_errors
from zsvc.runtime.monitor import STARTING, JobProgress
from zsvc.runtime.progress import escape_unprintable, format_duration
from zsvc.store import files
from zsvc.store.lock import LOCK_NAME, Lock
from zsvc.store.run import Run
from zsvc.text import format_count

_RESUME_ADVICE = "The same `zsvc caption` command resumes it."


class _LockReader(Lock):
    def find_active_holder(self) -> dict[str, Any] | None:
        """For a holder on another machine, it waits for the next heartbeat or for that to time out."""
        holder = self._read_holder()
        return {"host": holder["host"], "pid": holder["pid"]} if holder and self._is_active(holder) else None


def get_status(run: str | PathLike[str]) -> dict[str, Any]:
    """What `zsvc status --json` prints. Its `status` is `running`, `dead`, `stopped` or `finished`."""
    url = files.make_absolute(str(run))
    holder = None
    with files.translate_errors("read", url):
        if Run.find(url) or files.exists(files.join(url, LOCK_NAME)):
            holder = _LockReader(url).find_active_holder()
    # Read after the lock, since the job may have finished meanwhile. A first job writes run.json after its listing.
    stored_run = Run.find(url) if holder else Run.open(url)
    info = stored_run.info if stored_run else {}
    job = info.get("job", {})
    status = info.get("status")
    if holder and status != "running":  # run.json describes an earlier job, if any
        job = {"progress": {"state": STARTING}}
    if holder:
        status = "running"
    elif status == "running":
        status = "dead"
    progress = job.get("progress", {})
    is_unfinished = status in ("running", "dead")
    return {
        "run": files.redact(url),
        "status": status,
        "process": holder,
        "stop_reason": job.get("stop_reason"),
        "state": progress.get("state") if is_unfinished else None,
        "waiting_for": progress.get("waiting_for") if is_unfinished else None,
        "counts": info.get("counts", {}),
        "seconds": info.get("seconds", {}),
        "stages": progress.get("stages", {}),
        "bottleneck": progress.get("bottleneck"),
        "remedy": progress.get("remedy"),
        "errors": [
            {
                "stage": group.stage,
                "cause": group.message,
                "count": group.count,
                "example_ids": [example.id for example in group.examples],
            }
            for group in (group_errors(stored_run) if stored_run else [])
        ],
    }


def format_status(status: dict[str, Any]) -> str:
    """`status` is from `get_status`."""
    progress = JobProgress(**{name: status[name] for name in JobProgress.__dataclass_fields__})
    lines = [f"{status['run']}: {status['status']}"]
    if process := status["process"]:
        lines[0] += f" (process {process['pid']} on {process['host']})"
    if status["state"]:
        lines.append(f"{'State' if process else 'Last state'}: {progress.format_state()}")
    if status["status"] == "dead":
        lines.append(f"Its job was killed, or can no longer write to the run directory. {_RESUME_ADVICE}")
    elif status["status"] == "stopped":
        lines.append(f"Reason: {status['stop_reason']}" if status["stop_reason"] else _RESUME_ADVICE)
    if counts := status["counts"]:
        lines.append(
            f"Captioned {counts['captioned']:,} of {format_count(counts['found'])}, {counts['failed']:,} failed"
        )
    if seconds := status["seconds"]:
        lines.append("Time: " + ", ".join(f"{stage} {format_duration(value)}" for stage, value in seconds.items()))
    if progress.stages:
        lines.append(f"Stages: {progress.format_stages()}")
    if status["errors"]:
        lines.append("Errors by cause:")
    for error in status["errors"]:
        lines.append(f"  {error['count']:,} {error['stage']}: {error['cause']} (such as {error['example_ids'][0]})")
    return "\n".join(map(escape_unprintable, lines))
