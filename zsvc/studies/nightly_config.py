"""The configuration of a nightly benchmark, and the runs that it specifies."""

import hashlib
import os
import re
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from zsvc.errors import ZsvcError
from zsvc.evaluation.metrics import METRICS, choose_metrics
from zsvc.evaluation.options import EvaluationOptions
from zsvc.settings import Settings
from zsvc.settings.load import load_settings, read_config, validate_config
from zsvc.store.files import redact
from zsvc.studies.history import COVERAGE, SPEED
from zsvc.text import suggest_name

NAME_PATTERN = r"[A-Za-z0-9][\w.+=-]{0,119}"  # a name becomes a directory
MAX_RUNS = 1000
# Any working captioner scores above 0 on these. BLEU-4 or `supported` can be 0 on a small sample.
DEFAULT_FLOORS = dict.fromkeys(("bleu1", "meteor", "rouge_l", "cider", "clip_score"), 1e-4)


def _check_floors(floors: dict[str, float]) -> dict[str, float]:
    measures = [*(name for name, metric in METRICS.items() if metric.scorer != "bert"), COVERAGE, SPEED]
    for name in floors:
        if name not in measures:
            raise ValueError(f"{name!r} is not a measure that can have a floor.{suggest_name(name, measures)}")
    return floors


def _split_names(value: Any) -> Any:
    return re.split(r"\s*,\s*", value) if isinstance(value, str) else value


Name = Annotated[str, Field(pattern=f"^{NAME_PATTERN}$")]
Names = Annotated[list[str], BeforeValidator(_split_names)]
Floors = Annotated[dict[str, float], AfterValidator(_check_floors)]


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True, allow_inf_nan=False)


class DatasetConfig(_Section):
    input: str
    references: str | None = None
    idf_from: str | None = None
    splits: str | None = None
    training_captions: str | None = None
    training_split: str | None = None
    published: Literal["msrvtt", "msvd", "coco"] | None = None  # by default, inferred from the dataset's name
    settings: dict[str, Any] = {}
    floors: Floors = {}


class _VariantFloors(_Section):
    """The one key of a variant that is not a setting."""

    floors: Floors


class Tolerances(_Section):
    quality: float = Field(default=0.01, ge=0, lt=1)
    false_alarms: float = Field(default=0.05, gt=0, lt=1)
    coverage: float = Field(default=0.0, ge=0, le=1)
    speed: float = Field(default=0.2, ge=0, le=1)
    speed_slack_s: float = Field(default=15.0, ge=0)


@dataclass(frozen=True)
class RunSpec:
    """One dataset under one variant, which is run every night."""

    dataset: str
    variant: str
    settings: Settings
    floors: dict[str, float]  # as configured, without `DEFAULT_FLOORS`


@dataclass(frozen=True)
class Sweep:
    """A variant on one dataset, and the runs that differ from it in the setting `key`."""

    dataset: str
    variant: str
    key: str
    runs: list[RunSpec]


class NightlyConfig(_Section):
    output: str | None = None
    datasets: dict[Name, DatasetConfig] = Field(min_length=1)
    presets: Names = []
    variants: dict[Name, dict[str, Any]] = {}
    settings: dict[str, Any] = {}
    sweep: dict[str, Annotated[list[Any], Field(min_length=1)]] = {}
    metrics: Names | None = None
    judges: dict[str, str] = {}
    spice_jars: str | None = None
    spice_java: str = "java"
    tolerances: Tolerances = Tolerances()
    floors: Floors = {}

    def get_evaluation_options(self, dataset: str) -> dict[str, Any]:
        """The keyword arguments of `evaluate_captions`."""
        options = self.model_dump(include={"metrics", "judges", "spice_jars", "spice_java"})
        dataset_keys = {"idf_from", "splits", "training_captions", "training_split"}
        return options | self.datasets[dataset].model_dump(include=dataset_keys)

    def plan_runs(self) -> tuple[list[RunSpec], list[Sweep]]:
        """Every run, with its settings validated. A swept value that a variant already has reuses the variant's run."""
        if duplicate_names := self.variants.keys() & set(self.presets):
            raise ZsvcError(f"{min(duplicate_names)!r} names both a preset and a variant. Rename the variant.")
        variants = {name: {"preset": name} for name in self.presets} | self.variants or {"default": {}}
        if len(self.datasets) * len(variants) * (1 + sum(map(len, self.sweep.values()))) > MAX_RUNS:
            raise ZsvcError(f"The configuration specifies more than {MAX_RUNS:,} runs a night.")
        runs = []
        sweeps = []
        for dataset in self.datasets:
            EvaluationOptions(**self.get_evaluation_options(dataset))  # validates them
            for variant, values in variants.items():
                variant_runs, variant_sweeps = self._plan_variant(dataset, variant, values)
                runs += variant_runs
                sweeps += variant_sweeps
        return runs, sweeps

    def _plan_variant(self, dataset: str, variant: str, values: dict[str, Any]) -> tuple[list[RunSpec], list[Sweep]]:
        values = dict(values)
        variant_floors = validate_config(_VariantFloors, {"floors": values.pop("floors", {})}).floors
        floors = self.floors | self.datasets[dataset].floors | variant_floors
        if self.metrics and (unscored := floors.keys() - {*choose_metrics(self.metrics), COVERAGE, SPEED}):
            raise ZsvcError(f"{min(unscored)} has a floor but is not in `metrics`. Add it there, or remove the floor.")
        values = self.settings | self.datasets[dataset].settings | values
        base_run = RunSpec(dataset, variant, load_settings(config=values), floors)
        runs_by_settings = {base_run.settings: base_run}
        sweeps = []
        for key, swept_values in self.sweep.items():
            swept_settings = [load_settings(config=values | {key: value}) for value in swept_values]
            for settings in swept_settings:
                name = f"{variant}+{key}={_format_name_part(getattr(settings, key))}"
                runs_by_settings.setdefault(settings, RunSpec(dataset, name, settings, floors))
            distinct_settings = dict.fromkeys([*swept_settings, base_run.settings])
            sweeps.append(Sweep(dataset, variant, key, [runs_by_settings[settings] for settings in distinct_settings]))
        return list(runs_by_settings.values()), sweeps


def _format_name_part(value: Any) -> str:
    """A value as part of a directory name. Different values never share one, even on a case-insensitive store."""
    text = redact(str(value))
    if not isinstance(value, str | tuple) or re.fullmatch(r"[a-z0-9_.-]{1,30}", text):
        return text
    slug = re.sub(r"[^A-Za-z0-9]+", "-", text).strip("-")[:20]
    return f"{slug}-{hashlib.sha256(text.encode()).hexdigest()[:6]}"


def _expand_variables(value: Any) -> Any:
    """Substitute ${NAME} from the environment."""
    if isinstance(value, dict):
        return {key: _expand_variables(element) for key, element in value.items()}
    if isinstance(value, list):
        return [_expand_variables(element) for element in value]
    if not isinstance(value, str):
        return value
    try:
        return re.sub(r"\$\{(\w+)\}", lambda match: os.environ[match[1]], value)
    except KeyError as error:
        raise ZsvcError(f"The configuration uses the environment variable {error}, which is not set.") from None


def load_nightly_config(url: str) -> NightlyConfig:
    values = {key: value for key, value in _expand_variables(read_config(url)).items() if value is not None}
    return validate_config(NightlyConfig, values, url)
