"""From chosen checkpoints to numbers: each trial's, then their mean and standard error."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from domainbed_icrm.entries import MetricEntry
from domainbed_icrm.jobs.folder import State
from domainbed_icrm.report.grouping import Dataset, Pool
from domainbed_icrm.report.runs import ACCURACY, Run
from domainbed_icrm.report.selection import Choice, choose

#: trial -> hundredths of what a table shows
ByTrial = dict[int, float]


class Statistic(NamedTuple):
    #: "env", "avg", "worst", "iid", "ood", "hm", "pooled" or "official".
    kind: str
    #: None for the row's largest context.
    size: int | None = None
    #: None for a figure over all the test environments that have results.
    env: int | None = None
    metric: str = ACCURACY


class Estimate(NamedTuple):
    """In percent."""

    mean: float
    stderr: float
    n_trials: int


def estimate(values: ByTrial) -> Estimate:
    """DomainBed's standard error: the population standard deviation over the root of the count."""
    array = np.array(list(values.values()))
    spread = np.std(array / np.sqrt(len(array)))
    return Estimate(100 * float(array.mean()), 100 * float(spread), len(array))


@dataclass(eq=False)
class RowScores:
    """One pool of runs under one rule."""

    pool: Pool
    #: The runs that this rule looked at, by test environment (None in a fixed split).
    runs: dict[int | None, list[Run]] = field(default_factory=lambda: defaultdict(list))
    #: By trial and test environment (None in a fixed split).
    choices: dict[tuple[int, int | None], Choice] = field(default_factory=dict)
    values: dict[Statistic, ByTrial] = field(default_factory=lambda: defaultdict(dict))
    #: The context size of the row's headline numbers.
    largest: int = 0

    def get(
        self, kind: str, size: int | None = None, env: int | None = None, metric: str = ACCURACY
    ) -> ByTrial:
        size = self.largest if size is None else size
        return self.values.get(Statistic(kind, size, env, metric), {})

    def across(
        self, envs: Iterable[int], kind: str, size: int | None = None, metric: str = ACCURACY
    ) -> dict[int, list[float]]:
        """Each trial's values, in those of `envs` where it has one."""
        found = defaultdict(list)
        for env in envs:
            for trial, value in self.get(kind, size, env, metric).items():
                found[trial].append(value)
        return dict(sorted(found.items()))

    def has(self, kind: str, metric: str = ACCURACY) -> bool:
        return any(key.kind == kind and key.metric == metric for key in self.values)

    def marks(self, env: int | None = None) -> str:
        """For the runs behind a cell that did not finish."""
        groups = [runs for key, runs in self.runs.items() if None in (key, env) or key == env]
        states = {run.state for runs in groups for run in runs} - {State.DONE}
        return join_marks("!" if state is State.DIVERGED else "*" for state in states)


MARKS = {
    "*": "some of its jobs are unfinished or failed; the records that they have are used",
    "!": "some of its jobs diverged; the records that they have are used",
    "~": "some test environments are missing, so this is not the dataset's average",
    "v": "worse than the same model with no context",
}


def join_marks(marks: Iterable[str]) -> str:
    """Each mark once, in the order of `MARKS`."""
    present = "".join(marks)
    return "".join(mark for mark in MARKS if mark in present)


@dataclass(eq=False)
class Scores:
    """One dataset under one rule."""

    dataset: Dataset
    rule: str
    rows: list[RowScores]
    sizes: list[int]
    #: The test environments with results, over which `avg` and `worst` run.
    covered: list[int]
    #: Beside accuracy.
    metrics: Sequence[MetricEntry]

    @property
    def complete(self) -> bool:
        return self.covered == self.dataset.test_envs

    def name(self, env: int) -> str:
        return self.dataset.data.environments[env]


def score(dataset: Dataset, rule: str, metrics: Sequence[MetricEntry]) -> Scores:
    rows = [row for pool in dataset.pools if (row := _select(dataset, pool, rule))]
    chosen = [choice.run for row in rows for choice in row.choices.values()]
    covered = sorted({env for run in chosen for env in run.test_envs})
    sizes = sorted({size for run in chosen for part in _parts(run, rule) for size in part.sizes})
    scores = Scores(dataset, rule, rows, sizes, covered, metrics)
    for row in rows:
        # The host's runs name no size. Their one number holds at any, so give it the others'.
        described = [c.run for c in row.choices.values() if c.run.details] or chosen
        row.largest = max((run.largest_size for run in described), default=0)
        for (trial, env), choice in row.choices.items():
            _add_choice(scores, row, trial, env, choice)
        _add_average_and_worst(scores, row)
        _add_iid_and_ood(scores, row)
    return scores


def _select(dataset: Dataset, pool: Pool, rule: str) -> RowScores | None:
    """None for re-scorings that belong under other rules."""
    runs = [run for run in pool.runs if run.evaluation.get("selection", rule) == rule]
    row = RowScores(pool)
    alone: dict[tuple[int, int | None], list[Run]] = defaultdict(list)
    pairs: dict[tuple[int, int | None], list[Run]] = defaultdict(list)
    for run in runs:
        envs: Sequence[int | None] = [None] if dataset.fixed else run.test_envs
        if len(envs) == 1 or (len(envs) == 2 and rule == "leave-one-out"):
            for env in envs:
                (alone if len(envs) == 1 else pairs)[run.trial, env].append(run)
                row.runs[env].append(run)
    for key in sorted(alone):
        if choice := choose(rule, alone[key], pairs[key]):
            row.choices[key] = choice
    return row if runs else None


def _parts(run: Run, rule: str) -> list[Run]:
    return [run, *(more for more in run.more_sizes if more.evaluation["selection"] == rule)]


def _add_choice(
    scores: Scores, row: RowScores, trial: int, env: int | None, choice: Choice
) -> None:
    factors = {metric.name: 1 if metric.percent else 0.01 for metric in scores.metrics}
    factors[ACCURACY] = scores.dataset.factor

    def add(statistic: Statistic, value: float) -> None:
        if math.isfinite(value):
            factor = 1 if statistic.kind == "official" else factors.get(statistic.metric, 1)
            row.values[statistic].setdefault(trial, float(value) * factor)

    for part in _parts(choice.run, scores.rule):
        checkpoint = choice.checkpoint if part is choice.run else part.checkpoints[0]
        arrays = {("metrics", ACCURACY): checkpoint.accuracy} | checkpoint.arrays
        columns = {size: column for column, size in enumerate(part.sizes)}
        if not part.details.get("uses_context"):
            columns = dict.fromkeys([*scores.sizes, row.largest], 0) | columns
        for (kind, metric), array in arrays.items():
            for size, column in columns.items():
                if kind == "metrics":
                    for test_env, value in zip(part.test_envs, array[:, column], strict=True):
                        add(Statistic("env", size, test_env, metric), value)
                elif kind == "official" or (kind == "pooled" and env is None):
                    add(Statistic(kind, size, env, metric), array[column])
    if choice.checkpoint.iid is not None:
        add(Statistic("iid", row.largest, env), choice.checkpoint.iid)


def _add_average_and_worst(scores: Scores, row: RowScores) -> None:
    worst_of = {metric.name: min if metric.higher_is_better else max for metric in scores.metrics}
    worst_of[ACCURACY] = max if scores.dataset.regresses else min
    for size in {key.size for key in row.values}:
        # A trial that lacks its hardest environment would flatter the row, so it is left out.
        # A metric that is undefined in an environment is only left out there.
        accuracies = row.across(scores.covered, "env", size)
        for metric, worst in worst_of.items():
            for trial, values in row.across(scores.covered, "env", size, metric).items():
                if len(accuracies.get(trial, [])) == len(scores.covered):
                    row.values[Statistic("avg", size, None, metric)][trial] = float(np.mean(values))
                    row.values[Statistic("worst", size, None, metric)][trial] = worst(values)


def _add_iid_and_ood(scores: Scores, row: RowScores) -> None:
    def add(kind: str, env: int | None, trial: int, value: float) -> None:
        row.values[Statistic(kind, row.largest, env)][trial] = value

    dataset, scopes = scores.dataset, list[int | None]()
    if not dataset.fixed or dataset.separate_tests:
        scopes += scores.covered
    if scores.complete:
        scopes.append(None)
        for trial, values in row.across(scores.covered, "iid").items():
            if len(values) == len(scores.covered):
                add("iid", None, trial, float(np.mean(values)))
    for env in scopes:
        if dataset.separate_tests:  # One job stands for all shifts.
            for trial, value in row.get("iid").items():
                add("iid", env, trial, value)
        iids = row.get("iid", env=env)
        for trial, ood in row.get("avg" if env is None else "env", env=env).items():
            add("ood", env, trial, ood)
            if trial in iids and not dataset.regresses:
                total = iids[trial] + ood
                add("hm", env, trial, 2 * iids[trial] * ood / total if total else 0.0)
