"""Gathering blocks' logits into each split's score, and holding a scenario to the protocol."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import wraps
from typing import Any

import numpy as np
import torch

from domainbed_icrm import notices, registry
from domainbed_icrm.core.metrics import Condensed
from domainbed_icrm.core.task import STREAM_PARTS, Metric, Task
from domainbed_icrm.domains import Domains
from domainbed_icrm.errors import DivergedError, UserError
from domainbed_icrm.evaluation.passes import Answered
from domainbed_icrm.evaluation.scenario import Block, Scenario, Stage

#: 256 MB of logits. More are not left on a device, and are `Condensed` where the metrics allow.
MAX_LOGITS = 2**26


@dataclass(frozen=True)
class Score:
    """One split's results. Arrays have an axis of context sizes, then one of its examples."""

    predictions: np.ndarray
    #: The task's own metric, such as accuracy, at each size.
    values: list[float]
    #: What `Task.to_pool` keeps of the outputs.
    for_pooling: np.ndarray
    repeated_context: bool = False
    short_context: bool = False
    #: name -> its value at each size
    metrics: dict[str, list[float]] = field(default_factory=dict)
    #: `Task.curves`, at the last size.
    curves: dict[str, np.ndarray] = field(default_factory=dict)
    #: The outputs, if they were asked for.
    logits: np.ndarray | None = None

    def at_every_size(self, n_sizes: int) -> "Score":
        """From one size, for a method that ignores context."""
        return Score(
            self.predictions.repeat(n_sizes, 0),
            self.values * n_sizes,
            self.for_pooling.repeat(n_sizes, 0),
            metrics={name: values * n_sizes for name, values in self.metrics.items()},
            curves=self.curves,
            logits=None if self.logits is None else self.logits.repeat(n_sizes, 0),
        )


class Scoresheet:
    """Gathers a stage's logits. On a GPU they wait there, and are read back all at once."""

    def __init__(
        self, stage: Stage, task: Task, n_sizes: int, metrics: Mapping[str, Metric], keep: bool
    ) -> None:
        self.stage, self.task, self.metrics, self.keep = stage, task, metrics, keep
        self.shape = (n_sizes, stage.n_scored)
        #: [sizes, rows, classes], or the rows of `Condensed`. It is made for the first block.
        self.logits = np.empty(0)
        self.n_classes = 0
        self.is_condensed = False
        #: For each row: whether its context was short, or held repeats.
        self.short, self.repeats = np.zeros((2, stage.n_scored), bool)
        #: Which part of its stream each row is in, at the last size; -1 outside a stream.
        self.stream_part = np.full(stage.n_scored, -1)
        self._unread: list[Answered] = []
        self._n_unread = 0

    def add(self, answered: Answered) -> None:
        self._unread.append(answered)
        self._n_unread += answered.logits.numel()
        if answered.logits.is_cpu or self._n_unread >= MAX_LOGITS:
            self._read()

    def scores(self) -> list[Score]:
        self._read()
        return [self._score(number) for number in range(len(self.stage.scored))]

    def _read(self) -> None:
        if not self._unread:
            return
        parts = [logits.flatten() for _, logits in self._unread]
        on_host = torch.cat(parts).float().cpu().split([len(part) for part in parts])
        for (blocks, logits), flat in zip(self._unread, on_host, strict=True):
            by_block = flat.numpy().reshape(logits.shape).swapaxes(0, 1)
            for block, padded in zip(blocks, by_block, strict=True):
                self._enter(block, padded[:, : len(block.queries)])
        self._unread, self._n_unread = [], 0

    def _enter(self, block: Block, logits: np.ndarray) -> None:
        if not self.n_classes:
            self._allocate(logits.shape[-1])
        rows = block.queries
        for (column, _), values in zip(block.columns, logits, strict=True):
            if self.is_condensed:
                values = Condensed.of(values, self.stage.labels[rows]).rows
            self.logits[column, rows] = values
            if block.place and column == self.shape[0] - 1:
                before, total = block.place
                self.stream_part[rows] = (before + np.arange(len(rows))) * STREAM_PARTS // total
        if block.repeats or block.short:
            (self.repeats if block.repeats else self.short)[rows] = True

    def _allocate(self, n_classes: int) -> None:
        # A metric of the user's own may read any logit, and so does AUROC.
        modules = {getattr(metric, "__module__", "") for metric in self.metrics.values()}
        needs_all = self.keep or n_classes <= 2 or modules - {Condensed.__module__}
        self.n_classes = n_classes
        self.is_condensed = not needs_all and math.prod(self.shape) * n_classes > MAX_LOGITS
        if self.is_condensed:
            self.logits = np.empty((*self.shape, 3))
        else:
            self.logits = np.empty((*self.shape, n_classes), np.float32)

    def _score(self, number: int) -> Score:
        task, split = self.task, self.stage.scored[number]
        rows = slice(*self.stage.starts[number : number + 2])
        logits: Any = self.logits[:, rows]
        if not np.isfinite(logits).all():
            raise DivergedError(f"the logits for environment {split.env.name} are not finite")
        logits = Condensed(logits, self.n_classes) if self.is_condensed else task.in_units(logits)
        predictions, targets = task.predictions(logits), split.labels
        parts = self.stream_part[rows] if self.stream_part[rows].min() >= 0 else None
        return Score(
            predictions,
            [task.score(at_size, targets) for at_size in predictions],
            task.to_pool(logits),
            bool(self.repeats[rows].any()),
            bool(self.short[rows].any()),
            {name: _at_each_size(metric, logits, targets) for name, metric in self.metrics.items()},
            task.curves(logits[-1], targets, parts) if self.metrics else {},
            logits if self.keep else None,
        )


def checked_plan(scenario: Scenario, stage: Stage, sizes: list[int]) -> Iterator[Block]:
    """The scenario's blocks, or an error where they would give an unfair number."""
    name = f"The scenario {scenario.label or type(scenario).__name__}"
    scored = np.zeros((len(sizes), stage.n_scored), bool)
    is_query = np.zeros(stage.n_rows, bool)
    expected = scored.size
    for block in scenario.plan(stage, sizes):
        queries, context = block.queries, block.context
        if not len(queries) or not block.columns:
            continue
        if not (_are_below(queries, stage.n_scored) and _are_below(context, stage.n_rows)):
            raise UserError(f"{name} names a row that the data does not have.")
        is_query[queries] = True
        if not scenario.queries_meet and (block.together or is_query[context].any()):
            raise UserError(
                f"{name} puts a query in its own block's context, but not queries_meet."
            )
        is_query[queries] = False
        for column, prefix in block.columns:
            if prefix > min(sizes[column], len(context)):
                raise UserError(f"{name} uses a longer context than it has, or was asked for.")
            scored[column, queries] = True
            expected -= len(queries)
        yield block
    if expected or not scored.all():
        raise UserError(f"{name} does not score each example exactly once at each size.")


def _are_below(rows: np.ndarray, count: int) -> bool:
    return not len(rows) or 0 <= rows.min() <= rows.max() < count


def recorded_metrics(data: Domains) -> dict[str, Metric]:
    """All but the task's own. A broken one costs a job a warning, never its training."""
    found, task = {}, data.task
    for name in registry.metrics_of(task.name):
        try:
            if registry.unmarked(name) != task.metric:
                found[name] = _nan_on_failure(name, data.metric(registry.metric(name)))
        except Exception as error:
            notices.warn(f"The metric {name} failed to load, so it is not recorded: {error!r}")
    return found


def _nan_on_failure(name: str, metric: Metric) -> Metric:
    @wraps(metric)
    def measure(logits: np.ndarray, labels: np.ndarray) -> float:
        try:
            return float(metric(logits, labels))
        except Exception as error:
            notices.warn(f"The metric {name} failed, so it has gaps: {error!r}", about=name)
            return math.nan

    return measure


def _at_each_size(metric: Metric, logits: np.ndarray, labels: np.ndarray) -> list[float]:
    """Of logits [sizes, n, classes]. The metric gets copies, which it may overwrite."""
    return [float(metric(at_size.copy(), labels.copy())) for at_size in logits]
