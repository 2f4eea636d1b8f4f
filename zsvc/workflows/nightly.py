"""One night of the benchmark: caption and score every run, compare with earlier nights, and record the results."""

import json
import logging
import os
import re
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

import pyarrow.compute as pc

from zsvc.errors import ZsvcError
from zsvc.evaluation.labels import get_run_label
from zsvc.evaluation.published import find_published_scores
from zsvc.evaluation.scores import Scores
from zsvc.report.nightly_index import write_nightly_index
from zsvc.report.page import write_report
from zsvc.runtime.session import ray_session
from zsvc.store import files
from zsvc.store.artifact import ArtifactFormat, OutputDirectory
from zsvc.store.run import Run
from zsvc.store.tables import write_table
from zsvc.studies import history
from zsvc.studies.commit import find_commit
from zsvc.studies.display import describe_regression
from zsvc.studies.history import COVERAGE, HISTORY, SPEED, HistoryRow
from zsvc.studies.nightly_config import DEFAULT_FLOORS, NAME_PATTERN, NightlyConfig, RunSpec, Sweep, load_nightly_config
from zsvc.studies.regressions import (
    BaselineComparison,
    apply_floor,
    assign_statuses,
    compare_with_baseline,
    select_baselines,
)
from zsvc.studies.sweep_plots import plot_sentence_curves, plot_sweep
from zsvc.workflows.caption import caption_corpus
from zsvc.workflows.evaluate import Evaluation, describe_errors, evaluate_captions

logger = logging.getLogger(__name__)

# `problems` maps a run's path to the errors of its last attempt, which the history has no rows for.
NIGHTLY_FORMAT = ArtifactFormat("nightly", "zsvc-nightly.json", keys=("problems",))


@dataclass
class Night:
    name: str
    output: str
    rows: list[HistoryRow] = field(default_factory=list)  # as in the history
    problems: list[str] = field(default_factory=list)  # the runs and metrics that raised an error
    plots: list[str] = field(default_factory=list)  # URLs
    reports: dict[str, str] = field(default_factory=dict)  # URLs, by the run's path

    @property
    def regressions(self) -> list[HistoryRow]:
        return [row for row in self.rows if row["status"] == "regressed"]

    @property
    def passed(self) -> bool:
        return not self.regressions and not self.problems

    def describe_failure(self) -> list[str]:
        """The errors, the regressed measures with their worst items, the reports to open, and the remedy."""
        lines = list(self.problems)
        lines += [f"{row['dataset']}, {row['variant']}: {describe_regression(row)}" for row in self.regressions]
        run_paths = dict.fromkeys(map(history.get_run_path, self.regressions))
        lines += [f"Report: {self.reports[path]}" for path in run_paths if path in self.reports]
        if any(map(history.is_below_floor, self.regressions)):
            lines.append("If a value below its floor is expected, lower it under `floors` in the configuration.")
        elif not self.problems:
            lines.append("If the change is intended, repeat the night with --accept.")
        return lines


def run_nightly(
    config: str | os.PathLike[str],
    output: str | os.PathLike[str] | None = None,
    night: str | None = None,
    accept: bool = False,
) -> Night:
    """Run or resume a night, by default today's (UTC). With `accept`, its results become the baseline."""
    nightly_config = load_nightly_config(os.fspath(config))
    run_specs, sweeps = nightly_config.plan_runs()
    output = output or nightly_config.output
    if not output:
        raise ZsvcError("Give the directory of the history, with `output:` in the configuration or with --output.")
    name = night or datetime.now(UTC).date().isoformat()
    if not re.fullmatch(NAME_PATTERN, name):
        raise ZsvcError(f"The night {name!r} cannot name a directory. Use letters, digits and dashes: 2027-03-01.")

    directory = OutputDirectory(output, NIGHTLY_FORMAT)
    _add_missing_manifest(directory)
    with directory.lock() as manifest:
        job = _NightlyJob(nightly_config, directory, manifest or {"problems": {}}, name, accept)
        with ray_session():
            for number, spec in enumerate(run_specs, 1):
                logger.info("Run %d of %d: %s, %s", number, len(run_specs), spec.dataset, spec.variant)
                job.process_run(spec)
        job.write_plots(sweeps)
        job.write_pages()
    return job.night


def _add_missing_manifest(directory: OutputDirectory) -> None:
    """Migrate a directory that was written before the nightly had a manifest."""
    with files.translate_errors("read", directory.url):
        has_results = any(files.exists(files.join(directory.url, name)) for name in ("history", "runs"))
    if has_results and directory.read_manifest() is None:
        directory.write_manifest({"problems": {}})


class _NightlyJob:
    def __init__(
        self, config: NightlyConfig, directory: OutputDirectory, manifest: dict[str, Any], name: str, accept: bool
    ) -> None:
        self.config = config
        self.directory = directory
        self.manifest = manifest
        self.accept = accept
        self.night = Night(name, directory.url)
        self.commit = find_commit()
        rows = history.read_history(directory.url).to_pylist()
        self.previous_attempt_rows = [row for row in rows if row["night"] == name]
        self.started = self.previous_attempt_rows[0]["started"] if self.previous_attempt_rows else datetime.now(UTC)
        self.earlier_rows = [row for row in rows if row["started"] < self.started]
        self.comparisons: list[BaselineComparison] = []
        self.scored_runs: dict[str, Run] = {}  # by path
        directory.write_manifest(manifest)

    def process_run(self, spec: RunSpec) -> None:
        """Caption, score and compare one run, and add it to the history. Its failure does not affect other runs."""
        key = self._make_key(spec)
        path = history.get_run_path(key)
        url = files.join(self.directory.url, path)
        previous_rows = {row["metric"]: row for row in self.previous_attempt_rows if key.items() <= row.items()}
        template: HistoryRow = dict.fromkeys(HISTORY.names) | key
        template.update(started=self.started, basis="", preset=spec.settings.preset, run=files.redact(url))
        template["commit"] = self.commit
        try:
            rows, problems = self._measure_run(spec, url, template, previous_rows)
        except ZsvcError as error:
            problems = [files.redact(str(error))]
            rows = list(previous_rows.values()) or [_make_failure_row(url, template)]
        self.night.problems += [f"{spec.dataset}, {spec.variant}: {problem}" for problem in problems]
        self.night.rows += rows
        assign_statuses(self.comparisons, self.config.tolerances)

        self.manifest["problems"].pop(path, None)
        if problems:
            self.manifest["problems"][path] = problems
        self.directory.write_manifest(self.manifest)
        finished_paths = set(map(history.get_run_path, self.night.rows))
        other_rows = [row for row in self.previous_attempt_rows if history.get_run_path(row) not in finished_paths]
        history.write_night(self.directory.url, self.night.name, self.night.rows + other_rows)

    def write_plots(self, sweeps: list[Sweep]) -> None:
        for sweep in sweeps:
            stem = f"plots/{self.night.name}/{sweep.dataset}-{sweep.variant}-{sweep.key}"
            self._write_plot(f"{stem}.png", plot_sweep(sweep, self.night.rows))
            paths = {spec.variant: history.get_run_path(self._make_key(spec)) for spec in sweep.runs}
            if runs := {variant: self.scored_runs[path] for variant, path in paths.items() if path in self.scored_runs}:
                self._write_plot(f"{stem}-by-sentence.png", plot_sentence_curves(f"{sweep.dataset}: {sweep.key}", runs))

    def write_pages(self) -> None:
        """Write the runs' reports and the index. A page that cannot be written does not fail the night."""
        for path, run in self.scored_runs.items():
            try:
                self.night.reports[path] = write_report(run.url)
            except ZsvcError as error:
                logger.warning("No report for %s: %s", files.redact(run.url), error)
        try:
            write_nightly_index(self.directory.url, self.manifest["problems"])
        except ZsvcError as error:
            logger.warning("No index page: %s", error)

    def _make_key(self, spec: RunSpec) -> HistoryRow:
        return {"night": self.night.name, "dataset": spec.dataset, "variant": spec.variant}

    def _write_plot(self, path: str, image: bytes | None) -> None:
        if image:
            self.directory.write_bytes(path, image)
            self.night.plots.append(files.join(self.directory.display_url, path))

    def _measure_run(
        self, spec: RunSpec, url: str, template: HistoryRow, previous_rows: dict[str, HistoryRow]
    ) -> tuple[list[HistoryRow], list[str]]:
        """The run's history rows, and its problems. `previous_rows` are those of this night's last attempt."""
        dataset = self.config.datasets[spec.dataset]
        is_resumed = Run.find(url) is not None
        run = caption_corpus(dataset.input, url, spec.settings, dataset.references)
        evaluation = evaluate_captions(url, None, spec.settings, **self.config.get_evaluation_options(spec.dataset))
        scores = evaluation.scores

        is_accepted = self.accept or any(row["status"] == "accepted" for row in previous_rows.values())
        template = template | {"label": scores.label, "status": "accepted" if is_accepted else "new"}
        template |= {name: json.dumps(run.info[name], sort_keys=True) for name in ("settings", "hardware")}
        rows = _make_quality_rows(evaluation, template, dataset.published or spec.dataset, run.settings.method)
        speed_row = template | {"metric": SPEED, "basis": template["hardware"], "expected": rows[-1]["expected"]}
        speed_row["items"] = run.info["counts"]["captioned"]
        # A resumed run's time includes two start-ups and lost work, so it keeps the first attempt's speed, if any.
        if not is_resumed:
            speed_row["value"] = speed_row["items"] / run.info["seconds"]["wall"]
        elif SPEED in previous_rows:
            speed_row |= {key: previous_rows[SPEED][key] for key in ("value", "items", "expected", "basis")}
        rows.append(speed_row)
        floors = DEFAULT_FLOORS | spec.floors
        for row in rows:
            apply_floor(row, floors.get(row["metric"]), scores)
            if is_resumed and SPEED in previous_rows:
                row["commit"] = previous_rows[SPEED]["commit"]  # the code that wrote the captions

        write_table(files.join(self.directory.url, history.get_scores_path(template)), scores.to_table())
        self.comparisons += self._compare_with_baselines(rows, scores)
        history.link_run(url, self.night.name, spec.dataset, spec.variant)
        self.scored_runs[history.get_run_path(template)] = run
        unchecked_floors = sorted(spec.floors.keys() - {row["metric"] for row in rows} - evaluation.errors.keys())
        floor_problems = [f"{name} has a floor but was not scored. Add it to `metrics`." for name in unchecked_floors]
        return rows, describe_errors(evaluation.errors) + floor_problems

    def _compare_with_baselines(self, rows: list[HistoryRow], scores: Scores) -> list[BaselineComparison]:
        scores_by_night = {self.night.name: scores}

        def load_scores(row: HistoryRow) -> Scores:
            if row["night"] not in scores_by_night:
                url = files.join(self.directory.url, history.get_scores_path(row))
                stored_scores = Scores.read(url)
                if stored_scores is None:
                    raise ZsvcError(f"The baseline {files.redact(url)} is missing. Restore it, or use --accept.")
                scores_by_night[row["night"]] = stored_scores
            return scores_by_night[row["night"]]

        is_accepted = any(row["status"] == "accepted" for row in rows)
        comparisons = []
        for row in rows:
            for baseline in select_baselines(row, self.earlier_rows):
                try:
                    comparisons.append(compare_with_baseline(row, baseline, load_scores, self.config.tolerances))
                except ZsvcError:
                    if not is_accepted:
                        raise
        return comparisons


def _make_quality_rows(
    evaluation: Evaluation, template: HistoryRow, dataset_name: str, method: str
) -> list[HistoryRow]:
    """A row for every metric, and last one for the coverage: that of the metric that scored the smallest fraction."""
    published = find_published_scores(dataset_name, method, template["label"])
    published_values = published.scores if published else {}
    overall = evaluation.summary.filter(pc.field("subset") == "all")
    summaries = overall.select(["metric", "value", "interval", "items", "expected", "basis"]).to_pylist()
    rows = [template | summary | {"published": published_values.get(summary["metric"])} for summary in summaries]
    least_covered = min(summaries, key=lambda summary: summary["items"] / summary["expected"])
    return [*rows, template | _make_coverage(least_covered["items"], least_covered["expected"])]


def _make_coverage(item_count: int, expected_count: int | None) -> HistoryRow:
    fraction = item_count / (expected_count or 1)
    return {"metric": COVERAGE, "value": fraction, "items": item_count, "expected": expected_count}


def _make_failure_row(url: str, template: HistoryRow) -> HistoryRow:
    """The only row of a run that could not be captioned or scored."""
    run = Run.find(url)
    counts = run.info.get("counts", {}) if run else {}
    coverage = _make_coverage(counts.get("captioned", 0), counts.get("expected"))
    return template | coverage | {"label": get_run_label(run), "status": "regressed"}
