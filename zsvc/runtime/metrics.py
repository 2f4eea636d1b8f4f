"""A job's counters as Ray metrics, which a cluster's head serves to Prometheus with the prefix `ray_`."""

from zsvc.runtime.monitor import DOWNLOADING, LOADING, STARTING, WAITING, JobProgress

_STAGE_GAUGES = {
    "workers": "The stage's ready workers.",
    "utilization": "The fraction of time that the stage's workers were busy.",
    "items_per_s": "The items a second that the stage would reach if it never waited.",
}


class JobMetrics:
    """Gauges with the tags `output`, the job's output directory, and `job_id`."""

    def __init__(self, output_url: str, job_id: str, working_state: str) -> None:
        from ray.util.metrics import Gauge

        def create_gauge(name: str, description: str, tag_key: str) -> Gauge:
            tags = {"output": output_url, "job_id": job_id}
            return Gauge(f"zsvc_{name}", description, (*tags, tag_key)).set_default_tags(tags)

        self._states = (STARTING, WAITING, DOWNLOADING, LOADING, working_state)
        self._state = create_gauge("state", "1 for the job's state, and 0 for the others.", "state")
        self._items = create_gauge("items", "The number of items, by outcome.", "outcome")
        self._stages = {key: create_gauge(f"stage_{key}", text, "stage") for key, text in _STAGE_GAUGES.items()}

    def record(self, progress: JobProgress, item_counts: dict[str, int]) -> None:
        """`item_counts` is by outcome."""
        for state in self._states:
            self._state.set(int(state == progress.state), {"state": state})
        for outcome, count in item_counts.items():
            self._items.set(count, {"outcome": outcome})
        for role, stage in progress.stages.items():
            for key, gauge in self._stages.items():
                gauge.set(stage[key], {"stage": role})
