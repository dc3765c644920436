"""A `Task` says what a target is. All that training and evaluation know of classes is here."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from domainbed_icrm import notices
from domainbed_icrm.core import metrics
from domainbed_icrm.errors import UserError, listing

#: A stream's curve has this many points.
STREAM_PARTS = 20


class Task(ABC):
    """Outputs are a model's, with `n_outputs` in their last axis. Targets are the data's."""

    #: The `task` of the metrics that apply to it.
    name: ClassVar[str]
    #: The name of `score`.
    metric: ClassVar[str]
    #: What calibration may divide the outputs by.
    temperatures: ClassVar[Sequence[float]] = (1.0,)

    @property
    @abstractmethod
    def n_outputs(self) -> int: ...

    @abstractmethod
    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """The mean over the examples."""

    @abstractmethod
    def predictions(self, outputs: np.ndarray) -> np.ndarray:
        """The target that each example is given."""

    @abstractmethod
    def score(self, predictions: np.ndarray, targets: np.ndarray) -> float:
        """The default metric. Higher is better."""

    def labels(self, predictions: np.ndarray) -> list[Any]:
        """Targets, as the user has them."""
        return list(predictions.tolist())

    def targets(self, labels: Any, respelt: Callable[[str], str] = str) -> Tensor:
        """The reverse of `labels`."""
        return torch.as_tensor(labels)

    def outputs(self, raw: Tensor) -> Tensor:
        """What a foreign algorithm's `predict` gave, in the task's form."""
        return raw

    def check_targets(self, targets: np.ndarray, where: str) -> None:
        """Raises `UserError` if they cannot be targets of this task."""
        return

    def check_trainable(self) -> None:
        return

    def unseen(self, trained: np.ndarray, tested: np.ndarray) -> list[str]:
        """The names of the tested targets that no model can learn from the trained ones."""
        return []

    def learnable(self, trained: np.ndarray, tested: np.ndarray) -> np.ndarray:
        """Which of the tested targets are not `unseen`."""
        return np.ones(len(tested), bool)

    def calibrated(self, outputs: np.ndarray, targets: np.ndarray) -> tuple[float, float]:
        """The least loss of the outputs divided by a temperature, and that temperature."""
        given, wanted = torch.from_numpy(outputs), torch.from_numpy(targets)
        return min((float(self.loss(given / t, wanted)), t) for t in self.temperatures)

    def converting(self, other: Task, tested: np.ndarray) -> np.ndarray | None:
        """A table from the targets of other data to this task's, or None if they are the same."""
        return None

    def to_pool(self, outputs: np.ndarray) -> np.ndarray:
        """As little of outputs [sizes, examples, n_outputs] as `pooled` needs."""
        return outputs[..., :0]

    def pooled(self, kept: np.ndarray, targets: np.ndarray) -> dict[str, list[float]]:
        """At each size, metrics over all test examples that a small domain says little about."""
        return {}

    def curves(
        self, outputs: np.ndarray, targets: np.ndarray, parts: np.ndarray | None
    ) -> dict[str, np.ndarray]:
        """Tables for the report, which add up over domains. `parts` are places in a stream."""
        return {}


@dataclass(frozen=True)
class Classification(Task):
    """Outputs are logits, and a target is the position of its class among them."""

    name, metric = "classification", "accuracy"
    #: None is below 1: a few easy domains are no reason to be surer of the next.
    temperatures = tuple(round(1.08**power, 2) for power in range(31))
    #: A method in a loop of one's own needs none.
    class_names: tuple[str, ...] = ()

    @staticmethod
    def of(names: Sequence[Any]) -> Classification:
        return Classification(tuple(map(str, names)))

    def __str__(self) -> str:
        return f"classes {listing(self.class_names)}"

    @property
    def n_outputs(self) -> int:
        return len(self.class_names)

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(outputs, targets)

    def predictions(self, outputs: np.ndarray) -> np.ndarray:
        return outputs.argmax(-1)

    def score(self, predictions: np.ndarray, targets: np.ndarray) -> float:
        return float((predictions == targets).mean())

    def labels(self, predictions: np.ndarray) -> list[Any]:
        return [self.class_names[target] for target in predictions]

    def targets(self, labels: Any, respelt: Callable[[str], str] = str) -> Tensor:
        """A number is also a column of the logits, unless some class has another as its name."""
        column = {name: number for number, name in enumerate(self.class_names)}
        are_columns = all(n == str(i) for n, i in column.items() if n.lstrip("-").isdigit())
        given = np.asarray(labels.cpu() if isinstance(labels, Tensor) else labels, object)
        found = []
        for label in given.ravel().tolist():
            name = as_name(label)
            if (number := column.get(name, column.get(respelt(name)))) is None:
                if not (are_columns and label in range(len(column))):
                    raise UserError(
                        f"context_labels holds {label!r}, which is none of the model's classes: "
                        f"{listing(self.class_names)}."
                    )
                number = int(label)
            found.append(number)
        return torch.tensor(found, dtype=torch.int64)

    def outputs(self, raw: Tensor) -> Tensor:
        """DomainBed reads a single output as the logit of class 1."""
        return raw if raw.shape[1] > 1 else F.pad(raw, (1, 0))

    def check_targets(self, targets: np.ndarray, where: str) -> None:
        if targets.dtype.kind == "f":
            raise UserError(f"{where} has labels that are not whole numbers.")

    def check_trainable(self) -> None:
        if self.n_outputs < 2:
            raise UserError(f"y has only the class {self.class_names[0]!r}; it takes two.")

    def unseen(self, trained: np.ndarray, tested: np.ndarray) -> list[str]:
        names = dict(enumerate(self.class_names))
        return [names.get(target, str(target)) for target in np.setdiff1d(tested, trained).tolist()]

    def learnable(self, trained: np.ndarray, tested: np.ndarray) -> np.ndarray:
        return np.isin(tested, trained)

    def converting(self, other: Task, tested: np.ndarray) -> np.ndarray | None:
        """New data numbers its classes in its own way, as when it lacks one."""
        assert isinstance(other, Classification)
        if other == self:
            return None
        column = {name: number for number, name in enumerate(self.class_names)}
        columns = np.array([column.get(name, -1) for name in other.class_names])
        if unseen := other.labels(np.unique(tested[columns[tested] < 0])):
            raise UserError(
                f"data has the classes {listing(unseen)}, which the model cannot predict: "
                f"it knows {listing(self.class_names)}."
            )
        return columns.clip(0)

    def to_pool(self, outputs: np.ndarray) -> np.ndarray:
        """Two logits are kept, since AUROC needs them. Of more, the predicted class is."""
        return outputs if outputs.shape[-1] == 2 else outputs.argmax(-1)[..., None]

    def pooled(self, kept: np.ndarray, targets: np.ndarray) -> dict[str, list[float]]:
        def at_one_size(own: np.ndarray) -> dict[str, float]:
            if own.shape[1] == 1:
                return metrics.by_class(own[:, 0], targets)
            return metrics.by_class(own.argmax(1), targets) | {"auroc": metrics.auroc(own, targets)}

        by_size = list(map(at_one_size, kept))
        defined = [name for name, value in by_size[0].items() if np.isfinite(value)]
        return {name: [values[name] for values in by_size] for name in defined}

    def curves(
        self, outputs: np.ndarray, targets: np.ndarray, parts: np.ndarray | None
    ) -> dict[str, np.ndarray]:
        found = {"calibration": metrics.calibration(outputs, targets)}
        if parts is not None:
            sums = (None, outputs.argmax(1) == targets)
            found["along_stream"] = np.array([np.bincount(parts, w, STREAM_PARTS) for w in sums])
        return found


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
    assert isinstance(data, Classification)
    return Classification.of(_output_names(data.class_names, width, names))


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
    whole = isinstance(value, float | np.floating) and float(value).is_integer()
    return str(int(value) if whole else value)
