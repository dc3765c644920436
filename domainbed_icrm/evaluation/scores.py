"""Gathering blocks' logits into each split's score, and holding a scenario to the protocol."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import wraps
from typing import Any

import numpy as np
import torch

from domainbed_icrm import notices
from domainbed_icrm.core import registry
from domainbed_icrm.core.metrics import Condensed
from domainbed_icrm.core.task import STREAM_PARTS, Metric, Task
from domainbed_icrm.data.environment import Split
from domainbed_icrm.domains import Domains
from domainbed_icrm.errors import DivergedError, UserError
from domainbed_icrm.evaluation.passes import Answered
from domainbed_icrm.evaluation.scenario import Block, Scenario, Stage

#: Outputs are read back from the device once they take 256 MB.
MAX_UNREAD_LOGITS = 2**26
#: From this many classes on, a split's logits would take far more memory than its scores need.
MANY_CLASSES = 500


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
    """Holds a stage's logits on the device, and reads them all back at once."""

    def __init__(
        self, stage: Stage, task: Task, n_sizes: int, metrics: Mapping[str, Metric], keep: bool
    ) -> None:
        self.stage = stage
        self.by_split = [SplitOutputs(s, task, n_sizes, metrics, keep) for s in stage.scored]
        self._unread: list[Answered] = []
        self._n_unread = 0

    def add(self, answered: Answered) -> None:
        self._unread.append(answered)
        self._n_unread += answered.logits.numel()
        if answered.logits.is_cpu or self._n_unread >= MAX_UNREAD_LOGITS:
            self._read()

    def scores(self) -> list[Score]:
        self._read()
        return [own.score for own in self.by_split if own.score]

    def _read(self) -> None:
        if not self._unread:
            return
        parts = [logits.flatten() for _, logits in self._unread]
        on_host = torch.cat(parts).float().cpu().split([len(part) for part in parts])
        unread, self._unread, self._n_unread = self._unread, [], 0
        for (blocks, logits), flat in zip(unread, on_host, strict=True):
            values = flat.numpy().reshape(logits.shape)
            n_columns, _, n_queries, _ = values.shape
            if n_columns == n_queries == 1 and not any(b.place or b.repeats for b in blocks):
                self._add_lone(blocks, values[0, :, 0])
                continue
            for number, block in enumerate(blocks):
                own = values[:, number, : len(block.queries)]
                for split, rows, places in self.stage.locate(block.queries):
                    self.by_split[split].add(block, rows, places, own[:, places])

    def _add_lone(self, blocks: Sequence[Block], logits: np.ndarray) -> None:
        """Blocks of one query and one size, as ordered data has, are added all at once."""
        found = [(b.queries[0], b.columns[0][0], b.short) for b in blocks]
        queries, columns, short = np.array(found).T
        for column in np.unique(columns).tolist():
            own = np.flatnonzero(columns == column)
            for split, rows, places in self.stage.locate(queries[own]):
                at = own[places]
                block = Block(rows, rows[:0], [(column, 0)], bool(short[at].any()))
                self.by_split[split].add(block, rows, places, logits[None, at])


class SplitOutputs:
    """One split's logits, which are kept only until the last has come."""

    def __init__(
        self, split: Split, task: Task, n_sizes: int, metrics: Mapping[str, Metric], keep: bool
    ) -> None:
        self.split, self.task, self.metrics, self.keep = split, task, metrics, keep
        #: Which part of its stream each row is in, at the last size.
        self.parts: np.ndarray | None = None
        self.shape = (n_sizes, len(split))
        self.missing = math.prod(self.shape)
        self.logits: np.ndarray | None = None
        #: Their number, if only the `Condensed` logits are kept.
        self.n_classes = 0
        self.labels = split.labels
        self.short = self.repeats = False
        self.score: Score | None = None

    def add(
        self, block: Block, rows: np.ndarray, places: np.ndarray | slice, logits: np.ndarray
    ) -> None:
        if self.logits is None:
            self.logits = self._blank(logits.shape[-1])
        for (column, _), values in zip(block.columns, logits, strict=True):
            if self.n_classes:
                values = Condensed.of(values, self.labels[rows]).rows
            self.logits[column, rows] = values
            if block.place and column == self.shape[0] - 1:
                self.parts = np.zeros(self.shape[1], int) if self.parts is None else self.parts
                before, total = block.place
                in_stream = before + np.arange(len(block.queries))[places]
                self.parts[rows] = in_stream * STREAM_PARTS // total
        self.short |= block.short and not block.repeats
        self.repeats |= block.repeats
        self.missing -= len(block.columns) * len(rows)
        if not self.missing:
            self.score, self.logits = self._score(self.logits), None

    def _blank(self, width: int) -> np.ndarray:
        """A metric of the user's own may read any logit, so then all are kept."""
        are_ours = all(
            getattr(m, "__module__", "") == Condensed.__module__ for m in self.metrics.values()
        )
        if width < MANY_CLASSES or self.keep or not are_ours:
            return np.empty((*self.shape, width), np.float32)
        self.n_classes = width
        return np.empty((*self.shape, 3))

    def _score(self, logits: Any) -> Score:
        if not np.isfinite(logits).all():
            raise DivergedError(f"the logits for environment {self.split.env.name} are not finite")
        task, targets = self.task, self.labels
        logits = Condensed(logits, self.n_classes) if self.n_classes else task.in_units(logits)
        predictions = task.predictions(logits)
        return Score(
            predictions,
            [task.score(at_size, targets) for at_size in predictions],
            task.to_pool(logits),
            self.repeats,
            self.short,
            {name: _at_each_size(metric, logits, targets) for name, metric in self.metrics.items()},
            task.curves(logits[-1], targets, self.parts) if self.metrics else {},
            logits if self.keep else None,
        )


def checked_plan(scenario: Scenario, stage: Stage, sizes: list[int]) -> Iterator[Block]:
    """The scenario's blocks, or an error where they would give an unfair number."""
    name = f"The scenario {scenario.label or type(scenario).__name__}"
    n_scored, n_rows = stage.starts[len(stage.scored)], stage.starts[-1]
    scored, is_query = np.zeros((len(sizes), n_scored), bool), np.zeros(n_rows, bool)
    expected = scored.size
    for block in scenario.plan(stage, sizes):
        queries, context = block.queries, block.context
        if not len(queries) or not block.columns:
            continue
        if not (_are_below(queries, n_scored) and _are_below(context, n_rows)):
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
