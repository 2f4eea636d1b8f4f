"""The options of `zsvc evaluate`."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from zsvc.errors import ZsvcError
from zsvc.evaluation.dataset import EvaluationDataset
from zsvc.evaluation.metrics import METRICS, choose_metrics
from zsvc.evaluation.metrics.models import METRIC_MODELS, MetricModelSpec


@dataclass(frozen=True, kw_only=True)
class EvaluationOptions:
    metrics: str | Sequence[str] | None = None
    references: str | None = None
    idf_from: str | None = None
    splits: str | None = None
    media: str | None = None
    training_captions: str | None = None
    training_split: str | None = None
    spice_jars: str | None = None
    spice_java: str = "java"
    judges: Mapping[str, str] = field(default_factory=dict)  # a key of METRIC_MODELS -> a hub name or a directory

    def __post_init__(self) -> None:
        if self.metrics is not None:
            choose_metrics(self.metrics)
        if unknown_names := self.judges.keys() - METRIC_MODELS.keys():
            raise ZsvcError(f"There is no judge {min(unknown_names)!r}. The judges are {', '.join(METRIC_MODELS)}.")

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> Self:
        """From the keyword arguments of a public function, which may be path objects."""
        values: dict[str, Any] = {
            name: os.fspath(value) if isinstance(value, os.PathLike) else value for name, value in keywords.items()
        }
        return cls(**values)

    def get_model_spec(self, scorer: str) -> MetricModelSpec:
        spec = METRIC_MODELS[scorer]
        return replace(spec, model=str(self.judges.get(scorer, spec.model)))

    def select_metrics(self, dataset: EvaluationDataset) -> list[str]:
        """By default, the inexpensive metrics that the inputs allow."""
        if self.metrics is not None:
            return choose_metrics(self.metrics)
        names = ["ngram", "supported", "vocabulary"]
        if self.training_captions:
            names.append("novel")
        if self.spice_jars:
            names.append("spice")
        if dataset.run or self.media:
            names.append("clip")
        return [name for name in choose_metrics(names) if dataset.has_references or not METRICS[name].needs_references]
