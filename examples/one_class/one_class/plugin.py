from domainbed_icrm.hooks import MetricEntry, ScenarioEntry, hookimpl


@hookimpl
def domainbed_scenarios() -> list[ScenarioEntry]:
    return [ScenarioEntry("one_class", "one_class.scoring:OneClass", "context from one class")]


@hookimpl
def domainbed_metrics() -> list[MetricEntry]:
    target = "one_class.scoring:brier"
    return [MetricEntry("brier", target, "Brier score", higher_is_better=False, percent=False)]
