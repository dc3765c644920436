"""Conformal prediction, calibrated on whole domains that a model never saw."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from domainbed_icrm.errors import UserError

#: How many of a context's rows have labels, and how many it has in all.
Condition = tuple[int, int]
#: A level between two of these is rounded up.
LEVELS = np.array([*range(10, 1000, 10), 995, 999]) / 1000


def nonconformity(outputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """A regression's absolute error, or the surprise at the true class."""
    if targets.dtype.kind == "f":
        return abs(outputs[:, 0] - targets)
    return surprise(outputs)[np.arange(len(targets)), targets]


def surprise(logits: np.ndarray) -> np.ndarray:
    return -torch.from_numpy(logits).double().log_softmax(1).numpy()


@dataclass(frozen=True)
class Calibration:
    #: In rising order, from no context at all.
    conditions: list[Condition]
    #: For each condition, the nonconformity that each of `LEVELS` allows.
    limits: list[list[float]]

    @staticmethod
    def of(by_domain: Mapping[Condition, Sequence[np.ndarray]]) -> "Calibration":
        """From the nonconformities in each domain. Each domain counts the same."""
        conditions, limits = sorted(by_domain), []
        for domains in map(by_domain.__getitem__, conditions):
            scores = np.concatenate(domains)
            weights = np.concatenate([np.full(len(own), 1 / len(own)) for own in domains])
            order = scores.argsort()
            # A new domain may be harder than all of these, so they get a share less of the misses.
            wanted = len(domains) * (1 - (1 - LEVELS) * len(domains) / (len(domains) + 1))
            limits.append(scores[order][weights[order].cumsum().searchsorted(wanted)].tolist())
        return Calibration(conditions, limits)

    def sets(self, logits: np.ndarray, given: np.ndarray, level: float) -> np.ndarray:
        return surprise(logits) <= self.limit(given, level)

    def intervals(self, outputs: np.ndarray, given: np.ndarray, level: float) -> np.ndarray:
        return outputs + self.limit(given, level) * [-1, 1]

    def limit(self, given: np.ndarray, level: float) -> np.ndarray:
        """[rows, 1], for each row's condition [rows, 2]: that of the richest which it reaches."""
        if not (isinstance(level, float | np.floating) and 0 < level <= LEVELS[-1]):
            raise UserError(f"level must be above 0 and at most {LEVELS[-1]}, not {level!r}.")
        is_reached = (given[:, None] >= np.array(self.conditions)).all(2)
        richest = (is_reached * np.arange(len(self.conditions))).max(1)
        return np.array(self.limits)[richest, LEVELS.searchsorted(level - 1e-7), None]
