"""The built-in datasets, scenarios, metrics, feeds, trainers, transforms and launchers."""

from importlib import import_module
from typing import Any

from domainbed_icrm.entries import (
    DatasetEntry,
    FeedEntry,
    LauncherEntry,
    MetricEntry,
    ScenarioEntry,
    TrainerEntry,
    TransformEntry,
)
from domainbed_icrm.errors import import_extra
from domainbed_icrm.hooks import hookimpl
from domainbed_icrm.settings import TRACKERS, Hparams

_SCENARIOS, _METRICS = "domainbed_icrm.evaluation.scenarios", "domainbed_icrm.core.metrics"


@hookimpl
def domainbed_datasets() -> list[DatasetEntry]:
    return import_module("domainbed_icrm.datasets").CATALOGUE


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
        ScenarioEntry("online", f"{_SCENARIOS}:Online", "batch after batch of an environment"),
        ScenarioEntry(
            "continual", f"{_SCENARIOS}:Continual", "the same, with no reset between them"
        ),
    ]


@hookimpl
def domainbed_metrics() -> list[MetricEntry]:
    regression: Any = {"task": "regression", "percent": False}
    return [
        _metric("accuracy", "the share of right predictions"),
        _metric("balanced_accuracy", "the mean of the classes' accuracies"),
        _metric("worst_class_accuracy", "the least of the classes' accuracies"),
        _metric("macro_f1", "the mean F1 of the classes that occur"),
        _metric("nll", "negative log-likelihood", higher_is_better=False, percent=False),
        _metric("ece", "expected calibration error, in 15 bins", higher_is_better=False),
        _metric("auroc", "area under the ROC curve, for two classes"),
        _metric("average_precision", "area under the precision-recall curve, for two classes"),
        _metric(
            "rmse", "regression: root mean squared error", higher_is_better=False, **regression
        ),
        _metric("mae", "regression: mean absolute error", higher_is_better=False, **regression),
        _metric("r2", "regression: the share of the variance explained", **regression),
        _metric("pearson", "regression: the correlation with the target", **regression),
    ]


def _metric(name: str, summary: str, **more: Any) -> MetricEntry:
    return MetricEntry(name, f"{_METRICS}:{name}", summary, **more)


_FEEDS, _TRAINERS = "domainbed_icrm.data.feed", "domainbed_icrm.train.trainers"


@hookimpl
def domainbed_feeds() -> list[FeedEntry]:
    return [
        FeedEntry("per-env", f"{_FEEDS}:Feed", "a minibatch from each sampled environment"),
        FeedEntry("distinct", f"{_FEEDS}:DistinctFeed", "the same, cut short rather than repeat"),
        FeedEntry("pooled", f"{_FEEDS}:PooledFeed", "minibatches from all environments together"),
    ]


@hookimpl
def domainbed_trainers() -> list[TrainerEntry]:
    return [
        TrainerEntry("gradient", f"{_TRAINERS}:GradientTrainer", "descends a Method's loss"),
        TrainerEntry("update", f"{_TRAINERS}:Trainer", "calls the algorithm's own update"),
        TrainerEntry("bilevel", f"{_TRAINERS}:BilevelTrainer", "the same, with a second batch"),
    ]


@hookimpl
def domainbed_transforms() -> list[TransformEntry]:
    summaries = {
        "affine": "images: turned, sheared, scaled and moved",
        "warp": "images: bent by a smooth field",
        "flip": "images: mirrored, half of the time",
        "translate": "images: moved by whole pixels",
        "gamma": "intensities raised to a power",
        "stroke": "images: bright parts grown or shrunk",
        "rotation": "signals: every three channels turned as one sensor",
        "stretch": "signals: faster or slower",
        "amplitude": "signals: the swings about a window's mean, larger or smaller",
        "gain": "each channel or feature scaled",
        "domains": "moved as the training domains are from each other, and scaled",
        "offset": "each channel or feature moved",
    }
    module = "domainbed_icrm.data.transforms"
    return [TransformEntry(name, f"{module}:{name}", text) for name, text in summaries.items()]


_PACKAGE = "domainbed_icrm.jobs.launchers"
_POOL: Any = {"waits": True, "shares_gpus": True}


@hookimpl
def domainbed_launchers() -> list[LauncherEntry]:
    return [
        LauncherEntry("local", f"{_PACKAGE}.local:launch", "one by one", stand_in=True, waits=True),
        LauncherEntry("dummy", f"{_PACKAGE}.local:show", "prints the commands", stand_in=True),
        LauncherEntry("parallel", f"{_PACKAGE}.parallel:launch", "a local pool", **_POOL),
        LauncherEntry("ray", f"{_PACKAGE}.on_ray:launch", "a local or remote Ray cluster", **_POOL),
        LauncherEntry("slurm", f"{_PACKAGE}.on_slurm:launch", "Slurm job arrays", waits=True),
    ]


@hookimpl
def domainbed_check_hparams(hparams: Hparams) -> None:
    for tracker in filter(hparams.get, TRACKERS):
        import_extra(tracker, tracker)
