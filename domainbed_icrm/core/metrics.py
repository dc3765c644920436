"""Metrics: each is a number from outputs [n, n_outputs] and targets [n]."""

import math
from dataclasses import dataclass

import numpy as np

N_BINS = 15


@dataclass(frozen=True)
class Condensed:
    """All that these metrics read of the logits of many classes. It stands in for them."""

    #: [..., n, 3]: the best class, its log-probability, and that of the label.
    rows: np.ndarray
    n_classes: int

    @staticmethod
    def of(logits: "np.ndarray | Condensed", labels: np.ndarray) -> "Condensed":
        """Of logits [n, classes]."""
        if isinstance(logits, Condensed):
            return logits
        best, places = logits.argmax(1), np.arange(len(labels))
        below = logits - logits[places, best][:, None]
        own = below[places, labels.clip(max=logits.shape[1] - 1)]
        top = -np.log(np.exp(below).sum(1, dtype=float))
        return Condensed(np.stack([best, top, own + top], 1), logits.shape[1])

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.rows.shape[:-1], self.n_classes)

    def argmax(self, axis: int) -> np.ndarray:
        return self.rows[..., 0].astype(np.int64)

    def copy(self) -> "Condensed":
        return self

    def __getitem__(self, index: int) -> "Condensed":
        return Condensed(self.rows[index], self.n_classes)


def accuracy(logits: np.ndarray, labels: np.ndarray) -> float:
    return float((logits.argmax(1) == labels).mean())


def balanced_accuracy(logits: np.ndarray, labels: np.ndarray) -> float:
    return by_class(logits.argmax(1), labels)["balanced_accuracy"]


def worst_class_accuracy(logits: np.ndarray, labels: np.ndarray) -> float:
    return by_class(logits.argmax(1), labels)["worst_class_accuracy"]


def macro_f1(logits: np.ndarray, labels: np.ndarray) -> float:
    return by_class(logits.argmax(1), labels)["macro_f1"]


def by_class(predicted: np.ndarray, labels: np.ndarray) -> dict[str, float]:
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


def nll(logits: np.ndarray, labels: np.ndarray) -> float:
    if labels.max() >= logits.shape[1]:
        return math.nan
    return -float(Condensed.of(logits, labels).rows[:, 2].mean())


def calibration(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """[3, bins] of equal width in confidence: examples, their confidences' sum, and right ones."""
    confidence = np.exp(Condensed.of(logits, labels).rows[:, 1])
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


def average_precision(logits: np.ndarray, labels: np.ndarray, rare: int = 1) -> float:
    """Of finding the class `rare`: the mean, over its examples, of the precision down to each."""
    if logits.shape[1] != 2 or not 0 < labels.sum() < len(labels):
        return math.nan
    doubts = logits[:, 1 - rare].astype(float) - logits[:, rare]
    own = np.sort(doubts[labels == rare])
    precisions = own.searchsorted(own, "right") / np.sort(doubts).searchsorted(own, "right")
    return float(precisions.mean())


def rmse(outputs: np.ndarray, targets: np.ndarray) -> float:
    return math.sqrt(np.square(outputs[:, 0].astype(float) - targets).mean())


def mae(outputs: np.ndarray, targets: np.ndarray) -> float:
    return float(np.abs(outputs[:, 0].astype(float) - targets).mean())


def r2(outputs: np.ndarray, targets: np.ndarray) -> float:
    if not np.ptp(targets):
        return math.nan
    return float(1 - rmse(outputs, targets) ** 2 / targets.var(dtype=float))


def pearson(outputs: np.ndarray, targets: np.ndarray) -> float:
    if not (np.ptp(outputs) and np.ptp(targets)):
        return math.nan
    return float(np.corrcoef(outputs[:, 0], targets)[0, 1])
