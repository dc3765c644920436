"""From chosen checkpoints to numbers: each trial's, then their mean and standard error."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from domainbed_icrm.entries import MetricEntry
from domainbed_icrm.jobs.folder import State
from domainbed_icrm.report.grouping import Experiment, Row
from domainbed_icrm.report.runs import Choice, Run, choose

#: trial -> hundredths of what a table shows
ByTrial = dict[int, float]


class Key(NamedTuple):
    #: "env", "avg", "worst", "iid", "ood", "hm" or "official:<name>". For another metric than
    #: accuracy, "env_<name>", "avg_<name>", "worst_<name>" and "pooled_<name>".
    metric: str
    size: int
    #: None for a figure over all the test environments that have results.
    env: int | None = None


class Estimate(NamedTuple):
    """In percent."""

    mean: float
    stderr: float
    n_trials: int


def estimate(values: Collection[float]) -> Estimate:
    """DomainBed's standard error: the population standard deviation over the root of the count."""
    array = np.array(list(values))
    spread = np.std(array / np.sqrt(len(array)))
    return Estimate(100 * float(array.mean()), 100 * float(spread), len(array))


def harmonic_mean(iid: float, ood: float) -> float:
    return 2 * iid * ood / (iid + ood) if iid + ood else 0.0


@dataclass
class RowScores:
    row: Row
    #: The runs that this rule looked at, by test environment (None in a fixed split).
    runs: dict[int | None, list[Run]] = field(default_factory=lambda: defaultdict(list))
    #: By trial and test environment (None in a fixed split).
    choices: dict[tuple[int, int | None], Choice] = field(default_factory=dict)
    values: dict[Key, ByTrial] = field(default_factory=lambda: defaultdict(dict))
    #: The context size of the row's headline numbers.
    largest: int = 0

    @property
    def label(self) -> str:
        return self.row.label

    @property
    def competes(self) -> bool:
        """False if it reads labels, so that its numbers are no rival to the others'."""
        return not self.row.has("uses_labels")

    def get(self, metric: str, size: int | None = None, env: int | None = None) -> ByTrial:
        return self.values.get(Key(metric, self.largest if size is None else size, env), {})

    def has_metric(self, name: str) -> bool:
        return any(
            key.metric in (f"env_{name}", f"pooled_{name}") and found
            for key, found in self.values.items()
        )

    def troubled(self, env: int | None = None) -> list[Run]:
        """The runs behind a cell that did not finish."""
        groups = [runs for key, runs in self.runs.items() if None in (key, env) or key == env]
        return list(dict.fromkeys(r for runs in groups for r in runs if r.state is not State.DONE))


@dataclass
class Scores:
    """One experiment under one rule."""

    experiment: Experiment
    rule: str
    rows: list[RowScores]
    sizes: list[int]
    #: The test environments with results, over which `avg` and `worst` run.
    covered: list[int]
    #: Beside accuracy.
    metrics: Sequence[MetricEntry] = ()

    @property
    def complete(self) -> bool:
        return self.covered == self.experiment.test_envs

    def names(self, envs: Iterable[int]) -> list[str]:
        return [self.experiment.data.environments[env] for env in envs]


def score(experiment: Experiment, rule: str, metrics: Sequence[MetricEntry] = ()) -> Scores:
    rows = [r for row in experiment.rows if (r := _select(experiment, row, rule))]
    chosen = [choice.run for row in rows for choice in row.choices.values()]
    covered = sorted({env for run in chosen for env in run.test_envs})
    sizes = sorted({s for run in chosen for part in _parts(run, rule) for s in part.sizes})
    for row in rows:
        # The host's runs name no size. Their one number holds at any, so give it the others'.
        described = [c.run for c in row.choices.values() if c.run.details] or chosen
        row.largest = max((run.largest_size for run in described), default=0)
        for (trial, env), choice in row.choices.items():
            own = sorted({*sizes, row.largest})
            _add_choice(row, trial, env, choice, rule, own, metrics, experiment.kept)
        _add_summaries(row, covered, experiment, metrics)
    return Scores(experiment, rule, rows, sizes, covered, metrics)


def _select(experiment: Experiment, row: Row, rule: str) -> RowScores | None:
    """None for a row of re-scorings that belong under other rules."""
    runs = [run for run in row.runs if run.evaluation.get("selection", rule) == rule]
    scores = RowScores(row)
    alone: dict[tuple[int, int | None], list[Run]] = defaultdict(list)
    pairs: dict[tuple[int, int | None], list[Run]] = defaultdict(list)
    for run in runs:
        envs: Sequence[int | None] = [None] if experiment.fixed else run.test_envs
        if len(envs) == 1 or (len(envs) == 2 and rule == "leave-one-out"):
            for env in envs:
                (alone if len(envs) == 1 else pairs)[run.trial, env].append(run)
                scores.runs[env].append(run)
    for key in sorted(alone):
        if choice := choose(rule, alone[key], pairs[key]):
            scores.choices[key] = choice
    return scores if runs else None


def _parts(run: Run, rule: str) -> list[Run]:
    return [run, *(more for more in run.more_sizes if more.evaluation["selection"] == rule)]


def _add_choice(
    row: RowScores,
    trial: int,
    env: int | None,
    choice: Choice,
    rule: str,
    sizes: Sequence[int],
    metrics: Sequence[MetricEntry],
    kept: Callable[[float], float],
) -> None:
    units = {metric.name: 1 if metric.percent else 0.01 for metric in metrics}
    for part in _parts(choice.run, rule):
        checkpoint = choice.checkpoint if part is choice.run else part.checkpoints[0]
        columns = {size: column for column, size in enumerate(part.sizes)}
        if not part.details.get("uses_context"):
            columns = dict.fromkeys(sizes, 0) | columns
        for size, column in columns.items():
            accuracies = checkpoint.accuracy[:, column].tolist()
            for test_env, accuracy in zip(part.test_envs, accuracies, strict=True):
                row.values[Key("env", size, test_env)].setdefault(trial, kept(accuracy))
            for metric in [m for m in metrics if m.name in (checkpoint.metrics or {})]:
                found = (checkpoint.metrics or {})[metric.name][:, column].tolist()
                for test_env, value in zip(part.test_envs, found, strict=True):
                    if math.isfinite(value):  # Kept as hundredths of what tables show.
                        key = Key(f"env_{metric.name}", size, test_env)
                        row.values[key].setdefault(trial, value * units[metric.name])
            for name, at_sizes in (checkpoint.pooled or {}).items():
                if env is None and math.isfinite(at_sizes[column]):
                    value = at_sizes[column] * units.get(name, 1)
                    row.values[Key(f"pooled_{name}", size)].setdefault(trial, value)
            for name, values in checkpoint.official.items():
                row.values[Key(f"official:{name}", size, env)].setdefault(trial, values[column])
    if choice.checkpoint.iid is not None:
        row.values[Key("iid", row.largest, env)][trial] = kept(choice.checkpoint.iid)


def _add_summaries(
    row: RowScores, covered: Sequence[int], experiment: Experiment, metrics: Sequence[MetricEntry]
) -> None:
    def across(metric: str, size: int) -> dict[int, list[float]]:
        """Only whole trials: one that lacks its hardest environment would flatter the row."""
        columns = [row.get(metric, size, env) for env in covered]
        # A metric that is undefined in an environment is left out there, though the job has run.
        needed = [row.get("env", size, env) for env in covered] if "_" in metric else columns
        trials = set.intersection(*map(set, needed)) if needed else set()
        found = {trial: [own[trial] for own in columns if trial in own] for trial in sorted(trials)}
        return {trial: values for trial, values in found.items() if values}

    def put(metric: str, size: int, env: int | None, by_trial: ByTrial) -> None:
        if by_trial:
            row.values[Key(metric, size, env)] = by_trial

    worst_of = {"": max if experiment.regresses else min} | {
        f"_{m.name}": min if m.higher_is_better else max for m in metrics
    }
    for size in {key.size for key in row.values}:
        for suffix, worst in worst_of.items():
            trials = across(f"env{suffix}", size)
            put(f"avg{suffix}", size, None, {t: float(np.mean(v)) for t, v in trials.items()})
            put(f"worst{suffix}", size, None, {t: worst(v) for t, v in trials.items()})
    scopes: list[int | None] = [] if experiment.fixed else [*covered]
    if covered == experiment.test_envs:
        scopes.append(None)
        if not experiment.fixed:
            iid = {trial: float(np.mean(v)) for trial, v in across("iid", row.largest).items()}
            put("iid", row.largest, None, iid)
    if experiment.separate_tests:
        scopes += covered
        for shift in covered:
            put("iid", row.largest, shift, row.get("iid"))
    for env in scopes:
        iid, ood = row.get("iid", env=env), row.get("avg" if env is None else "env", env=env)
        put("ood", row.largest, env, ood)
        if not experiment.regresses:
            put("hm", row.largest, env, {t: harmonic_mean(iid[t], ood[t]) for t in ood if t in iid})
