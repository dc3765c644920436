"""A table of estimates, with a mark on each doubtful cell and a reason for each empty one."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from domainbed_icrm.errors import listing
from domainbed_icrm.jobs.folder import State
from domainbed_icrm.report.runs import ACCURACY
from domainbed_icrm.report.scores import MARKS, ByTrial, RowScores, Scores, Statistic, estimate

NO_HOLDOUT = "the jobs train on every example of the training environments, so none is held out"
_NO_CHOICE = {
    "leave-one-out": "leave-one-out needs a job on the test environment alone and on each pair "
    "that holds it, which --single_test_envs leaves out",
    "oracle": "the test environment is too small to hold out the part that the oracle reads",
}
_STATES = {State.RUNNING: "are running", State.INTERRUPTED: "are unfinished"}


@dataclass
class Cell:
    mean: float | None = None
    stderr: float | None = None
    n_trials: int | None = None
    marks: str = ""
    why_empty: str = ""
    #: trial -> the values that its mean is over. Empty for a cell that does not compete.
    samples: Mapping[int, Sequence[float]] = field(default_factory=dict)
    bold: bool = False


@dataclass
class Table:
    title: str
    rule: str
    columns: list[str]
    rows: list[tuple[str, list[Cell]]]
    row_heading: str = "Algorithm"
    decimals: int = 1
    #: None if a column's cells are not of one metric.
    higher_is_better: bool | None = True
    #: What a bold cell means, if there are any.
    bold_means: str = ""

    @property
    def cells(self) -> list[Cell]:
        return [cell for _, cells in self.rows for cell in cells]

    @property
    def means(self) -> list[float]:
        return [cell.mean for cell in self.cells if cell.mean is not None]

    def text(self, plus_minus: str, min_trials: int = 1) -> list[list[str]]:
        """Each row's label and cells. A cell of fewer than `min_trials` shows no error."""
        usual = max((cell.n_trials or 0 for cell in self.cells), default=0)

        def show(cell: Cell) -> str:
            if cell.mean is None:
                return "X" + cell.marks
            has_error = (cell.n_trials or 0) >= min_trials
            error = f" {plus_minus} {cell.stderr:.{self.decimals}f}" if has_error else ""
            fewer = "" if cell.n_trials in (None, usual) else f" (n={cell.n_trials})"
            return f"{cell.mean:.{self.decimals}f}{error}{cell.marks}{fewer}"

        return [[label, *map(show, cells)] for label, cells in self.rows]

    def footnotes(self) -> list[str]:
        notes = mark_notes("".join(cell.marks for cell in self.cells))
        if self.bold_means:
            notes.append(self.bold_means)
        return notes + self.empty_notes("X")

    def empty_notes(self, opening: str) -> list[str]:
        """A sentence for each reason why cells are empty."""
        empty: dict[str, list[tuple[str, str]]] = defaultdict(list)
        for label, cells in self.rows:
            for column, cell in zip(self.columns, cells, strict=True):
                if cell.mean is None:
                    empty[cell.why_empty].append((label, column))
        notes = []
        for reason, places in empty.items():
            labels, columns = zip(*places, strict=True)
            some = "" if len(set(labels)) == len(self.rows) else f"{listing(labels)}; "
            where = f" ({some}{listing(columns)})" if len(empty) > 1 else ""
            notes.append(f"{opening}{where}: {reason}.")
        return notes


def mark_notes(marks: str) -> list[str]:
    return [f"{mark} {meaning}." for mark, meaning in MARKS.items() if mark in marks]


def filled(row: RowScores, values: ByTrial, env: int | None = None) -> Cell:
    cell = Cell(*estimate(values), marks=row.marks(env))
    if not row.pool.has("uses_labels"):  # Its numbers would be no rival to the others'.
        cell.samples = {trial: [value] for trial, value in values.items()}
    return cell


def cell_of(scores: Scores, row: RowScores, statistic: Statistic) -> Cell:
    if not row.get(*statistic):
        return Cell(marks=row.marks(statistic.env), why_empty=_why_empty(scores, row, statistic))
    cell = filled(row, row.get(*statistic), statistic.env)
    if statistic.kind == "avg":
        by_env = row.across(scores.covered, "env", statistic.size, statistic.metric)
        cell.samples = {trial: by_env[trial] for trial in cell.samples}
    return cell


def _why_empty(scores: Scores, row: RowScores, statistic: Statistic) -> str:
    kind, _, env, metric = statistic
    whole = env is None or scores.dataset.fixed
    runs = [run for key, group in row.runs.items() if whole or key == env for run in group]
    chosen = [choice for (_, key), choice in row.choices.items() if whole or key == env]
    if not runs:
        if any(env is None or env in run.test_envs for run in row.pool.runs):
            return "its jobs have several test environments, and DomainBed's rules score only one"
        return "no job has this test environment"
    if not any(run.checkpoints for run in runs):
        states = " or ".join(sorted({_STATES.get(run.state, run.state) for run in runs}))
        return f"its jobs {states} and have no record"
    if not chosen:
        return _NO_CHOICE.get(scores.rule, f"nothing to choose by: {NO_HOLDOUT}")
    if kind in ("iid", "hm") and all(choice.checkpoint.iid is None for choice in chosen):
        return NO_HOLDOUT
    if env is None and not row.has("avg"):
        return "no trial has a result on every test environment"
    if (kind == "official" or metric != ACCURACY) and not row.has(kind, metric):
        return "its records do not hold this metric for every test environment"
    return "not scored at this context size; `domainbed-icrm evaluate` adds sizes"
