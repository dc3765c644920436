"""The catalogue of scenarios and metrics."""

from domainbed_icrm.entries import MetricEntry, ScenarioEntry
from domainbed_icrm.hooks import hookimpl

_SCENARIOS, _METRICS = "domainbed_icrm.evaluation.scenarios", "domainbed_icrm.evaluation.metrics"


@hookimpl
def domainbed_scenarios() -> list[ScenarioEntry]:
    return [
        ScenarioEntry("iid", f"{_SCENARIOS}:IID", "random examples of the query's environment"),
        ScenarioEntry("other", f"{_SCENARIOS}:Other", "random examples of another environment"),
        ScenarioEntry("natural", f"{_SCENARIOS}:Natural", "the examples just before the query"),
        ScenarioEntry("batch", f"{_SCENARIOS}:InBatches", "the query's own batch, itself included"),
    ]


@hookimpl
def domainbed_metrics() -> list[MetricEntry]:
    return [MetricEntry("accuracy", f"{_METRICS}:accuracy", "the share of right predictions")]
