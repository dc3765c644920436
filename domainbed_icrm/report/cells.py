"""A table of estimates, with a mark on each doubtful cell and a reason for each empty one."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from domainbed_icrm.errors import listing
from domainbed_icrm.jobs.folder import State
from domainbed_icrm.report.runs import Run
from domainbed_icrm.report.scores import ByTrial, RowScores, Scores, estimate

MARKS = {
    "*": "some of its jobs are unfinished or failed; the records that they have are used",
    "!": "some of its jobs diverged; the records that they have are used",
    "~": "some test environments are missing, so this is not the dataset's average",
    "v": "worse than the same model with no context",
}
NO_HOLDOUT = "the jobs train on every example of the training environments, so none is held out"


@dataclass(frozen=True)
class Cell:
    mean: float | None = None
    stderr: float | None = None
    n_trials: int | None = None
    marks: str = ""
    why_empty: str = ""
    #: trial -> the values that its mean is over. Empty for a cell that does not compete.
    samples: Mapping[int, Sequence[float]] = field(default_factory=dict, compare=False)
    bold: bool = False


@dataclass
class Table:
    title: str
    #: The first names the rows.
    columns: list[str]
    rows: list[tuple[str, list[Cell]]]
    decimals: int = 1
    #: None if a column's cells are not of one metric.
    higher_is_better: bool | None = True
    #: What a bold cell means, if there are any.
    bold_means: str = ""

    @property
    def n_trials(self) -> int:
        return max((cell.n_trials or 0 for _, cells in self.rows for cell in cells), default=0)

    @property
    def means(self) -> list[float]:
        return [cell.mean for _, cells in self.rows for cell in cells if cell.mean is not None]

    def text(self, plus_minus: str, single_trials_too: bool = True) -> list[list[str]]:
        """Each row's label and cells. DomainBed's tables give a single trial an error of 0."""
        usual = self.n_trials

        def show(cell: Cell) -> str:
            if cell.mean is None:
                return "X" + cell.marks
            has_error = cell.stderr is not None and (single_trials_too or cell.n_trials != 1)
            error = f" {plus_minus} {cell.stderr:.{self.decimals}f}" if has_error else ""
            fewer = "" if cell.n_trials in (None, usual) else f" (n={cell.n_trials})"
            return f"{cell.mean:.{self.decimals}f}{error}{cell.marks}{fewer}"

        return [[label, *map(show, cells)] for label, cells in self.rows]

    def footnotes(self) -> list[str]:
        marks = "".join(cell.marks for _, cells in self.rows for cell in cells)
        notes = [f"{mark} {meaning}." for mark, meaning in MARKS.items() if mark in marks]
        notes += [self.bold_means] * bool(self.bold_means)
        empty: dict[str, list[tuple[str, str]]] = defaultdict(list)
        for label, cells in self.rows:
            for column, cell in zip(self.columns[1:], cells, strict=True):
                if cell.mean is None:
                    empty[cell.why_empty].append((label, column))
        for reason, places in empty.items():
            labels, columns = zip(*places, strict=True)
            some = "" if len(set(labels)) == len(self.rows) else f"{listing(labels)}; "
            where = f" ({some}{listing(columns)})" if len(empty) > 1 else ""
            notes.append(f"X{where}: {reason}.")
        return notes


def decimals_for(values: Sequence[float]) -> int:
    """As many as give the least of `values` four digits."""
    least = min((abs(value) for value in values if value), default=1)
    return max(0, 3 - math.floor(math.log10(least)))


def marks_of(troubled: Sequence[Run]) -> str:
    diverged = {run.state is State.DIVERGED for run in troubled}
    return "*" * (False in diverged) + "!" * (True in diverged)


def filled(values: ByTrial, marks: str) -> Cell:
    samples = {trial: [value] for trial, value in values.items()}
    return Cell(*estimate(values.values()), marks=marks, samples=samples)


def cell(
    scores: Scores, row: RowScores, metric: str, size: int | None = None, env: int | None = None
) -> Cell:
    marks = marks_of(row.troubled(env))
    if values := row.get(metric, size, env):
        found = filled(values, marks)
        if metric.partition("_")[0] == "avg":
            parts = [row.get(metric.replace("avg", "env", 1), size, e) for e in scores.covered]
            found = replace(found, samples={t: [p[t] for p in parts if t in p] for t in values})
        return found if row.competes else replace(found, samples={})
    return Cell(marks=marks, why_empty=why_empty(scores, row, metric, env))


def why_empty(scores: Scores, row: RowScores, metric: str, env: int | None) -> str:
    whole = env is None or scores.experiment.fixed
    runs = [run for key, group in row.runs.items() if whole or key == env for run in group]
    chosen = [choice for (_, key), choice in row.choices.items() if whole or key == env]
    if not runs:
        if any(env is None or env in run.test_envs for run in row.row.runs):
            return "its jobs have several test environments, and DomainBed's rules score only one"
        return "no job has this test environment"
    if not any(run.checkpoints for run in runs):
        states = " or ".join(sorted({_past(run.state) for run in runs}))
        return f"its jobs {states} and have no record"
    if not chosen:
        if scores.rule == "leave-one-out":
            return (
                "leave-one-out needs a job on the test environment alone and on each pair that "
                "holds it, which --single_test_envs leaves out"
            )
        if scores.rule == "oracle":
            return "the test environment is too small to hold out the part that the oracle reads"
        return f"nothing to choose by: {NO_HOLDOUT}"
    if metric in ("iid", "hm") and all(choice.checkpoint.iid is None for choice in chosen):
        return NO_HOLDOUT
    if env is None and not any(key.metric == "avg" for key in row.values):
        return "no trial has a result on every test environment"
    is_extra = metric.startswith(("official:", "avg_", "worst_", "pooled_"))
    if is_extra and not any(key.metric == metric for key in row.values):
        return "its records do not hold this metric for every test environment"
    return "not scored at this context size; `domainbed-icrm evaluate` adds sizes"


def _past(state: State) -> str:
    return {State.RUNNING: "are running", State.INTERRUPTED: "are unfinished"}.get(state, state)
