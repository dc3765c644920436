"""A `Task` says what a target is: a class, or an amount."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from domainbed_icrm import notices
from domainbed_icrm.core import metrics
from domainbed_icrm.entries import MetricEntry
from domainbed_icrm.errors import UserError, listing

Metric = Callable[[np.ndarray, np.ndarray], float]
Outputs = TypeVar("Outputs", Tensor, np.ndarray)
#: None is below 1: a few easy domains are no reason to be surer of the next.
TEMPERATURES = tuple(round(1.08**power, 2) for power in range(31))
#: A stream's curve has this many points.
STREAM_PARTS = 20
#: Where a rule is about classes, amounts count as so many bins of equal size.
N_BINS = 5
#: The first of two classes is the rare one if it has less than this share.
RARE = 0.25


def classes_of(targets: np.ndarray) -> np.ndarray:
    """The targets if they are classes, and otherwise their bins."""
    if targets.dtype.kind != "f" or not len(targets):
        return targets.astype(np.int64, copy=False)
    return np.quantile(targets, np.arange(1, N_BINS) / N_BINS).searchsorted(targets)


class _Task:
    """Outputs are a network's, with `n_outputs` in their last axis. Targets are the data's.

    What takes NumPy outputs takes them `in_units`. `Classification` says what each method is for.
    """

    #: The `task` of the metrics that apply to it.
    name: ClassVar[str]

    def check_metric(self, entry: MetricEntry) -> None:
        if entry.task != self.name:
            raise UserError(
                f"The metric {entry.name} is for {entry.task}, and this is {self.name}."
            )

    def check_same(self, other: Task) -> None:
        """This is a model's task, and `other` that of some data."""
        if other.name != self.name:
            raise UserError(
                f"The model is for {self.name}, and the data is read for {other.name}. Give the "
                f'data task="{self.name}".'
            )


@dataclass(frozen=True)
class Classification(_Task):
    """Outputs are logits, and a target is the position of its class among them."""

    name, metric = "classification", "accuracy"
    #: A method in a loop of one's own needs none.
    class_names: tuple[str, ...] = ()
    #: Each class as the user has it, where it came with a type.
    class_values: tuple[Any, ...] = field(default=(), compare=False)

    @staticmethod
    def of(names: Sequence[Any], values: Sequence[Any] = ()) -> Classification:
        plain = [v.item() if isinstance(v, np.generic) else v for v in values]
        # A model's file holds them as JSON.
        stored = (v if isinstance(v, str | int | float) else as_name(v) for v in plain)
        return Classification(tuple(map(str, names)), tuple(stored))

    def __str__(self) -> str:
        return f"classes {listing(self.class_names)}"

    @property
    def n_outputs(self) -> int:
        return len(self.class_names)

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """The mean over the examples."""
        return F.cross_entropy(outputs, targets)

    def predictions(self, outputs: np.ndarray) -> np.ndarray:
        return outputs.argmax(-1)

    def score(self, predictions: np.ndarray, targets: np.ndarray) -> float:
        """The value of `metric`. Higher is better."""
        return float((predictions == targets).mean())

    def calibrated(self, outputs: np.ndarray, targets: np.ndarray) -> tuple[float, float]:
        """The least loss of the outputs divided by a temperature, and that temperature."""
        given, wanted = torch.from_numpy(outputs), torch.from_numpy(targets)
        return min((float(self.loss(given / t, wanted)), t) for t in TEMPERATURES)

    def fitted(self, targets: np.ndarray) -> Task:
        """The task of a model that is trained on these."""
        return self

    def scaled(self, targets: Tensor) -> Tensor:
        """Targets, as a network sees them."""
        return targets

    def in_units(self, outputs: Outputs) -> Outputs:
        """Outputs, as a user sees them."""
        return outputs

    def labels(self, predictions: np.ndarray) -> np.ndarray:
        """Targets, as the user has them. `targets` is the reverse."""
        values = self.class_values or _as_pandas_reads(self.class_names)
        has_texts = any(isinstance(value, str) for value in values)
        return np.array(values, object if has_texts else None)[predictions]

    def targets(self, labels: Any, respelt: Callable[[str], str] = str) -> Tensor:
        """A number is also a column of the logits, unless some class has another as its name.

        They are floats, with NaN where a label is missing.
        """
        column: dict[str, float] = {name: number for number, name in enumerate(self.class_names)}
        are_columns = all(n == str(i) for n, i in column.items() if n.lstrip("-").isdigit())
        found = []
        for label in _listed(labels):
            name = as_name(label)
            number = math.nan if label is None else column.get(name, column.get(respelt(name)))
            if number is None and not (are_columns and label in range(len(column))):
                raise UserError(
                    f"The labels hold {label!r}, which is none of the model's classes: "
                    f"{listing(self.class_names)}. None or NaN marks a row without a label."
                )
            found.append(label if number is None else number)
        return torch.tensor(found, dtype=torch.float32)

    def outputs(self, raw: Tensor) -> Tensor:
        """Of a foreign `predict`. DomainBed reads a single output as the logit of class 1."""
        return raw if raw.shape[1] > 1 else F.pad(raw, (1, 0))

    def checked(self, targets: np.ndarray, where: str) -> np.ndarray:
        """In the task's type. Raises `UserError` if they cannot be its targets."""
        if targets.dtype.kind == "f":
            raise UserError(f"{where} has labels that are not whole numbers.")
        return targets

    def measuring(self, metric: Metric, targets: np.ndarray) -> Metric:
        """The metric for data with these targets. "fraud" and "ok" put the rare class first."""
        if metric is not metrics.average_precision or self.n_outputs != 2:
            return metric
        if (targets == 0).mean() >= RARE:
            return metric
        notices.caveat(f"average_precision is that of the rare class, {self.class_names[0]!r}.")
        return partial(metrics.average_precision, rare=0)

    def unseen(self, trained: np.ndarray, tested: np.ndarray) -> list[str]:
        """The names of the tested targets that no model can learn from the trained ones."""
        names = dict(enumerate(self.class_names))
        return [names.get(target, str(target)) for target in np.setdiff1d(tested, trained).tolist()]

    def converting(self, other: Task, tested: np.ndarray) -> np.ndarray | None:
        """A table from other data's targets to ours, unless it numbers its classes as we do."""
        assert isinstance(other, Classification)
        if other == self:
            return None
        column = {name: number for number, name in enumerate(self.class_names)}
        columns = np.array([column.get(name, -1) for name in other.class_names])
        if unseen := [other.class_names[c] for c in np.unique(tested[columns[tested] < 0])]:
            raise UserError(
                f"data has the classes {listing(unseen)}, which the model cannot predict: "
                f"it knows {listing(self.class_names)}."
            )
        return columns.clip(0)

    def to_pool(self, outputs: np.ndarray) -> np.ndarray:
        """What `pooled` needs: two logits, for AUROC, and of more only the predicted class."""
        return outputs if outputs.shape[-1] == 2 else outputs.argmax(-1)[..., None]

    def pooled(
        self, kept: np.ndarray, targets: np.ndarray, all_targets: np.ndarray
    ) -> dict[str, float]:
        """At one size, metrics over all test examples that a small domain says little about."""
        if kept.shape[1] == 1:
            return metrics.by_class(kept[:, 0], targets)
        precision = self.measuring(metrics.average_precision, all_targets)(kept, targets)
        ranking = {"auroc": metrics.auroc(kept, targets), "average_precision": precision}
        return metrics.by_class(kept.argmax(1), targets) | ranking

    def curves(
        self, outputs: np.ndarray, targets: np.ndarray, parts: np.ndarray | None
    ) -> dict[str, np.ndarray]:
        """Tables for the report, which add up over domains. `parts` are places in a stream."""
        found = {"calibration": metrics.calibration(outputs, targets)}
        if parts is not None:
            sums = (None, outputs.argmax(1) == targets)
            found["along_stream"] = np.array([np.bincount(parts, w, STREAM_PARTS) for w in sums])
        return found


@dataclass(frozen=True)
class Regression(_Task):
    """A network has one output, in deviations of the training targets from their mean."""

    name, metric = "regression", "rmse"
    n_outputs = 1
    mean: float = 0.0
    std: float = 1.0

    def __str__(self) -> str:
        return "a numeric target"

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return F.mse_loss(outputs[:, 0].float(), self.scaled(targets))

    def predictions(self, outputs: np.ndarray) -> np.ndarray:
        return outputs[..., 0]

    def score(self, predictions: np.ndarray, targets: np.ndarray) -> float:
        return -metrics.rmse(predictions[:, None], targets)

    def fitted(self, targets: np.ndarray) -> Regression:
        mean, std = float(targets.mean(dtype=float)), float(targets.std(dtype=float))
        if 0 < std < 1e-5 * abs(mean):
            raise UserError(
                f"The training targets differ by only {std:.2g} around {mean:.7g}, which single "
                "precision would blur. Subtract a constant from them."
            )
        if not std:
            raise UserError(f"Every training target is {mean:.7g}, so there is nothing to learn.")
        return Regression(mean, std)

    def scaled(self, targets: Tensor) -> Tensor:
        return (targets - self.mean) / self.std

    def in_units(self, outputs: Outputs) -> Outputs:
        return outputs * self.std + self.mean

    def outputs(self, raw: Tensor) -> Tensor:
        return raw.reshape(-1, 1)

    def checked(self, targets: np.ndarray, where: str) -> np.ndarray:
        if not np.isfinite(targets).all():
            raise UserError(f"{where} has targets that are NaN or infinite.")
        return targets.astype(np.float32)

    def calibrated(self, outputs: np.ndarray, targets: np.ndarray) -> tuple[float, float]:
        return (metrics.rmse(outputs, targets) / self.std) ** 2, 1.0

    def labels(self, predictions: np.ndarray) -> np.ndarray:
        return predictions

    def targets(self, labels: Any, *_: object) -> Tensor:
        try:
            found = torch.from_numpy(np.array(_listed(labels), np.float32))
        except (TypeError, ValueError) as error:
            raise UserError(f"The labels must be numbers, None or NaN: {error}.") from error
        if found.isinf().any():
            raise UserError(f"The label of row {int(found.isinf().nonzero()[0])} is infinite.")
        return found

    def measuring(self, metric: Metric, *_: object) -> Metric:
        return metric

    def unseen(self, *_: object) -> list[str]:
        return []

    def converting(self, *_: object) -> np.ndarray | None:
        return None

    def to_pool(self, outputs: np.ndarray) -> np.ndarray:
        return outputs

    def pooled(self, kept: np.ndarray, targets: np.ndarray, *_: object) -> dict[str, float]:
        measures = (metrics.rmse, metrics.mae, metrics.r2, metrics.pearson)
        return {measure.__name__: measure(kept, targets) for measure in measures}

    def curves(self, *_: object) -> dict[str, np.ndarray]:
        return {}


def _listed(labels: Any) -> list[Any]:
    """With None for every kind of gap."""
    from pandas import isna

    given = np.asarray(labels.cpu() if isinstance(labels, Tensor) else labels, object).ravel()
    return [None if isna(label) or label == "" else label for label in given.tolist()]


def _as_pandas_reads(names: Sequence[str]) -> Sequence[Any]:
    if all(re.fullmatch(r"0|-?[1-9][0-9]{0,17}", name) for name in names):
        return list(map(int, names))
    if all(re.fullmatch(r"-?(0|[1-9][0-9]{0,14})(\.[0-9]*[1-9])?", name) for name in names):
        return list(map(float, names))
    if {name.casefold() for name in names} == {"false", "true"}:
        return [name.casefold() == "true" for name in names]
    return names


Task = Classification | Regression
ANY_TASK = (Classification.name, Regression.name)
_NAME_THEM = "Pass class_names, with a name for each output in order."


def names_of(module: Any) -> list[str] | None:
    """The class names that a model carries, as scikit-learn's and Hugging Face's do."""
    names = getattr(module, "class_names", None)
    if names is None and (known := getattr(getattr(module, "config", None), "id2label", None)):
        names = [known[number] for number in sorted(known)]
        if all(re.fullmatch(r"LABEL_\d+", name) for name in names):
            return None
    return None if names is None else [as_name(name) for name in names]


def task_of_outputs(data: Task, width: int, names: Sequence[str] | None) -> Task:
    """The task of a model that was not trained on this data. It has `width` outputs."""
    if isinstance(data, Classification):
        return Classification.of(_output_names(data.class_names, width, names))
    if width != 1 or names:
        raise UserError(f"The data is for regression, and the model gives {width:,} class scores.")
    return data


def _output_names(labels: Sequence[str], width: int, names: Sequence[str] | None) -> list[str]:
    """A name for each output, spelt as in `labels`, the data's classes."""
    are_numbers = all(label.isascii() and label.isdigit() for label in labels)
    if names is not None:
        if len(names) != width:
            raise UserError(f"There are {len(names):,} class names for {width:,} outputs.")
        spelt = {_folded(label): label for label in labels if label not in names}
        found = [name if name in labels else spelt.get(_folded(name), name) for name in names]
        if twice := [label for label in labels if found.count(label) > 1]:
            raise UserError(f"Several of the model's outputs are called {twice[0]!r}.")
        if not are_numbers or any(name.lstrip("-").isdigit() for name in names):
            return found
    if are_numbers and max(map(int, labels)) < width:
        if max(map(int, labels)) <= len(labels) < width / 10:
            raise UserError(
                f"The model has {width:,} outputs, and the labels ({listing(labels)}) may be its "
                f"first ones, or may number a few of its classes anew. For the first, pass "
                f"class_names=range({width}). For the second: {_NAME_THEM}"
            )
        if 2 * len(labels) < width:
            notices.caveat(
                f"The model has {width:,} outputs and the data {len(labels):,} classes. The label "
                f"n is read as output n, from 0. If that is wrong: {_NAME_THEM}"
            )
        spelt_numbers = {int(label): label for label in labels}
        return [spelt_numbers.get(number, str(number)) for number in range(width)]
    if len(labels) != width:
        raise UserError(
            f"The model has {width:,} outputs, and the data has {len(labels):,} classes "
            f"({listing(labels)}), so nothing says which is which. {_NAME_THEM}"
        )
    notices.caveat(f"The outputs are read as {listing(labels)}, in order. If not: {_NAME_THEM}")
    return list(labels)


def _folded(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", name).casefold()


def as_name(value: Any) -> str:
    """3 and 3.0 are one name, since a column turns to floats so easily."""
    if isinstance(value, Tensor):
        value = value.item()
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    whole = isinstance(value, float | np.floating) and float(value).is_integer()
    return str(int(value) if whole else value)
