"""Metrics: each is a number from logits [n, classes] and labels [n]."""

import math
from collections.abc import Callable, Mapping

import numpy as np

from domainbed_icrm import notices
from domainbed_icrm.catalogue import registry

Metric = Callable[[np.ndarray, np.ndarray], float]
N_BINS = 15


def accuracy(logits: np.ndarray, labels: np.ndarray) -> float:
    return float((logits.argmax(1) == labels).mean())


def balanced_accuracy(logits: np.ndarray, labels: np.ndarray) -> float:
    return _by_class(logits.argmax(1), labels)["balanced_accuracy"]


def worst_class_accuracy(logits: np.ndarray, labels: np.ndarray) -> float:
    return _by_class(logits.argmax(1), labels)["worst_class_accuracy"]


def macro_f1(logits: np.ndarray, labels: np.ndarray) -> float:
    return _by_class(logits.argmax(1), labels)["macro_f1"]


def _by_class(predicted: np.ndarray, labels: np.ndarray) -> dict[str, float]:
    """Over the classes that occur among the labels, as in WILDS.

    With only one they are undefined: a model that never finds a rare class would score in full.
    """
    counts = np.bincount(labels)
    right = np.bincount(labels, predicted == labels)[counts > 0]
    said = np.bincount(predicted, None, len(counts))[: len(counts)][counts > 0]
    counts = counts[counts > 0]
    found = {
        "balanced_accuracy": (right / counts).mean(),
        "worst_class_accuracy": (right / counts).min(),
        "macro_f1": (2 * right / (counts + said)).mean(),
    }
    return {name: float(value) if len(counts) > 1 else math.nan for name, value in found.items()}


def pooled_metrics(
    predictions: np.ndarray, margins: np.ndarray | None, labels: np.ndarray
) -> dict[str, list[float]]:
    """From [sizes, n] of the predicted classes and, for two classes, of the logits' differences."""
    by_size = [_by_class(predicted, labels) for predicted in predictions]
    found = {name: [values[name] for values in by_size] for name in by_size[0]}
    if margins is not None:
        found["auroc"] = [auroc(np.stack([0 * margin, margin], 1), labels) for margin in margins]
    return {name: values for name, values in found.items() if math.isfinite(values[0])}


def nll(logits: np.ndarray, labels: np.ndarray) -> float:
    if labels.max() >= logits.shape[1]:
        return math.nan
    below = logits - logits.max(1, keepdims=True)
    losses = np.log(np.exp(below).sum(1)) - below[np.arange(len(labels)), labels]
    return float(losses.mean(dtype=float))


def calibration(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """[3, bins] of equal width in confidence: examples, their confidences' sum, and right ones."""
    confidence = 1 / np.exp(logits - logits.max(1, keepdims=True)).sum(1, dtype=float)
    bins = np.ceil(confidence * N_BINS).astype(int).clip(1, N_BINS) - 1
    sums = (None, confidence, logits.argmax(1) == labels)
    return np.array([np.bincount(bins, weights, N_BINS) for weights in sums])


def ece(logits: np.ndarray, labels: np.ndarray) -> float:
    _, confidence, right = calibration(logits, labels)
    return float(np.abs(confidence - right).sum() / len(labels))


def auroc(logits: np.ndarray, labels: np.ndarray) -> float:
    if logits.shape[1] != 2 or not 0 < labels.sum() < len(labels):
        return math.nan
    scores = logits[:, 1].astype(float) - logits[:, 0]
    negative, positive = np.sort(scores[labels == 0]), scores[labels == 1]
    below = negative.searchsorted(positive, "left") + negative.searchsorted(positive, "right")
    return float(below.mean() / 2 / len(negative))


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
