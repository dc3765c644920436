"""Metrics: each is a number from logits [n, classes] and labels [n]."""

import math
from collections.abc import Callable, Mapping

import numpy as np

from domainbed_icrm import notices
from domainbed_icrm.catalogue import registry

Metric = Callable[[np.ndarray, np.ndarray], float]


def accuracy(logits: np.ndarray, labels: np.ndarray) -> float:
    return float((logits.argmax(1) == labels).mean())


def beside_accuracy() -> dict[str, Metric]:
    """Every other registered one. A broken one costs a job a warning, never its training."""
    found = {}
    for name in registry.every_name("metric"):
        try:
            if (metric := registry.metric(name).load()) is not accuracy:
                found[name] = _forgiving(name, metric)
        except Exception as error:
            notices.warn(f"The metric {name} failed to load, so it is not recorded: {error!r}")
    return found


def _forgiving(name: str, metric: Metric) -> Metric:
    def measure(logits: np.ndarray, labels: np.ndarray) -> float:
        try:
            return float(metric(logits, labels))
        except Exception as error:
            notices.warn(f"The metric {name} failed, so it has gaps: {error!r}", about=name)
            return math.nan

    return measure


def measured(
    metrics: Mapping[str, Metric], logits: np.ndarray, labels: np.ndarray
) -> dict[str, list[float]]:
    """At each size of logits [sizes, n, classes]. Each gets copies, which it may overwrite."""
    return {
        name: [float(metric(at_size.copy(), labels.copy())) for at_size in logits]
        for name, metric in metrics.items()
    }
