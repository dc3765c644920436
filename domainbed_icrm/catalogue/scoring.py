"""The catalogue of scenarios and metrics."""

from typing import Any

from domainbed_icrm.entries import MetricEntry, ScenarioEntry
from domainbed_icrm.hooks import hookimpl

_SCENARIOS, _METRICS = "domainbed_icrm.evaluation.scenarios", "domainbed_icrm.evaluation.metrics"
_STREAMS = "domainbed_icrm.evaluation.streams"


@hookimpl
def domainbed_scenarios() -> list[ScenarioEntry]:
    return [
        ScenarioEntry("iid", f"{_SCENARIOS}:IID", "random examples of the query's environment"),
        ScenarioEntry("other", f"{_SCENARIOS}:Other", "random examples of another environment"),
        ScenarioEntry("natural", f"{_SCENARIOS}:Natural", "the examples just before the query"),
        ScenarioEntry("batch", f"{_SCENARIOS}:InBatches", "the query's own batch, itself included"),
        ScenarioEntry("skewed", f"{_SCENARIOS}:Skewed", "random class shares in the context"),
        ScenarioEntry("label_shift", f"{_SCENARIOS}:LabelShift", "the same in queries and context"),
        ScenarioEntry("mixed", f"{_SCENARIOS}:Mixed", "a share from other environments"),
        ScenarioEntry("online", f"{_STREAMS}:Online", "batch after batch of an environment"),
        ScenarioEntry("continual", f"{_STREAMS}:Continual", "the same, with no reset between them"),
    ]


@hookimpl
def domainbed_metrics() -> list[MetricEntry]:
    return [
        _metric("accuracy", "the share of right predictions"),
        _metric("balanced_accuracy", "the mean of the classes' accuracies"),
        _metric("worst_class_accuracy", "the least of the classes' accuracies"),
        _metric("macro_f1", "the mean F1 of the classes that occur"),
        _metric("nll", "negative log-likelihood", higher_is_better=False, percent=False),
        _metric("ece", "expected calibration error, in 15 bins", higher_is_better=False),
        _metric("auroc", "area under the ROC curve, for two classes"),
    ]


def _metric(name: str, summary: str, **more: Any) -> MetricEntry:
    return MetricEntry(name, f"{_METRICS}:{name}", summary, **more)
