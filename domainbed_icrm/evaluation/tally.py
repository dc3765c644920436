"""Gathering blocks' logits into each split's score, and holding a scenario to the protocol."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np
import torch

from domainbed_icrm.data.splits import Split
from domainbed_icrm.errors import DivergedError, UserError
from domainbed_icrm.evaluation.metrics import Metric, accuracy, calibration, measured
from domainbed_icrm.evaluation.passes import Answered
from domainbed_icrm.evaluation.scenario import Block, Scenario, Stage

#: 256 MB
MAX_UNREAD_LOGITS = 2**26
STREAM_PARTS = 20


@dataclass(frozen=True)
class Score:
    #: The predicted classes [sizes, examples], in the split's order.
    predictions: np.ndarray
    accuracy: list[float]
    repeated_context: bool
    short_context: bool = False
    #: name -> its value at each size
    metrics: dict[str, list[float]] = field(default_factory=dict)
    #: At the last size: `metrics.calibration`; and in a stream, [2, parts]: examples, right ones.
    calibration: np.ndarray | None = None
    along_stream: np.ndarray | None = None
    #: [sizes, examples, classes], if they were asked for.
    logits: np.ndarray | None = None
    #: [sizes, examples]: the second logit minus the first, where there are two.
    margins: np.ndarray | None = None

    def at_every_size(self, n_sizes: int) -> "Score":
        """From one size, for a method that ignores context."""
        metrics = {name: values * n_sizes for name, values in self.metrics.items()}
        predictions, accuracies = self.predictions.repeat(n_sizes, 0), self.accuracy * n_sizes
        each = (a if a is None else a.repeat(n_sizes, 0) for a in (self.logits, self.margins))
        return Score(predictions, accuracies, False, False, metrics, self.calibration, None, *each)


class Scoresheet:
    """Holds a stage's logits on the device, and reads them all back at once."""

    def __init__(
        self, stage: Stage, n_sizes: int, metrics: Mapping[str, Metric], keep: bool
    ) -> None:
        self.stage, self.tallies = stage, [Tally(s, n_sizes, metrics, keep) for s in stage.scored]
        self._unread: list[Answered] = []
        self._n_unread = 0

    def add(self, answered: Answered) -> None:
        self._unread.append(answered)
        self._n_unread += answered.logits.numel()
        if answered.logits.is_cpu or self._n_unread >= MAX_UNREAD_LOGITS:
            self._read()

    def scores(self) -> list[Score]:
        self._read()
        return [tally.score for tally in self.tallies if tally.score]

    def _read(self) -> None:
        unread, self._unread, self._n_unread, start = self._unread, [], 0, 0
        if not unread:
            return
        flat = torch.cat([logits.flatten() for _, logits in unread]).float().cpu().numpy()
        for blocks, logits in unread:
            values = flat[start : start + logits.numel()].reshape(logits.shape)
            start += logits.numel()
            for number, block in enumerate(blocks):
                own = values[:, number, : len(block.queries)]
                for split, rows, places in self.stage.locate(block.queries):
                    self.tallies[split].add(block, rows, places, own[:, places])


class Tally:
    """One split's logits, which are kept only until the last has come."""

    def __init__(
        self, split: Split, n_sizes: int, metrics: Mapping[str, Metric], keep: bool
    ) -> None:
        self.split, self.metrics, self.keep = split, metrics, keep
        #: Of each row, at the last size: which part of its stream it is in.
        self.parts: np.ndarray | None = None
        self.shape, self.missing = (n_sizes, len(split)), n_sizes * len(split)
        self.logits: np.ndarray | None = None
        self.short = self.repeats = False
        self.score: Score | None = None

    def add(
        self, block: Block, rows: np.ndarray, places: np.ndarray | slice, logits: np.ndarray
    ) -> None:
        if self.logits is None:
            self.logits = np.empty((*self.shape, logits.shape[-1]), np.float32)
        for (column, _), values in zip(block.columns, logits, strict=True):
            self.logits[column, rows] = values
            if block.place and column == self.shape[0] - 1:
                self.parts = np.zeros(self.shape[1], int) if self.parts is None else self.parts
                before, total = block.place
                self.parts[rows] = (
                    (before + np.arange(len(block.queries))[places]) * STREAM_PARTS // total
                )
        self.short |= block.short and not block.repeats
        self.repeats |= block.repeats
        self.missing -= len(block.columns) * len(rows)
        if not self.missing:
            self.score, self.logits = self._score(self.logits), None

    def _score(self, logits: np.ndarray) -> Score:
        if not np.isfinite(logits).all():
            raise DivergedError(f"the logits for environment {self.split.env.name} are not finite")
        labels = self.split.labels
        accuracies = [accuracy(at_size, labels) for at_size in logits]
        metrics = measured(self.metrics, logits, labels)
        predictions, along = logits.argmax(2), None
        if self.parts is not None:
            sums = (None, predictions[-1] == labels)
            along = np.array([np.bincount(self.parts, weights, STREAM_PARTS) for weights in sums])
        bins = calibration(logits[-1], labels) if metrics else None
        kept = logits if self.keep else None
        margins = np.diff(logits.astype(float))[..., 0] if logits.shape[2] == 2 else None
        return Score(
            predictions, accuracies, self.repeats, self.short, metrics, bins, along, kept, margins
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
        if not 0 <= queries.min() <= queries.max() < n_scored or (
            len(context) and not 0 <= context.min() <= context.max() < n_rows
        ):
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
